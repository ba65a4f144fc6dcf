"""The A* search and the speaker decoder against exhaustive search, on random costs and grammars."""

import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.core.errors import MAX_ACT_WORDS
from streamer.core.types import NO_ACOUSTICS, Word
from streamer.decoder.astar_search import AStarSearch, Pruning
from streamer.decoder.commit_policy import CommitRule, create_offline_rule
from streamer.decoder.grammar import CLOSE, INSIDE, NO_SCORES, STAY, Grammar, Scores
from streamer.decoder.speaker_decoder import SpeakerDecoder
from streamer.decoder.timeline import SilenceObservation, WordObservation

LABEL_COUNT, ACT_LENGTH_COUNT, REVISED_WORD_COUNT = 3, 3, 3


class FakeScorer:
    """With `rng`, returns random costs for each word until two more words follow it."""

    def __init__(self, costs, rng=None):
        self.costs, self.rng, self.word_count = costs, rng, 0

    def step(self, observation):
        if isinstance(observation, SilenceObservation):
            return NO_SCORES
        self.word_count += 1
        if not self.rng:
            return Scores(self.word_count - 1, [self.costs[self.word_count - 1]])
        first = max(self.word_count - REVISED_WORD_COUNT, 0)
        costs = list(self.costs[first : self.word_count])
        if self.word_count < len(self.costs):
            costs[-2:] = [self.rng.normal(0, 3, word_costs.shape) for word_costs in costs[-2:]]
        return Scores(first, costs)


def create_observation(index):
    word = Word(f"w{index}", 0.3 * index, 0.3 * index + 0.3)
    return WordObservation(word, word.word, 0.0, NO_ACOUSTICS, None)


def create_random_problem(seed, word_count, order):
    rng = np.random.default_rng(seed)
    costs = rng.normal(
        0, 3, (word_count, ACT_LENGTH_COUNT, 2, LABEL_COUNT)
    )  # Densities can give negative costs.
    if order == 0:
        costs[:, :, STAY] = costs[:, :, STAY, :1]
        return costs, None, None
    histories = (LABEL_COUNT + 1,) * order
    opening = rng.uniform(0, 4, (*histories, LABEL_COUNT))
    return costs, opening, rng.uniform(0, 2, (*histories[1:], LABEL_COUNT, ACT_LENGTH_COUNT, 2))


def split_into_acts(decisions):
    ends = [index + 1 for index, decision in enumerate(decisions) if decision != INSIDE]
    return [(end - start, decisions[end - 1]) for start, end in zip([0, *ends], ends, strict=False)]


def search_exhaustively(costs, opening, ending, order, committed=b""):
    def compute_cost(acts):
        cost, position, history = 0.0, 0, (LABEL_COUNT,) * order
        for length, label in acts:
            if order:
                cost += opening[history][label]
                history = (*history[1:], label)
            for act_length in range(length):
                cell = (
                    min(act_length, ACT_LENGTH_COUNT - 1),
                    CLOSE if act_length == length - 1 else STAY,
                )
                cost += costs[position + act_length][cell][label] + (
                    ending[history][cell] if order else 0
                )
            position += length
        return cost

    paths = product(*[[INSIDE, *range(LABEL_COUNT)]] * (len(costs) - 1), range(LABEL_COUNT))
    return min(
        (split_into_acts(path) for path in paths if bytes(path).startswith(committed)),
        key=compute_cost,
    )


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(0, 2), st.booleans())
def test_unpruned_search_equals_exhaustive_search(seed, word_count, order, revises):
    costs, opening, ending = create_random_problem(seed, word_count, order)
    scorer = FakeScorer(costs, np.random.default_rng(seed) if revises else None)
    grammar = Grammar(LABEL_COUNT, ACT_LENGTH_COUNT, opening, ending)
    decoder = SpeakerDecoder(
        scorer, grammar, Pruning(), create_offline_rule(REVISED_WORD_COUNT if revises else 0)
    )
    acts = [
        act for index in range(word_count) for act in decoder.step(create_observation(index))
    ] + decoder.close()
    assert [(len(act.words), act.label) for act in acts] == search_exhaustively(
        costs, opening, ending, order
    )


@pytest.mark.parametrize("order", range(3))
def test_search_after_forced_commits_equals_constrained_exhaustive_search(order):
    for seed in range(150):
        rng, (costs, opening, ending) = (
            np.random.default_rng(seed),
            create_random_problem(seed, 6, order),
        )
        costs[-1, :, STAY] = math.inf
        search, committed = (
            AStarSearch(Grammar(LABEL_COUNT, ACT_LENGTH_COUNT, opening, ending), Pruning()),
            b"",
        )
        for index, word_costs in enumerate(costs):
            search.set_costs(index - len(committed), [word_costs])
            hypotheses = search.get_hypotheses_within(rng.uniform(0, 9))
            assert hypotheses == sorted(hypotheses)
            forced = hypotheses[0][1][: rng.integers(3)]
            search.commit(forced)
            path, committed = committed + hypotheses[0][1], committed + forced
            if index == len(costs) - 2:
                prefix = committed
        assert split_into_acts(path) == search_exhaustively(costs, opening, ending, order, prefix)


@given(
    st.integers(0, 10**6),
    st.integers(0, 2),
    st.integers(1, 6),
    st.floats(0.1, 8),
    st.integers(1, 9),
)
def test_commits_are_final_and_preserve_all_words(seed, order, window, beam, max_states):
    costs, opening, ending = create_random_problem(seed, 40, order)
    decoder = SpeakerDecoder(
        FakeScorer(costs, np.random.default_rng(seed)),
        Grammar(LABEL_COUNT, ACT_LENGTH_COUNT, opening, ending),
        Pruning(beam, max_states),
        CommitRule(2, 0.5, 0.9, window, math.inf),
    )
    committed, words_so_far = [], []
    for index in range(40):
        words_so_far.append(create_observation(index).word)
        for act in decoder.step(create_observation(index)):
            committed += act.words
            assert index - words_so_far.index(act.words[-1]) <= window
        assert committed + decoder.get_partial_result()[0] == words_so_far
    committed += [word for act in decoder.step(SilenceObservation(0.9, None)) for word in act.words]
    assert committed == words_so_far


@pytest.mark.parametrize(
    ("word_count", "lengths"), [(90, [90]), (MAX_ACT_WORDS + 5, [MAX_ACT_WORDS, 5])]
)
def test_window_does_not_limit_act_length(word_count, lengths):
    costs = np.zeros((word_count, ACT_LENGTH_COUNT, 2, LABEL_COUNT))
    costs[:, :, CLOSE] = 9
    decoder = SpeakerDecoder(
        FakeScorer(costs),
        Grammar(LABEL_COUNT, ACT_LENGTH_COUNT),
        Pruning(5),
        CommitRule(2, 1, 0.9, 3, 1),
    )
    acts = [
        act for index in range(word_count) for act in decoder.step(create_observation(index))
    ] + decoder.close()
    assert [len(act.words) for act in acts] == lengths
