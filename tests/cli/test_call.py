"""Calls, through real sound servers and Vosk, with the demo's synthetic speech."""

import numpy as np
import pytest

from streamer.corpora.simulated_audio import EchoPath, add_echo
from streamer.evaluation.benchmark import write_wav
from tests import fixtures
from tests.cli.test_live import stop_streamer
from tests.conftest import require_programs
from tests.fixtures import parse_events, read_log, run_streamer, start_streamer, wait_until

pytestmark = pytest.mark.usefixtures("vosk")


@pytest.fixture(params=[fixtures.VirtualMicrophones, fixtures.PipeWireMicrophones])
def sound_server(request):
    require_programs("pulseaudio", "paplay", "pipewire", "pipewire-pulse", "wireplumber")
    with request.param(["microphone", "loudspeakers"]) as server:
        server.make_output("loudspeakers")
        yield server


@pytest.fixture
def call_files(demo_tracks, tmp_path):
    """The far end says "decide", then the near end "yesterday". The microphone has both."""
    far, near = (
        track[max(int((abs(track) > 0.05).argmax()) - 4000, 0) :][:96_000]
        for track in demo_tracks[:2]
    )
    far, near = np.concatenate([far, 0 * near]), np.concatenate([0 * far, near])
    microphone = add_echo(near, far, EchoPath(250, -6, drift_ppm=100))
    return write_wav(tmp_path / "me.wav", microphone[None]), write_wav(
        tmp_path / "call.wav", far[None]
    )


def check_attribution(acts, convergence_s=0.5):
    near = [word for act in acts if act["speaker"] == "me" for word in act["words"]]
    far = [word for act in acts if act["speaker"].startswith("call") for word in act["words"]]
    assert "yesterday" in [word["word"] for word in near]
    assert "decide" in [word["word"] for word in far]
    # The canceller needs some echo before it can converge.
    assert not [
        word for word in near if far[1]["end"] + convergence_s < word["start"] < far[-1]["end"]
    ]
    assert len(far) > 10


@pytest.mark.realtime
def test_live_call_through_loudspeakers_is_transcribed_once(sound_server, call_files, tmp_path):
    log = tmp_path / "log.jsonl"
    with start_streamer("live", "--call", "--log", log, env=sound_server.env) as run:
        try:
            assert any("this computer plays" in line for line in run.stderr)
            wait_until(lambda: read_log(log, "start"), 120)
            # With short buffers, CPU contention would desynchronize the two players.
            players = [
                sound_server.play(name, wav, buffer_ms=2000)
                for name, wav in zip(("microphone", "loudspeakers"), call_files, strict=True)
            ]
            assert [player.wait() for player in players] == [0, 0]
            stop_streamer(run)
        finally:
            run.kill()
    assert read_log(log, "start")[0]["speakers"] == ["me", "call"]
    # After the silence in which the models load, convergence may take until the second sentence.
    check_attribution(read_log(log, "act"), convergence_s=2.0)


@pytest.mark.slow
def test_recorded_call_is_transcribed_once(call_files):
    check_attribution(parse_events(run_streamer("replay", *call_files).stdout, "act"))


@pytest.mark.realtime
def test_monitors_are_listed_and_excluded_from_setup(sound_server, tmp_path):
    assert (
        "source loudspeakers.monitor, monitor)"
        in run_streamer("devices", env=sound_server.env).stdout
    )
    setup = run_streamer(
        "setup", "--room", tmp_path / "room.toml", env=sound_server.env, input="", status=1
    )
    assert "Not listening to 'Monitor of" in setup.stderr
