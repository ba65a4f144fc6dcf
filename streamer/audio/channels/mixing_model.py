"""Models a signal as a sum of delayed and scaled other signals, and tests the fit by window."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from streamer.core.types import CHUNK_SAMPLES, SAMPLE_RATE, Samples

_FRAME_SAMPLES = 512
_MARGIN_FRAMES = 32
_MAX_LAG_SAMPLES = _MARGIN_FRAMES * _FRAME_SAMPLES
"""About one second. Each window is padded with this much context on both sides."""
_WINDOW_SAMPLES = 256 * _FRAME_SAMPLES
_PADDED_WINDOW_SAMPLES = _WINDOW_SAMPLES + 2 * _MAX_LAG_SAMPLES

# The telephone band, which every codec preserves.
_BAND_EDGES = (
    np.array([250, 500, 750, 1000, 1300, 1650, 2050, 2600, 3300]) * _FRAME_SAMPLES // SAMPLE_RATE
)
_HANN_WINDOW = np.hanning(_FRAME_SAMPLES).astype(np.float32)
_HANN_WINDOW *= np.sqrt(2 / _FRAME_SAMPLES) / np.linalg.norm(
    _HANN_WINDOW
)  # Band powers then sum to the power per sample.
_MIN_BAND_POWER = 2e-11
"""About the band power of 16-bit dither."""
_MIN_SNR = 6
_MIN_SOUND_FRAMES = 3


def _compute_spectra(samples: Samples) -> NDArray[np.complex64]:
    """Return [frame, bin] spectra, limited to `_BAND_EDGES`."""
    spectra = np.fft.rfft(samples.reshape(-1, _FRAME_SAMPLES) * _HANN_WINDOW)
    return spectra[:, _BAND_EDGES[0] : _BAND_EDGES[-1]].astype(np.complex64, copy=False)


def _compute_band_powers(spectra: NDArray[np.complex64]) -> Samples:
    """Return [frame, band] powers."""
    bands: Samples = _sum_bands(np.square(spectra.real) + np.square(spectra.imag))
    return bands


def _sum_bands(bins: NDArray[Any]) -> NDArray[Any]:
    return np.add.reduceat(bins, _BAND_EDGES[:-1] - _BAND_EDGES[0], -1)


def _expand_bands(bands: NDArray[Any]) -> NDArray[Any]:
    return bands.repeat(np.diff(_BAND_EDGES), -1)


def _apply_min_filter(values: Samples) -> Samples:
    """Return the running minimum over the length of the shortest word, which removes clicks."""
    return sliding_window_view(values, _MIN_SOUND_FRAMES, 0).min(-1)


def _estimate_noise(bands: Samples) -> Samples:
    return np.sort(bands, 0)[len(bands) // 5] + np.float32(_MIN_BAND_POWER)


def _estimate_stationary_noise(bands: Samples) -> Samples:
    """Ignore digital silence, so that hiss that starts or stops is still classed as noise."""
    nonsilent = bands[bands.sum(1) > len(bands.T) * _MIN_BAND_POWER]
    return _estimate_noise(nonsilent if len(nonsilent) >= _MARGIN_FRAMES else bands)


class AnalysisWindow:
    """About 8 s of all signals. Of a row that has only noise, only the noise level is stored."""

    def __init__(self, samples: Samples, remaining_frames: Sequence[float]) -> None:
        self.remaining_frames = remaining_frames
        """Frames from the start of the window to the end of each signal."""
        self.noise: list[Samples] = []
        self.signals: dict[int, Samples] = {}
        self.active_rows: set[int] = set()
        """Rows that exceed their noise in the window itself, not only in its padding."""
        self._peaks: dict[int, float] = {}
        for row, signal in enumerate(samples):
            bands = _compute_band_powers(_compute_spectra(signal))
            noise = _estimate_stationary_noise(bands)
            is_above_noise = _apply_min_filter(bands) > _MIN_SNR * noise
            if is_above_noise[_MARGIN_FRAMES : -_MARGIN_FRAMES + _MIN_SOUND_FRAMES - 1].any():
                self.active_rows.add(row)
            if is_above_noise.any():
                # Between digital silences, the stationary estimate measures soft speech.
                valid_frames = _MARGIN_FRAMES + int(np.clip(remaining_frames[row], 0, len(bands)))
                noise = _estimate_noise(bands[:valid_frames])
                self.signals[row] = signal - signal.mean()
                self._peaks[row] = float(_apply_min_filter(bands.sum(1)).max())
            self.noise.append(noise)

    def get_peak_power(self, row: int) -> float:
        return self._peaks.get(row, 0.0)

    def get_samples(self, row: int, lag: int = 0) -> Samples:
        """Return the unpadded samples of `row`, delayed by `lag` samples."""
        if row not in self.signals:
            return np.zeros(_WINDOW_SAMPLES, np.float32)
        return self.signals[row][_MAX_LAG_SAMPLES - lag :][:_WINDOW_SAMPLES]


def iter_windows(
    chunks: Iterable[Samples], durations_s: Sequence[float]
) -> Iterator[AnalysisWindow]:
    """Regroup [row, sample] `chunks` into windows. `durations_s` has each row's duration."""
    chunks = iter(chunks)
    if (first := next(chunks, None)) is None:
        return
    buffer = np.pad(first, ((0, 0), (_MAX_LAG_SAMPLES, 0)))
    remaining_frames = [duration_s * SAMPLE_RATE / _FRAME_SAMPLES for duration_s in durations_s]
    while buffer.shape[1] > _MAX_LAG_SAMPLES:
        buffer = np.hstack(
            [
                buffer,
                *islice(chunks, (_PADDED_WINDOW_SAMPLES - buffer.shape[1]) // CHUNK_SAMPLES + 1),
            ]
        )
        padded = np.pad(
            buffer[:, :_PADDED_WINDOW_SAMPLES],
            ((0, 0), (0, max(0, _PADDED_WINDOW_SAMPLES - buffer.shape[1]))),
        )
        yield AnalysisWindow(padded, remaining_frames)
        buffer, remaining_frames = (
            buffer[:, _WINDOW_SAMPLES:],
            [count - _WINDOW_SAMPLES / _FRAME_SAMPLES for count in remaining_frames],
        )


_LEVEL_TOLERANCE = 5.0
"""7 dB, for codecs and limiters. Between two microphones, a speaker change exceeds it."""
_CODEC_NOISE_RATIO = 10 ** (-18 / 10)
"""Fraction of a frame's power that a codec may add to any band."""
_MIN_SPEECH_RATIO = 10 ** (-35 / 10)
"""Relative to the signal's peak power. Anything weaker is not speech."""
_MIN_CORRELATION = 0.8
"""A copy preserves the waveform; an acoustic path through a room does not."""
_EXACT_CORRELATION = 0.999
_MAX_EXACT_RESIDUAL = 0.03
_CLIPPING_LEVEL = 0.95
_LOOSE_FRAMES, _LOOSE_LEVEL_TOLERANCE = 10, 100
_RIDGE = 1e-4


class Component(NamedTuple):
    row: int
    lag: int
    gain: float


@dataclass(frozen=True)
class MixingModel:
    """Predicts a signal as the sum of `components`; with none, it predicts an empty signal."""

    components: Sequence[Component] = ()
    peak_power: float = 0.0
    band_gains: Samples = field(default_factory=lambda: np.ones(1, np.float32))
    """Power gain of each band."""
    is_mix: bool = False
    """The components are not all copies of one another."""
    is_exact: bool = False
    """The waveform is sample-exact, without lossy coding."""

    def uses_only(self, rows: Set[int]) -> bool:
        return all(component.row in rows for component in self.components)

    def fits_window(self, row: int, window: AnalysisWindow) -> bool:
        if not self.components:
            return row not in window.active_rows
        signal = window.get_samples(row)
        observed, expected = (
            _compute_spectra(signal),
            _compute_spectra(_mix_components(self.components, window)),
        )
        observed_bands, expected_bands = (
            _compute_band_powers(observed),
            self.band_gains * _compute_band_powers(expected),
        )
        noise = self.band_gains * sum(
            component.gain**2 * window.noise[component.row] for component in self.components
        )
        floor = 2 * _MIN_SNR * (noise + window.noise[row]) + _MIN_SPEECH_RATIO * self.peak_power
        if self.is_exact:
            # An exact model exposes even a word that louder speech masks.
            residual = 1 - np.square(_correlate_frames(observed, expected))
            residual[abs(signal).reshape(len(observed), -1).max(1) > _CLIPPING_LEVEL] = 0
            excess = (residual - _MAX_EXACT_RESIDUAL) * observed_bands.sum(1)
            if (_apply_min_filter(excess) > floor.sum()).any():
                return False
        # A copy may end before its source.
        is_valid_frame = np.arange(len(observed))[:, None] < window.remaining_frames[row]
        return not (
            _has_excess_power(observed_bands, expected_bands, floor)
            or _has_excess_power(expected_bands * is_valid_frame, observed_bands, floor)
        )


@dataclass(frozen=True)
class _LooseMixingModel(MixingModel):
    """Requires only that some component is active near each time that the signal is."""

    def fits_window(self, row: int, window: AnalysisWindow) -> bool:
        observed = _compute_band_powers(_compute_spectra(window.get_samples(row)))
        expected = np.zeros(len(observed), np.float32)
        for component in self.components:
            expected += _compute_band_powers(
                _compute_spectra(window.get_samples(component.row, component.lag))
            ).sum(1)
        floor = 2 * _MIN_SNR * window.noise[row].sum() + _MIN_SPEECH_RATIO * self.peak_power
        nearby = _apply_max_filter(expected, _LOOSE_FRAMES)
        return not (
            _apply_min_filter(observed.sum(1) - _LOOSE_LEVEL_TOLERANCE * nearby) > floor
        ).any()


def fit_mixing_model(
    row: int, others: Sequence[int], evidence: Sequence[AnalysisWindow], is_loose: bool = False
) -> MixingModel | None:
    """Return a model of `row` from `others` that fits every window of `evidence`, or None."""
    active_windows = [window for window in evidence if row in window.active_rows]
    if not active_windows:
        return MixingModel()
    peak_power = max(window.get_peak_power(row) for window in active_windows)
    alignments = [
        component for other in others if (component := _align_signals(row, other, active_windows))
    ]

    def iter_models() -> Iterator[MixingModel | None]:
        yield _fit_gains(row, alignments, active_windows, peak_power)
        # Crosstalk can give a quiet component a false lag, but a mix usually has a single lag.
        _, lag, gain = max(alignments, key=lambda component: abs(component.gain))
        if any(component.lag != lag for component in alignments):
            common_lag_alignments = [
                component if component.lag == lag else Component(component.row, lag, gain)
                for component in alignments
            ]
            yield _fit_gains(row, common_lag_alignments, active_windows, peak_power)
        if is_loose:
            yield _LooseMixingModel(alignments, peak_power, is_mix=alignments[1:] != [])

    for model in iter_models() if alignments else ():
        if model and all(model.fits_window(row, window) for window in evidence):
            return model
    return None


def is_exact_mix(row: int, others: Sequence[int], window: AnalysisWindow) -> bool:
    """Return whether most of `row` in `window` is a sample-exact sum of `others`."""
    alignments = [
        component for other in others if (component := _align_signals(row, other, [window]))
    ]
    model = (
        _fit_gains(row, alignments, [window], window.get_peak_power(row)) if alignments else None
    )
    return bool(model and model.is_exact)


def _align_signals(row: int, other: int, evidence: Sequence[AnalysisWindow]) -> Component | None:
    """Estimate the lag from `other` to `row` by GCC-PHAT. `gain` is the peak correlation."""
    shared = [window.signals for window in evidence if other in window.signals]
    if not shared:
        return None
    cross_spectrum = np.sum([np.fft.rfft(s[row]) * np.fft.rfft(s[other]).conj() for s in shared], 0)
    cross_spectrum /= abs(cross_spectrum) + 1e-30
    cross_spectrum[len(cross_spectrum) * 2 // 5 :] = (
        0  # Codecs preserve phase only at low frequencies.
    )
    correlation = np.roll(np.fft.irfft(cross_spectrum), _MAX_LAG_SAMPLES)[
        : 2 * _MAX_LAG_SAMPLES + 1
    ]
    best = int(abs(correlation).argmax())
    return Component(other, best - _MAX_LAG_SAMPLES, float(correlation[best]))


def _fit_gains(
    row: int, alignments: Sequence[Component], evidence: Sequence[AnalysisWindow], peak_power: float
) -> MixingModel | None:
    def compute_mix_spectra(components: Sequence[Component]) -> NDArray[np.complex64]:
        return np.vstack(
            [_compute_spectra(_mix_components(components, window)) for window in evidence]
        )

    observed, source_spectra = (
        compute_mix_spectra([Component(row, 0, 1)]),
        [compute_mix_spectra([alignment]) for alignment in alignments],
    )
    flat = np.array([signal.ravel() for signal in (observed, *source_spectra)]).view(np.float32)
    products = (flat @ flat.T).astype(np.float64)
    gains = _solve_nonnegative(products[1:, 1:], products[0, 1:])
    used = [
        index
        for index, gain in enumerate(gains)
        if gain**2 * _apply_min_filter(_compute_band_powers(source_spectra[index]).sum(1)).max()
        > _MIN_SPEECH_RATIO * peak_power / _LEVEL_TOLERANCE
    ]
    if not used:
        return None
    expected = np.sum([np.float32(gains[index]) * source_spectra[index] for index in used], 0)
    observed_bands, expected_bands = _compute_band_powers(observed), _compute_band_powers(expected)
    powers = observed_bands.sum(1)
    is_loud = powers >= min(peak_power / 100, powers.max())
    observed, expected = observed[is_loud], expected[is_loud]
    is_exact = bool(np.median(_correlate_frames(observed, expected)) > _EXACT_CORRELATION)
    # A filter shifts the phase of each band separately.
    phase_shift = _sum_bands((observed * expected.conj()).sum(0))
    correlation = np.median(
        _correlate_frames(
            observed, expected * _expand_bands(phase_shift / (abs(phase_shift) + 1e-30))
        )
    )
    if correlation < _MIN_CORRELATION:
        return None
    band_gains = np.median(observed_bands[is_loud] / (expected_bands[is_loud] + 1e-20), 0)
    components = [alignments[i]._replace(gain=alignments[i].gain * float(gains[i])) for i in used]
    gram = products[1:, 1:][np.ix_(used, used)]
    norms = np.sqrt(gram.diagonal())
    is_mix = bool((gram < _MIN_CORRELATION * np.outer(norms, norms)).any())
    return MixingModel(components, peak_power, band_gains, is_mix, is_exact)


def _correlate_frames(first: NDArray[np.complex64], other: NDArray[np.complex64]) -> Samples:
    """Return the normalized correlation of each pair of frames."""
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(other, axis=1)
    return (first * other.conj()).real.sum(1) / (norms + 1e-30)


def _solve_nonnegative(
    gram: NDArray[np.float64], projections: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Solve non-negative least squares; negative gains would model a speaker as a mix."""
    gains, used = np.zeros(len(gram)), list(np.flatnonzero(gram.diagonal()))
    while used:
        submatrix = gram[np.ix_(used, used)]
        solution = np.linalg.solve(
            submatrix + _RIDGE * np.diag(submatrix.diagonal()), projections[used]
        )
        if solution.min() >= 0:
            gains[used] = solution
            break
        del used[int((solution * np.sqrt(submatrix.diagonal())).argmin())]
    return gains


def _mix_components(components: Sequence[Component], window: AnalysisWindow) -> Samples:
    total = np.zeros(_WINDOW_SAMPLES, np.float32)
    for row, lag, gain in components:
        total += gain * window.get_samples(row, lag)
    return total


def _apply_max_filter(powers: Samples, radius_frames: int) -> Samples:
    padded = np.pad(powers, [(radius_frames, radius_frames)] + [(0, 0)] * (powers.ndim - 1), "edge")
    return sliding_window_view(padded, 2 * radius_frames + 1, 0).max(-1)


def _has_excess_power(bands: Samples, other: Samples, floor: Samples) -> bool:
    """Return whether `bands` has a sustained sound that `other` lacks."""
    allowed = _LEVEL_TOLERANCE * other + _CODEC_NOISE_RATIO * other.sum(1, keepdims=True) + floor
    return bool((_apply_min_filter((bands / allowed).max(1)) > 1).any())
