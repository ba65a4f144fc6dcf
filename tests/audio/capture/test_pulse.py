"""When a source is removed, a sound server moves its streams. That audio must not be captured."""

import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest

from streamer.audio.capture.device_stream import DeviceStream
from streamer.audio.capture.devices import PLAYBACK, SOUND_SERVER, Device
from streamer.core.types import SAMPLE_RATE
from streamer.evaluation.benchmark import write_wav
from tests import fixtures
from tests.conftest import require, require_programs
from tests.fixtures import wait_until

pytestmark = pytest.mark.realtime


@pytest.fixture(params=["PulseAudio", "PipeWire by type pulse", "PipeWire by type pipewire"])
def server(request, monkeypatch):
    require_programs("pulseaudio", "paplay")
    if request.param == "PulseAudio":
        server_class = fixtures.VirtualMicrophones
        options = {}
    else:
        require_programs("pipewire", "pipewire-pulse", "wireplumber")
        server_class, options = fixtures.PipeWireMicrophones, {}
        if request.param.endswith("pipewire"):
            options["plugin"] = fixtures.fetch_pipewire_plugin()
            require(options["plugin"], "pipewire-alsa")
    with server_class(["ben", "ana"], **options) as running:
        for name, value in running.variables.items():
            monkeypatch.setenv(name, value)
        yield running


class MonitoredStream(DeviceStream):
    """Records the peak of every queued block, and counts each attempt to open the device."""

    def __init__(self, device):
        self.peaks, self.attempt_count = [], 0
        if isinstance(device, str):
            device = Device(0, device, "ALSA", 2, 44_100)
        super().__init__(device, device.channels, threading.Condition())

    def _run_process(self, *arguments):
        super()._run_process(*arguments)
        self.attempt_count += 1

    def wait_until(self, condition):
        def drain_and_check():
            self.stop_if_stalled()
            while self._blocks:
                self.peaks.append(np.abs(self._blocks.popleft()[1]).max(initial=0))
            return condition()

        wait_until(drain_and_check, 60)


def write_tone(directory, level=0.5):
    samples = level * np.sin(np.arange(180 * SAMPLE_RATE, dtype=np.float32) / 8)
    return write_wav(directory / f"tone-{level}.wav", samples[None])


@pytest.mark.parametrize("device", ["mic_ben", "default", "server source"])
def test_unplugged_source_captures_no_other_source_and_reconnects(server, device, tmp_path):
    wav = write_tone(tmp_path)
    server.play("ana", wav)
    if device == "server source":
        device = Device(0, "Ben", SOUND_SERVER, 2, 48_000, server._get_source_name("ben"))
    with closing(MonitoredStream(device)) as ben:
        ben.wait_until(lambda: len(ben.peaks) > 10)
        server.unplug("ben")
        server.make_default("ana")
        attempt_count = ben.attempt_count
        ben.wait_until(lambda: any(ben.peaks) or ben.attempt_count >= attempt_count + 2)
        assert not any(ben.peaks)
        assert not ben.is_capturing

        server.plug("ben")
        block_count = len(ben.peaks)
        ben.wait_until(lambda: len(ben.peaks) > block_count + 10)
        assert not any(ben.peaks)
        server.play("ben", wav)
        ben.wait_until(lambda: max(ben.peaks) > 0.2)


def test_monitor_source_is_reopened_after_a_stall(server, tmp_path):
    server.play("ana", write_tone(tmp_path))
    server._run_pactl("set-default-source", "ana.monitor")
    wait_until(lambda: server._run_pactl("get-default-source") == "ana.monitor")
    with closing(MonitoredStream("default")) as call:
        call.wait_until(lambda: any(call.peaks))
        server.make_default("ben")
        call._kill_process()
        call.wait_until(lambda: call.attempt_count)
        call.peaks.clear()
        call.wait_until(lambda: any(call.peaks))


CALLER_SCRIPT = """
import numpy, soundcard
with soundcard.default_microphone().recorder(16000), soundcard.get_speaker("ben").player(16000) as out:
    while True:
        out.play(0.5 * numpy.sin(numpy.arange(16000) / 8))
"""


def test_playback_capture_follows_the_output_in_use(server, tmp_path):
    def wait_for_level(level):
        call.peaks.clear()
        call.wait_until(lambda: call.peaks[-5:] == pytest.approx([level] * 5, abs=0.05))

    server.make_output("ana")
    server.play("ana", write_tone(tmp_path, 0.2))
    with closing(MonitoredStream(PLAYBACK)) as call:
        wait_for_level(0.2)
        with subprocess.Popen([sys.executable, "-c", CALLER_SCRIPT, "caller"]) as caller:
            try:
                wait_for_level(0.5)
            finally:
                caller.kill()
        wait_for_level(0.2)
        server.plug_output("headphones")
        server.make_output("headphones")
        player = server.play("headphones", write_tone(tmp_path, 0.8))
        call.wait_until(lambda: call.peaks[-1] > 0.55)
        assert not call.attempt_count
        player.kill()
        server.unplug("headphones")
        server.make_output("ana")
        wait_for_level(0.2)
