"""Estimates the `ngram` scorer, with counting and smoothing code that `dbn` shares.

The back-off tables use modified Kneser-Ney smoothing (Chen and Goodman).
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamer.core.labels import TagSet
from streamer.core.text import normalize_word
from streamer.corpora.base import LabeledMeeting
from streamer.decoder.scorers.backoff import (
    BOUNDARY_WORD_ID,
    MAX_VOCABULARY,
    UNKNOWN_WORD_ID,
    build_word_ids,
    pack_ngram_key,
)
from streamer.decoder.scorers.ngram import NGRAM_LEVELS

type Ints = NDArray[np.int64]

_PRIOR_STRENGTH = 20.0
_MAX_MODELED_LENGTH = 12
"""Beyond this many words, an act's length has a geometric distribution."""


class Sentence(NamedTuple):
    tokens: list[str]
    labels: tuple[int, int, int] = (0, 0, 0)
    """The speaker's two previous labels, then this act's. `len(tags.labels)` means no label."""


class WordTable(NamedTuple):
    """One row for each word of a text, in order."""

    ids: Ints
    positions: Ints
    """The word's index in its act."""
    is_last: NDArray[np.bool_]
    labels: Ints
    """`Sentence.labels` of its act."""


class NgramCounts(NamedTuple):
    """The sorted distinct (context, word, column) events, and the count of each."""

    context: Ints
    word: Ints
    column: Ints
    counts: Ints


def iterate_sentences(meetings: Iterable[LabeledMeeting], tags: TagSet) -> Iterator[Sentence]:
    for meeting in meetings:
        histories: dict[str, tuple[int, int, int]] = {}
        for act in meeting.acts:
            _, second_last, last = histories.get(act.speaker, (len(tags.labels),) * 3)
            histories[act.speaker] = labels = (second_last, last, tags.labels.index(act.label))
            yield Sentence([normalize_word(word.word) for word in act.words], labels)


def build_vocabulary(sentences: Iterable[Sentence]) -> list[str]:
    """Singletons are excluded, so that they estimate the probability of an unknown word."""
    counts = Counter(token for sentence in sentences for token in sentence.tokens)
    return [word for word, count in counts.most_common(MAX_VOCABULARY - 2) if count > 1]


def build_word_table(sentences: Sequence[Sentence], word_ids: Mapping[str, int]) -> WordTable:
    lengths = np.array([len(sentence.tokens) for sentence in sentences])
    positions = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return WordTable(
        np.array(
            [word_ids.get(token, UNKNOWN_WORD_ID) for each in sentences for token in each.tokens]
        ),
        positions,
        np.roll(positions, -1) == 0,
        np.repeat([sentence.labels for sentence in sentences], lengths, axis=0),
    )


def count_indices(shape: tuple[int, ...], *indices: NDArray[np.integer]) -> NDArray[np.float64]:
    """Return a dense histogram of `shape`, given one index array per axis."""
    np.add.at(counts := np.zeros(shape), indices, 1)
    return counts


def compute_conditional_costs(counts: NDArray[np.float64], levels: int) -> NDArray[np.float64]:
    """Return -log p(last axis | other axes), backing off over the first `levels` axes."""
    probabilities = np.full(counts.shape[-1], 1 / counts.shape[-1])
    for dropped_axes in range(levels, -1, -1):
        marginal = counts.sum(tuple(range(dropped_axes)))
        strength = 1.0 if dropped_axes == levels else _PRIOR_STRENGTH
        total = marginal.sum(-1, keepdims=True) + strength
        probabilities = (marginal + strength * probabilities) / total
    return -np.log(probabilities)


def _find_unique_rows(*columns: Ints) -> tuple[list[Ints], Ints, Ints]:
    """Return the columns of the sorted distinct rows, each row's index in them, and the counts."""
    order = np.lexsort(columns[::-1])
    is_new = np.ones(len(order), bool)
    is_new[1:] = np.any([np.diff(column[order]) != 0 for column in columns], axis=0)
    inverse = np.empty(len(order), np.int64)
    inverse[order] = np.cumsum(is_new) - 1
    return [column[order][is_new] for column in columns], inverse, np.bincount(inverse)


