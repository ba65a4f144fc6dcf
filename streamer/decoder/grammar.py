"""The search's interface to a model: a `Scorer` of words, and a `Grammar` of act sequences."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from streamer.decoder.timeline import Observation

STAY, CLOSE = 0, 1

type Costs = NDArray[np.float64]
"""One word's costs, indexed [act length, STAY or CLOSE, label].

The act length is the number of words in the open act before this one. The last row also applies to
all greater lengths, and there are at least two rows.
"""


class Scores(NamedTuple):
    """Costs of consecutive words, starting at the speaker's word index `first`.

    They may revise earlier costs, and may omit the newest word until the pause after it reaches its
    last checkpoint. For a `LookaheadObservation` they are empty or end with the lookahead word,
    whose index the next word reuses.
    """

    first_index: int
    costs: Sequence[Costs]


NO_SCORES = Scores(0, ())


class Scorer(Protocol):
    """Scores the observations of one speaker, in order."""

    def step(self, observation: Observation) -> Scores: ...


INSIDE = 255
"""The decision for a word that does not end its act. Otherwise it is the label index."""

type State = tuple[tuple[int, ...], int]
"""The label history, and the length of the open act, which is 0 between acts."""


class Move(NamedTuple):
    column: int
    """The index of the word's cost in the flattened [STAY or CLOSE, label] row."""
    cost: float
    decision: bytes
    state: State


class Grammar:
    """The moves of the search, and their word-independent costs, which must not be negative.

    `opening_costs` is indexed [*history, label], oldest label first. Without it, an act has no
    label until it closes. `ending_costs` is indexed [*history, act length, STAY or CLOSE], where
    the history ends with the open act. In a history, `label_count` means "no act yet".
    """

    def __init__(
        self,
        label_count: int,
        act_length_count: int,
        opening_costs: NDArray[np.float64] | None = None,
        ending_costs: NDArray[np.float64] | None = None,
    ) -> None:
        self.label_count, self.act_length_count = label_count, act_length_count
        self._opening_costs, self._ending_costs = opening_costs, ending_costs
        self.start_state: State = (
            (label_count,) * (1 if opening_costs is None else opening_costs.ndim - 1),
            0,
        )
        self._moves: dict[State, tuple[Move, ...]] = {}

    def get_moves(self, state: State) -> tuple[Move, ...]:
        if state not in self._moves:
            self._moves[state] = tuple(self._list_moves(*state))
        return self._moves[state]

    def get_opening_costs(self, history: tuple[int, ...]) -> NDArray[np.float64]:
        return (
            np.zeros(self.label_count)
            if self._opening_costs is None
            else self._opening_costs[history].copy()
        )

    def _list_moves(self, history: tuple[int, ...], act_length: int) -> Iterator[Move]:
        inside, next_length = bytes([INSIDE]), min(act_length + 1, self.act_length_count - 1)
        if self._opening_costs is None:
            yield Move(0, 0.0, inside, (history, next_length))
            for label in range(self.label_count):
                yield Move(self.label_count + label, 0.0, bytes([label]), ((label,), 0))
            return
        for label in range(self.label_count) if act_length == 0 else history[-1:]:
            next_history = (*history[1:], label) if act_length == 0 else history
            opening_cost = float(self._opening_costs[history][label]) if act_length == 0 else 0.0
            stay_cost, close_cost = (
                (0, 0)
                if self._ending_costs is None
                else self._ending_costs[next_history][act_length].tolist()
            )
            yield Move(label, opening_cost + stay_cost, inside, (next_history, next_length))
            yield Move(
                self.label_count + label,
                opening_cost + close_cost,
                bytes([label]),
                (next_history, 0),
            )
