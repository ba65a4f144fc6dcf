"""Reads the text and Word exports of Teams, Zoom and Otter, where a timestamp starts a turn."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

from streamer.core.errors import (
    MAX_DOCX_BYTES,
    MAX_SEGMENT_LENGTH,
    StreamerError,
    check_segment_text,
)
from streamer.transcripts.rows import Row, parse_clock_time, parse_seconds
from streamer.transcripts.timestamps import estimate_duration_s

_OUTSIDE_TEXT_BOX = "[not(ancestor::w:txbxContent)]"
_TIME = r"(?P<start>(?:\d{1,2}:)?\d{1,3}:[0-5]\d)"
_WALL_TIME = r"(?P<start>\d{1,2}:[0-5]\d:[0-5]\d)(?: ?[AP]M\b)?"
_RANGE_TIME = r"\d{1,3}:\d{1,2}:\d{1,2}\.\d{1,3}"
_RANGE_HEADER = re.compile(rf"(?P<start>{_RANGE_TIME})\s*-->\s*(?P<end>{_RANGE_TIME})")
_ZOOM_HEADER = re.compile(rf"(?:\[(?P<speaker>.{{0,200}})\]\s*)?{_WALL_TIME}")
_ZOOM_LINE = re.compile(rf"{_WALL_TIME}(?:\s+(?P<text>.*))?")
_ZOOM_NAMED_LINE = re.compile(rf"{_WALL_TIME}\s+(?P<speaker>[^:.?!]{{1,60}}):\s(?P<text>.*)")
_ZOOM_CHAT_LINE = re.compile(rf"{_WALL_TIME}(?:\s+From\s.{{1,200}}:|\t[^\t]{{1,200}}:\t)")
_NAMED_HEADER = re.compile(rf"(?P<speaker>.{{0,199}}?\S)(?:\s\s++|\t){_TIME}")
# A title's date or duration is no header: "9 May 2026, 14:05", "May 9 2:05PM • 41:07".
_SINGLE_SPACE_HEADER = re.compile(rf"(?P<speaker>[^:•]{{0,59}}[^:•,\s])(?<!\d{{4}}) {_TIME}")
_TIME_HEADER = re.compile(_TIME)
_OTTER_FOOTER = re.compile(r"Transcribed by (https?://)?otter\.ai/?", re.IGNORECASE)
_TEAMS_EVENT = re.compile(
    r"[^?!]{1,100} ((started|stopped) transcription|(joined|left) the meeting)"
)
_MAX_TITLE_LINES = 12
_HALF_DAY_S = 12 * 3600
_MAX_REORDERING_S = 600
_MIN_DURATION_RATIO, _MAX_DURATION_RATIO = 0.8, 1.5
"""The bounds of a turn's duration, relative to the estimated duration of its words."""


class Layout(NamedTuple):
    header: re.Pattern[str]
    is_wall_clock: bool = False


class _Turn(NamedTuple):
    start: float
    end: float | None
    speaker: str | None
    lines: list[str]


