"""Aligns a phrase recognizer's words with the first pass's word times and with the audio.

Attention gives only approximate times, and no pauses. So a word that both passes recognized takes
the first pass's times, and the other words are distributed over the speech between those.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import accumulate, groupby, pairwise, starmap
from typing import NamedTuple

import numpy as np

from streamer.asr.base import ATTENTION_LEAD_S, WordHypothesis
from streamer.audio.vad import FRAME_SAMPLES
from streamer.core.text import normalize_word
from streamer.core.types import SAMPLE_RATE, Samples, Word

_FRAME_S = FRAME_SAMPLES / SAMPLE_RATE
_MIN_PAUSE_S = 0.15
_SILENCE_LEVEL_RATIO = 0.12
_MAX_MATCH_DISTANCE_S = 0.6
_EDGE_TOLERANCE_S, _MAX_EXTENSION_S = 0.1, 0.7
_MIN_WORD_S = 0.06
_MIN_INSERTION_PROBABILITY = 0.15
_MIN_SPEECH_PER_INSERTION_S = 0.08
_MIN_DELETION_WORDS = 3
"""So many consecutive first-pass words without a counterpart are restored. Fewer are noise."""


class Span(NamedTuple):
    start: float
    end: float

    @property
    def duration(self) -> float:
        return self.end - self.start

    @property
    def midpoint(self) -> float:
        return (self.start + self.end) / 2

    def compute_distance(self, other: Span) -> float:
        """Return the time between the two spans, or their overlap as a negative value."""
        return max(self.start, other.start) - min(self.end, other.end)

    def clamp(self, time: float) -> float:
        return min(max(time, self.start), self.end)


def find_active_spans(samples: Samples, start: float) -> list[Span]:
    """Return the spans with energy above the noise floor. `samples` begin at time `start`."""
    frames = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    levels = frames.std(1)
    if not levels.any():
        return []
    floor, peak = np.percentile(levels[levels > 0], [10, 95])
    indices = np.flatnonzero(levels > max(peak * _SILENCE_LEVEL_RATIO, min(2 * floor, peak / 2)))
    times = (start + _FRAME_S * indices).tolist()
    return _join_spans((Span(time, time + _FRAME_S) for time in times), _MIN_PAUSE_S)


def clip_spans(spans: Iterable[Span], bounds: Span) -> list[Span]:
    return [Span(*map(bounds.clamp, span)) for span in spans if span.compute_distance(bounds) < 0]


def drop_context_words(
    hypothesis: Sequence[WordHypothesis], first_pass: Sequence[Word], span: Span, window: Span
) -> Sequence[WordHypothesis]:
    """Drop the words of `window` that are outside `span` and match no word of `first_pass`."""
    matched = [index for index, _ in _match_words(hypothesis, first_pass)]
    start, end = 0, len(hypothesis)
    if window.start < span.start:
        limit = min(matched, default=end)
        while start < limit and hypothesis[start].end < span.start - _EDGE_TOLERANCE_S:
            start += 1
    if window.end > span.end:
        limit = max(matched, default=start - 1)
        while end - 1 > limit and _estimate_span(hypothesis[end - 1]).midpoint > span.end:
            end -= 1
    return hypothesis[start:end]


def count_covered_words(hypothesis: Sequence[WordHypothesis], first_pass: Sequence[Word]) -> int:
    """Return how many leading words of `first_pass` the non-empty `hypothesis` accounts for."""
    count = sum(word.start < hypothesis[-1].end + 2 * _EDGE_TOLERANCE_S for word in first_pass)
    return max([count, *(index + 1 for _, index in _match_words(hypothesis, first_pass))])


def align_words(
    hypothesis: Sequence[WordHypothesis],
    first_pass: Sequence[Word],
    active_spans: Sequence[Span],
    bounds: Span,
) -> list[Word]:
    """Return the words of `hypothesis` with their final times, in order and within `bounds`."""
    aligned: list[Word] = []
    matches = _match_words(hypothesis, first_pass)
    for indices, replaced, gap, anchor in _split_at_matches(
        matches, len(hypothesis), first_pass, bounds
    ):
        words, activity = hypothesis[indices], clip_spans(active_spans, gap)
        if first_pass and not replaced:
            words = _filter_insertions(words, activity, is_last=anchor is None)
        if not words and len(replaced) >= _MIN_DELETION_WORDS:
            aligned += (Word(re.sub(r"^i\b", "I", w.word), w.start, w.end) for w in replaced)
        aligned += _assign_times(words, _find_speech_spans(replaced, activity), gap)
        if anchor:
            aligned.append(Word(hypothesis[indices.stop].text, anchor.start, anchor.end))
    return _enforce_min_duration(aligned, bounds)


def interpolate_times(
    texts: Sequence[str], first_pass: Sequence[Word], active_spans: Sequence[Span], bounds: Span
) -> list[Word]:
    """Give times to untimed words: the first pass's where they match, otherwise by length."""
    tokens = [normalize_word(text) for text in texts], [normalize_word(w.word) for w in first_pass]
    blocks = SequenceMatcher(None, *tokens, autojunk=False).get_matching_blocks()
    matches = [(i + offset, j + offset) for i, j, size in blocks for offset in range(size)]
    words: list[Word] = []
    for indices, replaced, gap, anchor in _split_at_matches(
        matches, len(texts), first_pass, bounds
    ):
        spans = _find_speech_spans(replaced, []) or clip_spans(active_spans, gap) or [gap]
        words += _distribute_words(texts[indices], spans)
        if anchor:
            words.append(Word(texts[indices.stop], anchor.start, anchor.end))
    return words


