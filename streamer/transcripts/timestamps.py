"""Converts rows to timed words: joins subwords, repairs invalid times and estimates missing ones.

The scorer treats a pause as evidence of an act boundary. So a phrase's slack (its length minus the
estimated duration of its words) becomes a pause only where a boundary is likely, and otherwise
lengthens all its words. Durations and probabilities are rounded from AMI's training meetings.
"""

import re
import unicodedata
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, pairwise
from typing import NamedTuple

from streamer.core.errors import MAX_WORD_LENGTH, StreamerError
from streamer.core.text import FILLERS, Punctuation, get_trailing_punctuation, normalize_word
from streamer.core.types import MAX_SECONDS, Word
from streamer.transcripts.non_speech import remove_non_speech
from streamer.transcripts.rows import Row
from streamer.transcripts.word_clock import SPEAKER_CHANGE

UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u3040-\u30ff\u3400-\u9fff]")
_PUNCTUATION = ".,;:?!-\"'()*\u2013\u2014\u2018\u2019\u201c\u201d\u2026"
_DETACHED_PUNCTUATION = re.compile(r"(?<=\w)\s+([.,;:?!]+)(?!\S)")
_SPEAKER_CHANGE_MARKER = re.compile(r"(?<!\S)>>+")
_MAX_WORD_DURATION_S = 10.0
_LOOKAHEAD_SPANS = 8
_MIN_DURATION_RATIO, _MAX_DURATION_RATIO = 0.6, 3.0
"""Bounds relative to the estimated duration. The minimum applies when the next cue overlaps."""
_SPEECH_WEIGHT_PER_S = 0.1
"""The share of slack that a second of speech receives, relative to the pause after a period."""
_PAUSE_WEIGHTS = {Punctuation.COMMA: 0.15, Punctuation.PERIOD: 1.0, Punctuation.QUESTION: 1.0}
_BOUNDARY_PROBABILITY_AFTER = {
    "mmhmm": 0.5, "yeah": 0.45, "okay": 0.4, "yes": 0.4, "no": 0.3, "right": 0.3,
}  # fmt: skip
_BOUNDARY_PROBABILITY_BEFORE = {
    "but": 0.7, "because": 0.6, "cause": 0.6, "so": 0.55, "and": 0.4, "okay": 0.4, "um": 0.35,
    "yeah": 0.35, "no": 0.35, "well": 0.3, "or": 0.3, "i": 0.25,
}  # fmt: skip


def estimate_duration_s(words: Sequence[str]) -> float:
    return sum(map(_estimate_word_duration_s, words))


def _estimate_word_duration_s(word: str) -> float:
    token = normalize_word(word)
    spelling_s = sum(0.25 if character.isdigit() else 0.047 for character in token)
    is_filler = token in FILLERS or token in ("yeah", "okay")
    return 0.06 + spelling_s + 0.11 * (is_filler + bool(get_trailing_punctuation(word)))


def _compute_pause_weights(words: Sequence[str]) -> list[float]:
    """Return the weight of the pause after each word, from punctuation or else lexical cues."""
    marks = [get_trailing_punctuation(word) for word in words]
    if any(marks):
        return [*(_PAUSE_WEIGHTS.get(mark, 0.0) for mark in marks[:-1]), 0.0]
    return [
        *(_get_boundary_probability(*pair) for pair in pairwise(map(normalize_word, words))),
        0.0,
    ]


def _get_boundary_probability(token: str, next_token: str) -> float:
    if token in _BOUNDARY_PROBABILITY_BEFORE and token not in _BOUNDARY_PROBABILITY_AFTER:
        return 0.0  # `token` probably starts an act.
    return max(
        _BOUNDARY_PROBABILITY_AFTER.get(token, 0.0),
        _BOUNDARY_PROBABILITY_BEFORE.get(next_token, 0.0),
    )


def interpolate_word_times(words: Sequence[str], start: float, end: float) -> list[Word]:
    """Time `words` so that the last ends at `end` if plausible; a cue boundary is then no pause."""
    durations_s, weights = [*map(_estimate_word_duration_s, words)], _compute_pause_weights(words)
    speech_s, pause_weight = sum(durations_s), sum(weights)
    slack_s, speech_weight = end - start - speech_s, _SPEECH_WEIGHT_PER_S * speech_s
    extra_s = slack_s * speech_weight / (speech_weight + pause_weight) if slack_s > 0 else slack_s
    ratio = min(1 + extra_s / speech_s, _MAX_DURATION_RATIO)
    pause_s = max(end - start - ratio * speech_s, 0) / pause_weight if pause_weight else 0.0
    timed_words = []
    for word, duration_s, weight in zip(words, durations_s, weights, strict=True):
        word_end = start + ratio * duration_s
        timed_words.append(Word(word, round(start, 3), round(word_end, 3)))
        start = word_end + weight * pause_s
    return timed_words


