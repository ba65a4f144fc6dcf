"""Decodes each speaker's observations into committed dialogue acts."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from streamer.core.errors import MAX_ACT_WORDS
from streamer.core.types import Word
from streamer.decoder.astar_search import AStarSearch, Node, Pruning
from streamer.decoder.calibration import ConfidenceFeatures, compute_logit
from streamer.decoder.commit_policy import CommitRule, compute_cost_margin, count_words_to_commit
from streamer.decoder.grammar import CLOSE, INSIDE, STAY, Costs, Grammar, Scorer
from streamer.decoder.timeline import (
    SILENCE_CHECKPOINTS_S,
    LookaheadObservation,
    Observation,
    SilenceObservation,
    TimelineStep,
    WordObservation,
)

_MAX_COST_MARGIN = 4.0
"""Cost margins are clipped to this value in the confidence features."""
_LOOKAHEAD_MARGIN = 1.0
"""To save CPU, a lookahead word is scored only if a path within this margin ends an act."""


class DecodedAct(NamedTuple):
    words: tuple[Word, ...]
    label: int
    confidence_features: ConfidenceFeatures
    boundary_logits: tuple[float, ...]
    """For each word, the log odds that it ends the act."""


def _compute_boundary_logit(total_costs: Costs) -> float:
    close_log_probability = float(np.logaddexp.reduce(-total_costs[CLOSE]))
    return compute_logit(
        close_log_probability - np.logaddexp(close_log_probability, -total_costs[STAY].min())
    )


class SpeakerDecoder:
    """Each word is in turn unscored, in the search window, in the open act, and committed."""

    def __init__(self, scorer: Scorer, grammar: Grammar, pruning: Pruning, rule: CommitRule):
        self._scorer, self._grammar, self._rule = scorer, grammar, rule
        self._search = AStarSearch(grammar, pruning)
        self._words: list[Word] = []
        self._costs: list[Costs] = []
        self._decided_count = 0
        self._best_path = b""
        self._last_word: WordObservation | None = None
        self._open_act: list[Word] = []
        self._boundary_logits: list[float] = []
        self._history = grammar.start_state[0]
        self._label_costs = grammar.get_opening_costs(self._history)
        self._previous_boundary = (compute_logit(0.0), _MAX_COST_MARGIN)

    def step(self, observation: Observation) -> list[DecodedAct]:
        """Process `observation`, and return the acts that the commit rule allows."""
        if isinstance(observation, LookaheadObservation):
            return self._decode_lookahead(observation) if self._words else []
        acts = self.accept_observation(observation)
        if not self._words:
            return acts
        silence_s = observation.seconds if isinstance(observation, SilenceObservation) else 0.0
        return self._apply_commit_rule(self._words[-1].end + silence_s)

    def accept_observation(
        self, observation: WordObservation | SilenceObservation
    ) -> list[DecodedAct]:
        """Score `observation`. Commit only if it is a pause of at least the rule's `silence_s`."""
        if isinstance(observation, WordObservation):
            self._last_word = observation
            self._words.append(observation.word)
        elif not self._words:
            return []
        self._score_observation(observation)
        ends_act = (
            isinstance(observation, SilenceObservation)
            and observation.seconds >= self._rule.silence_s
        )
        return self.close() if ends_act else []

    def commit_best_path(
        self, lookahead: LookaheadObservation | None, join_cost: float
    ) -> list[DecodedAct]:
        """Commit the best path immediately.

        The act ends at the newest word unless continuing is cheaper by `join_cost`, in which case
        only that word remains undecided.
        """
        if not self._words or join_cost == math.inf or len(self._costs) < len(self._words):
            return self.close()
        if lookahead:
            self._score_observation(lookahead)
        last_index = len(self._words) - 1
        biased_costs = self._costs[last_index].copy()
        biased_costs[:, STAY] += join_cost
        self._search.set_costs(last_index, [biased_costs, *self._costs[last_index + 1 :]])
        hypotheses = self._search.get_hypotheses_within(_MAX_COST_MARGIN)
        acts = self._commit_words(hypotheses, last_index + (hypotheses[0][1][last_index] != INSIDE))
        del self._costs[len(self._words) :]
        self._search.set_costs(0, self._costs)
        return acts

    def close(self) -> list[DecodedAct]:
        """End the open act at the newest word, and commit all words."""
        if not self._words or self._last_word is None:
            return []
        if len(self._costs) < len(self._words):
            self._score_observation(
                SilenceObservation(SILENCE_CHECKPOINTS_S[-1], self._last_word.floor)
            )
        closing_costs = self._costs[-1].copy()
        closing_costs[:, STAY] = math.inf
        self._search.set_costs(len(self._costs) - 1, [closing_costs])
        return self._commit_words(
            self._search.get_hypotheses_within(_MAX_COST_MARGIN), len(self._costs)
        )

    def get_partial_result(self) -> tuple[list[Word], int | None]:
        """Return the uncommitted words, and the most likely label index of their first act."""
        words = self._open_act + self._words
        if not self._costs:
            return words, None
        label = next((decision for decision in self._best_path if decision != INSIDE), None)
        if label is None:
            lengths = range(len(self._open_act), len(words))
            rows = [
                costs[min(length, len(costs) - 1)]
                for length, costs in zip(lengths, self._costs, strict=False)
            ]
            open_costs = self._label_costs + sum(row[STAY] for row in rows[:-1])
            label = int(np.argmin(open_costs + rows[-1][CLOSE]))
        return words, label

    def _decode_lookahead(self, lookahead: LookaheadObservation) -> list[DecodedAct]:
        """Decode as if the lookahead word were stable, then remove it from the window."""
        if self._rule.min_words_ahead or not self._has_likely_boundary():
            return []
        self._score_observation(lookahead)
        if len(self._costs) <= len(self._words):
            return []  # This scorer ignores lookahead words.
        acts = self._apply_commit_rule(lookahead.observation.word.end)
        self._costs.pop()
        self._search.set_costs(len(self._costs), [])
        return acts

    def _has_likely_boundary(self) -> bool:
        hypotheses = self._search.get_hypotheses_within(_LOOKAHEAD_MARGIN)
        limit = hypotheses[0][0] + _LOOKAHEAD_MARGIN
        return any(set(path) - {INSIDE} for cost, path, _ in hypotheses if cost <= limit)

    def _apply_commit_rule(self, now: float) -> list[DecodedAct]:
        hypotheses = self._search.get_hypotheses_within(self._rule.margin)
        elapsed_s = [now - word.end for word in self._words]
        return self._commit_words(
            hypotheses, count_words_to_commit(self._rule, hypotheses, elapsed_s)
        )

    def _score_observation(self, observation: Observation) -> None:
        first_index, costs = self._scorer.step(observation)
        if costs := costs[max(self._decided_count - first_index, 0) :]:
            position = max(first_index - self._decided_count, 0)
            self._costs[position:] = costs
            self._search.set_costs(position, costs)

    def _commit_words(self, hypotheses: list[Node], word_count: int) -> list[DecodedAct]:
        path, acts = hypotheses[0][1], []
        for index in range(word_count):
            word_costs = self._costs[index]
            row = word_costs[min(len(self._open_act), len(word_costs) - 1)]
            self._open_act.append(self._words[index])
            self._boundary_logits.append(_compute_boundary_logit(self._label_costs + row))
            if path[index] == INSIDE and len(self._open_act) < MAX_ACT_WORDS:
                self._label_costs += row[STAY]
            else:
                cost_margin = min(compute_cost_margin(hypotheses, index + 1), _MAX_COST_MARGIN)
                acts.append(self._end_act(row, path[index], cost_margin))
        if word_count:
            self._search.commit(path[:word_count])
            del self._words[:word_count], self._costs[:word_count]
            self._decided_count += word_count
        self._best_path = path[word_count:]
        return acts

    def _end_act(self, row: Costs, decision: int, cost_margin: float) -> DecodedAct:
        total_costs = self._label_costs + row
        label = int(np.argmin(total_costs[CLOSE])) if decision == INSIDE else decision
        cost, length = float(total_costs[CLOSE, label]), len(self._open_act)
        close_log_probability = float(np.logaddexp.reduce(-total_costs[CLOSE]))
        features = ConfidenceFeatures(
            compute_logit(-cost),
            compute_logit(-cost - close_log_probability),
            self._boundary_logits[-1],
            cost_margin,
            *self._previous_boundary,
            math.log(length),
            float(length == 1),
        )
        act = DecodedAct(tuple(self._open_act), label, features, tuple(self._boundary_logits))
        self._open_act, self._boundary_logits = [], []
        self._previous_boundary = (act.boundary_logits[-1], cost_margin)
        self._history = (*self._history[1:], label)
        self._label_costs = self._grammar.get_opening_costs(self._history)
        return act


class CommittedAct(NamedTuple):
    speaker: str
    act: DecodedAct
    at: float


class SpeakerDecoders(dict[str, SpeakerDecoder]):
    """Maps each speaker to a decoder, which is created on first access."""

    def __init__(self, create_decoder: Callable[[str], SpeakerDecoder]) -> None:
        self._create_decoder = create_decoder

    def __missing__(self, speaker: str) -> SpeakerDecoder:
        decoder = self[speaker] = self._create_decoder(speaker)
        return decoder

    def decode(self, steps: Iterable[TimelineStep]) -> list[CommittedAct]:
        return [
            CommittedAct(speaker, act, at)
            for speaker, at, observation in steps
            for act in self[speaker].step(observation)
        ]

    def close(self, speakers: Iterable[str], at: float) -> list[CommittedAct]:
        return [
            CommittedAct(speaker, act, at) for speaker in speakers for act in self[speaker].close()
        ]

    def decode_and_close(self, steps: Sequence[TimelineStep]) -> list[CommittedAct]:
        return self.decode(steps) + self.close(self, steps[-1].at if steps else 0.0)
