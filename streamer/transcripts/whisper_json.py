"""Readers for the JSON of Whisper, WhisperX, OpenAI's API and whisper.cpp."""

import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from statistics import median_low
from typing import Any

from msgspec import Struct, field

from streamer.transcripts.json_document import JsonDocument
from streamer.transcripts.rows import (
    JsonText,
    Row,
    assign_speakers,
    get_first_text,
    parse_seconds,
    sort_by_start,
)
from streamer.transcripts.timestamps import UNSPACED_SCRIPT

WORD_PATHS = ("words.*.word", "words.*.text")
SEGMENT_WORD_PATHS = tuple(f"segments.*.{path}" for path in WORD_PATHS)
_CONTROL_TOKEN = re.compile(r"\[_\w+\]|<\|.*\|>")
_MAX_SUBWORDS = 20
_PREFIX_WORD_COUNT = 3
"""If this many leading words of a phrase match the next words, its times are ignored."""


class _Turn(Struct):
    start: Any = None
    end: Any = None
    speaker: JsonText = None
    speaker_id: JsonText = None

    def to_turn_row(self) -> Row:
        speaker = get_first_text(self.speaker, self.speaker_id)
        return Row("", parse_seconds(self.start), parse_seconds(self.end), speaker)


class _Item(_Turn):
    """A word or a segment, with times in seconds."""

    word: JsonText = None
    text: JsonText = None
    words: list[_Item | None] | None = None

    def to_row(self, has_leading_spaces: bool = False, is_phrase: bool = False) -> Row:
        text = next((str(text) for text in (self.text, self.word) if text is not None), "")
        is_continuation = has_leading_spaces and not text.startswith(" ")
        return Row(text, *self.to_turn_row()[1:4], is_phrase, is_continuation)


def read_whisper(document: JsonDocument) -> Iterator[Row]:
    rows, turns = _read_words(document), _read_separate_turns(document)
    return assign_speakers(rows, turns) if turns else rows


def _has_speakers(document: JsonDocument, key: str) -> bool:
    return document.has(f"{key}.*.speaker", f"{key}.*.speaker_id")


def _has_leading_spaces(document: JsonDocument, *paths: str) -> bool:
    """Tell whether most values at one of `paths` start with a space, as Whisper's words do."""
    return any(
        2 * sum(isinstance(value, str) and value.startswith(" ") for value in values) > len(values)
        for values in map(document.select, paths)
    )


def _read_separate_turns(document: JsonDocument) -> list[Row]:
    """Read the speakers of a list such as `paragraphs`, if the words and segments have none."""
    keys = [k for k in document.get_keys("") if k.isidentifier() and _has_speakers(document, k)]
    if not keys or {"words", "segments"} & {*keys} or document.has("segments.*.words.*.speaker"):
        return []
    key = max(keys, key=lambda key: document.has(f"{key}.*.start"))
    turns = [turn.to_turn_row() for turn in document.convert_values(f"{key}.*", _Turn)]
    if len(turns) > 1 and all(turn.start is None or turn.end is None for turn in turns):
        raise ValueError(f"the speakers in `{key}` have no start and end")
    return sort_by_start(turns)


def _read_words(document: JsonDocument) -> Iterator[Row]:
    segments = document.convert_values("segments.*", _Item)
    has_spaces = _has_leading_spaces(document, *WORD_PATHS, *SEGMENT_WORD_PATHS)
    if document.has(*WORD_PATHS) and (
        _has_speakers(document, "words") or not document.has(*SEGMENT_WORD_PATHS)
    ):
        words = (word.to_row(has_spaces) for word in document.convert_values("words.*", _Item))
        phrases = turns = [segment.to_row(is_phrase=True) for segment in segments]
        if not document.has("segments.*.text"):
            phrases = [Row(str(text), None, None) for text in document.select("text")]
        yield from assign_speakers(_restore_spelling(words, phrases), turns)
        return
    for segment in segments:
        subwords = [word.to_row(has_spaces) for word in segment.words or () if word]
        yield from _expand_segment(segment.to_row(is_phrase=True), subwords)


class _CppOffsets(Struct):
    start_ms: Any = field(name="from", default=None)
    end_ms: Any = field(name="to", default=None)


class _CppItem(Struct):
    """A segment or a token. With `--max-len 1`, a segment is also a word or a subword."""

    text: str | None = None
    offsets: _CppOffsets = field(default_factory=_CppOffsets)
    speaker: JsonText = None
    tokens: list[_CppItem] = []

    def to_row(self, has_leading_spaces: bool) -> Row:
        times = parse_seconds(self.offsets.start_ms, 1000), parse_seconds(self.offsets.end_ms, 1000)
        speaker = None if self.speaker == "?" else get_first_text(self.speaker)
        text = self.text or ""
        is_phrase = len(text.split(maxsplit=1)) > 1
        return Row(text, *times, speaker, is_phrase, has_leading_spaces and text[:1] != " ")


