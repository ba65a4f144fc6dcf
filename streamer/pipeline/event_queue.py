"""A bounded queue of events for one consumer, so that no consumer delays another."""

import asyncio
from collections.abc import AsyncIterator
from itertools import islice, takewhile

from streamer.core.events import Draft, Event
from streamer.sinks.base import EventLog, LogEntry
from streamer.utils.concurrency import BatchQueue

QUEUED_EVENTS = 1024


class EventQueue:
    """When it is full, `put` waits.

    With `spills_to_log` and a `log`, it never waits: drafts are dropped, and the other events are
    read back from the log later.
    """

    def __init__(self, accepts_drafts: bool, log: EventLog | None, spills_to_log: bool) -> None:
        self.accepts_drafts, self._log, self._spills_to_log = accepts_drafts, log, spills_to_log
        self._queue: BatchQueue[Event] = BatchQueue(QUEUED_EVENTS)
        self._spilled: range | None = None
        """The byte offsets in the log of the events that did not fit."""
        self._batch: list[Event] = []

    async def put(self, events: list[Event], log_offsets: range) -> None:
        if self._spilled is not None:
            self._spilled = range(self._spilled.start, log_offsets.stop)
        elif self._queue.is_full and self._log and self._spills_to_log:
            self._spilled = log_offsets
        elif accepted := [e for e in events if self.accepts_drafts or not isinstance(e, Draft)]:
            await self._queue.put(accepted)

    def close(self) -> None:
        self._queue.close()

    async def get_batch(self) -> list[Event]:
        """Return the next events once they are on disk, or [] at the end. Cancellation-safe."""
        self._batch = self._batch or self._queue.get_batch_nowait(QUEUED_EVENTS)
        self._batch = self._batch or await self._read_spilled()
        self._batch = self._batch or await self._queue.get_batch(QUEUED_EVENTS)
        if self._log and not all(isinstance(event, Draft) for event in self._batch):
            await asyncio.to_thread(self._log.sync)
        batch, self._batch = self._batch, []
        return batch

    async def iterate_batches(self) -> AsyncIterator[list[Event]]:
        while events := await self.get_batch():
            yield events

    async def _read_spilled(self) -> list[Event]:
        while self._log and (offsets := self._spilled):
            entries = await asyncio.to_thread(_read_entries, self._log, offsets)
            next_offset = entries[-1].next_offset if entries else offsets.stop
            self._spilled = range(next_offset, self._spilled.stop)
            if entries:
                return [entry.event for entry in entries]
        self._spilled = None
        return []


def _read_entries(log: EventLog, offsets: range) -> list[LogEntry]:
    entries = takewhile(lambda e: e.next_offset <= offsets.stop, log.read_entries(offsets.start))
    return list(islice(entries, QUEUED_EVENTS))
