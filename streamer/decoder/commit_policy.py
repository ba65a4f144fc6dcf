"""Decides how much of the search's best path becomes final."""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from streamer.decoder.astar_search import Node
from streamer.decoder.grammar import INSIDE

_BOUNDARIES_ONLY = bytes(decision == INSIDE for decision in range(256))
"""A `bytes.translate` table that removes the labels from a path."""
_FIRST_PASS_HALF_LIFE_FACTOR, _MIN_FIRST_PASS_HALF_LIFE_S = 0.6, 0.07
"""Smaller values cut phrases at points that increase the word error rate."""


class CommitRule(Struct, frozen=True, omit_defaults=True):
    """Commits an act immediately if its cost margin is large, and later if it is small."""

    margin: float
    """An act is committed when every path within this cost of the best one shares it."""
    half_life_s: float
    """The margin halves with each such interval of audio after the act's end."""
    silence_s: float
    """A pause of this duration ends the open act. It is one of `SILENCE_CHECKPOINTS_S`."""
    window_words: int
    window_s: float
    """A word's decision is forced once `window_words` words or `window_s` seconds follow it."""
    label_margin_share: float = 1.0
    """The fraction of the margin that applies to paths that differ only in labels. Waiting corrects
    boundaries far more often than labels."""
    min_words_ahead: int = 0

    def for_first_pass(self) -> CommitRule:
        """Return a faster rule, as the second pass decodes again with better words."""
        half_life_s = max(
            _FIRST_PASS_HALF_LIFE_FACTOR * self.half_life_s, _MIN_FIRST_PASS_HALF_LIFE_S
        )
        return replace(self, half_life_s=min(self.half_life_s, half_life_s))


def create_offline_rule(revised_word_count: int) -> CommitRule:
    """Return a rule that commits only what no later word can change, as in offline decoding."""
    return CommitRule(
        math.inf, math.inf, math.inf, 10**9, math.inf, min_words_ahead=revised_word_count
    )


def compute_cost_margin(hypotheses: Sequence[Node], prefix_length: int) -> float:
    """Return the cost difference between the best path and the best with a different prefix."""
    best_cost, best_path, _ = hypotheses[0]
    prefix = best_path[:prefix_length]
    for cost, path, _ in hypotheses:
        if not path.startswith(prefix):
            return cost - best_cost
    return math.inf


def _has_competing_hypothesis(
    rule: CommitRule, hypotheses: Sequence[Node], prefix_length: int, elapsed_s: float
) -> bool:
    best_cost, best_path, _ = hypotheses[0]
    prefix = best_path[:prefix_length]
    margin = rule.margin * math.pow(0.5, max(elapsed_s, 0.0) / rule.half_life_s)
    for cost, path, _ in hypotheses:
        if cost - best_cost >= margin:
            break
        if not path.startswith(prefix) and (
            cost - best_cost < margin * rule.label_margin_share
            or path[:prefix_length].translate(_BOUNDARIES_ONLY)
            != prefix.translate(_BOUNDARIES_ONLY)
        ):
            return True
    return False


def count_words_to_commit(
    rule: CommitRule, hypotheses: Sequence[Node], elapsed_s: Sequence[float]
) -> int:
    """Return the length of the best path's committable prefix.

    `elapsed_s` has the time since the end of each stable word.
    """
    path = hypotheses[0][1][: len(elapsed_s)]
    word_count = 0
    for index in range(len(path) - rule.min_words_ahead):
        words_ahead = len(path) - 1 - index
        # The newest word is never forced: only a pause may end the act there.
        if words_ahead >= rule.window_words or (words_ahead and elapsed_s[index] >= rule.window_s):
            word_count = index + 1
        elif path[index] != INSIDE:
            if _has_competing_hypothesis(rule, hypotheses, index + 1, elapsed_s[index]):
                break
            word_count = index + 1
    return word_count
