"""Parses the cues of a WebVTT, SRT or SBV file.

webvtt-py loads a whole file and skips malformed cues. So cues are located here by their timing
lines, and the library parses only their markup.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from webvtt import Caption

from streamer.core.errors import StreamerError
from streamer.transcripts.rows import parse_seconds
from streamer.utils.files import read_numbered_lines

_ARROW = r"\s*(?:[-\u2013\u2014]{1,3} ?(?:>|&gt;)|\u2192)\s*"
_CLOCK = r"-?\d{1,10}(?:: ?\d{1,10}){1,2}"
_FRACTIONAL_CLOCK = rf"{_CLOCK}(?:[.:;]|, ?)\d{{1,9}}"
_NUMBER = r"-?\d[\d.,]{0,20}s?"
_DECIMAL = r"-?\d{1,10}(?:[.,]\d{1,9}){1,3}s?"
_SETTINGS = r"(?:\s+[\w-]+:\S+)*\s*"
_TIMING_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"\[?({_FRACTIONAL_CLOCK}){_ARROW}({_FRACTIONAL_CLOCK}(?![^\s\]])|[^\s\]]*)\]?{_SETTINGS}(.*)",
        # Without a fraction or a colon, it may be speech: "10:30 -> 11:00 suits me".
        rf"([^\s:]{{0,10}}:\S{{1,30}}?|{_DECIMAL}){_ARROW}(\S{{0,10}}\d\S{{0,30}}){_SETTINGS}()",
        rf"({_CLOCK}\S{{0,10}}?)\s*-->\s*(\S*){_SETTINGS}()",
        rf"({_NUMBER})\s*-->\s*({_NUMBER}|{_CLOCK}\S*){_SETTINGS}()",
        rf"(\S{{0,30}}?){_ARROW}({_FRACTIONAL_CLOCK}){_SETTINGS}()",
        rf"({_CLOCK}[.,]\d{{1,9}})[\s,\u2013-]+({_CLOCK}[.,]\d{{1,9}})()",  # SBV has a comma.
    )
]
"""The forms of a timing line. The groups are its start, its end, and any text after them."""
_TIMESTAMP = re.compile(r"(-?)(\d{1,10}(?::\d{1,10}){0,2})(?:([.:;])(\d+))?s?")
_UNPADDED = re.compile(r"(?:(?:0|[1-9]\d?):){2}(?:0|[1-9]\d?)\.(0|[1-9]\d{0,2})")
_SAMPLED_CUE_COUNT = 200
_MAX_HEADER_LINES = 200
_FRAMES_PER_S = 30
"""A timecode omits its frame rate. At 24 or 25 frames per second, the error is under 0.2 s."""
_TEAMS_IDENTIFIER = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}\S*", re.IGNORECASE)
_NON_CUE_BLOCK = re.compile(r"\n\s*\n(NOTE|STYLE|REGION|\ufeff?(?i:WEBVTT))\b.*(\n.*\S.*)*")
_POSITION = re.compile(r"\{\\[^{}]*\}")
_LINE_BREAK = re.compile(r"<br ?/?>|\[br\]", re.IGNORECASE)
_LITERAL_LESS_THAN = re.compile(
    r"<(?!(?:/?(?:[bicpsuv]|em|strong|ruby|rt|lang|font|span|div)(?:\.[^\s<>]*)?\s*"
    r"|(?:v|lang)(?:\.[^\s<>]*)?\s[^<>]*|[a-z]+\s+(?:color|face|size|style|class)\s*=[^<>]*"
    r"|\d+:[\d:]+[.,]\d+|\d+\.\d{3})>)",
    re.IGNORECASE,
)
"""A `<` that opens no known tag is text."""
_MARKUP_CACHE_SIZE = 256
"""Parsing markup is slow, and each line is compared with those of adjacent cues."""


class Cue(NamedTuple):
    start: float | None
    end: float | None
    lines: list[str]
    """Including markup."""


class _Block(NamedTuple):
    timestamps: tuple[str, str]
    lines: list[str]


def read_cues(path: Path, warnings: list[str] | None = None) -> Iterator[Cue]:
    blocks = _split_blocks((line for _, line in read_numbered_lines(path)), path)
    sample = list(islice(blocks, _SAMPLED_CUE_COUNT))
    is_unpadded = has_unpadded_milliseconds([t for block in sample for t in block.timestamps])
    unreadable_count, example = 0, ""
    for block in chain(sample, blocks):
        yield (cue := _create_cue(block, is_unpadded))
        for timestamp, time in zip(block.timestamps, (cue.start, cue.end), strict=True):
            if time is None:
                unreadable_count, example = unreadable_count + 1, example or timestamp
    if unreadable_count and warnings is not None:
        warnings.append(
            f"Could not read {unreadable_count} of the timestamps in {path}, such as "
            f"{example[:30]!r}; their times are estimated from adjacent cues."
        )


def has_unpadded_milliseconds(timestamps: Sequence[str]) -> bool:
    """Detect older Teams exports, where each field is an integer: `0:0:5.90` is 5.09 s."""
    fractions = [match[1] for match in map(_UNPADDED.fullmatch, timestamps) if match]
    # A decimal fraction has a fixed width, or else no trailing zero.
    return (
        len(fractions) == sum(parse_timestamp(timestamp) is not None for timestamp in timestamps)
        and len(set(map(len, fractions))) > 1
        and any(len(digits) == 3 or digits[1:] == "0" for digits in fractions)
    )


def _match_timing(line: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(line) for pattern in _TIMING_PATTERNS)), None)


def _split_blocks(source: Iterable[str], path: Path) -> Iterator[_Block]:
    timing, lines, cue_count = None, list[str](), 0
    for line in source:
        if match := _match_timing(" ".join(line.split())):
            cue_count += 1
            if timing:
                yield _Block(timing, _remove_identifier(lines, cue_count))
            timing, lines = (match[1], match[2]), [match[3]] if match[3] else []
        elif timing:
            lines.append(line.rstrip("\n"))
        elif "-->" in line and not line.startswith(("NOTE", "WEBVTT")):
            raise StreamerError(
                f"{path} has the unreadable timing line {line.strip()[:60]!r}; "
                "write it as `00:00:01.000 --> 00:00:02.500`."
            )
        elif len(lines) < _MAX_HEADER_LINES:
            lines.append(line.rstrip("\n"))
    if timing:
        yield _Block(timing, lines)
    elif _NON_CUE_BLOCK.sub("", "\n".join(["", "", *lines])).strip():
        raise StreamerError(
            f"{path} has no timing line such as `00:00:01.000 --> 00:00:02.500`; "
            "give WebVTT, SRT or SBV subtitles."
        )


def _remove_identifier(lines: list[str], cue_number: int) -> list[str]:
    """Remove the next cue's identifier from the end of `lines`, regardless of blank lines."""
    text_indices = [index for index, line in enumerate(lines) if line.strip()]
    if not text_indices:
        return lines
    last_index = text_indices[-1]
    text, follows_blank_line = (
        lines[last_index].strip(),
        last_index > 0 and not lines[last_index - 1].strip(),
    )
    precedes_timing, follows_text = last_index == len(lines) - 1, len(text_indices) > 1
    is_identifier = (
        _TEAMS_IDENTIFIER.fullmatch(text)
        or (follows_blank_line and precedes_timing and (follows_text or not lines[last_index - 1]))
        or (follows_blank_line and text.isdigit() and (follows_text or precedes_timing))
        or (text == str(cue_number) and precedes_timing and follows_text)
    )
    return lines[:last_index] if is_identifier else lines


