"""`Row`, the output of every transcript reader, and helpers that parse its fields."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from streamer.core.types import MAX_SECONDS

type JsonText = str | int | float | bool | None
"""A name or a word in JSON, which some tools write as a number or a boolean."""


class Row(NamedTuple):
    """A word, a subword or a phrase, with times in seconds. A field that the file omits is None."""

    text: str
    start: float | None
    end: float | None
    speaker: str | None = None
    is_phrase: bool = False
    """Its words have no individual times, and lie between `start` and `end`."""
    is_continuation: bool = False
    """It continues the previous word."""
    sort_time: float | None = None
    """The time of its segment. Rows with equal values remain in file order."""
    meeting: str = ""


def parse_seconds(value: Any, units_per_second: int = 1) -> float | None:
    """Return None for an invalid time. Times in (-1, 0), which aligners emit, are clamped to 0."""
    try:
        time_s = float(value) / units_per_second
    except TypeError, ValueError, OverflowError:
        return None
    return max(time_s, 0.0) if -1 < time_s <= MAX_SECONDS else None


def parse_clock_time(value: Any) -> float | None:
    """Parse `h:mm:ss.ff`, `m:ss` or seconds. Return None for an invalid time."""
    try:
        fields = [float(field) for field in str(value).split(":", 2)]
    except ValueError:
        return None
    return parse_seconds(sum(field * 60**power for power, field in enumerate(reversed(fields))))


def create_row(
    text: str, start: float | None, end: float | None, speaker: str | None = None, meeting: str = ""
) -> Row:
    """Create the row of a segment that is sorted by `start`. A single word is not a phrase."""
    is_phrase = len(text.split(maxsplit=1)) > 1
    return Row(text, start, end, speaker, is_phrase, sort_time=start, meeting=meeting)


def get_first_text(*values: JsonText) -> str | None:
    """Return the first non-blank value as a string. The float 1.0 gives "1"."""
    normalized = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
    texts = (str(value).strip() for value in normalized if value is not None)
    return next(filter(None, texts), None)


def sort_by_start(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.start or 0.0)


def assign_speakers(words: Iterable[Row], turns: Iterable[Row]) -> Iterator[Row]:
    """Give each unattributed word the speaker of the turn at its midpoint. Both are sorted."""
    timed_turns = (turn for turn in turns if turn.start is not None and turn.end is not None)
    turn, next_turn = next(timed_turns, None), next(timed_turns, None)
    for word in words:
        midpoint = None if word.start is None else (word.start + (word.end or word.start)) / 2
        while turn and next_turn and midpoint and midpoint > _compute_boundary(turn, next_turn):
            turn, next_turn = next_turn, next(timed_turns, None)
        yield word._replace(speaker=word.speaker or (turn.speaker if turn else None))


def _compute_boundary(turn: Row, next_turn: Row) -> float:
    end, start = turn.end or 0.0, next_turn.start or 0.0
    return max(end, (end + start) / 2)