def join_subwords(rows: Iterable[Row]) -> Iterator[Row]:
    """Append each continuation to the previous row, and normalize the text to NFC."""
    pending, is_after_space = None, False
    for row in rows:
        text = unicodedata.normalize("NFC", row.text.strip())
        is_continuation, is_after_space = row.is_continuation and not is_after_space, not text
        if not text and not row.is_phrase:
            continue
        if pending and is_continuation and _can_join(pending, text):
            has_duration = text.strip(_PUNCTUATION) and row.end is not None
            pending = pending._replace(
                text=pending.text + text,
                end=row.end if has_duration else pending.end,
                is_phrase=pending.is_phrase or row.is_phrase,
            )
        else:
            yield from [pending] if pending else ()
            pending = row._replace(text=text)
    yield from [pending] if pending else ()


def _can_join(word: Row, subword: str) -> bool:
    is_too_long = len(word.text) + len(subword) > MAX_WORD_LENGTH and not word.is_phrase
    return not (is_too_long or UNSPACED_SCRIPT.match(subword))


def fill_missing_times(rows: Iterable[Row]) -> Iterator[Row]:
    """Give each row a `start`, `end` and `sort_time`. Untimed rows share the gap they lie in."""
    untimed, previous_end, sort_time = list[Row](), 0.0, 0.0
    for row in rows:
        if row.sort_time is None:
            row = row._replace(sort_time=sort_time)
        sort_time = row.sort_time or 0.0
        if untimed and row.start is not None:
            yield from _divide_interval(untimed, previous_end, row.start)
            untimed = []
        if row.start is None or row.end is None or untimed:
            untimed.append(row)
        else:
            yield row
        if row.end is not None:
            yield from _divide_interval(untimed, previous_end, row.end) if untimed else ()
            untimed, previous_end = [], row.end
    yield from _divide_interval(untimed, previous_end, None) if untimed else ()


def _divide_interval(rows: list[Row], previous_end: float, end: float | None) -> Iterator[Row]:
    """Yield one phrase per speaker turn in `rows`, in proportion to its estimated duration."""
    turns = [list(turn) for _, turn in groupby(rows, lambda row: (row.speaker, row.meeting))]
    texts = [" ".join(row.text for row in turn) for turn in turns]
    durations_s = [estimate_duration_s(text.split()) or 1e-3 for text in texts]
    start, remaining_s = previous_end if rows[0].start is None else rows[0].start, sum(durations_s)
    if end is None or end < start:
        end = start + remaining_s
    elif rows[0].start is None and rows[-1].end is not None:
        # Words with only an end time may follow a long silence.
        start = max(start, end - _MAX_DURATION_RATIO * remaining_s)
    for turn, text, duration_s in zip(turns, texts, durations_s, strict=True):
        turn_end = start + (end - start) * duration_s / remaining_s
        yield turn[0]._replace(text=text, start=start, end=turn_end, is_phrase=True)
        start, remaining_s = turn_end, max(remaining_s - duration_s, 1e-9)


class _Span(NamedTuple):
    words: list[str]
    start: float
    end: float
    is_phrase: bool
    speaker_changes: frozenset[int]
    """The indices of the words that follow a `>>`; `len(words)` if one ends the span."""


def generate_timed_words(rows: Iterable[Row], counts: Counter[str]) -> Iterator[Word]:
    """Convert one speaker's fully timed rows to words with non-decreasing starts.

    `counts` accumulates the number of `words`, and of those with `estimated` or `repaired` times.
    Each `>>` between words becomes a `SPEAKER_CHANGE`, which has no duration.
    """
    spans = _skip_empty_spans(map(_tokenize_row, remove_non_speech(rows)))
    lookahead, previous = deque(islice(spans, _LOOKAHEAD_SPANS)), Word("", 0.0, 0.0)
    while lookahead:
        span = lookahead.popleft()
        lookahead.extend(islice(spans, 1))
        if span.is_phrase:
            words = interpolate_word_times(
                span.words, *_fit_phrase_times(span, previous, lookahead)
            )
            counts["estimated"] += len(words)
        else:
            words = [Word(span.words[0], *_repair_word_times(span, previous, lookahead))]
            counts["repaired"] += (words[0].start, words[0].end) != (span.start, span.end)
        counts["words"] += len(words)
        for index, word in enumerate(words):
            if index in span.speaker_changes and previous.word:
                yield Word(SPEAKER_CHANGE, word.start, word.start)
            yield (previous := word)


