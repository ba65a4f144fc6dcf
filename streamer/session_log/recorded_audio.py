"""Locates the audio that `--record` wrote next to a session log.

A log's name can be reused, so a recording is matched by the run ID in its FLAC files.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import NamedTuple

from streamer.core.errors import StreamerError
from streamer.core.events import End, Start
from streamer.core.text import encode_file_name
from streamer.session_log.reader import SessionLogReader

_DIRECTORY_NAME = re.compile(r"(?P<stem>.*)-audio-from-(?P<start>\d+\.\d)s(-\d+)?", re.DOTALL)
_DURATION_TOLERANCE_S = 2.5
_TIMESTAMP_TOLERANCE_S = 0.05
_IMMEDIATE_STARTUP_S, _MAX_STARTUP_S = 0.5, 60.0
"""The delay from `started` to the directory's creation, for a replay and for live input."""


class RecordedSegment(NamedTuple):
    """The audio from one `start` event on, with a file for each channel."""

    directory: Path
    files: list[Path]
    log_stem: str
    start_s: float
    run: str
    """Empty if the files have no run ID, as in recordings by 0.1.0 and 0.2.0."""
    duration_s: float | None
    """None if a crash left the FLAC header incomplete."""


def create_segment_directory(log_path: Path, start_s: float) -> Path:
    name = f"{log_path.stem}-audio-from-{start_s:.1f}s"
    for number in count(1):
        directory = log_path.with_name(name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            directory.mkdir(mode=0o700)
            break
    return directory


def read_segments(parent: Path) -> Iterator[RecordedSegment]:
    """Yield the readable segments in `parent`, whichever run they belong to."""
    for directory in sorted(parent.glob("*-audio-from-*")):
        match = _DIRECTORY_NAME.fullmatch(directory.name)
        files = [
            f for f in sorted(directory.glob("[!.]*.flac")) if f.is_file() and f.stat().st_size
        ]
        if match and files:
            from streamer.audio.writer import read_header  # Lazy, as it loads PyAV.

            if header := next(filter(None, map(read_header, files)), None):
                yield RecordedSegment(
                    directory, files, match["stem"], float(match["start"]), *header
                )


def find_segments(path: Path, run: str) -> list[RecordedSegment]:
    """Return the segments of `run` beside `path`, which is its log or a corrected export."""
    segments = list(read_segments(path.parent))
    by_start: dict[float, RecordedSegment] = {}
    if untagged := [segment for segment in segments if not segment.run]:
        logs = filter(None, map(_open_log, (path, path.with_suffix(".jsonl"))))
        if log := next((log for log in logs if log.start.run == run), None):
            by_start = {s.start_s: s for s in untagged if _matches_untagged(s, log)}
    by_start |= {segment.start_s: segment for segment in segments if run and segment.run == run}
    return [by_start[start_s] for start_s in sorted(by_start)]


def _open_log(path: Path) -> SessionLogReader | None:
    try:
        return SessionLogReader(path) if path.is_file() else None
    except StreamerError, OSError:
        return None


def _matches_untagged(segment: RecordedSegment, log: SessionLogReader) -> bool:
    """Without a run ID, the channels, the timestamps and the duration must all match `log`."""
    try:
        started = datetime.fromisoformat(log.start.started).timestamp() - _TIMESTAMP_TOLERANCE_S
    except ValueError:
        return False
    created = segment.directory.stat().st_mtime
    startup_s = created - started - segment.start_s
    if segment.log_stem != log.path.stem:
        # The log may have been renamed. Then the directory was created while it was written.
        if not started <= created <= log.path.stat().st_mtime or startup_s > _MAX_STARTUP_S:
            return False
        sibling = _open_log(log.path.with_name(f"{segment.log_stem}.jsonl"))
        if sibling and sibling.start.run != log.start.run and _matches_untagged(segment, sibling):
            return False
    if max(file.stat().st_mtime for file in segment.files) < started:
        return False
    start, end = _find_boundaries(log, segment.start_s)
    if start is None or start.source != "audio":
        return False
    if not {file.stem for file in segment.files} <= set(map(encode_file_name, start.speakers)):
        return False
    if end is None or segment.duration_s is None:
        return True
    excess_s = start.at + segment.duration_s - end.at
    # A replay that was resumed without `--record` left a recording shorter than its log.
    is_partial = excess_s < 0 and 0 <= startup_s <= _IMMEDIATE_STARTUP_S
    return abs(excess_s) <= _DURATION_TOLERANCE_S or is_partial


def _find_boundaries(log: SessionLogReader, start_s: float) -> tuple[Start | None, End | None]:
    """Return the `start` event at `start_s`, and the `end` if no other `start` precedes it."""
    start = None
    for event in log.read_events():
        if isinstance(event, Start) and round(event.at, 1) == start_s:
            start = event
        elif start and isinstance(event, Start | End):
            return start, event if isinstance(event, End) else None
    return start, None