def read_whisper_cpp(document: JsonDocument) -> Iterator[Row]:
    has_spaces = _has_leading_spaces(document, "transcription.*.text")
    for segment in document.convert_values("transcription.*", _CppItem):
        tokens = (token.to_row(has_leading_spaces=True) for token in segment.tokens)
        subwords = [token for token in tokens if not _CONTROL_TOKEN.fullmatch(token.text)]
        yield from _expand_segment(segment.to_row(has_spaces), subwords)


def _expand_segment(segment: Row, subwords: list[Row]) -> Iterator[Row]:
    """Yield the rows of `segment`, which supplies their missing speakers and outer times."""
    subwords = [subword for subword in subwords if subword.text.strip()]
    rows = _align_with_text(segment.text, subwords) if subwords else [segment]
    starts = [row.start for row in rows if row.start is not None]
    sort_time = median_low(starts) if starts else segment.start
    speaker = get_first_text(segment.speaker, *(row.speaker for row in rows))
    rows[0] = rows[0]._replace(is_continuation=segment.is_continuation)
    if rows[0].start is None:
        rows[0] = rows[0]._replace(start=segment.start, is_phrase=True)
    if rows[-1].end is None:
        rows[-1] = rows[-1]._replace(end=segment.end, is_phrase=True)
    for row in rows:
        speaker = row.speaker or segment.speaker or speaker
        yield row._replace(speaker=speaker, sort_time=sort_time)


def _align_with_text(text: str, subwords: list[Row]) -> list[Row]:
    """Mark the subwords that are adjacent in `text`, and insert words that an aligner omitted."""
    rows, cursor = list[Row](), 0
    for subword in [*subwords, None]:
        index = text.find(subword.text.strip(), cursor) if subword else len(text)
        if index < 0:
            return subwords
        # Characters adjacent to a subword are its punctuation; the sentinel "x" excludes them.
        between = f"{'x' if rows else ' '}{text[cursor:index]}{'x' if subword else ' '}"
        if omitted := re.findall(r"(?<=\s)\S+(?=\s)", between):
            rows.append(Row(" ".join(omitted), None, None, is_phrase=True))
        if subword:
            rows.append(subword._replace(is_continuation=index == cursor))
            cursor = index + len(subword.text.strip())
    return rows


def _restore_spelling(words: Iterable[Row], phrases: Iterable[Row]) -> Iterator[Row]:
    """Respell `words` from the text of `phrases`, up to the first mismatch in each phrase.

    OpenAI's API lists unpunctuated words ("follow", "up", "1", "500") separately from the text.
    A phrase with no listed words is yielded whole.
    """
    queue = _WordQueue(words)
    for phrase in phrases:
        if queue.has_no_words_of(phrase):
            yield phrase
            continue
        for match in re.finditer(r"\S+", phrase.text):
            if word := queue.pop_matching(match[0]):
                yield word
            elif _normalize_text(match[0]):
                while phrase.end and (word := queue.peek()) and (word.start or 0) < phrase.end:
                    yield queue.pop()
                break
    while queue.peek():
        yield queue.pop()


def _normalize_text(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFC", text).casefold()))


class _WordQueue:
    def __init__(self, words: Iterable[Row]) -> None:
        self._words, self._lookahead = iter(words), deque[Row]()
        self._consumed_until_s, self._is_last_timed = 0.0, True

    def peek(self, index: int = 0) -> Row | None:
        if len(self._lookahead) == index and (word := next(self._words, None)):
            self._lookahead.append(word)
        return self._lookahead[index] if index < len(self._lookahead) else None

    def pop(self) -> Row:
        word = self._lookahead.popleft()
        self._consumed_until_s = max(self._consumed_until_s, word.end or 0.0)
        self._is_last_timed = word.end is not None
        return word

    def has_no_words_of(self, phrase: Row) -> bool:
        if phrase.start is None or phrase.end is None or not self._is_last_timed:
            return False
        word, prefix = self.peek(), "".join(phrase.text.split()[:_PREFIX_WORD_COUNT])
        is_later = word is None or (word.start or 0) >= phrase.end
        return (
            self._consumed_until_s <= phrase.start and is_later and not self._count_matching(prefix)
        )

    def pop_matching(self, text: str) -> Row | None:
        """Pop the next words as one row, if their concatenation matches `text`."""
        if UNSPACED_SCRIPT.search(text) or not (count := self._count_matching(text)):
            return None
        subwords = [self.pop() for _ in range(count)]
        spelling = max(text, "".join(subword.text.strip() for subword in subwords), key=len)
        # A symbol such as "%" may be listed as a word.
        while (
            (word := self.peek()) and not _normalize_text(word.text) and word.text.strip() in text
        ):
            self.pop()
        return subwords[0]._replace(text=spelling, end=subwords[-1].end, is_continuation=False)

    def _count_matching(self, text: str) -> int:
        expected, prefix = _normalize_text(text), ""
        for index in range(_MAX_SUBWORDS):
            word = self.peek(index)
            if not word or not expected.startswith(prefix := prefix + _normalize_text(word.text)):
                break
            if prefix == expected:
                return index + 1
        return 0
