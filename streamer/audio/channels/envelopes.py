"""Speech-band power envelopes of a meeting's signals, with one value per chunk."""

from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from streamer.audio.frames import Frame
from streamer.core.types import CHUNK_S, CHUNK_SAMPLES, SAMPLE_RATE, Samples

type Mask = NDArray[np.bool_]

_BATCH_CHUNKS = 100
_FIRST_PREFIX_CHUNKS = round(60 / CHUNK_S)
_SPEECH_BINS = slice(250 * CHUNK_SAMPLES // SAMPLE_RATE, 3300 * CHUNK_SAMPLES // SAMPLE_RATE)
_WINDOW = np.sqrt(np.hanning(CHUNK_SAMPLES)).astype(np.float32) / CHUNK_SAMPLES
_MIN_POWER = 1e-11
_MIN_SPEECH_SNR = 8
_SPEECH_RANGE = 10 ** (20 / 10)
_MAX_LAG_CHUNKS = round(1 / CHUNK_S)
_MIN_SHARED_Z_SCORE = 5


def iter_envelope_prefixes(frames: Iterable[Frame]) -> Iterator[Samples]:
    """Yield [row, chunk] powers of the first 1, 2, 4, ... minutes, and last of all `frames`."""
    batches, next_chunk_count = list[Samples](), _FIRST_PREFIX_CHUNKS
    for batch in batched(frames, _BATCH_CHUNKS, strict=False):
        if len(batches) * _BATCH_CHUNKS >= next_chunk_count:
            yield np.hstack(batches)
            next_chunk_count *= 2
        samples = np.stack([frame.samples for frame in batch], 1)
        spectra = np.fft.rfft((samples - samples.mean(2, keepdims=True)) * _WINDOW)
        batches.append(np.square(abs(spectra[..., _SPEECH_BINS])).sum(2) + _MIN_POWER)
    if batches:
        yield np.hstack(batches)


def estimate_noise(envelope: Samples) -> float:
    """Ignore the digital silence that pads a signal's start and end."""
    nonsilent_indices = np.flatnonzero(envelope > 2 * _MIN_POWER)
    span = (
        envelope[nonsilent_indices[0] : nonsilent_indices[-1] + 1]
        if len(nonsilent_indices)
        else envelope
    )
    return float(np.percentile(span, 5))


def detect_speech(envelope: Samples) -> Mask:
    """Flag the chunks that exceed the noise and are within 20 dB of the signal's loud speech."""
    is_audible = envelope > _MIN_SPEECH_SNR * estimate_noise(envelope)
    if not is_audible.any():
        return is_audible
    return is_audible & (envelope > np.percentile(envelope[is_audible], 95) / _SPEECH_RANGE)


def dilate_mask(mask: Mask, chunk_count: int) -> Mask:
    """Extend each run by `chunk_count` chunks on both sides."""
    return np.convolve(mask, np.ones(2 * chunk_count + 1))[chunk_count:][: len(mask)] > 0


def find_runs(mask: Mask) -> list[range]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def find_shared_sound(envelopes: Samples) -> Mask:
    """Return [row, row] flags of the pairs whose levels change together, up to 1 s apart."""
    floors = np.array([[estimate_noise(envelope)] for envelope in envelopes])
    # Clipping keeps the edges of digital silence from outweighing speech.
    changes = np.diff(np.log(np.maximum(envelopes, floors))).clip(-2, 2)
    chunk_count = changes.shape[1]
    padded = np.pad(changes, ((0, 0), (0, _MAX_LAG_CHUNKS)))
    is_shared = np.eye(len(envelopes), dtype=bool)
    for lag in range(_MAX_LAG_CHUNKS + 1):
        shifted = padded[:, lag : lag + chunk_count]
        deviations = np.sqrt(np.square(changes) @ np.square(shifted).T)
        is_shared |= changes @ shifted.T > _MIN_SHARED_Z_SCORE * deviations
    return is_shared | is_shared.T
