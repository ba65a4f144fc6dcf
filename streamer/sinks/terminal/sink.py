"""The live terminal view. It paints on a worker thread, so a blocked terminal blocks only that."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.segment import Segment, SegmentLines

from streamer.core.events import Event, Start
from streamer.sinks.base import EventLog, Sink
from streamer.sinks.terminal.render import (
    Indicators,
    Line,
    draw_screen,
    draw_transcript,
    format_summary,
)
from streamer.sinks.terminal.state import MAX_ROWS, ViewState
from streamer.utils.concurrency import WorkerThread

_FRAME_INTERVAL_S = 0.2
_MAX_PENDING_INPUTS = 100
_SCROLL_LINES = {"up": 1, "down": -1, "page up": 10, "page down": -10}


class TerminalSink(Sink):
    """Any thread may append to `notices` and `keys`. On overflow, the oldest are dropped."""

    accepts_drafts = True

    def __init__(self, get_indicators: Callable[[], Indicators]) -> None:
        self._console, self._view, self._get_indicators = Console(), ViewState(), get_indicators
        self.notices: deque[str] = deque(maxlen=_MAX_PENDING_INPUTS)
        self.keys: deque[str] = deque(maxlen=_MAX_PENDING_INPUTS)
        self.is_shown = False
        self._label_filter: str | None = None
        self._scroll_offset = 0
        self._painted_lines: dict[int, Line] = {}
        self._painted_size, self._painted_at = self._console.size, 0.0

    def set_speaker_names(self, names: Mapping[str, str]) -> None:
        self._view.names = names

    async def open(self, start: Start, log: EventLog | None) -> None:
        self._view.process_event(start)  # A resumed replay does not emit it again.

    async def run(self, batches: AsyncIterator[list[Event]]) -> None:
        worker, screen = WorkerThread("view"), ExitStack()
        next_batch = asyncio.ensure_future(anext(batches, None))
        try:
            self.is_shown = True
            await worker.run(screen.enter_context, self._use_alternate_screen())
            while True:
                events: list[Event] | None = []
                if (await asyncio.wait([next_batch], timeout=_FRAME_INTERVAL_S))[0]:
                    if (events := next_batch.result()) is None:
                        return
                    next_batch = asyncio.ensure_future(anext(batches, None))
                await worker.run(self._update_screen, events, self._get_indicators())
        finally:
            next_batch.cancel()
            self.is_shown = False
            worker.submit(screen.close)
            await worker.finish()

    @contextmanager
    def _use_alternate_screen(self) -> Iterator[None]:
        """On exit, print the transcript and a summary to the normal screen."""
        console, view = self._console, self._view
        try:
            with console.screen():
                yield
        finally:
            self._flush_notices()
            if len(view.rows) == MAX_ROWS:
                console.print(f"The last {MAX_ROWS} acts:", highlight=False)
            lines = list(draw_transcript(console, view, console.width, None))
            console.print(SegmentLines(lines[::-1], new_lines=True))
            if view.start.meeting:
                console.print(format_summary(view))

    def _flush_notices(self) -> None:
        while self.notices:
            self._view.add_notice(self.notices.popleft())

    def _update_screen(self, events: list[Event], indicators: Indicators) -> None:
        for event in events:
            self._view.process_event(event)
        self._flush_notices()
        is_due = bool(self.keys) or time.monotonic() - self._painted_at >= _FRAME_INTERVAL_S
        while self.keys:
            key = self.keys.popleft()
            self._scroll_offset = max(self._scroll_offset + _SCROLL_LINES.get(key, 0), 0)
            if key in ("f", "a"):
                self._label_filter = self._get_next_label() if key == "f" else None
                self._scroll_offset = 0
        if is_due and self._console.is_alt_screen:
            self._paint_changed_lines(indicators)

    def _get_next_label(self) -> str | None:
        labels = [None, *(self._view.start.labels or self._view.label_counts), None]
        return (
            labels[labels.index(self._label_filter) + 1] if self._label_filter in labels else None
        )

    def _paint_changed_lines(self, indicators: Indicators) -> None:
        console, self._painted_at = self._console, time.monotonic()
        if (size := console.size) != self._painted_size:
            self._painted_lines, self._painted_size = {}, size
        lines, self._scroll_offset = draw_screen(
            console, self._view, indicators, self._label_filter, self._scroll_offset
        )
        with console:
            for y, line in enumerate(lines):
                if self._painted_lines.get(y) != line:
                    self._painted_lines[y] = line
                    console.update_screen_lines(
                        [Segment.adjust_line_length(line, size.width)], 0, y
                    )
