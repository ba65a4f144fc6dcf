"""Readers for NIST's CTM (a word per line), STM (a segment per line) and RTTM."""

import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from streamer.core.errors import StreamerError
from streamer.transcripts.non_speech import has_sound_word
from streamer.transcripts.rows import Row, assign_speakers, create_row, parse_seconds, sort_by_start
from streamer.utils.files import NumberedLines

_CTM_FIELDS = "meeting speaker start duration word [confidence]"
_MISSING_VALUES = ("NA", "<NA>", "-", "*", "NONE", "NULL", "UNKNOWN")
RTTM_TYPES = (
    "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER", "EDIT",
    "IP", "SU", "CB", "A/P", "SPEAKER", "SPKR-INFO",
)  # fmt: skip
_STM_FIELDS = "meeting channel speaker start end [<label>] words"
_RTTM_FIELDS = "LEXEME meeting channel start duration word subtype speaker confidence"
_STM_MARKUP = re.compile(
    r"^<[^<>\s]*>|ignore_time_segment_in_scoring|\(\(|\)\)|(?<=\w)\(\d\)|(?<!\S)@(?!\S)",
    re.IGNORECASE,
)
_ALTERNATION = re.compile(r"\{([^{}/]*)/[^{}]*\}")
_OPTIONAL_WORD = re.compile(r"(?<!\S)\(([^()\s]+)\)(?!\S)")


def read_ctm(path: Path, lines: NumberedLines) -> Iterator[Row]:
    for line_number, line in lines:
        fields = line.partition(";;")[0].split()
        if not fields or fields[0].startswith("#"):
            continue
        try:
            meeting, speaker = fields[:2]
            # Decimal, so that 61.2 + 0.21 is exactly 61.41.
            start, duration = map(_parse_decimal, fields[2:4])
            times = parse_seconds(start), parse_seconds(start + duration)
            word, *extra_fields = fields[4:] or [""]
            if extra_fields:
                _parse_decimal(extra_fields[0])
        except (ValueError, ArithmeticError) as error:
            raise StreamerError(
                f"{path}, line {line_number}, is not CTM: {line.strip()[:80]!r}; "
                f"write `{_CTM_FIELDS}`, one word a line, with seconds such as 1.25."
            ) from error
        # The rich-transcription form of CTM names the speaker in its eighth field.
        if len(extra_fields) == 3 and extra_fields[2].upper() not in _MISSING_VALUES:
            speaker = extra_fields[2]
        yield Row(word, *times, speaker, sort_time=times[0], meeting=meeting)


def _parse_decimal(field: str) -> Decimal:
    return Decimal("NaN" if field.upper() in _MISSING_VALUES else field)


def read_stm(path: Path, lines: NumberedLines) -> Iterator[Row]:
    for line_number, fields in _split_records(lines):
        try:
            meeting, _, speaker, start, end, *words = fields
            times = parse_seconds(float(start)), parse_seconds(float(end))
        except ValueError as error:
            raise _create_error(path, line_number, fields, "STM", _STM_FIELDS) from error
        text = _STM_MARKUP.sub("", _ALTERNATION.sub(r"\1", " ".join(words)))
        text = _OPTIONAL_WORD.sub(lambda match: match[0 if has_sound_word(match[1]) else 1], text)
        if text.strip():
            yield create_row(text, *times, speaker, meeting)


def read_rttm(path: Path, lines: NumberedLines) -> Iterator[Row]:
    turns, unattributed = defaultdict[str, list[Row]](list), defaultdict[str, list[Row]](list)
    has_words = False
    for line_number, fields in _split_records(lines):
        try:
            row = _parse_rttm_record(fields)
        except (ValueError, ArithmeticError) as error:
            raise _create_error(path, line_number, fields, "RTTM", _RTTM_FIELDS) from error
        if row and fields[0].upper() == "SPEAKER":
            turns[row.meeting].append(row)
        elif row:
            has_words = True
            if row.speaker:
                yield row
            else:
                unattributed[row.meeting].append(row)
    if turns and not has_words:
        raise StreamerError(
            f"{path} has no words: it has SPEAKER records, which give only speakers and times, "
            "but no LEXEME records; give a transcript or the recording."
        )
    for meeting, words in unattributed.items():
        yield from assign_speakers(sort_by_start(words), sort_by_start(turns[meeting]))


def _parse_rttm_record(fields: list[str]) -> Row | None:
    """Return None for a valid record that is neither a LEXEME nor a SPEAKER."""
    if (record_type := fields[0].upper()) not in RTTM_TYPES:
        raise ValueError(f"unknown record type {record_type!r}")
    if record_type not in ("LEXEME", "SPEAKER"):
        return None
    values = ("" if field.upper() == "<NA>" else field for field in fields[1:8])
    meeting, _, start_field, duration_field, word, _, speaker = values
    # An asterisk marks an approximate time. Decimal keeps the sum exact.
    start, duration = (Decimal(f.rstrip("*") or "NaN") for f in (start_field, duration_field))
    return create_row(
        word, parse_seconds(start), parse_seconds(start + duration), speaker or None, meeting
    )


def _split_records(lines: NumberedLines) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in lines:
        if (fields := line.split()) and not fields[0].startswith((";", "#")):
            yield line_number, fields


def _create_error(
    path: Path, line_number: int, fields: list[str], format_name: str, expected_fields: str
) -> StreamerError:
    return StreamerError(
        f"{path}, line {line_number}, is not {format_name}: {' '.join(fields)[:80]!r}; "
        f"write `{expected_fields}`, with seconds such as 1.25."
    )
