"""Corrects the count of repeated words and digits from the audio.

An attention decoder cannot count: it loses its position in identical sounds, and its likelihood is
nearly flat across counts. Repetitions resemble each other, so one is a template for the rest.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamer.asr.alignment import Span
from streamer.asr.base import WordHypothesis
from streamer.asr.hallucination_filters import get_loop_threshold
from streamer.audio.spectrum import FRAME_S, compute_mel_power
from streamer.core.text import normalize_word
from streamer.core.types import Samples, Word

_MIN_REPETITIONS = 3
_MAX_UNIT_TOKENS = 4
_ANCHOR_REPETITIONS = 5
"""The template is taken from the first repetitions, because a decoder loop has no valid times."""
_NUMERAL = re.compile(r"(\d[-,.?!]*)+")
_BAND_COUNT, _CEPSTRUM_COUNT = 24, 12
_FRAME_STRIDE = 2
_STEP_S = _FRAME_STRIDE * FRAME_S
_SILENCE_POWER_RATIO = 3e-3
_MIN_TOKEN_FRAMES, _MAX_TOKEN_FRAMES = 6, 36
_MATCH_SIMILARITY = 0.5
"""A frame adds to the score of an alignment if its cosine similarity is above this value."""
_WARP_PENALTY = 0.15
_MIN_COPY_SIMILARITY, _COPY_SIMILARITY_TOLERANCE = 0.85, 0.15
_MIN_COVERAGE = 0.65


class _Token(NamedTuple):
    """A word, or one digit of a numeral."""

    word: WordHypothesis
    is_continuation: bool = False


class _Frames(NamedTuple):
    """The frames of a window that are not silent."""

    times: NDArray[np.float64]
    features: Samples


def correct_repetitions(
    hypothesis: Sequence[WordHypothesis],
    samples: Samples,
    start: float,
    first_pass: Sequence[Word] = (),
    context: Sequence[Word] = (),
) -> list[WordHypothesis]:
    """Return `hypothesis` with as many repetitions in each run as `samples` contain.

    `samples` begin at time `start`. `context` holds the words in them that precede `hypothesis`;
    a run may begin there. A run that neither `samples` nor `first_pass` confirms is unchanged.
    """
    context_words = [WordHypothesis(word.word, word.start, word.end, 0.0) for word in context]
    context_tokens = list(_split_numerals(context_words))
    tokens = [*context_tokens, *_split_numerals(hypothesis)]
    context_end = context[-1].end if context else start
    corrected: list[_Token] = []
    position = len(context_tokens)
    for first, unit_size, count in _find_runs(
        [normalize_word(token.word.text) for token in tokens]
    ):
        last = first + unit_size * count
        if last <= position:
            continue
        run = tokens[first:last]
        spans = _locate_repetitions(run, unit_size, _extract_frames(samples, start), first_pass)
        # After two repetitions in `context`, the decoder may add a third that is not in the audio.
        if len(spans) >= min(_MIN_REPETITIONS, max(2, (last - position) // unit_size)):
            resized = _resize_run(run, unit_size, spans)
            corrected += tokens[position:first]
            corrected += (t for t in resized if t.word.start + t.word.end > 2 * context_end)
            position = last
    return _join_numerals([*corrected, *tokens[position:]])


def _split_numerals(hypothesis: Sequence[WordHypothesis]) -> Iterator[_Token]:
    for word in hypothesis:
        texts = re.findall(r"\d\D*", word.text) if _NUMERAL.fullmatch(word.text) else [word.text]
        times = np.linspace(word.start, word.end, len(texts) + 1).tolist()
        for index, text in enumerate(texts):
            yield _Token(
                word._replace(text=text, start=times[index], end=times[index + 1]), index > 0
            )


def _join_numerals(tokens: Sequence[_Token]) -> list[WordHypothesis]:
    words: list[WordHypothesis] = []
    for word, is_continuation in tokens:
        if is_continuation and words:
            words[-1] = words[-1]._replace(text=words[-1].text + word.text, end=word.end)
        else:
            words.append(word)
    return words


def _find_runs(texts: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    """Yield the first index, the unit size and the repetition count of each run."""
    first = 0
    while first < len(texts):
        for size in range(1, _MAX_UNIT_TOKENS + 1):
            unit, count = texts[first : first + size], 1
            while texts[first + count * size : first + (count + 1) * size] == unit:
                count += 1
            if count >= _MIN_REPETITIONS:
                yield first, size, count
                first += size * count
                break
        else:
            first += 1


def _resize_run(run: Sequence[_Token], unit_size: int, spans: Sequence[Span]) -> Iterator[_Token]:
    """Yield one unit for each span. The first and the last keep their case and punctuation."""
    count = len(run) // unit_size
    probability = max(token.word.probability for token in run)
    for index, span in enumerate(spans):
        source = count - 1 if index == len(spans) - 1 else min(index, count - 2)
        times = np.linspace(span.start, span.end, unit_size + 1).tolist()
        for offset, token in enumerate(run[source * unit_size : (source + 1) * unit_size]):
            word = token.word._replace(
                start=times[offset],
                end=times[offset + 1],
                probability=probability,
                is_confirmed=True,
            )
            yield token._replace(word=word)


def _locate_repetitions(
    run: Sequence[_Token], unit_size: int, frames: _Frames, first_pass: Sequence[Word]
) -> list[Span]:
    """Return the span of each repetition, or no spans if the evidence is insufficient."""
    start = run[0].word.start
    anchor = Span(start, run[: _ANCHOR_REPETITIONS * unit_size][-1].word.end)
    is_loop = len(run) >= get_loop_threshold(unit_size) * unit_size
    end = (run[_MIN_REPETITIONS * unit_size - 1] if is_loop else run[-1]).word.end
    times = frames.times[(frames.times >= start) & (frames.times <= end)]
    for spans in (
        _match_template(frames, anchor, unit_size),
        *_match_first_pass(
            first_pass, normalize_word(run[0].word.text) if unit_size == 1 else None
        ),
    ):
        if len(spans) > 1 and len(times):
            is_covered = (times >= spans[0].start) & (times <= spans[-1].end)
            if is_covered.mean() >= _MIN_COVERAGE:
                return spans
    return []


def _match_first_pass(words: Sequence[Word], text: str | None) -> Iterator[list[Span]]:
    for key, group in groupby(words, lambda word: normalize_word(word.word)):
        if key == text:
            yield [Span(word.start, word.end) for word in group]


def _extract_frames(samples: Samples, start: float) -> _Frames:
    """Return mean-normalized cepstra of unit length. Pauses are removed, as their lengths vary."""
    power = compute_mel_power(samples, _BAND_COUNT)[:, ::_FRAME_STRIDE].T
    total = power.sum(1)
    floor, peak = np.percentile(total, [5, 95])
    indices = np.flatnonzero(total > max(peak * _SILENCE_POWER_RATIO, min(3 * floor, peak / 30)))
    levels = np.log(power[indices] + peak * 1e-4 / _BAND_COUNT + 1e-20)
    angles = np.outer(np.arange(_BAND_COUNT) + 0.5, np.arange(_CEPSTRUM_COUNT)) / _BAND_COUNT
    cepstra = np.einsum("fb,bc->fc", levels, np.cos(np.pi * angles))
    cepstra[:, 0] /= 2
    cepstra -= cepstra.sum(0) / max(len(cepstra), 1)
    cepstra /= np.linalg.norm(cepstra, axis=1, keepdims=True) + 1e-9
    return _Frames((start + _STEP_S * indices).astype(np.float64), cepstra.astype(np.float32))


def _match_template(frames: _Frames, anchor: Span, unit_size: int) -> list[Span]:
    """Return the repetitions of the best template from the middle of `anchor`.

    Each candidate is aligned by dynamic time warping with consecutive copies of itself, forwards
    from its end and backwards from its start. The best one explains the most other frames.
    """
    first, last = np.searchsorted(frames.times, anchor).tolist()
    frame_count, center = len(frames.times), (first + last) // 2
    max_length = min(_MAX_TOKEN_FRAMES * unit_size, (last - first) * 2 // 3)
    candidates = [
        (begin, length)
        for length in range(_MIN_TOKEN_FRAMES * unit_size, max_length + 1, unit_size)
        for begin in range(max(center - length + 1, 0), center + 1, unit_size)
        if begin + length <= frame_count
    ]
    if not candidates:
        return []
    begins, lengths = np.array(candidates).T
    scores = np.einsum("ic,jc->ij", frames.features, frames.features) - _MATCH_SIMILARITY
    forward_scores, forward = _align_copies(scores, begins, lengths)
    backward_scores, backward = _align_copies(
        scores[::-1, ::-1], frame_count - begins - lengths, lengths
    )
    best = int((forward_scores + backward_scores).argmax())
    template = candidates[best][0], forward[best][0]
    earlier = [(frame_count - b, frame_count - a) for a, b in pairwise(backward[best])]
    later = list(pairwise(forward[best]))

    def measure_similarity(copy: tuple[int, int]) -> float:
        block = scores[slice(*copy), slice(*template)]
        return float(block.max(0).mean() + block.max(1).mean()) / 2 + _MATCH_SIMILARITY

    # A neighboring word with the same vowel aligns too, but less well than a repetition.
    reference = max(map(measure_similarity, [*earlier[:1], *later[:1]]), default=0)
    if reference < _MIN_COPY_SIMILARITY:
        return []
    threshold = reference - _COPY_SIMILARITY_TOLERANCE
    copies = [template]
    for side in (earlier, later):
        copies += takewhile(lambda copy: measure_similarity(copy) > threshold, side)
    times = frames.times.tolist()
    return [Span(times[a], times[b - 1] + _STEP_S) for a, b in sorted(copies)]


def _align_copies(
    scores: Samples, begins: NDArray[np.int_], lengths: NDArray[np.int_]
) -> tuple[NDArray[np.float64], list[list[int]]]:
    """Return each template's best total score, and the end frames of it and of its copies."""
    rows, ends = np.arange(len(begins)), begins + lengths
    template_frames = np.minimum(begins[:, None] + np.arange(lengths.max()), len(scores) - 1)
    # [frame, template]: the best score of whole copies up to the frame, and the last copy's start.
    totals = np.full((len(scores) + 1, len(begins)), -np.inf)
    copy_starts = np.zeros(totals.shape, int)
    totals[ends, rows] = 0
    # [template, 2 + template frame]: column 1 enters a new copy, and column 0 is padding.
    paths = np.full((len(begins), lengths.max() + 2), -np.inf)
    starts = np.zeros(paths.shape, int)
    for frame in range(ends.min(), len(scores)):
        paths[:, 1], starts[:, 1] = totals[frame], frame
        best, best_starts = paths[:, 1:-1], starts[:, 1:-1]
        for step in (np.s_[:, 2:], np.s_[:, :-2]):
            warped = paths[step] - _WARP_PENALTY
            best_starts = np.where(warped > best, starts[step], best_starts)
            best = np.maximum(warped, best)
        paths[:, 2:], starts[:, 2:] = best + scores[frame][template_frames], best_starts
        totals[frame + 1] = np.maximum(totals[frame + 1], paths[rows, lengths + 1])
        copy_starts[frame + 1] = starts[rows, lengths + 1]
    edges = totals.argmax(0)[:, None].tolist()
    for row, row_edges in enumerate(edges):
        while row_edges[0] > ends[row]:
            row_edges.insert(0, int(copy_starts[row_edges[0], row]))
    return totals.max(0), edges
