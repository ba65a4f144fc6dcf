"""Each scorer's hyperparameter search space and lag limits."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

from streamer.decoder.astar_search import Pruning
from streamer.decoder.commit_policy import CommitRule
from streamer.decoder.scorers.model import FIRST_PASS_TUNING, REFERENCE_TUNING

type Weights = dict[str, float]
type Objective = tuple[str, ...]
"""The metrics whose mean is minimized."""


class CommitPreset(NamedTuple):
    """Candidate rules in order of decreasing lag, and the lag limits for the selected one."""

    rules: Sequence[CommitRule]
    median_lag_s: float
    p95_lag_s: float


class SearchSpace(NamedTuple):
    """The candidates under one condition. Each objective produces a named tuning."""

    weight_grid: Sequence[Weights]
    act_penalties: Sequence[float]
    objectives: Mapping[str, Objective]
    presets: Mapping[str, CommitPreset]
    is_offline: bool = False


class TuningRecipe(NamedTuple):
    pruning: Pruning
    word_count: int
    """The approximate number of development words decoded per candidate."""
    on_reference: SearchSpace
    on_simulated_errors: SearchSpace


class SecondPassSearchSpace(NamedTuple):
    word_count: int
    act_penalties: Sequence[float]
    join_cost: float
    objective: Objective


_GENERATIVE_PRESETS = {
    "fast": CommitPreset(
        [CommitRule(3, half_life_s, 0.45, 4, 1.5) for half_life_s in (0.3, 0.15)], 0.5, 2.5
    ),
    "balanced": CommitPreset(
        [CommitRule(4, half_life_s, 0.9, 8, 3.0) for half_life_s in (1.0, 0.5)], 1.2, 3.5
    ),
    "accurate": CommitPreset([CommitRule(5, 3.0, 0.9, 16, 6.0)], 3.0, 7.0),
}

_NGRAM_WEIGHT_GRID = [
    {"words": round(1 - length - sequence, 1), "length": length, "sequence": sequence}
    for length, sequence in product((0.0, 0.1, 0.2), (0.0, 0.2, 0.3, 0.4))
]
_NGRAM_PENALTIES = (-0.5, 0.5, 1.0)
NGRAM = TuningRecipe(
    Pruning(5.0, 16),
    30_000,
    SearchSpace(
        _NGRAM_WEIGHT_GRID,
        _NGRAM_PENALTIES,
        {REFERENCE_TUNING: ("der",), **{m: (m,) for m in ("dser", "nist_su", "strict")}},
        _GENERATIVE_PRESETS,
        is_offline=True,
    ),
    SearchSpace(
        _NGRAM_WEIGHT_GRID,
        _NGRAM_PENALTIES,
        {FIRST_PASS_TUNING: ("der",)},
        _GENERATIVE_PRESETS,
        True,
    ),
)


def create_dbn_recipe(paper_weights: Mapping[str, Weights]) -> TuningRecipe:
    grid = [{**weights, "extended": 1.0} for weights in paper_weights.values()]
    # DER alone always improves with more boundaries; the strict metric penalizes splitting.
    objective, penalties = ("der", "strict"), (-0.75, -1.5)
    return TuningRecipe(
        Pruning(7.0, 24),
        25_000,
        SearchSpace(
            [*paper_weights.values(), *grid],
            penalties,
            {REFERENCE_TUNING: objective},
            _GENERATIVE_PRESETS,
        ),
        SearchSpace(grid, penalties, {FIRST_PASS_TUNING: objective}, _GENERATIVE_PRESETS),
    )


def _create_neural_presets(fast_lag_s: float, balanced_lag_s: float) -> dict[str, CommitPreset]:
    half_lives_s = (0.7, 0.5, 0.4, 0.3, 0.25, 0.2, 0.15, 0.1, 0.07)
    rules = [CommitRule(5, half_life_s, 2.3, 4, 2.0, 0.1) for half_life_s in half_lives_s]
    return {
        "fast": CommitPreset(
            [rule for rule in rules if rule.half_life_s <= fast_lag_s / 1.5], fast_lag_s, 2.0
        ),
        "balanced": CommitPreset(
            [r for r in rules if r.half_life_s <= balanced_lag_s], balanced_lag_s, 2.4
        ),
        "accurate": CommitPreset([CommitRule(5, 2.0, 2.3, 4, 4.0)], 2.5, 4.0),
    }


_NEURAL_OBJECTIVE = ("der", "der", "dser", "strict", "nist_su")
_NEURAL_PENALTIES = (-0.3, -0.5, -0.7, -0.9)
NEURAL = TuningRecipe(
    Pruning(5.0, 12),
    40_000,
    SearchSpace(
        [{}],
        _NEURAL_PENALTIES,
        {REFERENCE_TUNING: _NEURAL_OBJECTIVE},
        _create_neural_presets(0.47, 0.92),
    ),
    # Recognition adds its own lag, which leaves less for the commit rule.
    SearchSpace(
        [{}],
        _NEURAL_PENALTIES,
        {FIRST_PASS_TUNING: _NEURAL_OBJECTIVE},
        _create_neural_presets(0.25, 0.5),
    ),
)
# These settings score almost alike in simulation, and were best on development audio.
SECOND_PASS = SecondPassSearchSpace(20_000, (-0.7, -0.9), 1.0, _NEURAL_OBJECTIVE)
