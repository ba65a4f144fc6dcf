"""Aligns the words of edited rows with the exported words, and assigns their timestamps."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from streamer.core.errors import StreamerError
from streamer.core.events import Act, Event
from streamer.core.labels import is_question
from streamer.core.text import get_trailing_punctuation, normalize_word
from streamer.core.types import Word
from streamer.exports.document import deserialize_events
from streamer.transcripts.timestamps import estimate_duration_s, interpolate_word_times
from streamer.utils.formatting import format_sentence, format_text, join_spelled_letters


class Row(NamedTuple):
    """An act as read from the edited file. A missing value is None."""

    location: str
    """File and row or tier, for error messages."""
    speaker: str
    label: str
    text: str
    start: float | None
    end: float | None
    origin: Act | None
    """The act that was exported to this row. A copied row shares it."""
    is_sentence: bool
    """`text` has the capitalization and final punctuation that the export adds."""


class EditedExport(NamedTuple):
    rows: list[Row]
    originals: list[Event]
    is_finished: bool
    media: tuple[Path, ...] = ()


def parse_original_events(text: str, location: str) -> list[Event]:
    try:
        return deserialize_events(text) if text.strip() else []
    except ValueError as error:
        raise StreamerError(
            f"{location} has a damaged `original`; restore it, or empty it to have its "
            "word times estimated."
        ) from error


_SEARCH_MARGIN_S = 2.0
_UNFINISHED_MARK = "\N{EM DASH}"


@dataclass(eq=False)
class ExportedWord:
    """A word as it was exported."""

    word: Word
    act: Act
    spellings: tuple[str, ...]
    """The forms in which an export may have displayed it."""
    row: int | None = None
    """Index of the row that it is aligned to."""


class Token(NamedTuple):
    text: str
    source: ExportedWord | None
    """The exported word that supplies its timestamps."""


def _get_match_key(text: str) -> str:
    return normalize_word(text) or text


def _list_exported_words(act: Act) -> list[ExportedWord]:
    displayed = format_sentence(act).removesuffix(_UNFINISHED_MARK).split()
    displayed = displayed if len(displayed) == len(act.words) else [word.word for word in act.words]
    return [
        ExportedWord(
            word, act, (word.word, join_spelled_letters(word.word), format_text(word.word), form)
        )
        for word, form in zip(act.words, displayed, strict=True)
    ]


class WordAligner:
    """Aligns each exported word to at most one row."""

    def __init__(self, acts: Sequence[Act]) -> None:
        self._acts = sorted(acts, key=lambda act: act.start)
        self._starts = [act.start for act in self._acts]
        self._latest_ends = list(accumulate((act.end for act in self._acts), max))
        self.words = {act.seq: _list_exported_words(act) for act in acts}
        self._is_punctuated = any(get_trailing_punctuation(act.text) for act in acts)

    def align(self, rows: Sequence[Row]) -> list[list[Token]]:
        tokens = [self._match_unedited_row(row_index, row) for row_index, row in enumerate(rows)]
        intervals = list(_iter_row_intervals(rows))
        edited = [row_index for row_index, row_tokens in enumerate(tokens) if not row_tokens]
        for row_index in edited:
            tokens[row_index] = [
                Token(text, None) for text in self._split_row_text(rows[row_index])
            ]
        # Each pass completes for all rows before the next, less reliable one claims any word.
        for row_index in edited:
            if origin := rows[row_index].origin:
                self._match_identical(
                    row_index, tokens[row_index], [self._list_unmatched([origin])]
                )
        speaker_words = {
            row_index: self._find_nearby_words(rows[row_index], *intervals[row_index])
            for row_index in edited
        }
        for row_index in edited:
            self._match_identical(row_index, tokens[row_index], speaker_words[row_index])
        for row_index in edited:
            _match_substitutions(
                row_index, tokens[row_index], speaker_words[row_index], *intervals[row_index]
            )
        return tokens

    def _match_unedited_row(self, row_index: int, row: Row) -> list[Token]:
        if row.origin is None or row.text not in (row.origin.text, format_sentence(row.origin)):
            return []
        words = self.words[row.origin.seq]
        if any(word.row is not None for word in words):
            return []
        for word in words:
            word.row = row_index
        return [Token(word.word.word, word) for word in words]

    def _split_row_text(self, row: Row) -> list[str]:
        """Drop punctuation that only reflects the label; it would leak boundaries to a model."""
        texts = row.text.split()
        if row.is_sentence:
            texts = [text for text in texts if text != _UNFINISHED_MARK] or texts
            if not self._is_punctuated:
                was_question = row.origin and is_question(row.origin.label)
                marks = ".?" if was_question or is_question(row.label) else "."
                texts[-1] = texts[-1].rstrip(marks) or texts[-1]
        return texts

    def _list_unmatched(self, acts: Sequence[Act]) -> list[ExportedWord]:
        return [word for act in acts for word in self.words[act.seq] if word.row is None]

    def _find_nearby_words(self, row: Row, start: float, end: float) -> list[list[ExportedWord]]:
        """Return each speaker's unmatched words near the interval, the row's speaker first."""
        first = bisect_left(self._latest_ends, start - _SEARCH_MARGIN_S)
        acts_by_speaker: dict[str, list[Act]] = defaultdict(list)
        acts_by_speaker[(row.origin or row).speaker] = []
        for act in self._acts[first : bisect_right(self._starts, end + _SEARCH_MARGIN_S)]:
            if act.end >= start - _SEARCH_MARGIN_S:
                acts_by_speaker[act.speaker].append(act)
        return [self._list_unmatched(acts) for acts in acts_by_speaker.values()]

    def _match_identical(
        self, row_index: int, tokens: list[Token], speaker_words: list[list[ExportedWord]]
    ) -> None:
        """Align unmatched tokens with identical words of a single speaker."""
        for run, earliest, latest in _find_unmatched_runs(tokens):
            keys, best = (
                [_get_match_key(tokens[position].text) for position in run],
                list[tuple[int, ExportedWord]](),
            )
            for candidates in speaker_words:
                unmatched = [
                    w for w in candidates if w.row is None and earliest <= w.word.start <= latest
                ]
                matcher = SequenceMatcher(
                    None, keys, [_get_match_key(w.word.word) for w in unmatched], False
                )
                pairs = [
                    (run[a + n], unmatched[b + n])
                    for a, b, size in matcher.get_matching_blocks()
                    for n in range(size)
                ]
                # A few words in common with another speaker may be a coincidence.
                if len(pairs) > len(best) and (
                    candidates is speaker_words[0] or 2 * len(pairs) > len(run)
                ):
                    best = pairs
            for position, word in best:
                word.row, text = row_index, tokens[position].text
                is_same = text in word.spellings or (
                    position == 0 and text == word.word.word.title()
                )
                tokens[position] = Token(word.word.word if is_same else text, word)


def _iter_row_intervals(rows: Sequence[Row]) -> Iterator[tuple[float, float]]:
    """Yield each row's interval. A row without times inherits that of the previous row."""
    interval = (0.0, 0.0)
    for row in rows:
        if times := [time for time in (row.start, row.end) if time is not None]:
            interval = (min(times), max(times))
        elif row.origin:
            interval = (row.origin.start, row.origin.end)
        yield interval