def _skip_empty_spans(spans: Iterable[_Span]) -> Iterator[_Span]:
    """Drop spans without words, and move each trailing speaker change to the next word."""
    is_pending = False
    for span in spans:
        changes = span.speaker_changes | {0} if is_pending else span.speaker_changes
        is_pending = len(span.words) in changes
        if span.words:
            yield span._replace(speaker_changes=changes)


def _tokenize_row(row: Row) -> _Span:
    words, changes = list[str](), set[int]()
    for turn_index, turn in enumerate(_SPEAKER_CHANGE_MARKER.split(row.text)):
        if turn_index:
            changes.add(len(words))
        texts = _DETACHED_PUNCTUATION.sub(r"\1", turn).split() if row.is_phrase else [turn.strip()]
        words += [
            text[offset : offset + MAX_WORD_LENGTH]
            for text in texts
            if text.strip(_PUNCTUATION)
            for offset in range(0, len(text), MAX_WORD_LENGTH)
        ]
    is_phrase = row.is_phrase or len(words) > 1
    return _Span(words, row.start or 0.0, row.end or 0.0, is_phrase, frozenset(changes))


def _fit_phrase_times(
    span: _Span, previous: Word, lookahead: Sequence[_Span]
) -> tuple[float, float]:
    duration_s, start = estimate_duration_s(span.words), max(span.start, previous.end)
    end = span.end if span.end > start else start + duration_s
    if lookahead and lookahead[0].start < end:
        has_minimum = lookahead[0].is_phrase and span.end > start
        min_duration_s = _MIN_DURATION_RATIO * duration_s if has_minimum else 0.0
        end = min(end, max(lookahead[0].start, start + min_duration_s))
    return min(start, MAX_SECONDS), min(end, MAX_SECONDS)


def _repair_word_times(
    span: _Span, previous: Word, lookahead: Sequence[_Span]
) -> tuple[float, float]:
    start, end = span.start, span.end
    next_starts = [other.start for other in lookahead if other.start >= previous.start]
    # This word is the outlier if two of the following words start before it.
    if next_starts and sum(other < start for other in next_starts) >= min(2, len(lookahead)):
        end = end if previous.end < end < min(next_starts) else min(next_starts)
        return min(max(previous.end, end - estimate_duration_s(span.words)), end), end
    next_start = min((other for other in next_starts if other >= start), default=MAX_SECONDS)
    if start < previous.start or (start < previous.end and end - start > _MAX_WORD_DURATION_S):
        start = min(previous.end, next_start)
    if end < start or (end > next_start and end - start > _MAX_WORD_DURATION_S):
        end = min(round(start + estimate_duration_s(span.words), 3), next_start)
    return start, end


def validate_pushed_words(speaker: str, words: Iterable[Word]) -> list[Word]:
    """Validate words from the Python API, and remove non-speech annotations as for a file."""
    try:
        words = [Word(str.strip(w.word), float(w.start), float(w.end)) for w in words]
    except (AttributeError, TypeError, ValueError) as error:
        raise StreamerError(
            "Invalid `words`: expected a list of Word(text, start, end)."
        ) from error
    for word in words:
        if not 0 <= word.start <= word.end <= MAX_SECONDS:
            raise StreamerError(
                f"{word.word[:30]!r} has start={word.start} and end={word.end}; give times from 0 "
                f"to {MAX_SECONDS:.0f} s, with no negative duration."
            )
        if len(word.word) > MAX_WORD_LENGTH:
            raise StreamerError(
                f"{word.word[:30]!r} is a word of over {MAX_WORD_LENGTH} characters; shorten it."
            )
    # A string can contain a lone surrogate, which no sink can encode.
    rows = (Row(w.word.encode(errors="replace").decode(), w.start, w.end, speaker) for w in words)
    spans = map(_tokenize_row, remove_non_speech(join_subwords(rows)))
    return [Word(text, span.start, span.end) for span in spans for text in span.words]
