"""Sources that can be reread: recordings, transcripts and session logs."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing

from streamer.audio.channels.source_files import SourceFile
from streamer.audio.frames import Frame
from streamer.core.types import CHUNK_S, AudioGap, ClockUpdate, Update
from streamer.session_log.reader import SessionLogReader
from streamer.sources.base import (
    BATCH_CHUNKS,
    BATCH_UPDATES,
    AudioSource,
    WordSource,
    read_on_thread,
)
from streamer.transcripts.transcript import Transcript


class AudioFileSource(AudioSource):
    def __init__(self, name: str, files: Sequence[SourceFile], speed: float, tracks: str) -> None:
        from streamer.audio.recording import Recording  # Lazy, as transcripts do not need PyAV.

        self.recording, self._speed = Recording(files, tracks=tracks), speed
        super().__init__(self.recording.speakers, name)
        self.duration_s, self.is_unpaced = self.recording.duration_s, speed == math.inf
        self.mixed_channels, self.warnings = self.recording.mixed_channels, self.recording.warnings

    def read_frames(self) -> AsyncGenerator[Sequence[Frame]]:
        batches = read_on_thread(self._warn_of_damage(self.recording.read_frames()), BATCH_CHUNKS)
        return _pace_batches(batches, self._speed, lambda frame: (frame.chunk_index + 1) * CHUNK_S)


class _WordFileSource(WordSource):
    def __init__(
        self, name: str, speakers: Sequence[str], updates: Iterable[Update], speed: float
    ) -> None:
        super().__init__(speakers, name)
        self._updates = updates if speed == math.inf else _insert_clock_updates(updates)
        self._speed = speed

    def read_updates(self) -> AsyncGenerator[Sequence[Update]]:
        return _pace_batches(read_on_thread(self._updates, BATCH_UPDATES), self._speed, _get_time_s)


class TranscriptSource(_WordFileSource):
    def __init__(self, name: str, transcript: Transcript, speed: float) -> None:
        name = next(iter(transcript.meetings), name)
        super().__init__(name, transcript.speakers, transcript.read_updates(), speed)
        self.duration_s, self.times = transcript.duration_s, transcript.times
        self.warnings = transcript.warnings


class SessionLogSource(_WordFileSource):
    def __init__(self, log: SessionLogReader, speed: float) -> None:
        super().__init__(log.start.meeting, log.start.speakers, log.read_updates(), speed)
        self.kind, self.times, self.logged_start = log.start.source, log.start.times, log.start
        self.mixed_channels, self.names = log.read_diarized_channels(), log.read_names()
        if not log.has_ended():
            self.warnings = [f"{log.path} is unfinished, so later speech may be missing."]


def _get_time_s(update: Update) -> float:
    return update.start if isinstance(update, AudioGap) else update.at


def _insert_clock_updates(updates: Iterable[Update]) -> Iterator[Update]:
    """Add an update per chunk, so that a silence commits an act before the next word arrives."""
    chunk_index = 1
    for update in updates:
        while chunk_index * CHUNK_S < _get_time_s(update) - 1e-6:
            yield ClockUpdate(chunk_index * CHUNK_S)
            chunk_index += 1
        yield update


async def _pace_batches[T](
    batches: AsyncGenerator[list[T]], speed: float, get_time_s: Callable[[T], float]
) -> AsyncGenerator[Sequence[T]]:
    """Delay each item until `get_time_s(item) / speed` seconds after the start."""
    start_s = time.monotonic()
    async with aclosing(batches):
        async for batch in batches:
            ready: list[T] = []
            for item in batch:
                if (deadline_s := start_s + get_time_s(item) / speed) > time.monotonic():
                    yield ready
                    ready = []
                    await asyncio.sleep(deadline_s - time.monotonic())
                ready.append(item)
            yield ready