def _find_unmatched_runs(tokens: Sequence[Token]) -> list[tuple[range, float, float]]:
    """Return each run, with the starts of the words on either side of it."""
    starts = {
        position: token.source.word.start for position, token in enumerate(tokens) if token.source
    }
    edges = [-1, *starts, len(tokens)]
    return [
        (range(before + 1, after), starts.get(before, 0.0), starts.get(after, float("inf")))
        for before, after in pairwise(edges)
        if after > before + 1
    ]


def _match_substitutions(
    row_index: int,
    tokens: list[Token],
    speaker_words: list[list[ExportedWord]],
    start: float,
    end: float,
) -> None:
    """Align a run of new words with an equally long run of deleted words."""
    for run, earliest, latest in _find_unmatched_runs(tokens):
        deleted = [
            word
            for word in speaker_words[0]
            if word.row is None and max(earliest, start) <= word.word.start < min(latest, end)
        ]
        for position, word in zip(run, deleted, strict=True) if len(deleted) == len(run) else ():
            word.row, tokens[position] = row_index, Token(tokens[position].text, word)


_MIN_DURATION_RATIO = 0.4
"""New words with less than this fraction of their estimated duration displace a neighbor."""


def assign_word_times(
    tokens: Sequence[Token], start: float | None, end: float | None
) -> list[Word]:
    """Return words within `start` and `end`, with their exported times where possible.

    Requires `start`, `end`, or a token with a source.
    """
    texts = [token.text for token in tokens]
    words = [
        Word(text, source.word.start, source.word.end) if source else None
        for text, source in tokens
    ]
    words = [_clip_word(word, start, end) if word else None for word in words]
    while run := _find_untimed_run(words):
        first, last = run
        before = words[first - 1] if first else None
        after = words[last] if last < len(words) else None
        start_s, end_s = before.end if before else start, after.start if after else end
        estimated_s = estimate_duration_s(texts[first:last])
        if start_s is None:
            assert end_s is not None
            start_s = max(end_s - estimated_s, 0.0)
        end_s = start_s + estimated_s if end_s is None else end_s
        if end_s - start_s < _MIN_DURATION_RATIO * estimated_s and (before or after):
            words[first - 1 if before else last] = None
        else:
            if before and not after:  # The rest of a merged row came after a pause.
                start_s = max(start_s, end_s - estimated_s)
            words[first:last] = interpolate_word_times(
                texts[first:last], start_s, max(start_s, end_s)
            )
    return [word for word in words if word]


def _clip_word(word: Word, start: float | None, end: float | None) -> Word | None:
    start_s = word.start if start is None else max(word.start, start)
    end_s = word.end if end is None else min(word.end, end)
    is_unclipped = (start_s, end_s) == (word.start, word.end)
    return Word(word.word, start_s, end_s) if start_s < end_s or is_unclipped else None


def _find_untimed_run(words: Sequence[Word | None]) -> tuple[int, int] | None:
    first = 0
    for is_untimed, run in groupby(words, lambda word: word is None):
        length = len(list(run))
        if is_untimed:
            return first, first + length
        first += length
    return None
