"""Mel spectrograms as Whisper defines them, at 100 frames per second.

kaldi-native-fbank's `OnlineWhisperFbank` is up to twice as slow on short phrases. It also rounds
differently, which changes some words under int8 inference.
"""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streamer.core.types import SAMPLE_RATE, Samples

HOP_SAMPLES = 160
FRAME_S = HOP_SAMPLES / SAMPLE_RATE
_FFT_SIZE = 400
_WINDOW = np.hanning(_FFT_SIZE + 1)[:-1].astype(np.float32)
_DYNAMIC_RANGE_BELS = 8.0


@cache
def _build_filter_bank(band_count: int) -> Samples:
    """Return equal-area triangles on Slaney's mel scale, which is linear up to 1 kHz (15 mel)."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / log_step, band_count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))[:, None]
    low, center, high = edges[:-2], edges[1:-1], edges[2:]
    hz = np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE)
    triangles = np.minimum((hz - low) / (center - low), (high - hz) / (high - center)).clip(0)
    return (triangles * 2 / (high - low)).astype(np.float32)


def compute_mel_power(samples: Samples, band_count: int) -> Samples:
    """Return [band, frame], up to the last frame that contains a sample."""
    padded = np.pad(samples, (_FFT_SIZE // 2, _FFT_SIZE))
    frames = sliding_window_view(padded, _FFT_SIZE)[::HOP_SAMPLES]
    power = np.square(np.abs(np.fft.rfft(frames * _WINDOW)))
    # A BLAS product would wake its thread pool, which then spins.
    return np.einsum("bh,fh->bf", _build_filter_bank(band_count), power)


def compute_log_mel(samples: Samples, band_count: int, frame_count: int) -> Samples:
    """Return Whisper's input as [band, frame], padded with silence to `frame_count` frames."""
    power = compute_mel_power(samples, band_count)
    bels = np.log10(np.maximum(np.pad(power, ((0, 0), (0, frame_count - power.shape[1]))), 1e-10))
    return np.ascontiguousarray(np.maximum(bels, bels.max() - _DYNAMIC_RANGE_BELS) + 4) / 4
