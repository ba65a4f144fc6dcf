"""Pitch and energy of words."""

import numpy as np

from streamer.audio.prosody import ProsodyExtractor


def synthesize_glide(start_hz, end_hz):
    phase = 2 * np.pi * np.cumsum(np.geomspace(start_hz, end_hz, 6400)) / 16_000
    return sum(np.sin(n * phase) / n for n in range(1, 6)).astype(np.float32) * 0.1


def test_features_are_speaker_normalized_and_unvoiced_pitch_is_none():
    for base in (100, 220):
        extractor = ProsodyExtractor()
        for _ in range(20):
            extractor.extract_features(synthesize_glide(base, base))
        rising, falling = (
            extractor.extract_features(synthesize_glide(base, 1.5 * base)),
            extractor.extract_features(synthesize_glide(base, 0.75 * base) / 4),
        )
        assert rising.f0_slope > 1 > -1 > falling.f0_slope
        assert rising.f0_mean > 0 > falling.f0_mean
        assert falling.energy < -1
    hiss = extractor.extract_features(
        np.random.default_rng(0).normal(0, 0.1, 4000).astype(np.float32)
    )
    assert (hiss.f0_mean, hiss.f0_slope) == (None, None)
    assert hiss.energy is not None
