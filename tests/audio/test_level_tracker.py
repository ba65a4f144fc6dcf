"""Pause detection by `LevelTracker`."""

import numpy as np
import pytest

from streamer.audio.prosody import LevelTracker


@pytest.mark.parametrize("gain", [1, 0.01])
def test_breath_is_a_pause_and_stop_closure_is_not(gain):
    phase = 2 * np.pi * 120 * np.arange(1, 6401) / 16_000
    word = 0.1 * sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6))
    breath = np.random.default_rng(0).normal(0, 0.002, 4800)
    samples = np.concatenate([word, np.zeros(1600), word, breath, word, breath]) * gain
    tracker = LevelTracker()
    for start in range(0, len(samples), 1600):
        tracker.accept_audio(start, samples[start : start + 1600].astype(np.float32))
    assert [tracker.get_pause_end(at) for at in (0.2, 0.4, 0.9, 1.6)] == [0.2, 0.4, 1.2, 1.9]