def _distribute_words(texts: Sequence[str], spans: Sequence[Span]) -> Iterator[Word]:
    """Fill `spans` with `texts` in proportion to their lengths. No word crosses a pause."""
    durations = np.array([_estimate_duration_s(text) for text in texts])
    span_ends = np.cumsum([span.duration for span in spans])
    midpoints = (durations.cumsum() - durations / 2) / durations.sum() * span_ends[-1]
    span_indices = np.searchsorted(span_ends[:-1], midpoints).tolist()
    for span_index, group in groupby(range(len(texts)), span_indices.__getitem__):
        indices, span = list(group), spans[span_index]
        offsets = [0.0, *accumulate(durations[indices].tolist())]
        times = [span.start + span.duration * offset / offsets[-1] for offset in offsets]
        yield from (Word(texts[i], *t) for i, t in zip(indices, pairwise(times), strict=True))


def _split_at_matches(
    matches: Sequence[tuple[int, int]], word_count: int, first_pass: Sequence[Word], bounds: Span
) -> Iterator[tuple[slice, Sequence[Word], Span, Word | None]]:
    """Yield each gap's hypothesis indices, first-pass words and span, and the match after it."""
    for (i, j), (next_i, next_j) in pairwise([(-1, -1), *matches, (word_count, len(first_pass))]):
        anchor = first_pass[next_j] if next_j < len(first_pass) else None
        start = first_pass[j].end if j >= 0 else bounds.start
        gap = Span(start, anchor.start if anchor else bounds.end)
        yield slice(i + 1, next_i), first_pass[j + 1 : next_j], gap, anchor


def _match_words(
    hypothesis: Sequence[WordHypothesis], first_pass: Sequence[Word]
) -> list[tuple[int, int]]:
    """Return the index pairs, in order, of equal words at similar times in the two passes."""
    tokens = [normalize_word(word.word) for word in first_pass]
    best: list[tuple[float, tuple[tuple[int, int], ...]]] = [(0.0, ())] * (len(first_pass) + 1)
    for i, word in enumerate(hypothesis):
        previous_row, token = list(best), normalize_word(word.text)
        for j, other in enumerate(first_pass):
            best[j + 1] = max(best[j], previous_row[j + 1])
            distance_s = max(word.start - other.end, other.start - word.end)
            if token == tokens[j] and distance_s < _MAX_MATCH_DISTANCE_S:
                score, pairs = previous_row[j]
                gain = 1 + 1 / (2 + abs(word.end - other.end))
                best[j + 1] = max(best[j + 1], (score + gain, (*pairs, (i, j))))
    return list(best[-1][1])


