"""Sources for the audio and words that a program pushes through the Python API."""

import asyncio
import math
from collections.abc import AsyncGenerator, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from streamer.audio.frames import Frame, Framer, convert_block
from streamer.core.errors import StreamerError, check_sample_rate, check_speakers
from streamer.core.text import ROOM_CHANNEL
from streamer.core.types import CHUNK_S, MAX_SECONDS, ClockUpdate, Samples, Update, Word
from streamer.sources.base import BATCH_UPDATES, AudioSource, Source, WordSource
from streamer.transcripts.timestamps import validate_pushed_words
from streamer.transcripts.word_clock import WordClock
from streamer.utils.concurrency import BatchQueue

_QUEUE_CAPACITY_S = 2


class PushSource[T](Source):
    is_live = True

    def __init__(self, speakers: Sequence[str], capacity: int) -> None:
        if isinstance(speakers, str) or not speakers or {*map(type, speakers)} - {str, np.str_}:
            raise StreamerError(
                f'Invalid speakers {speakers!r:.40}: expected a list such as ["ana", "ben"].'
            )
        super().__init__(check_speakers([str(speaker) for speaker in speakers]))
        self._queue: BatchQueue[T] = BatchQueue(capacity)
        self._push_lock = asyncio.Lock()
        """Serializes pushes from several tasks in call order."""

    async def end(self) -> None:
        async with self._push_lock:
            self.stop()

    def stop(self) -> None:
        self._queue.close()

    async def _wait_for_capacity(self) -> None:
        await asyncio.sleep(0)  # A caller that only pushes must not starve the pipeline.
        await self._queue.wait_for_capacity()
        if self._queue.is_closed:
            raise StreamerError("This stream's input has ended; push to a new one.")


class AudioPushSource(PushSource[tuple[Samples, bool]], AudioSource):
    def __init__(self, speakers: Sequence[str], sample_rate: int) -> None:
        self._sample_rate = int(check_sample_rate(sample_rate, "The stream"))
        super().__init__(speakers, _QUEUE_CAPACITY_S * self._sample_rate)
        self.mixed_channels = [ROOM_CHANNEL] if ROOM_CHANNEL in self.speakers else []

    async def push(self, block: ArrayLike | bytes) -> None:
        samples, is_paused = convert_block(block, len(self.speakers)), self.pause_state.is_paused
        if is_paused:
            samples[:] = 0
        async with self._push_lock:
            await self._wait_for_capacity()
            self._queue.put_nowait([(samples, is_paused)], samples.shape[1])

    async def read_frames(self) -> AsyncGenerator[Sequence[Frame]]:
        framer = Framer(self._sample_rate, len(self.speakers), self.first_chunk_index)
        mute_frame, is_paused = self.pause_state.mute_frame, False
        async for blocks in self._queue.iterate_batches(1):
            for samples, is_paused in blocks:
                # One second at a time, so that a long block does not stall the event loop.
                for offset in range(0, samples.shape[1], self._sample_rate):
                    block = samples[:, offset : offset + self._sample_rate]
                    yield [mute_frame(frame, is_paused) for frame in framer.accept_audio(block)]
        yield [mute_frame(frame, is_paused) for frame in framer.finish()]


class WordPushSource(PushSource[Update], WordSource):
    def __init__(self, speakers: Sequence[str]) -> None:
        super().__init__(speakers, BATCH_UPDATES)
        self._clock = WordClock()
        self._last_starts = dict.fromkeys(self.speakers, 0.0)

    async def push(self, speaker: str, words: Iterable[Word], until: float | None) -> None:
        if speaker not in self.speakers:
            raise StreamerError(
                f"{speaker!r:.40} is not a speaker of this stream; add it to `speakers`."
            )
        if until is not None and not (isinstance(until, int | float) and 0 <= until <= MAX_SECONDS):
            raise StreamerError(f"Invalid until={until!r:.40}: expected 0 to {MAX_SECONDS:.0f} s.")
        words, is_paused = validate_pushed_words(speaker, words), self.pause_state.is_paused
        async with self._push_lock:
            starts = [self._last_starts[speaker], *(word.start for word in words)]
            if starts != sorted(starts):
                raise StreamerError(
                    f"The words of {speaker!r} are out of order; sort them by start."
                )
            await self._wait_for_capacity()
            self._last_starts[speaker] = starts[-1]
            updates = self._create_updates(speaker, words, until, is_paused)
            for offset in range(0, len(updates), BATCH_UPDATES):
                self._queue.put_nowait(updates[offset : offset + BATCH_UPDATES])

    def _create_updates(
        self, speaker: str, words: list[Word], until: float | None, is_paused: bool
    ) -> list[Update]:
        clock, updates = self._clock, list[Update]()
        if is_paused:
            updates += clock.advance_to(math.inf)
        at = clock.now if is_paused or not words else max(clock.now, words[0].start)
        updates += self.pause_state.track_gaps(is_paused, max(at, self.first_chunk_index * CHUNK_S))
        for word in () if is_paused else words:
            updates += clock.add_word(speaker, word)
        if until is not None:
            updates += [*clock.advance_to(until + 1e-9), ClockUpdate(until)]
        return updates

    async def read_updates(self) -> AsyncGenerator[Sequence[Update]]:
        async for batch in self._queue.iterate_batches(BATCH_UPDATES):
            yield batch
        yield list(self._clock.advance_to(math.inf))
