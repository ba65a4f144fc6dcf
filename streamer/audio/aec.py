"""Acoustic echo cancellation between channels, as for a call played through loudspeakers.

`DelayEstimator` looks for a delayed copy of one channel (the far end) in another (the near end).
`KalmanEchoFilter` then estimates the echo path and subtracts the echo. A channel passes through
unchanged until an echo is confirmed in it, and again after that echo has ended.
"""

from collections import defaultdict, deque
from collections.abc import Collection
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from streamer.audio.vad import FRAME_SAMPLES, FRAMES_PER_CHUNK
from streamer.core.types import CHUNK_SAMPLES, SAMPLE_RATE, Samples

type Spectrum = NDArray[np.complexfloating]
type ChannelPair = tuple[int, int]
"""The indices of the near-end and far-end channels."""

_EPSILON = np.float32(1e-12)

# Delay estimation. All lengths and delays are in samples.
_SAMPLES_PER_MS = SAMPLE_RATE // 1000
_DELAY_FFT_SIZE = 768 * _SAMPLES_PER_MS
_NEAR_END_LENGTH = 200 * _SAMPLES_PER_MS
_MAX_NEGATIVE_DELAY = 20 * _SAMPLES_PER_MS
"""Negative delays are searched too, to cover the whole correlation peak of any crosstalk."""
_MAX_DELAY = _DELAY_FFT_SIZE - _NEAR_END_LENGTH - _MAX_NEGATIVE_DELAY - 16 * _SAMPLES_PER_MS
_DELAY_STEP = 2
"""The resolution of the search, as only frequencies below 4 kHz are used."""
_DELAY_BINS = slice(150 * _DELAY_FFT_SIZE // SAMPLE_RATE, _DELAY_FFT_SIZE // _DELAY_STEP // 2)
_MAX_CROSSTALK_DELAY = 16 * _SAMPLES_PER_MS
"""A shorter delay is crosstalk across a table, which the VAD handles."""
_CROSSTALK_TAIL, _MIN_PEAK_TO_CROSSTALK_RATIO = 80 * _SAMPLES_PER_MS, 2.5
_CROSS_SPECTRUM_DECAY = 0.93
_CANDIDATE_PEAK_SCORE, _MIN_PEAK_SCORE = 7.0, 13.0
"""In standard deviations of the correlation over all delays."""
_MEDIAN_CHI_SQUARE = 0.455
"""The median square of a normal variable. Unlike the mean, a long echo does not raise it."""
_NEAR_END_WINDOW = np.hanning(_NEAR_END_LENGTH).astype(np.float32)
_FAR_END_WINDOW = np.minimum(np.hanning(_DELAY_FFT_SIZE) * 200, 1).astype(np.float32)

# The Kalman filter.
_FFT_SIZE = 2 * FRAME_SAMPLES
_BIN_RADIANS = np.linspace(0, np.pi, FRAME_SAMPLES + 1, dtype=np.float32)
_PARTITION_COUNT = 12
"""The length of the impulse response, in frames."""
_PRE_PEAK_SAMPLES = 128
"""The length of the impulse response before its first peak."""
_DECAY_PRIOR = 0.6 ** np.arange(_PARTITION_COUNT, dtype=np.float32)
"""The expected power of each partition of a room's impulse response."""
_PROCESS_NOISE = 1e-3
_ERROR_SMOOTHING = 0.5
_DELAY_GAIN, _DRIFT_GAIN, _DELAY_REGULARIZATION = 0.7, 0.04, 2.0
_MAX_DRIFT = 1.0
"""In samples per frame: the fastest rate at which two devices' clocks are corrected."""
_UNMODELED_RATIO, _UNMODELED_DECAY = 0.015, 0.7
"""The echo power that no filter predicts: a longer tail, and loudspeaker distortion."""
_MISALIGNMENT_RATIO = 0.04 * np.square(_BIN_RADIANS)
"""The echo power that a small delay error leaves, which rises with frequency."""
_COUPLING_BINS = slice(8, 80)
_LEAKAGE_BAND_EDGES = np.array([0, 20, 40, 80, 160, len(_BIN_RADIANS)])
_LEAKAGE_HISTORY_CHUNKS = 10
_PEAK_DECAY, _MIN_ACTIVE_RATIO = 0.98, 0.01
_CORRELATION_DECAY, _MAX_MISMATCH = 0.9, 0.1

# The choice of channel pairs.
_ECHO_WINDOW_CHUNKS = 8
"""How much past far-end audio can still be echoing."""
_PRETRAINING_CHUNKS = 8
_NOISE_WINDOW_CHUNKS = 100
_MIN_POWER = 1e-10
_PAIRS_PER_CHUNK = 2
_MAX_SEARCHES_WHILE_INACTIVE = 30
_MAX_ECHO_GAIN = 4.0
_CONFIRMATION_POWER_RATIO = 0.4
_UNCONFIRMED_TIMEOUT_CHUNKS, _CONFIRMED_TIMEOUT_CHUNKS = 20, 150


class DelayEstimator:
    """Generalized cross-correlation with the phase transform (GCC-PHAT), averaged over calls."""

    def __init__(self) -> None:
        self._cross_spectrum = np.zeros(_DELAY_BINS.stop, np.complex64)

    def estimate_delay(self, near_end: Samples, far_end: Samples) -> tuple[int, float]:
        """Add the end of both signals. Return the best delay in samples, and its peak score."""
        window = near_end[-_NEAR_END_LENGTH - _MAX_NEGATIVE_DELAY : -_MAX_NEGATIVE_DELAY]
        near_spectrum = np.fft.rfft(window * _NEAR_END_WINDOW, _DELAY_FFT_SIZE)[_DELAY_BINS]
        far_spectrum = np.fft.rfft(far_end[-_DELAY_FFT_SIZE:] * _FAR_END_WINDOW)[_DELAY_BINS]
        product = near_spectrum * far_spectrum.conj()
        self._cross_spectrum *= _CROSS_SPECTRUM_DECAY
        self._cross_spectrum[_DELAY_BINS] += product / (np.abs(product) + _EPSILON)
        correlation = np.fft.irfft(self._cross_spectrum, _DELAY_FFT_SIZE // _DELAY_STEP)
        # After the roll, index 0 is a delay of -_MAX_NEGATIVE_DELAY.
        correlation = np.roll(correlation, -_NEAR_END_LENGTH // _DELAY_STEP)
        power = np.square(correlation[: (_MAX_NEGATIVE_DELAY + _MAX_DELAY) // _DELAY_STEP])
        crosstalk, echo = np.split(
            power, [(_MAX_NEGATIVE_DELAY + _MAX_CROSSTALK_DELAY) // _DELAY_STEP]
        )
        peak = float(echo.max())
        delay = _MAX_CROSSTALK_DELAY + _DELAY_STEP * int(np.argmax(echo > peak / 2))
        margin = _MIN_PEAK_TO_CROSSTALK_RATIO**2 if delay < _CROSSTALK_TAIL else 1
        if peak <= crosstalk.max() * margin:
            return delay, 0.0
        return delay, float(np.sqrt(_MEDIAN_CHI_SQUARE * peak / (np.median(power) + 1e-30)))


class KalmanEchoFilter:
    """A partitioned-block frequency-domain Kalman filter for one echo path.

    It needs no double-talk detector, and its state covariance estimates the residual echo.
    `delay` is in samples, and `max_gain` bounds the ratio of echo power to far-end power.
    """

    def __init__(self, delay: int, max_gain: float, is_confirmed: bool) -> None:
        self.is_confirmed = is_confirmed
        """Whether it has predicted an echo. Two clicks suffice for a correlation peak."""
        self.ineffective_chunks = 0
        """Chunks of far-end speech since it last reduced the near end's power."""
        self._delay, self._drift, self._max_gain = float(delay - _PRE_PEAK_SAMPLES), 0.0, max_gain
        self._far_spectra = np.zeros((_PARTITION_COUNT, len(_BIN_RADIANS)), np.complex64)
        self._response = np.zeros_like(self._far_spectra)
        self._state_covariance = np.outer(max_gain * _DECAY_PRIOR, np.ones_like(_BIN_RADIANS))
        self._leakages = np.zeros((_LEAKAGE_HISTORY_CHUNKS, len(_LEAKAGE_BAND_EDGES) - 1))
        self._peak_far_power = np.zeros(len(_LEAKAGE_BAND_EDGES) - 1)
        self._error_power = np.zeros_like(_BIN_RADIANS)
        self._echo_tail_power = np.zeros_like(_BIN_RADIANS)
        self._correlations = np.zeros((2, 2))
        """The correlation matrix of the estimated echo and the error signal."""

    def matches_echo(self, delay: int) -> bool:
        """Return whether the echo still has the modeled delay, gain and path."""
        (echo_power, correlation), (_, error_power) = self._correlations
        return abs(delay - _PRE_PEAK_SAMPLES - self._delay) < _PRE_PEAK_SAMPLES and bool(
            correlation**2 <= _MAX_MISMATCH * echo_power * error_power
            or error_power < _MAX_MISMATCH * echo_power
        )

    def cancel_echo(self, near_end: Samples, far_end: Samples) -> tuple[Samples, Samples]:
        """Return the chunk `near_end` without echo, and the residual echo power as [frame, bin].

        `far_end` ends at the same time as `near_end`.
        """
        frames = near_end.reshape(FRAMES_PER_CHUNK, FRAME_SAMPLES)
        ends = range(len(far_end) - CHUNK_SAMPLES + FRAME_SAMPLES, len(far_end) + 1, FRAME_SAMPLES)
        results = map(self._process_frame, frames, (far_end[:end] for end in ends), strict=True)
        output, error_power, residual_power, far_power = map(np.stack, zip(*results, strict=True))
        output = output.ravel()
        if output @ output < _CONFIRMATION_POWER_RATIO * (near_end @ near_end):
            self.is_confirmed, self.ineffective_chunks = True, 0
        leakage = self._estimate_leakage(error_power, far_power)
        return output, np.maximum(residual_power, far_power * leakage)

    def _estimate_leakage(self, error_power: Samples, far_power: Samples) -> Samples:
        """Return each bin's measured ratio of error to far-end power, in case the filter diverges.

        It is the recent minimum, as near-end speech can only raise the ratio.
        """
        powers = np.stack([error_power, far_power]).sum(1)
        error_bands, far_bands = np.add.reduceat(powers, _LEAKAGE_BAND_EDGES[:-1], 1)
        self._peak_far_power = np.maximum(_PEAK_DECAY * self._peak_far_power, far_bands)
        leakage = np.minimum(error_bands / (far_bands + _EPSILON), self._max_gain)
        is_active = far_bands > _MIN_ACTIVE_RATIO * self._peak_far_power
        self._leakages[:, is_active] = np.vstack([self._leakages[1:], leakage])[:, is_active]
        return np.repeat(self._leakages.min(0), np.diff(_LEAKAGE_BAND_EDGES))

    def _process_frame(self, near_end: Samples, far_end: Samples) -> tuple[Samples, ...]:
        """Return the output, and the power spectra of the error, residual echo and far end."""
        self._push_far_end(far_end)
        prediction = (self._response * self._far_spectra).sum(0)
        echo = np.fft.irfft(prediction)[FRAME_SAMPLES:].astype(np.float32)
        error = near_end - echo
        signals = np.stack([echo, error])
        self._correlations = _CORRELATION_DECAY * self._correlations + signals @ signals.T
        echo_spectrum, error_spectrum = (
            np.fft.rfft(np.concatenate([np.zeros_like(signal), signal])) for signal in signals
        )
        error_power = np.square(np.abs(error_spectrum))
        partition_power = np.square(np.abs(self._far_spectra))
        prediction_variance = (self._state_covariance * partition_power).sum(0)
        self._echo_tail_power *= _UNMODELED_DECAY
        self._echo_tail_power += np.square(np.abs(echo_spectrum))
        if near_end.any():  # A lost or muted microphone carries no information on the echo path.
            self._error_power += (1 - _ERROR_SMOOTHING) * (error_power - self._error_power)
            precision = 1 / (prediction_variance + 2 * self._error_power + _EPSILON)
            self._update_state(error_spectrum, self._state_covariance * precision, partition_power)
            self._track_drift(error_spectrum, echo_spectrum, precision)
        far_power = _DECAY_PRIOR @ partition_power
        coupling = np.square(np.abs(self._response[:, _COUPLING_BINS])).sum(0).mean()
        residual_power = (
            prediction_variance / 2
            + _UNMODELED_RATIO * self._echo_tail_power
            + _MISALIGNMENT_RATIO * coupling * far_power
        )
        # An estimate that adds power is stale, as after headphones have been plugged in.
        output = error if error @ error <= 2 * (near_end @ near_end) else near_end
        return output, error_power, residual_power, far_power

    def _push_far_end(self, far_end: Samples) -> None:
        """Add the newest far-end spectrum. A phase shift applies the fraction of the delay."""
        self._delay = min(max(self._delay + self._drift, 0), len(far_end) - _FFT_SIZE)
        integer_delay = round(self._delay)
        spectrum = np.fft.rfft(far_end[len(far_end) - integer_delay - _FFT_SIZE :][:_FFT_SIZE])
        self._far_spectra[1:] = self._far_spectra[:-1]
        self._far_spectra[0] = spectrum * np.exp(1j * (integer_delay - self._delay) * _BIN_RADIANS)

    def _update_state(self, error: Spectrum, step_size: Samples, partition_power: Samples) -> None:
        gradient = np.fft.irfft(step_size * self._far_spectra.conj() * error)
        self._response += np.fft.rfft(gradient[:, :FRAME_SAMPLES], _FFT_SIZE)
        self._state_covariance *= 1 - _PROCESS_NOISE - step_size * partition_power / 2
        self._state_covariance += _PROCESS_NOISE * np.square(np.abs(self._response))

    def _track_drift(self, error: Spectrum, echo: Spectrum, precision: Samples) -> None:
        """Correct the delay. A delay error leaves the echo's time derivative in `error`."""
        derivative = -1j * _BIN_RADIANS * echo
        weight = float(precision @ np.square(np.abs(derivative))) + _DELAY_REGULARIZATION
        delay_error = float(precision @ (error * derivative.conj()).real) / weight
        self._delay += _DELAY_GAIN * delay_error
        self._drift = min(max(self._drift + _DRIFT_GAIN * delay_error, -_MAX_DRIFT), _MAX_DRIFT)


class EchoCanceller:
    """Detects and cancels the echo of any channel in any other."""

    def __init__(self, channel_count: int) -> None:
        length = _PRETRAINING_CHUNKS + _ECHO_WINDOW_CHUNKS
        silence = [np.zeros((channel_count, CHUNK_SAMPLES), np.float32)] * length
        self._inputs, self._outputs = deque(silence, length), deque(silence, length)
        self._powers: deque[Samples] = deque(maxlen=_NOISE_WINDOW_CHUNKS)
        self._chunk_count = 0
        self._last_active = np.full(channel_count, -_ECHO_WINDOW_CHUNKS)
        self._search_counts, self._last_searched = np.zeros((2, channel_count, channel_count), int)
        self._is_candidate = np.zeros((channel_count, channel_count), bool)
        self._estimators: dict[ChannelPair, DelayEstimator] = defaultdict(DelayEstimator)
        self._filters: dict[ChannelPair, KalmanEchoFilter] = {}

    def process_chunk(
        self, chunk: Samples, active_channels: Collection[int]
    ) -> tuple[Samples, dict[int, Samples]]:
        """Return `chunk` without echo, and the residual echo power of each channel that had one.

        `chunk` is [channel, sample]. `active_channels` had speech in the previous chunk.
        """
        if len(chunk) == 1:
            return chunk, {}
        self._chunk_count += 1
        self._last_active[list(active_channels)] = self._chunk_count
        self._inputs.append(chunk)
        self._outputs.append(output := chunk.copy())
        self._powers.append(np.einsum("cs,cs->c", chunk, chunk) / CHUNK_SAMPLES)
        for pair in self._select_candidate_pairs():
            self._search_for_echo(pair)
        residuals: dict[int, Samples] = {}
        for (near, far), echo_filter in list(self._filters.items()):
            echo_filter.ineffective_chunks += far in active_channels
            samples, residual = echo_filter.cancel_echo(output[near], self._get_recent_output(far))
            if echo_filter.is_confirmed:
                output[near], residuals[near] = samples, residual + residuals.get(near, 0)
            if echo_filter.ineffective_chunks > (
                _CONFIRMED_TIMEOUT_CHUNKS
                if echo_filter.is_confirmed
                else _UNCONFIRMED_TIMEOUT_CHUNKS
            ):
                del self._filters[near, far]
        return output, residuals

    def _get_recent_output(self, channel: int) -> Samples:
        chunks = islice(self._outputs, _PRETRAINING_CHUNKS, None)
        return np.concatenate([chunk[channel] for chunk in chunks])

    def _select_candidate_pairs(self) -> list[ChannelPair]:
        """Select pairs round-robin, so that the cost does not grow with the channel count."""
        inactive_chunks = self._chunk_count - self._last_active
        is_active = (inactive_chunks == 0)[:, None]
        is_due = is_active | (self._search_counts < _MAX_SEARCHES_WHILE_INACTIVE)
        is_due &= (inactive_chunks < _ECHO_WINDOW_CHUNKS) & ~(self._powers[-1] < _MIN_POWER)[
            :, None
        ]
        np.fill_diagonal(is_due, False)
        near, far = np.nonzero(is_due)
        keys = self._last_searched[is_due], ~is_active[near, 0], ~self._is_candidate[is_due]
        return [(int(near[i]), int(far[i])) for i in np.lexsort(keys)[:_PAIRS_PER_CHUNK]]

    def _search_for_echo(self, pair: ChannelPair) -> None:
        """Create a filter for `pair` if it has an echo that no filter models."""
        near_end, far_end = map(self._get_recent_output, pair)
        delay, score = self._estimators[pair].estimate_delay(near_end, far_end)
        self._search_counts[pair] += 1
        self._last_searched[pair] = self._chunk_count
        self._is_candidate[pair] = score > _CANDIDATE_PEAK_SCORE
        if not score > _MIN_PEAK_SCORE:
            return
        del self._estimators[pair]
        if (current := self._filters.get(pair)) and current.matches_echo(delay):
            return
        echo, source = (signal[-3 * CHUNK_SAMPLES :] for signal in (near_end, far_end[:-delay]))
        gain = float(echo @ echo) / (float(source @ source) + _MIN_POWER)
        near_noise, far_noise = np.min(self._powers, 0)[[*pair]] + _MIN_POWER
        # Speech on a delayed track follows its own crosstalk, but has a higher level and SNR.
        if gain <= _MAX_ECHO_GAIN * max(1, near_noise / far_noise):
            is_confirmed = bool(current and current.is_confirmed)
            self._filters[pair] = KalmanEchoFilter(delay, gain, is_confirmed)
            self._pretrain_filter(*pair)

    def _pretrain_filter(self, near: int, far: int) -> None:
        far_end = np.concatenate([chunk[far] for chunk in self._outputs])
        for age in range(_PRETRAINING_CHUNKS, 0, -1):
            near_end = self._inputs[-1 - age][near]
            self._filters[near, far].cancel_echo(near_end, far_end[: -age * CHUNK_SAMPLES])
