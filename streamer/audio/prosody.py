"""Prosodic features of words (pitch and energy), gain control and pause detection.

Pitch is tracked by normalized autocorrelation (Boersma 1993), which is cheap enough for every word.
"""

import math
from bisect import bisect_left
from collections import deque
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from streamer.audio.vad import FRAME_SAMPLES
from streamer.core.types import NO_ACOUSTICS, SAMPLE_RATE, Acoustics, Samples
from streamer.decoder.prosody import RunningNormalizer

WINDOW_SAMPLES = 640
HOP_SAMPLES = 320
_DECIMATED_RATE = SAMPLE_RATE // 2
_FFT_SIZE = 512
_LAGS = np.arange(_DECIMATED_RATE // 500 - 1, _DECIMATED_RATE // 70 + 2)
_VOICING_THRESHOLD = 0.5
_SILENCE_THRESHOLD = 0.005
_OCTAVE_COST = 0.04
_WINDOW = np.hanning(WINDOW_SAMPLES // 2).astype(np.float32)


def _autocorrelate(frames: Samples) -> NDArray[np.floating]:
    spectrum = np.fft.rfft(frames, _FFT_SIZE)
    return np.fft.irfft(spectrum.real**2 + spectrum.imag**2)


_WINDOW_CORRELATION = (_autocorrelate(_WINDOW) / (_WINDOW @ _WINDOW))[_LAGS]
# Multiples of the period correlate equally well, so longer lags are penalized.
_LAG_COSTS = (_OCTAVE_COST * np.log2(_LAGS[1:-1])).astype(np.float32)


def track_pitch(samples: Samples) -> NDArray[np.float64]:
    """Return the pitch in Hz of each whole window, or NaN where it is unvoiced."""
    window_count = (len(samples) - WINDOW_SAMPLES) // HOP_SAMPLES + 1
    if window_count < 1:
        return np.empty(0)
    decimated = (
        samples[: (window_count + 1) * HOP_SAMPLES : 2]
        + samples[1 : (window_count + 1) * HOP_SAMPLES : 2]
    )
    hops = (decimated - decimated.sum() / len(decimated)).reshape(window_count + 1, -1)
    correlation = _autocorrelate(np.concatenate([hops[:-1], hops[1:]], 1) * _WINDOW)
    energy = correlation[:, 0] + 1e-12
    strength = correlation[:, _LAGS[0] : _LAGS[-1] + 1] / _WINDOW_CORRELATION / energy[:, None]
    left, peak, right = strength[:, :-2], strength[:, 1:-1], strength[:, 2:]
    best = (
        np.arange(window_count),
        (((peak > left) & (peak >= right)) * (peak + 1) - _LAG_COSTS).argmax(1),
    )
    left, peak, right = left[best], peak[best], right[best]
    is_voiced = (peak > _VOICING_THRESHOLD) & (peak > left) & (peak >= right)
    is_voiced &= energy > _SILENCE_THRESHOLD * energy.max()
    lag_offset = 0.5 * (left - right) / np.minimum(left - 2 * peak + right, -1e-9)
    return np.where(is_voiced, _DECIMATED_RATE / (_LAGS[1] + best[1] + lag_offset), np.nan)


_TARGET_RMS = 0.08
_MAX_GAIN = 1000
_DECAY_PER_CHUNK = 0.995
_PAUSE_LEVEL_RATIO = 0.07
"""Relative to the peak RMS. Breathing keeps the gate open but stays below this level."""
_MIN_PAUSE_S = 0.2
_WORD_TAIL_S = 0.04
_HISTORY_FRAMES = 500


class LevelTracker:
    """Tracks one speaker's signal level, for gain control and pause detection."""

    def __init__(self) -> None:
        self._peak_rms = 0.0
        self._speech_times_s: deque[float] = deque(maxlen=_HISTORY_FRAMES)
        self._audio_end_s = 0.0

    def accept_audio(self, first_sample: int, samples: Samples) -> None:
        powers = (np.square(samples.reshape(-1, FRAME_SAMPLES)).sum(1) / FRAME_SAMPLES).tolist()
        rms = math.sqrt(sum(powers) / len(powers))
        self._peak_rms = max(self._peak_rms * _DECAY_PER_CHUNK, rms, _TARGET_RMS / _MAX_GAIN)
        self._speech_times_s += (
            (first_sample + frame_index * FRAME_SAMPLES) / SAMPLE_RATE
            for frame_index, power in enumerate(powers)
            if power > (self._peak_rms * _PAUSE_LEVEL_RATIO) ** 2
        )
        self._audio_end_s = (first_sample + len(samples)) / SAMPLE_RATE

    @property
    def gain(self) -> float:
        """Gain that raises quiet speech to `_TARGET_RMS`; recognition degrades at low levels."""
        return max(_TARGET_RMS / self._peak_rms, 1.0)

    def get_pause_end(self, start_s: float) -> float:
        """Return the end so far of the pause that begins at `start_s`, or `start_s` if none."""
        index = bisect_left(self._speech_times_s, start_s + _WORD_TAIL_S)
        if index == 0 and len(self._speech_times_s) == _HISTORY_FRAMES:
            return start_s  # `start_s` precedes the retained history.
        end_s = (
            self._speech_times_s[index] if index < len(self._speech_times_s) else self._audio_end_s
        )
        return end_s if end_s - start_s > _MIN_PAUSE_S else start_s


_MIN_VOICED_FRAMES = 3
_OUTLIER_SEMITONES = 8.0


class ProsodyExtractor:
    """Computes pitch and energy features, standardized by one speaker's running statistics."""

    def __init__(self) -> None:
        self._pitch = RunningNormalizer(3.0)
        self._variance = RunningNormalizer(1.2, prior_mean=-0.5)
        self._slope = RunningNormalizer(2.0, prior_mean=0.0)
        self._energy = RunningNormalizer(6.0)

    def extract_features(self, samples: Samples) -> Acoustics:
        """Return the features of one word. Its pitch features are None if it is unvoiced."""
        if not len(samples):
            return NO_ACOUSTICS
        decibels = 10 * math.log10(float(samples @ samples) / len(samples) + 1e-12)
        energy = round(self._energy.standardize(decibels), 2)
        semitones = [12 * math.log2(hz) for hz in track_pitch(samples).tolist() if hz > 0]
        median = sorted(semitones)[len(semitones) // 2] if semitones else 0.0
        # Frames far from the word's median are octave errors.
        semitones = [value for value in semitones if abs(value - median) < _OUTLIER_SEMITONES]
        if len(semitones) < _MIN_VOICED_FRAMES:
            return Acoustics(energy=energy)
        mean, third_length = fmean(semitones), len(semitones) // 3
        variance = fmean([(value - mean) ** 2 for value in semitones])
        slope = fmean(semitones[-third_length:]) - fmean(semitones[:third_length])
        return Acoustics(
            round(self._pitch.standardize(mean), 2),
            round(self._variance.standardize(math.log(variance + 0.05)), 2),
            round(self._slope.standardize(slope), 2),
            energy,
        )