def count_ngrams(context: Ints, word: Ints, column: Ints) -> NgramCounts:
    columns, _, counts = _find_unique_rows(context, word, column)
    return NgramCounts._make([*columns, counts])


def _compute_discounts(counts: Ints) -> NDArray[np.float64]:
    """Return the discount of each count: D1, D2 or D3+."""
    count_of_counts = np.bincount(np.minimum(counts, 5), minlength=6)[1:5] + 1.0
    ratio = count_of_counts[0] / (count_of_counts[0] + 2 * count_of_counts[1])
    k = np.arange(1, 4)
    discounts = k - (k + 1) * ratio * count_of_counts[1:] / count_of_counts[:-1]
    return np.clip(discounts, 0.1, k - 0.05)[np.minimum(counts, 3) - 1]


def _encode_table(name: str, keys: Ints, columns: Ints, values: Any) -> dict[str, NDArray[Any]]:
    return {
        f"{name}.key_steps": np.diff(keys, prepend=0),
        f"{name}.columns": columns.astype(np.uint16),
        f"{name}.log_values": np.log(values).astype(np.float16),
    }


def fit_backoff_level(name: str, ngrams: NgramCounts) -> dict[str, NDArray[Any]]:
    """Return the discounted probabilities and the back-off weights, under the prefix `name`."""
    discounts = _compute_discounts(ngrams.counts)
    (contexts, columns), inverse, _ = _find_unique_rows(ngrams.context, ngrams.column)
    totals = np.bincount(inverse, ngrams.counts)
    keys = pack_ngram_key(ngrams.context, ngrams.word)
    discounted = (ngrams.counts - discounts) / totals[inverse]
    return {
        **_encode_table(f"{name}.discounted", keys, ngrams.column, discounted),
        **_encode_table(
            f"{name}.backoff", contexts, columns, np.bincount(inverse, discounts) / totals
        ),
    }


def fit_ngram(meetings: Sequence[LabeledMeeting], tags: TagSet) -> dict[str, NDArray[Any]]:
    """Return the arrays of the model file."""
    sentences = list(iterate_sentences(meetings, tags))
    vocabulary, label_count = build_vocabulary(sentences), len(tags.labels)
    ids, positions, is_last, histories = build_word_table(sentences, build_word_ids(vocabulary))
    label, is_first = histories[:, 2], positions == 0
    last = np.where(is_first, BOUNDARY_WORD_ID, np.roll(ids, 1))
    second_last = np.where(positions <= 1, BOUNDARY_WORD_ID, np.roll(ids, 2))

    trigrams = count_ngrams(
        np.concatenate(
            [pack_ngram_key(second_last, last)[~is_first], pack_ngram_key(last, ids)[is_last]]
        ),
        np.concatenate([ids[~is_first], np.full(is_last.sum(), BOUNDARY_WORD_ID)]),
        np.concatenate([label[~is_first], label[is_last]]),
    )
    # Lower orders use continuation counts. A first word has no context, and keeps its raw count.
    bigrams = count_ngrams(
        np.concatenate([trigrams.context % MAX_VOCABULARY, last[is_first]]),
        np.concatenate([trigrams.word, ids[is_first]]),
        np.concatenate([trigrams.column, label[is_first]]),
    )
    unigrams = count_ngrams(np.zeros_like(bigrams.word), bigrams.word, bigrams.column)

    # The length distribution is a hazard function, so that its cost accrues word by word.
    capped = np.minimum(positions, _MAX_MODELED_LENGTH - 1)
    endings = count_indices(
        (label_count, _MAX_MODELED_LENGTH, 2), label, capped, is_last.astype(int)
    )
    transitions = count_indices((label_count + 1, label_count), *histories[is_first, 1:].T)
    arrays = {
        "vocabulary": np.array(vocabulary),
        "length": compute_conditional_costs(endings, levels=1),
        "act_bigram": compute_conditional_costs(transitions, levels=1),
    }
    for name, ngrams in zip(NGRAM_LEVELS, (unigrams, bigrams, trigrams), strict=True):
        arrays |= fit_backoff_level(name, ngrams)
    return arrays