def _filter_insertions(
    words: Sequence[WordHypothesis], activity: list[Span], is_last: bool
) -> list[WordHypothesis]:
    """Drop inserted words that have no audio: they are hallucinated, or another speaker's.

    One word may lie within its neighbors' times, except at the end, where it is the next phrase's.
    """
    probable = [word for word in words if word.probability > _MIN_INSERTION_PROBABILITY]
    capacity = (not is_last) + sum(span.duration for span in activity) / _MIN_SPEECH_PER_INSERTION_S
    return probable if len(probable) <= capacity else []


def _join_spans(spans: Iterable[Span], max_gap_s: float) -> list[Span]:
    joined: list[Span] = []
    for span in spans:
        is_adjacent = joined and span.start - joined[-1].end < max_gap_s
        joined.append(Span(joined.pop().start, span.end) if is_adjacent else span)
    return joined


def _find_speech_spans(words: Sequence[Word], activity: list[Span]) -> list[Span]:
    """Return the runs of `words`, and the spans of `activity` that overlap none of them."""
    runs = _join_spans((Span(word.start, word.end) for word in words), 0.01)
    others = (span for span in activity if all(span.compute_distance(run) >= 0 for run in runs))
    return sorted([*runs, *(span for span in others if span.duration >= _MIN_WORD_S)])


def _assign_times(words: Sequence[WordHypothesis], spans: list[Span], gap: Span) -> list[Word]:
    """Assign each word to the nearest of `spans`, and extend the outer words to its edges."""
    if all(word.is_aligned for word in words):
        return [Word(word.text, gap.clamp(word.start), gap.clamp(word.end)) for word in words]

    def find_nearest_span(word: WordHypothesis) -> Span:
        estimate = _estimate_span(word)
        return min(spans, key=estimate.compute_distance, default=Span(*map(gap.clamp, estimate)))

    timed: list[Word] = []
    for span, group in groupby(words, find_nearest_span):
        members = list(group)
        start = _estimate_span(members[0]).start - _MAX_EXTENSION_S
        end = members[-1].end + _MAX_EXTENSION_S
        times = map(span.clamp, [start, *starmap(_estimate_boundary, pairwise(members)), end])
        timed += (Word(w.text, *pair) for w, pair in zip(members, pairwise(times), strict=True))
    return timed


def _enforce_min_duration(words: list[Word], bounds: Span) -> list[Word]:
    """Lengthen very short words by shortening their neighbors."""
    min_duration_s = min(_MIN_WORD_S, bounds.duration / max(len(words), 1))
    adjusted, end = [], bounds.start
    for index, word in enumerate(words):
        latest_end = bounds.end - min_duration_s * (len(words) - 1 - index)
        start = max(min(word.start, latest_end - min_duration_s), end)
        end = max(min(max(word.end, start + min_duration_s), latest_end), start)
        adjusted.append(Word(word.word, *(bounds.clamp(round(time, 3)) for time in (start, end))))
    return adjusted


def _estimate_span(word: WordHypothesis) -> Span:
    """The end of `word` is more reliable than its start, which includes the preceding pause."""
    if word.is_confirmed:
        return Span(word.start, word.end)
    return Span(max(word.start, word.end - _estimate_duration_s(word.text)), word.end)


def _estimate_boundary(word: WordHypothesis, next_word: WordHypothesis) -> float:
    """Attention leaves a word near its midpoint, so a longer word extends further past that."""
    duration_s = _estimate_duration_s(word.text)
    fraction = duration_s / (duration_s + _estimate_duration_s(next_word.text))
    return word.end - ATTENTION_LEAD_S + fraction * (next_word.end - word.end)


def _estimate_duration_s(text: str) -> float:
    return 0.08 + 0.05 * sum(3 if c.isdigit() else c.isalpha() for c in text)
