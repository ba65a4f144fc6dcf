"""Reads several tracks in synchrony, one chunk at a time."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from streamer.audio.channels.downmix import Downmix
from streamer.audio.decoding import MissingSamples, Track
from streamer.audio.frames import Frame, SampleQueue
from streamer.core.types import CHUNK_S, CHUNK_SAMPLES, SAMPLE_RATE, AudioGap, Samples


class TrackSignal(NamedTuple):
    """A mono signal that may be a speaker: one channel of a track, or a downmix of several."""

    track: Track
    downmix: Downmix
    audible_chunks: frozenset[int] | None = None
    """Indices of the chunks to pass; all others are muted. None passes every chunk."""


class ChunkReader:
    """Reads a track by chunks, and appends each lost interval that it reaches to `gaps_s`."""

    def __init__(
        self, track: Track, blocks: Iterator[Samples | MissingSamples] | None = None
    ) -> None:
        """`blocks` is the decoded track; by default it is read from the track's file."""
        self._blocks, self._queue = blocks or track.read(), SampleQueue(track.channels)
        self._queued_samples = 0
        self._peeked: deque[Samples] = deque()
        self.gaps_s: list[tuple[float, float]] = []

    def __iter__(self) -> Iterator[Samples]:
        while (chunk := self.read_chunk()) is not None:
            yield chunk

    def peek(self) -> Iterator[Samples]:
        """Yield chunks without consuming them: `read_chunk` returns them again."""
        while (chunk := self._decode_chunk()) is not None:
            self._peeked.append(chunk)
            yield chunk

    def read_chunk(self) -> Samples | None:
        return self._peeked.popleft() if self._peeked else self._decode_chunk()

    def _decode_chunk(self) -> Samples | None:
        while (
            self._queue.length < CHUNK_SAMPLES and (block := next(self._blocks, None)) is not None
        ):
            if isinstance(block, MissingSamples):
                # Missing samples before the first block are a start offset, not a loss.
                if self._queued_samples and block.is_loss:
                    start, end = self._queued_samples, self._queued_samples + block.length
                    self.gaps_s.append((start / SAMPLE_RATE, end / SAMPLE_RATE))
                self._queue.push_silence(block.length)
            else:
                self._queue.push(block)
            self._queued_samples += (
                block.length if isinstance(block, MissingSamples) else block.shape[1]
            )
        return self._queue.pop_chunk() if self._queue.length else None


def read_synchronized_frames(
    speakers: Mapping[str, Sequence[TrackSignal]],
    readers: Mapping[Track, ChunkReader] | None = None,
) -> Iterator[Frame]:
    """Yield frames with one row per speaker, the mean of that speaker's signals.

    Without `readers`, each track is read from its file.
    """
    speakers_by_track: dict[Track, list[str]] = {}
    for speaker, signals in speakers.items():
        for track in dict.fromkeys(signal.track for signal in signals):
            speakers_by_track.setdefault(track, []).append(speaker)
    readers = readers or {track: ChunkReader(track) for track in speakers_by_track}
    for chunk_index in count():
        chunks = {track: reader.read_chunk() for track, reader in readers.items()}
        samples = np.zeros((len(speakers), CHUNK_SAMPLES), np.float32)
        for row, signals in zip(samples, speakers.values(), strict=True):
            for track, downmix, audible_chunks in signals:
                is_audible = audible_chunks is None or chunk_index in audible_chunks
                if is_audible and (chunk := chunks[track]) is not None:
                    row += downmix.apply(chunk) / len(signals)
        gaps: list[AudioGap] = []
        for track, reader in readers.items():
            # A gap is reported only after the audio that precedes it.
            while reader.gaps_s and reader.gaps_s[0][0] <= chunk_index * CHUNK_S:
                start_s, end_s = reader.gaps_s.pop(0)
                gaps += [
                    AudioGap(speaker, start_s, end_s, "damaged")
                    for speaker in speakers_by_track[track]
                ]
        if not gaps and all(chunk is None for chunk in chunks.values()):
            return
        yield Frame(chunk_index, samples, tuple(gaps))
