"""Voice activity detection (VAD) and crosstalk detection, for one microphone per speaker.

`MultichannelVad` classifies 20 ms frames as they arrive. Some crosstalk passes it, as before it has
estimated a speaker's coupling. `is_crosstalk` and `ResidueDetector` reject that in whole phrases.
"""

from collections import deque
from collections.abc import Mapping
from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from streamer.audio.spectrum import HOP_SAMPLES, compute_mel_power
from streamer.core.types import CHUNK_SAMPLES, SAMPLE_RATE, Samples

FRAMES_PER_CHUNK = 5
FRAME_SAMPLES = CHUNK_SAMPLES // FRAMES_PER_CHUNK

_BAND_EDGES_HZ = np.array([100, 300, 500, 700, 950, 1250, 1600, 2000, 2500, 3100, 3900, 5000, 7000])
_BAND_EDGES = _BAND_EDGES_HZ * FRAME_SAMPLES // SAMPLE_RATE
_BAND_COUNT = len(_BAND_EDGES) - 1
_BINS = np.arange(FRAME_SAMPLES // 2 + 1).repeat(2)[:, None]
_BAND_MATRIX = ((_BAND_EDGES[:-1] <= _BINS) & (_BAND_EDGES[1:] > _BINS)).astype(np.float32)
"""Sums squared real and imaginary parts into bands."""
_WINDOW = np.sqrt(np.hanning(FRAME_SAMPLES)).astype(np.float32)
_REVERB_DECAY_PER_FRAME = 0.4
_LAGS = np.arange(1, FRAMES_PER_CHUNK + 1)[:, None] - np.arange(FRAMES_PER_CHUNK + 1)
_REVERB_MATRIX = np.tril(_REVERB_DECAY_PER_FRAME ** np.abs(_LAGS), 1).astype(np.float32)
"""Adds each frame's decaying power to later frames. Column 0 is for earlier chunks."""
_MIN_POWER = np.float32(1e-7)
"""About the band power of 16-bit quantization noise."""
_NOISE_WINDOW_CHUNKS, _COUPLING_WINDOW_CHUNKS = 50, 12
_NOISE_MARGIN, _CROSSTALK_MARGIN, _MIN_LOG_EXCESS = 6.0, 9.0, 2.0
_MIN_DOMINANT_SNR, _MIN_RELIABLE_SNR = 3.0, 30.0

_ENVELOPE_BAND_COUNT, _MIN_ENVELOPE_CORRELATION, _MIN_SOURCE_RMS_RATIO = 24, 0.65, 2.0

_LEVEL_HISTORY_SIZE, _OTHER_CHANNEL_WINDOW_FRAMES = 20, 15
_LOUD_FRAME_RANGE_DB, _OWN_SPEECH_RANGE_DB, _RESIDUE_BELOW_OTHER_DB = 10.0, 15.0, 25.0
_FAINT_BELOW_OWN_DB, _FAINT_BELOW_OTHER_DB, _FAINT_DBFS = 20.0, 15.0, -55.0


class MultichannelVad:
    """Detects each channel's own speaker: power above the noise and the predicted crosstalk.

    The coupling between channels is estimated online, so the gains and the room may be unknown.
    """

    def __init__(self, channel_count: int) -> None:
        self._chunk_count = 0
        self._noise_minima = np.full((2, channel_count, 1, _BAND_COUNT), np.inf, np.float32)
        self._recent_power = np.zeros(
            (channel_count, 1 + FRAMES_PER_CHUNK, _BAND_COUNT), np.float32
        )
        self._coupling = np.zeros((channel_count, channel_count), np.float32)
        """[microphone, speaker]: the fraction of the speaker's power at the microphone."""
        self._update_counts = [0] * channel_count

    def classify_frames(
        self, chunk: Samples, residual_echo: Mapping[int, Samples]
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the [channel, frame] masks of own speech and of crosstalk.

        `residual_echo` counts as crosstalk. It is power as [frame, bin], of an FFT of two frames.
        """
        spectrum = np.fft.rfft(chunk.reshape(-1, FRAME_SAMPLES) * _WINDOW).view(np.float32)
        power = (np.square(spectrum) @ _BAND_MATRIX).reshape(-1, FRAMES_PER_CHUNK, _BAND_COUNT)
        noise = self._track_noise(power)
        self._recent_power[:, 1:] = power
        reverberant = _REVERB_MATRIX @ self._recent_power
        self._recent_power[:, 0] = reverberant[:, -1]

        dominant_channel = self._update_coupling(power, reverberant, noise)
        crosstalk = (self._coupling @ reverberant.reshape(len(chunk), -1)).reshape(power.shape)
        if dominant_channel is not None:
            crosstalk[dominant_channel] = 0
        for channel, echo_power in residual_echo.items():
            crosstalk[channel] += np.add.reduceat(echo_power, 2 * _BAND_EDGES, 1)[:, :-1] / 4
        threshold = _NOISE_MARGIN * noise + _CROSSTALK_MARGIN * crosstalk
        log_excess = np.log(np.maximum(power / threshold, 1)).sum(-1)
        return log_excess > _MIN_LOG_EXCESS, crosstalk.sum(-1) > noise.sum(-1)

    def _track_noise(self, power: Samples) -> Samples:
        """Return each band's minimum chunk power over the last 5 to 10 s."""
        minima = self._noise_minima
        if self._chunk_count % _NOISE_WINDOW_CHUNKS == 0:
            minima[1], minima[0] = minima[0], np.inf
        self._chunk_count += 1
        np.minimum(minima[0], power.sum(1, keepdims=True) / FRAMES_PER_CHUNK, out=minima[0])
        return np.minimum(minima[0], minima[1]) + _MIN_POWER

    def _update_coupling(self, power: Samples, reverberant: Samples, noise: Samples) -> int | None:
        """Return the chunk's dominant channel, if any, and update that speaker's coupling."""
        level = reverberant.sum((1, 2))
        snr = level / (FRAMES_PER_CHUNK * noise.sum((1, 2)))
        # Level misleads when gains differ, and SNR when noise does. Their product seldom does.
        dominant = int(np.argmax(level * snr))
        if snr[dominant] < _MIN_DOMINANT_SNR:
            return None
        is_reliable = (
            snr[dominant] > _MIN_RELIABLE_SNR and power[dominant].sum() > 0.3 * level[dominant]
        )
        # If the input starts during speech, no chunk is reliable yet, so any estimate is used.
        if is_reliable or not self._update_counts[dominant]:
            source, coupling = reverberant[dominant], self._coupling[:, dominant]
            denoised = np.maximum(power - noise, power / 4) if is_reliable else power
            log_ratios = np.log((denoised + _MIN_POWER) / (source + _MIN_POWER))
            # Weighting by the source's power discounts overlapping speech.
            estimate = np.exp(log_ratios.reshape(len(power), -1) @ source.ravel() / level[dominant])
            count = min(self._update_counts[dominant] + int(is_reliable), _COUPLING_WINDOW_CHUNKS)
            if count > 1:
                # Overlap can only raise the estimate, so it rises slowly and falls fast.
                ratio = np.clip(estimate / (coupling + 1e-30), 0.03, 2.0)
                estimate = coupling * ratio ** (1 / count)
            coupling[:] = np.maximum(estimate, 1e-7)
            coupling[dominant], self._update_counts[dominant] = 0, count
        return dominant


def is_crosstalk(samples: Samples, source: Samples) -> bool:
    """Return whether `source`, another channel over the same time, has the same sound, louder."""
    return bool(
        len(samples) > HOP_SAMPLES
        and source.std() > _MIN_SOURCE_RMS_RATIO * samples.std()
        and (_compute_envelopes(samples) * _compute_envelopes(source)).sum()
        > _MIN_ENVELOPE_CORRELATION
    )


class ResidueDetector:
    """Detects other people's speech on one channel by its level.

    Noise suppression, echo cancellation and source separation leave a residue that is too distorted
    for `is_crosstalk`, and a person with no microphone has no channel to compare with. A recognizer
    that normalizes its input transcribes both. Nothing is rejected until another channel has been
    active: a single channel may be a room microphone, with near and distant speakers.
    """

    def __init__(self) -> None:
        self._speech_levels_db: deque[float] = deque(maxlen=_LEVEL_HISTORY_SIZE)
        self._has_other_channel = False

    def add_speech(self, samples: Samples) -> None:
        """Record the level of `samples`, in which words were recognized."""
        self._speech_levels_db.append(float(_compute_levels_db(samples).max()))

    def is_residue(self, samples: Samples, other: Samples) -> bool:
        """`other` is the loudest other channel over the same time, or zeros where none is open."""
        self._has_other_channel |= bool(other.any())
        if not self._has_other_channel:
            return False
        levels_db = _compute_levels_db(samples)
        peak_db = float(levels_db.max())
        padded = np.pad(_compute_levels_db(other), _OTHER_CHANNEL_WINDOW_FRAMES, "edge")
        other_levels_db = sliding_window_view(padded, 2 * _OTHER_CHANNEL_WINDOW_FRAMES + 1).max(1)
        is_loud = levels_db > peak_db - _LOUD_FRAME_RANGE_DB
        below_other_db = float(np.median(other_levels_db[is_loud])) - peak_db
        if self._speech_levels_db:
            below_own_db = median(self._speech_levels_db) - peak_db
            if below_own_db < _OWN_SPEECH_RANGE_DB:  # The channels' gains may differ by any amount.
                return False
            if below_own_db > _FAINT_BELOW_OWN_DB:
                return peak_db < _FAINT_DBFS or below_other_db > _FAINT_BELOW_OTHER_DB
        return below_other_db > _RESIDUE_BELOW_OTHER_DB


def _compute_levels_db(samples: Samples) -> Samples:
    """Return each frame's level in dBFS. The last frame is padded with zeros."""
    padded = np.pad(samples, (0, FRAME_SAMPLES - len(samples) % FRAME_SAMPLES))
    return 20 * np.log10(padded.reshape(-1, FRAME_SAMPLES).std(1) + np.float32(1e-9))


def _compute_envelopes(samples: Samples) -> Samples:
    """Return normalized mel band envelopes, which a room or a microphone changes little."""
    power = compute_mel_power(samples, _ENVELOPE_BAND_COUNT)[:, : len(samples) // HOP_SAMPLES]
    envelopes = power**0.25
    envelopes -= envelopes.mean(1, keepdims=True)
    return envelopes / (np.sqrt(np.square(envelopes).sum()) + 1e-20)
