"""Backoff language models, stored as sparse tables with one column per label."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Arrays = Mapping[str, NDArray[Any]]

UNKNOWN_WORD_ID, BOUNDARY_WORD_ID = 0, 1
_KEY_BITS = 20
MAX_VOCABULARY = 1 << _KEY_BITS


def build_word_ids(vocabulary: Sequence[str]) -> dict[str, int]:
    return {word_id: index for index, word_id in enumerate(vocabulary, BOUNDARY_WORD_ID + 1)}


def pack_ngram_key(*ids: Any) -> Any:
    """Pack up to three word IDs, or arrays of them, into one integer key."""
    key = 0
    for word_id in ids:
        key = key << _KEY_BITS | word_id
    return key


class SparseRows:
    """Rows of `width` values, stored as (key, column, value) entries sorted by key."""

    def __init__(self, arrays: Arrays, name: str, width: int, default: float) -> None:
        # The keys are delta-encoded, which compresses much better.
        self._keys = np.cumsum(arrays[f"{name}.key_steps"])
        self._columns = arrays[f"{name}.columns"]
        self._values = np.exp(arrays[f"{name}.log_values"].astype(np.float32))
        self._default_row = np.full(width, default)

    def get_row(self, key: int) -> NDArray[np.float64]:
        start, end = self._keys.searchsorted((key, key + 1)).tolist()
        if start == end:
            return self._default_row
        values = self._default_row.copy()
        values[self._columns[start:end]] = self._values[start:end]
        return values


class BackoffLevel:
    """One level of an interpolated Kneser-Ney model."""

    def __init__(self, arrays: Arrays, name: str, width: int) -> None:
        self._discounted = SparseRows(arrays, f"{name}.discounted", width, 0.0)
        self._backoff = SparseRows(arrays, f"{name}.backoff", width, 1.0)

    def compute_probabilities(
        self, context_key: int, word_id: int, lower_order: NDArray[np.float64] | float
    ) -> NDArray[np.float64]:
        return (
            self._discounted.get_row(pack_ngram_key(context_key, word_id))
            + self._backoff.get_row(context_key) * lower_order
        )
