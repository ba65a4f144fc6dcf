"""The interface between an input and the pipeline, and helpers that sources share."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from itertools import islice
from typing import Literal

import numpy as np

from streamer.audio.frames import Frame, GapTracker
from streamer.core.events import Start
from streamer.core.types import CHUNK_S, AudioGap, Update
from streamer.utils.concurrency import WorkerThread

BATCH_CHUNKS, BATCH_UPDATES = 20, 100
_MIN_WARNING_INTERVAL_S = 60.0
"""In meeting time, per speaker, so that a lossy stream does not flood stderr."""


class Source:
    kind: Literal["audio", "transcript"] = "transcript"
    is_live = False
    """It cannot be reread, so stopping ends the meeting and resuming continues from the present."""
    supports_backpressure = True
    """Reading it late loses no data."""
    is_unpaced = False
    """All its data is available, and is read as fast as it can be decoded."""
    duration_s: float | None = None
    times: Literal["measured", "estimated"] = "measured"
    warnings: Sequence[str] = ()
    """The warnings from opening it. Later ones go to `on_warning`."""
    status_labels: Sequence[str] = ()
    """Status labels for the terminal UI."""
    mixed_channels: Sequence[str] = ()
    """The channels that may contain several speakers."""
    names: Mapping[str, str] = {}
    """User-assigned display names, by speaker ID."""
    logged_start: Start | None = None
    """The `start` event of the session log that is replayed, if any."""
    opened_s: float | None = None
    """The monotonic time at which capture began, if capture is independent of reading."""
    start_message: str | None = None
    """Shown to the user when capture begins."""

    def __init__(self, speakers: Sequence[str], name: str | None = None) -> None:
        self.speakers = tuple(speakers)
        self.name = name or f"meeting-{datetime.now():%Y%m%d-%H%M%S}"
        self.pause_state = PauseState()
        self.first_chunk_index = 0
        self.on_warning: Callable[[str], None] = logging.getLogger("streamer").warning
        """Called, from any thread, for a problem during reading. `PipelineBuilder` replaces it."""

    def get_backlog_s(self, at: float) -> float:
        """Return how far meeting time `at` lags real time, or 0 if late audio is never dropped."""
        return 0.0

    def wait_until_ready(self) -> None:
        """Block until reading can begin."""

    def stop(self) -> None:
        """End live input after the data that has already been received."""

    def close(self) -> None:
        pass


class AudioSource(Source, ABC):
    kind: Literal["audio", "transcript"] = "audio"
    read_ahead_chunks = 600
    """Speakers alternate, so their recognizers run in parallel only if they can drift apart."""

    @abstractmethod
    def read_frames(self) -> AsyncGenerator[Sequence[Frame]]: ...

    def _warn_of_damage(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        """Yield `frames` unchanged, and call `on_warning` for their gaps."""
        next_warning_s: dict[str | None, float] = {}
        for frame in frames:
            for gap in frame.gaps:
                if gap.start >= next_warning_s.get(gap.speaker, 0):
                    next_warning_s[gap.speaker] = gap.start + _MIN_WARNING_INTERVAL_S
                    self.on_warning(
                        f"The audio of {gap.speaker!r} is truncated or damaged at "
                        f"{gap.start:.1f} s; check that it was recorded and copied completely."
                    )
            yield frame


class WordSource(Source, ABC):
    @abstractmethod
    def read_updates(self) -> AsyncGenerator[Sequence[Update]]: ...


class PauseState:
    """Tracks when input is muted. Any thread may set it; only the reading thread tracks gaps."""

    def __init__(self) -> None:
        self._intervals: tuple[tuple[float, float], ...] = ()
        """The start and end of each pause, on the monotonic clock."""
        self._gap_tracker = GapTracker("paused")

    @property
    def is_paused(self) -> bool:
        return self.is_paused_at(time.monotonic())

    def is_paused_at(self, captured_s: float) -> bool:
        """Audio may be read long after capture, so it is muted by its monotonic capture time."""
        return any(start <= captured_s < end for start, end in self._intervals)

    def set_paused(self, is_paused: bool) -> None:
        if is_paused and not self.is_paused:
            # The frame that is being captured began up to `CHUNK_S` ago.
            self._intervals += ((time.monotonic() - CHUNK_S, math.inf),)
        elif self.is_paused and not is_paused:
            self._intervals = (*self._intervals[:-1], (self._intervals[-1][0], time.monotonic()))

    def restore_pause(self, gap: AudioGap | None) -> None:
        """Restore the pause of an interrupted run. `gap` is the ongoing gap that it published."""
        self._intervals = ((-math.inf, math.inf),)
        self._gap_tracker = GapTracker("paused", gap)

    def track_gaps(self, is_paused: bool, at: float) -> tuple[AudioGap, ...]:
        """Return the gap that starts or ends at meeting time `at`, if any."""
        return self._gap_tracker.track(None, is_paused, at)

    def mute_frame(self, frame: Frame, is_paused: bool) -> Frame:
        samples = np.zeros_like(frame.samples) if is_paused else frame.samples
        gaps = frame.gaps + self.track_gaps(is_paused, frame.chunk_index * CHUNK_S)
        return Frame(frame.chunk_index, samples, gaps)


async def read_on_thread[T](items: Iterable[T], batch_size: int) -> AsyncGenerator[list[T]]:
    """Yield `items` in batches, iterating on a worker thread."""
    iterator = iter(items)
    with closing(WorkerThread("input")) as worker:
        while True:
            batch: list[T] = []
            try:
                await worker.run(batch.extend, islice(iterator, batch_size))
            except Exception:
                yield batch  # The items that preceded the error.
                raise
            if not batch:
                return
            yield batch
