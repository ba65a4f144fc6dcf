"""Framing: resamples blocks of any length, type and rate into fixed 16 kHz frames."""

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import soxr
from numpy.typing import ArrayLike

from streamer.core.errors import StreamerError
from streamer.core.types import CHUNK_S, CHUNK_SAMPLES, SAMPLE_RATE, AudioGap, GapReason, Samples


class Resampler:
    """Streaming resampler from `rate` Hz to `SAMPLE_RATE`, for [channel, sample] blocks."""

    def __init__(self, rate: float, channel_count: int) -> None:
        self._channel_count = channel_count
        self._stream = None
        if rate != SAMPLE_RATE:
            self._stream = soxr.ResampleStream(rate, SAMPLE_RATE, channel_count, "float32", "MQ")

    def resample(self, block: Samples, last: bool = False) -> Samples:
        if self._stream is None:
            return block
        resampled: Samples = self._stream.resample_chunk(np.ascontiguousarray(block.T), last)
        return resampled.T

    def flush(self) -> Samples:
        return self.resample(np.empty((self._channel_count, 0), np.float32), last=True)


class Frame(NamedTuple):
    """One chunk (`CHUNK_S` seconds) of every speaker's audio."""

    chunk_index: int
    """Position on the meeting clock. Indices are skipped only where `gaps` reports it."""
    samples: Samples
    """[speaker, sample], with zeros where audio is missing."""
    gaps: tuple[AudioGap, ...] = ()
    captured_s: float = 0.0
    """Capture time of microphone audio, on the monotonic clock."""


class GapTracker:
    """Emits an `AudioGap` when audio loss begins, and again when it ends."""

    def __init__(self, reason: GapReason, ongoing: AudioGap | None = None) -> None:
        self._reason = reason
        self._ongoing = {ongoing.speaker: ongoing} if ongoing else {}

    def track(self, speaker: str | None, is_lost: bool, time_s: float) -> tuple[AudioGap, ...]:
        if is_lost and speaker not in self._ongoing:
            self._ongoing[speaker] = AudioGap(
                speaker, time_s, time_s + CHUNK_S, self._reason, ongoing=True
            )
            return (self._ongoing[speaker],)
        if not is_lost and speaker in self._ongoing:
            return (self._ongoing.pop(speaker)._replace(end=time_s, ongoing=False),)
        return ()


class SampleQueue:
    """FIFO that accepts [channel, sample] blocks of any length and returns whole chunks."""

    def __init__(self, channel_count: int) -> None:
        self._blocks: deque[Samples] = deque()
        self._channel_count = channel_count
        self.length = 0

    def push(self, block: Samples) -> None:
        self._blocks.append(block)
        self.length += block.shape[1]

    def push_silence(self, sample_count: int) -> None:
        self.push(np.broadcast_to(np.float32(0), (self._channel_count, sample_count)))

    def pop_chunk(self) -> Samples:
        """Return the next chunk, zero-padded if fewer than `CHUNK_SAMPLES` are queued."""
        chunk, filled_count = np.zeros((self._channel_count, CHUNK_SAMPLES), np.float32), 0
        while self._blocks and filled_count < CHUNK_SAMPLES:
            block = self._blocks.popleft()
            copy_count = min(block.shape[1], CHUNK_SAMPLES - filled_count)
            chunk[:, filled_count : filled_count + copy_count] = block[:, :copy_count]
            if copy_count < block.shape[1]:
                self._blocks.appendleft(block[:, copy_count:])
            filled_count += copy_count
        self.length -= filled_count
        return chunk


_MAX_FLOAT_AMPLITUDE = 16.0
"""A mix may overshoot full scale, but larger values indicate unnormalized samples."""


def convert_block(block: ArrayLike | bytes, channel_count: int) -> Samples:
    """Validate [sample, channel] audio or interleaved 16-bit PCM; return [channel, sample]."""
    try:
        if isinstance(block, bytes | bytearray):
            block = np.frombuffer(block, "<i2").reshape(-1, channel_count)
        array = np.asarray(block)
    except (ValueError, TypeError) as error:
        raise StreamerError(f"`block` is not a block of audio ({error}); push an array.") from error
    if array.ndim == 1 and channel_count == 1:
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] != channel_count:
        raise StreamerError(
            f"The block's shape is {array.shape}; give (samples, {channel_count}), "
            "one column per speaker."
        )
    kind, bits = array.dtype.kind, 8 * array.itemsize
    if kind != "f" and (kind not in "iu" or bits > 32):
        raise StreamerError(f"The block has dtype {array.dtype}; give int16, int32 or floats.")
    if kind == "f" and not np.abs(array).max(initial=0) <= _MAX_FLOAT_AMPLITUDE:
        raise StreamerError("The block has NaN or out-of-range floats; scale them to [-1, 1].")
    samples = array.T.astype(np.float32, order="C")
    if kind != "f":
        samples /= 2 ** (bits - 1)
        samples -= kind == "u"
    return samples


class Framer:
    """Converts [channel, sample] blocks at `rate` Hz to consecutive frames."""

    def __init__(self, rate: int, channel_count: int, first_chunk_index: int) -> None:
        self._resampler, self._queue = Resampler(rate, channel_count), SampleQueue(channel_count)
        self._chunk_indices = count(first_chunk_index)

    def accept_audio(self, block: Samples) -> Iterator[Frame]:
        self._queue.push(self._resampler.resample(block))
        return self._pop_frames(CHUNK_SAMPLES)

    def finish(self) -> Iterator[Frame]:
        self._queue.push(self._resampler.flush())
        return self._pop_frames(1)

    def _pop_frames(self, min_samples: int) -> Iterator[Frame]:
        while self._queue.length >= min_samples:
            yield Frame(next(self._chunk_indices), self._queue.pop_chunk())
