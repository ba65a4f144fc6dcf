"""Orders a subscriber's acts by `seq`, drops duplicates, and reports missing ranges."""

from collections import deque
from enum import Enum, auto
from typing import NamedTuple

from streamer.core.events import Act, Draft, End, Event, Gap, Start
from streamer.sinks.mqtt.protocol import Status

_MAX_BUFFERED_ACTS = 2000
_MAX_SEEN_EVENTS = 1000


class Hole(NamedTuple):
    """An inclusive `seq` range of missing acts. `last` is None if the run's length is unknown."""

    first: int
    last: int | None


class OversizedHole(Hole):
    """An act that the publisher could not send, as it exceeds the broker's size limit."""


class TrackingState(Enum):
    """What is known about the tracked run's publisher.

    The initial state is ACTIVE. Adopting a run from a status, with no acts to skip, enters
    RETAINED_ONLY. An event, history reply or new status from the publisher always enters ACTIVE.
    """

    ACTIVE = auto()
    """Goes to DISPLACED when another run's status arrives and that run is not adopted."""
    DISPLACED = auto()
    """Only a history request can show whether the run is alive. Its status restores ACTIVE."""
    RETAINED_ONLY = auto()
    """Known only from a retained status or a will. Goes to STALE when history requests time out."""
    STALE = auto()
    """No history is requested. Goes to RETAINED_ONLY if the retained status or will changes."""


class ReorderBuffer:
    """Tracks one run of a meeting, from the act after `since`. It does no I/O and has no clock.

    If `run` is None, it adopts the run of each new status until `seq` first advances.
    """

    def __init__(self, since: int, run: str | None, skip_ended: bool) -> None:
        self.seq = self._latest_seq = self._since = since
        self.run = self._requested_run = run
        self._skip_ended = skip_ended
        self._state = TrackingState.ACTIVE
        self._buffered_acts: dict[int, Act] = {}
        self._oversized_seqs: set[int] = set()
        self._seen_events: deque[Start | Gap] = deque(maxlen=_MAX_SEEN_EVENTS)
        self.end: End | None = None
        self.status: Status | None = None
        self.names: dict[str, str] = {}

    @property
    def is_confirmed(self) -> bool:
        """Whether there is more evidence of the run than a status that may be long outdated."""
        return self._state in (TrackingState.ACTIVE, TrackingState.DISPLACED)

    @property
    def needs_history(self) -> bool:
        if self._state is TrackingState.ACTIVE:
            return self._latest_seq > self.seq
        return self._state is not TrackingState.STALE

    @property
    def is_complete(self) -> bool:
        has_ended = self.end or (self.status and self.status.state == "ended")
        return bool(has_ended) and self._latest_seq <= self.seq and self.is_confirmed

    @property
    def is_offline(self) -> bool:
        is_active = self._state is TrackingState.ACTIVE
        return is_active and self.status is not None and self.status.state == "offline"

    def process_status(self, status: Status, is_retained: bool) -> None:
        if status.run != self.run:
            is_run_fixed = self._requested_run is not None or self.seq > self._since
            if is_run_fixed or (self._skip_ended and is_retained and status.state != "live"):
                if self.run is not None and self.is_confirmed:
                    self._state = TrackingState.DISPLACED
                return
            self.run, self._latest_seq, self.end, self.names = status.run, self.seq, None, {}
            self._buffered_acts.clear()
            self._oversized_seqs.clear()
            self._state = TrackingState.ACTIVE if self.seq else TrackingState.RETAINED_ONLY
        is_will = status.last_seq is None
        if self.is_confirmed or not (is_retained or is_will):
            self._state = TrackingState.ACTIVE
        elif status != self.status:  # The run may have resumed while this client was disconnected.
            self._state = TrackingState.RETAINED_ONLY
        # A will has the names from the start of its connection, so it does not override later ones.
        self.names = status.names | self.names if is_will else status.names
        self.status = status
        self._latest_seq = max(self._latest_seq, status.last_seq or 0)

    def process_event(self, event: Event) -> list[Event]:
        """Return the events that are now in order. `End` is stored in `end`, and not returned."""
        if event.run != self.run:
            return []
        self.mark_active()
        if isinstance(event, Draft):
            return [] if self.needs_history else [event]
        if isinstance(event, End):
            self.end, self._latest_seq = event, max(self._latest_seq, event.last_seq)
        elif isinstance(event, Act):
            self._latest_seq = max(self._latest_seq, event.seq)
            has_capacity = len(self._buffered_acts) < _MAX_BUFFERED_ACTS
            if event.seq == self.seq + 1 or (event.seq > self.seq and has_capacity):
                self._buffered_acts[event.seq] = event
            return self._release_acts()
        elif event not in self._seen_events:
            self._seen_events.append(event)
            return [event]
        return []

    def mark_active(self) -> None:
        self._state = TrackingState.ACTIVE

    def mark_stale(self) -> None:
        self._state = TrackingState.STALE

    def mark_oversized(self, seq: int) -> None:
        if seq > self.seq:
            self._oversized_seqs.add(seq)

    def skip_oversized_act(self) -> list[Event | Hole]:
        """If the next act is oversized, return its hole and the acts that this releases."""
        if self.seq + 1 not in self._oversized_seqs:
            return []
        self.seq += 1
        self._oversized_seqs.remove(self.seq)
        return [OversizedHole(self.seq, self.seq), *self._release_acts()]

    def skip_missing_acts(self) -> list[Event | Hole]:
        """Return the hole up to the next buffered act, and the acts that this releases."""
        if (first_seq := self.seq + 1) > self._latest_seq:
            return [Hole(first_seq, None)]
        self.seq = min(self._buffered_acts, default=self._latest_seq + 1) - 1
        return [Hole(first_seq, self.seq), *self._release_acts()]

    def _release_acts(self) -> list[Event]:
        released: list[Event] = []
        while act := self._buffered_acts.pop(self.seq + 1, None):
            released.append(act)
            self.seq = act.seq
        return released
