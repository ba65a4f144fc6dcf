"""The source for a pipe or URL. Reading starts at once, because a live sender drops unread data."""

import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from streamer.audio.capture.synchronizer import MAX_STARTUP_BACKLOG_S
from streamer.audio.frames import Frame
from streamer.audio.streams import AudioStream
from streamer.core.types import CHUNK_S
from streamer.sources.base import BATCH_CHUNKS, AudioSource, read_on_thread

_MAX_LEAD_S = 2.0


class _ReadAheadBuffer:
    """Buffers frames on a thread. A sender over `_MAX_LEAD_S` ahead of real time is blocked."""

    def __init__(self, frames: Iterator[Frame], opened_s: float) -> None:
        self._opened_s = opened_s
        self._frames: deque[Frame] = deque()
        self._condition = threading.Condition()
        self._is_stopped = False
        self._error: Exception | None = None
        threading.Thread(
            target=self._read_frames, args=(frames,), name="stream", daemon=True
        ).start()

    def iterate_batches(self, batch_size: int) -> Iterator[list[Frame]]:
        """Yield the buffered frames, each with its arrival time as `captured_s`."""
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._frames or self._is_stopped)
                if not self._frames:
                    break
                batch = [self._frames.popleft() for _ in range(min(len(self._frames), batch_size))]
                self._condition.notify_all()
            yield batch
        if self._error:
            raise self._error

    def stop(self, error: Exception | None = None) -> None:
        """End after the buffered frames. A read that is blocked on the sender is abandoned."""
        with self._condition:
            if not self._is_stopped:
                self._is_stopped, self._error = True, error
            self._condition.notify_all()

    def _read_frames(self, frames: Iterator[Frame]) -> None:
        try:
            for frame in frames:
                with self._condition:
                    if not self._is_stopped:
                        self._frames.append(frame._replace(captured_s=time.monotonic()))
                    self._condition.notify_all()
                    while not (self._is_stopped or self._has_capacity(frame.chunk_index)):
                        self._condition.wait(CHUNK_S)
                    if self._is_stopped:
                        break
        except Exception as error:
            self.stop(error)
        finally:
            self.stop()

    def _has_capacity(self, chunk_index: int) -> bool:
        is_due = chunk_index * CHUNK_S < time.monotonic() - self._opened_s + _MAX_LEAD_S
        return len(self._frames) * CHUNK_S < (MAX_STARTUP_BACKLOG_S if is_due else _MAX_LEAD_S)


class StreamSource(AudioSource):
    is_live, supports_backpressure = True, False

    def __init__(self, stream: AudioStream, tracks: str, speaker: str | None) -> None:
        opened_s = time.monotonic()
        speaker_map = stream.create_speaker_map(tracks, speaker)
        super().__init__(list(speaker_map.speakers))
        self.mixed_channels, self.warnings = speaker_map.mixed_channels, speaker_map.warnings
        self.opened_s = opened_s
        frames = self._warn_of_damage(stream.read_frames(speaker_map))
        self._buffer = _ReadAheadBuffer(frames, opened_s)

    async def read_frames(self) -> AsyncGenerator[Sequence[Frame]]:
        async with aclosing(read_on_thread(self._buffer.iterate_batches(BATCH_CHUNKS), 1)) as reads:
            async for batches in reads:
                yield [self._convert_to_meeting_time(frame) for batch in batches for frame in batch]

    def _convert_to_meeting_time(self, frame: Frame) -> Frame:
        """Offset `frame` by `first_chunk_index`, and mute it if it arrived during a pause."""
        offset_s = self.first_chunk_index * CHUNK_S
        gaps = (g._replace(start=offset_s + g.start, end=offset_s + g.end) for g in frame.gaps)
        shifted = Frame(self.first_chunk_index + frame.chunk_index, frame.samples, tuple(gaps))
        return self.pause_state.mute_frame(shifted, self.pause_state.is_paused_at(frame.captured_s))

    def stop(self) -> None:
        self._buffer.stop()

    close = stop
