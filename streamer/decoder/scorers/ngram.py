"""The model of Zimmermann et al. (2005): trigrams and lengths per act type, and an act bigram."""

from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from streamer.decoder.grammar import CLOSE, NO_SCORES, STAY, Costs, Grammar, Scorer, Scores
from streamer.decoder.scorers.backoff import (
    BOUNDARY_WORD_ID,
    UNKNOWN_WORD_ID,
    Arrays,
    BackoffLevel,
    build_word_ids,
    pack_ngram_key,
)
from streamer.decoder.timeline import Observation, WordObservation

NGRAM_LEVELS = ("unigram", "bigram", "trigram")
_CONTEXT_LENGTH_COUNT = 3


class NgramEngine:
    """The weights `words`, `length` and `sequence` are the paper's lambda 1, 2 and 3."""

    def __init__(self, arrays: Arrays) -> None:
        self.word_ids = build_word_ids(arrays["vocabulary"].tolist())
        self._act_bigram, self._length_costs = arrays["act_bigram"], arrays["length"]
        self._label_count = self._act_bigram.shape[1]
        self._levels = [BackoffLevel(arrays, name, self._label_count) for name in NGRAM_LEVELS]
        self._get_probabilities = lru_cache(maxsize=1 << 13)(self._compute_probabilities)

    def _compute_probabilities(self, *word_ids: int) -> NDArray[np.float64]:
        lower_order = (
            self._get_probabilities(*word_ids[1:])
            if len(word_ids) > 1
            else 1 / (len(self.word_ids) + 2)
        )
        return self._levels[len(word_ids) - 1].compute_probabilities(
            pack_ngram_key(*word_ids[:-1]), word_ids[-1], lower_order
        )

    def compute_word_costs(self, before_last: int, last: int, word: int) -> Costs:
        """Return the costs for the three act lengths that a trigram can distinguish."""
        lookup = self._get_probabilities
        stay = [
            lookup(BOUNDARY_WORD_ID, word),
            lookup(BOUNDARY_WORD_ID, last, word),
            lookup(before_last, last, word),
        ]
        close = lookup(last, word, BOUNDARY_WORD_ID)
        costs = -np.log([stay, [lookup(BOUNDARY_WORD_ID, word, BOUNDARY_WORD_ID), close, close]])
        costs[CLOSE] += costs[STAY]
        return costs.swapaxes(0, 1)

    def build_grammar(self, weights: Mapping[str, float]) -> Grammar:
        opening_costs = weights["sequence"] * self._act_bigram
        if not weights["length"]:
            return Grammar(self._label_count, _CONTEXT_LENGTH_COUNT, opening_costs)
        return Grammar(
            self._label_count,
            self._length_costs.shape[1],
            opening_costs,
            weights["length"] * self._length_costs,
        )

    def create_scorer_factory(self, weights: Mapping[str, float]) -> Callable[[], Scorer]:
        row_indices = np.minimum(
            np.arange(self.build_grammar(weights).act_length_count), _CONTEXT_LENGTH_COUNT - 1
        )
        return lambda: _NgramScorer(self, weights["words"], row_indices)


class _NgramScorer:
    def __init__(self, engine: NgramEngine, weight: float, row_indices: NDArray[np.int64]) -> None:
        self._engine, self._weight, self._row_indices = engine, weight, row_indices
        self._context = (BOUNDARY_WORD_ID, BOUNDARY_WORD_ID)
        self._word_count = 0

    def step(self, observation: Observation) -> Scores:
        if not isinstance(observation, WordObservation):
            return NO_SCORES
        word = self._engine.word_ids.get(observation.token, UNKNOWN_WORD_ID)
        costs = self._weight * self._engine.compute_word_costs(*self._context, word)
        self._context = (self._context[1], word)
        self._word_count += 1
        return Scores(self._word_count - 1, [costs[self._row_indices]])
