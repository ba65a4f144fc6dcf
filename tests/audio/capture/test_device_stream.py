"""Clock alignment, and the options of the capture process."""

import subprocess
import threading
from contextlib import closing

import numpy as np
import pytest

from streamer.audio.capture.device_stream import DeviceClock, DeviceStream
from streamer.audio.capture.devices import Device


@pytest.mark.parametrize("drift_ppm", [-300, 0, 300])
def test_device_clock_corrects_drift(drift_ppm):
    clock, rng = DeviceClock(), np.random.default_rng(0)
    block, end_sample = np.zeros((1, 640), np.float32), None
    for index in range(1, 25 * 600):
        true_time_s = 7 + index * 0.04 * (1 + drift_ppm / 1e6)
        start_sample, aligned = clock.align_block(block, true_time_s + rng.exponential(0.01))
        assert end_sample in (None, start_sample)
        end_sample = start_sample + aligned.shape[1]
    assert end_sample / 16_000 == pytest.approx(true_time_s, abs=0.01)


def test_capture_process_has_its_own_process_group_on_windows(monkeypatch):
    flags, real_popen = [], subprocess.Popen

    def fake_popen(command, creationflags=0, **options):
        flags.append(creationflags)
        return real_popen(["true"], **options)

    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
    monkeypatch.setattr(subprocess, "Popen", fake_popen)
    device = Device(0, "Headset", "MME", 1, 48_000)
    with closing(DeviceStream(device, 1, threading.Condition())) as stream:
        stream.get_open_error()
    assert set(flags) == {0x200}
