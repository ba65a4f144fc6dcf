"""The `Sink` interface, and the read-only view of the session log that a sink receives."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from streamer.core.events import Event, Start


class LogEntry(NamedTuple):
    event: Event
    payload: bytes
    next_offset: int


class EventLog(Protocol):
    """All events so far except drafts. It may be read while it is being appended to."""

    path: Path

    def read_entries(self, offset: int) -> Iterator[LogEntry]: ...

    def sync(self) -> None:
        """Block until every readable entry is on disk."""


class Sink(ABC):
    """Consumes a run's events. It runs on the session's event loop, so it must not block."""

    accepts_drafts = False
    needs_log = False

    @property
    def state(self) -> str | None:
        """A short status for the terminal view's title bar."""
        return None

    def set_speaker_names(self, names: Mapping[str, str]) -> None:  # noqa: B027
        """Set the display name of each speaker id. This may be called before `open`."""

    async def open(self, start: Start, log: EventLog | None) -> None:  # noqa: B027
        """Acquire resources. An exception fails the run before any input is read."""

    @abstractmethod
    async def run(self, batches: AsyncIterator[list[Event]]) -> None:
        """Write every event, at any rate. An exception stops the run without an `End` event."""

    async def close(self) -> None:  # noqa: B027
        """Release resources after any outcome. Raise `StreamerError` if events are undelivered."""