def read_docx_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield numbered lines, with an empty line before each paragraph."""
    import docx  # Imported lazily, because it loads lxml.

    with path.open("rb") as file:
        try:
            if sum(member.file_size for member in ZipFile(file).infolist()) > MAX_DOCX_BYTES:
                raise StreamerError(
                    f"{path} expands to over {MAX_DOCX_BYTES >> 20} MB, the limit; split it."
                )
            paragraphs = docx.Document(file).element.xpath(f"w:body//w:p{_OUTSIDE_TEXT_BOX}")
        except StreamerError:
            raise
        except Exception as error:  # zipfile, zlib, lxml and python-docx share no base class.
            raise StreamerError(
                f"{path} is not a readable Word document; it may be truncated or encrypted."
            ) from error
    for number, paragraph in enumerate(paragraphs, 1):
        # `Paragraph.text` omits tracked insertions, so the runs are read directly.
        text = "".join(run.text for run in paragraph.xpath(f".//w:r{_OUTSIDE_TEXT_BOX}"))
        yield from ((number, line) for line in ["", *text.splitlines()])


def detect_layout(first_lines: Sequence[str]) -> Layout | None:
    lines = [stripped for line in first_lines if (stripped := line.strip())]
    if any(map(_ZOOM_CHAT_LINE.match, lines[:1])) or lines[:1] == ["WEBVTT"]:
        return None
    leading_lines = lines[: _MAX_TITLE_LINES + 1]
    if any(map(_RANGE_HEADER.fullmatch, leading_lines)):
        return Layout(_RANGE_HEADER)
    if any(line.startswith("[") and _ZOOM_HEADER.fullmatch(line) for line in leading_lines):
        return Layout(_ZOOM_HEADER, is_wall_clock=True)
    captions = [line for line in lines if (match := _ZOOM_LINE.fullmatch(line)) and match["text"]]
    if 2 * len(captions) > len(lines):
        has_names = len(captions) > 1 and all(map(_ZOOM_NAMED_LINE.fullmatch, captions))
        return Layout(_ZOOM_NAMED_LINE if has_names else _ZOOM_LINE, is_wall_clock=True)
    for header in (_NAMED_HEADER, _SINGLE_SPACE_HEADER, _TIME_HEADER):
        if start := _find_first_start(lines, header):
            # An elapsed time starts near zero.
            return Layout(header, is_wall_clock=bool(re.fullmatch(r"(?!00)\d\d:\d\d:\d\d", start)))
    return None


def _find_first_start(lines: Sequence[str], header: re.Pattern[str]) -> str | None:
    """Return the first timestamp, if the headers resemble a transcript's and not an agenda's."""
    matches = [header.fullmatch(line) or _TIME_HEADER.fullmatch(line) for line in lines]
    starts = [match["start"] for match in matches if match]
    with_text_count = sum(bool(match and not next_match) for match, next_match in pairwise(matches))
    if not any(matches[: _MAX_TITLE_LINES + 1]) or 2 * with_text_count < len(starts):
        return None
    if _is_schedule(starts):
        return None
    named_count = sum(match.re is header for match in matches if match)
    if header is _SINGLE_SPACE_HEADER:  # A sentence can also end in a time.
        is_regular = named_count > 1 and 2 * named_count >= len(starts)
        return starts[0] if is_regular and _starts_near_zero(starts[0]) else None
    if header is _TIME_HEADER and 2 * _count_name_lines(lines) > len(starts):
        return None  # An unknown layout, whose names would be read as speech.
    return starts[0] if named_count else None


def _count_name_lines(lines: Sequence[str]) -> int:
    """Count the short, unpunctuated lines between a turn's text and the next timestamp."""
    return sum(
        bool(_TIME_HEADER.fullmatch(next_line) and not _TIME_HEADER.fullmatch(previous))
        and len(line.split()) <= 5
        and line[-1] not in ".?!"
        for previous, line, next_line in zip(["", *lines], lines, lines[1:], strict=False)
    )


def _is_schedule(timestamps: Sequence[str]) -> bool:
    """Detect an agenda's `9:00` and `9:45`, or a single duration such as `41:07`."""
    is_round = all(re.fullmatch(r"\d+:\d[05]", timestamp) for timestamp in timestamps)
    return (parse_clock_time(timestamps[0]) or 0) >= 60 and (
        is_round or (len(timestamps) == 1 and timestamps[0].count(":") == 1)
    )


def _starts_near_zero(timestamp: str) -> bool:
    return timestamp.count(":") == 2 or (parse_clock_time(timestamp) or 0) < 300


def read_turns(
    path: Path, lines: Iterable[str], layout: Layout, warnings: list[str]
) -> Iterator[Row]:
    title_lines: list[str] = []
    turns = _split_turns(path, lines, layout.header, title_lines)
    if layout.is_wall_clock:
        turns = _convert_to_elapsed(turns)
    speakers, previous_times = set[str | None](), dict[str | None, tuple[float, float]]()
    for turn, next_turn in pairwise(chain(turns, [None])):
        assert turn
        speaker, text_lines = turn.speaker, turn.lines
        if turn.end is not None and text_lines and (text_lines[1:] or text_lines[0] in speakers):
            speaker, *text_lines = text_lines
            speakers.add(speaker)
        if not (text := check_segment_text(" ".join(text_lines), str(path))):
            continue
        start, end = turn.start, turn.end
        if end is None:
            # A timestamp that does not advance continues the speaker's previous turn.
            previous_start, previous_end = previous_times.get(speaker, (-1.0, 0.0))
            start = start if start > previous_start else previous_end
            end = _estimate_end(text, start, next_turn)
            previous_times[speaker] = turn.start, end
        speaker = None if speaker == "Unknown Speaker" else speaker
        # Start times with 1 s resolution can be out of order, so file order is preserved.
        sort_time = None if turn.end is None else turn.start
        yield Row(
            text,
            parse_seconds(start),
            parse_seconds(end),
            speaker,
            is_phrase=True,
            sort_time=sort_time,
        )
    if title_lines:
        warnings.append(
            f"Skipped the text before the first timestamp of {path}: "
            f"{' / '.join(title_lines)[:200]!r}."
        )


