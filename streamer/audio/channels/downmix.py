"""Detects whether a track's channels carry a single mix, and estimates their mono downmix.

The analysis reads ahead, but only to learn the channel layout, as room setup does for live input.
"""

from collections.abc import Iterable, Sequence
from itertools import batched, islice
from typing import NamedTuple

import numpy as np

from streamer.core.types import Samples

_MAX_ANALYZED_MINUTES = 10
_MAX_INITIAL_CHUNKS, _INITIAL_SPEECH_CHUNKS = 200, 20
_MIN_SPEECH_SNR = 100
_INVERTED_CORRELATION = -0.5
_MIN_DC_OFFSET = 0.02
_SILENT_POWER = 1e-9
"""Per sample; about one quantization step of 16-bit audio."""


class Downmix(NamedTuple):
    """The mean of `channels`, with `inverted` channels negated and `dc_offset` removed."""

    channels: tuple[int, ...]
    inverted: tuple[int, ...] = ()
    dc_offset: float = 0.0
    silent: tuple[int, ...] = ()
    """Channels that have been silent so far. They are summed, but not counted in the divisor."""

    def apply(self, chunk: Samples) -> Samples:
        rows = chunk[[*self.channels, *self.silent]]
        for channel in self.inverted:
            rows[self.channels.index(channel)] *= -1
        samples: Samples = rows.sum(0) / len(self.channels) if len(rows) > 1 else rows[0]
        # Zeros that pad missing audio have no DC offset.
        if self.dc_offset and len(nonzero_indices := np.flatnonzero(samples)):
            samples[nonzero_indices[0] : nonzero_indices[-1] + 1] -= self.dc_offset
        return samples


def read_initial_chunks(chunks: Iterable[Samples]) -> list[Samples]:
    """Consume `chunks` until they contain two seconds of speech, or up to the limit."""
    initial_chunks, powers = [], []
    for chunk in islice(chunks, _MAX_INITIAL_CHUNKS):
        initial_chunks.append(chunk)
        powers.append(float(chunk.var(1).max()))
        if sum(power > _MIN_SPEECH_SNR * min(powers) for power in powers) >= _INITIAL_SPEECH_CHUNKS:
            break
    return initial_chunks


def estimate_downmix(chunks: Iterable[Samples], channels: Sequence[int]) -> Downmix:
    """Estimate each channel's polarity, so that none cancels another, and the DC offset."""
    rows = list(channels)
    initial_chunks = read_initial_chunks(chunk[rows] for chunk in chunks if chunk[rows].any())
    if not initial_chunks:
        return Downmix(tuple(rows))
    covariance = sum(map(_compute_covariance, initial_chunks), np.zeros((len(rows), len(rows))))
    powers = covariance.diagonal() + 1e-12
    loudest = int(powers.argmax())
    is_anticorrelated = (
        covariance[loudest] / np.sqrt(powers[loudest] * powers) < _INVERTED_CORRELATION
    )
    is_inverted = is_anticorrelated != is_anticorrelated[0]
    means = np.mean(initial_chunks, 2) @ np.where(is_inverted, -1, 1) / len(rows)
    low, dc_offset, high = np.percentile(means, [25, 50, 75])
    has_dc_offset = abs(dc_offset) > max(_MIN_DC_OFFSET, high - low)
    inverted = tuple(row for row, flag in zip(rows, is_inverted, strict=True) if flag)
    return Downmix(tuple(rows), inverted, float(dc_offset) if has_dc_offset else 0.0)


def is_single_mix(chunks: Iterable[Samples], channels: Sequence[int]) -> bool:
    """Return whether `channels` carry one mix, as stereo does, and not separate speakers."""
    rows = list(channels)
    covariances = (_compute_covariance(chunk[rows]) for chunk in chunks if chunk[rows].any())
    minutes = batched(covariances, 600, strict=False)
    analyzed_minutes = islice(minutes, _MAX_ANALYZED_MINUTES if rows[1:] else 0)
    return all(_has_constant_level_ratios(np.array(minute)) for minute in analyzed_minutes)


def split_stream_channels(initial_chunks: Sequence[Samples], channel_count: int) -> list[Downmix]:
    """Return a downmix per speaker, from `initial_chunks` alone, as decoding waits for it."""
    all_channels = range(channel_count)
    if is_single_mix(initial_chunks, all_channels):
        return [estimate_downmix(initial_chunks, all_channels)]
    is_active = np.var(initial_chunks, 2).max(0) > _SILENT_POWER
    active, silent = (
        [channel for channel in all_channels if is_active[channel] == state]
        for state in (True, False)
    )
    # A silent channel may be a call's far end, unless the other channels form a mix.
    if active[1:] and is_single_mix(initial_chunks, active):
        return [estimate_downmix(initial_chunks, active)._replace(silent=tuple(silent))]
    return [estimate_downmix(initial_chunks, [channel]) for channel in all_channels]


def _compute_covariance(chunk: Samples) -> Samples:
    centered = chunk - chunk.mean(1, keepdims=True)
    return centered @ centered.T


def _has_constant_level_ratios(covariances: Samples) -> bool:
    """Test [chunk, channel, channel] covariances; headset level ratios vary with the speaker."""
    powers = np.diagonal(covariances, axis1=1, axis2=2) + 1e-12
    loudest, peaks = int(powers.sum(0).argmax()), powers.max(1)
    is_speech = peaks >= np.percentile(peaks, 98) / 100
    powers, covariance = powers[is_speech], covariances[is_speech, loudest]
    attenuation_db = 10 * np.log10(powers[:, [loudest]] / powers)
    low, median, high = np.percentile(attenuation_db, [2, 50, 98], 0)
    has_constant_ratio = (high - low < 10) & (abs(median) < 6)
    # Panning changes the ratios but, unlike crosstalk, keeps the waveforms correlated.
    correlation = np.median(covariance / np.sqrt(powers[:, [loudest]] * powers), 0)
    is_panned = (abs(correlation) > 0.8) & (np.maximum(high, -low) < 12)
    return bool((has_constant_ratio | is_panned).all())
