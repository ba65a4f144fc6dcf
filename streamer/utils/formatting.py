"""Text formatting of acts and gaps for the terminal and exports, and spreadsheet-safe CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from streamer.core.events import NOT_ENGLISH, Act, Gap
from streamer.core.labels import (
    has_content,
    is_backchannel,
    is_proposal,
    is_question,
    is_unfinished,
)
from streamer.core.text import escape_control_characters, normalize_word

_PRONOUN_I = re.compile(r"(?<!\S)i(?=$|[\s',.?!])")
_SPELLED_LETTERS = re.compile(
    r"(?<![^\W_])(?<!_)((?:[^\W\d_]_)+(?:(?!s\b)[^\W\d_](?!\w))?)(s)?(?!\w)"
)
_QUOTED_END = re.compile(r"[.?!][\"')\u201d\u2019]$")
_YES_OR_NO = frozenset("yes yeah yep mmhmm uhhuh sure okay no nope".split())
_GAP_DESCRIPTIONS = {
    "device": "microphone lost",
    "overload": "computer overloaded",
    "damaged": "recording damaged",
    "paused": "off the record",
    "restart": "Streamer was not running",
}


def join_spelled_letters(text: str) -> str:
    """Convert the spelled letters of corpora and recognizers: `T_V_s` to `TVs`, `o_k` to `OK`."""
    return _SPELLED_LETTERS.sub(
        lambda match: match[1].replace("_", "").upper() + (match[2] or ""), text
    )


def format_text(text: str) -> str:
    return _PRONOUN_I.sub("I", join_spelled_letters(text))


def format_sentence(act: Act) -> str:
    """Capitalize and punctuate `act`. Its label overrides the recognizer's final punctuation."""
    text = format_text(act.text)
    if _QUOTED_END.search(text):
        return _capitalize_and_escape(text)
    unpunctuated = text.rstrip(".,;:?!") or text
    if is_question(act.label) or text.endswith("?"):
        text = f"{unpunctuated}?"
    elif is_unfinished(act.label):
        text = f"{unpunctuated.rstrip('-')} \N{EM DASH}"
    elif not text.endswith((".", "!", "\N{HORIZONTAL ELLIPSIS}")):
        text = f"{unpunctuated}."
    return _capitalize_and_escape(text)


def _capitalize_and_escape(text: str) -> str:
    """Leave a first word that has capitals, such as "iPhone", unchanged."""
    return escape_control_characters(
        text[0].upper() + text[1:] if text.partition(" ")[0].islower() else text
    )


def format_timestamp(seconds: float) -> str:
    minutes, whole_seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return (
        f"{hours}:{minutes:02}:{whole_seconds:02}" if hours else f"{minutes:02}:{whole_seconds:02}"
    )


def describe_gap(gap: Gap) -> str:
    speaker = "everyone" if gap.speaker is None else escape_control_characters(gap.speaker)
    interval = format_timestamp(gap.start)
    interval += "" if gap.ongoing else f" to {format_timestamp(gap.end)}"
    if gap.cause == NOT_ENGLISH:
        return f"Not transcribed from {interval}: {speaker}, the speech is not English"
    return f"Not heard from {interval}: {speaker}, {_GAP_DESCRIPTIONS[gap.reason]}"


def get_label_color(label: str) -> str:
    if is_question(label):
        return "yellow"
    if is_backchannel(label):
        return "green"
    if is_unfinished(label):
        return "red" if label in ("disruption", "fragment") else "magenta"
    return "cyan" if is_proposal(label) or label == "assess" else "blue"


def is_substantive_question(act: Act) -> bool:
    """One-word questions, such as "right?" or "huh?", need no answer."""
    return is_question(act.label) and len(act.words) >= 2


def is_answer_to(act: Act, question: Act) -> bool:
    """A counter-question is not an answer. A lone "yeah" is, even if labelled as a backchannel."""
    if act.replies_to != question.seq or is_question(act.label):
        return False
    return has_content(act.label) or any(
        normalize_word(word) in _YES_OR_NO for word in act.text.split()
    )


def is_response_to(act: Act, question: Act, speakers: Sequence[str]) -> bool:
    """Estimate from speaker, label and timing alone, for acts without `replies_to`."""
    is_other_speaker = act.speaker != question.speaker or len(speakers) == 1
    is_answer = has_content(act.label) and not is_question(act.label)
    return is_other_speaker and is_answer and act.start > (question.start + question.end) / 2


FORMULA_PREFIXES = ("=", "+", "-", "@")
_BYTE_ORDER_MARK = "\ufeff"
"""Without it, Excel decodes the file with the system's legacy encoding."""


def _escape_cell(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_PREFIXES) else text


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    output = io.StringIO()
    # All text is quoted, as a semicolon is the cell separator in some locales.
    csv.writer(output, quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(_escape_cell, row) for row in rows
    )
    return _BYTE_ORDER_MARK + output.getvalue()