def _split_turns(
    path: Path, lines: Iterable[str], header: re.Pattern[str], title_lines: list[str]
) -> Iterator[_Turn]:
    turn, previous_line, text_length = None, "", 0
    for line in map(str.strip, lines):
        starts_paragraph, previous_line = not previous_line, line
        is_first_text = bool(turn and not turn.lines)
        match = header.fullmatch(line)
        if header is _SINGLE_SPACE_HEADER and is_first_text and not starts_paragraph:
            match = None
        if header is _SINGLE_SPACE_HEADER and match and _is_sentence(match["speaker"]):
            match = None
        if header in (_ZOOM_HEADER, _ZOOM_LINE, _ZOOM_NAMED_LINE):  # One file can mix them.
            match = match or _ZOOM_HEADER.fullmatch(line) or _ZOOM_LINE.fullmatch(line)
        elif header in (_NAMED_HEADER, _SINGLE_SPACE_HEADER) and starts_paragraph:
            match = match or _TIME_HEADER.fullmatch(line)  # Otter omits an unidentified speaker.
        if match:
            yield from [turn] if turn else ()
            turn, text_length = _create_turn(match.groupdict()), 0
        elif line and not _is_boilerplate(line, starts_paragraph and not is_first_text):
            (turn.lines if turn else title_lines).append(line)
            if turn and (text_length := text_length + len(line)) > MAX_SEGMENT_LENGTH:
                check_segment_text(" ".join(turn.lines), str(path))
    yield from [turn] if turn else ()


def _is_sentence(text: str) -> bool:
    return text.split()[-1] in ("at", "by", "to", "until", "till", "is", "it's", "about", "around")


def _is_boilerplate(line: str, is_separate_paragraph: bool) -> bool:
    is_event = is_separate_paragraph and _TEAMS_EVENT.fullmatch(line)
    return bool(is_event or _OTTER_FOOTER.fullmatch(line))


def _create_turn(fields: dict[str, str | None]) -> _Turn:
    speaker, text, end = (fields.get(name) or "" for name in ("speaker", "text", "end"))
    return _Turn(
        _parse_timestamp(fields["start"] or ""),
        _parse_timestamp(end) if end else None,
        " ".join(speaker.split()) or None,
        [text] if text else [],
    )


def _parse_timestamp(timestamp: str) -> float:
    """Teams writes milliseconds as an unpadded integer: `0:0:5.90` is 5.09 s."""
    clock_time, _, milliseconds = timestamp.partition(".")
    return round((parse_clock_time(clock_time) or 0.0) + int(milliseconds or 0) / 1000, 3)


def _convert_to_elapsed(turns: Iterable[_Turn]) -> Iterator[_Turn]:
    """Count from the first turn. Steps are modulo 12 hours, for midnight and 12-hour clocks."""
    elapsed_s, previous_start = 0.0, None
    for turn in turns:
        step_s = 0.0 if previous_start is None else turn.start - previous_start
        step_s = (step_s + _HALF_DAY_S / 2) % _HALF_DAY_S - _HALF_DAY_S / 2
        if step_s > -_MAX_REORDERING_S:  # Otherwise the clock was set back.
            elapsed_s += step_s
        previous_start = turn.start
        yield turn._replace(start=max(elapsed_s, 0.0))


def _estimate_end(text: str, start: float, next_turn: _Turn | None) -> float:
    """End at the start of `next_turn`, within bounds, as it may overlap or follow a silence."""
    duration_s = estimate_duration_s(text.split())
    if next_turn:
        available_s = max(next_turn.start - start, _MIN_DURATION_RATIO * duration_s)
        duration_s = min(available_s, _MAX_DURATION_RATIO * duration_s)
    return round(start + duration_s, 3)