def _create_cue(block: _Block, is_unpadded: bool) -> Cue:
    text = _LINE_BREAK.sub("\n", _NON_CUE_BLOCK.sub("", "\n".join(["", *block.lines])))
    text = _LITERAL_LESS_THAN.sub("&lt;", _POSITION.sub("", text))
    lines = [
        " ".join(line.split())
        for line in text.split("\n")
        if strip_markup(line) or "<v" in line.lower()
    ]
    start, end = (parse_timestamp(timestamp, is_unpadded) for timestamp in block.timestamps)
    return Cue(start, end, lines)


def parse_timestamp(timestamp: str, is_unpadded: bool = False) -> float | None:
    """Parse `[[h:]m:]s[.fraction]`. With `is_unpadded`, the fraction counts milliseconds."""
    text = timestamp.replace(" ", "").replace(",", ".")
    text = text.replace(".", ":", text.count(".") - 1)  # 00.01.02.500
    text = re.sub(r"(:\d+):(\d{3})$", r"\1.\2", text)  # 01:02:500
    if not (match := _TIMESTAMP.fullmatch(text)):
        return None
    sign, clock, separator, digits = match.groups("")
    whole_s = reduce(lambda total, field: 60 * total + int(field), clock.split(":"), 0)
    if separator in (":", ";"):
        milliseconds = round(1000 * int(digits[:3]) / _FRAMES_PER_S)
    else:
        milliseconds = int(digits[:3].zfill(3) if is_unpadded else digits[:3].ljust(3, "0"))
    return parse_seconds(f"{sign}{1000 * whole_s + milliseconds}", 1000)


@lru_cache(_MARKUP_CACHE_SIZE)
def strip_markup(markup: str) -> str:
    return " ".join(Caption(text=[markup.strip() or " "]).text.split())


def get_voice_tag(markup: str) -> str | None:
    """Return the speaker in a leading `<v Name>` tag."""
    return Caption(text=[re.sub("^<V", "<v", markup.strip()) or " "]).voice
