"""Stabilization of Vosk's partial hypotheses."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamer.asr.vosk import HypothesisStabilizer
from streamer.core.types import Word


def test_final_that_contradicts_stable_words_is_reconciled_by_time():
    stabilizer = HypothesisStabilizer()
    partial = [Word("wreck", 0, 0.3), Word("a", 0.3, 0.4), Word("nice", 0.4, 0.6)]
    assert stabilizer.accept_partial(partial, ["wreck", "a", "nice", "beach"], False) == partial[:2]
    assert stabilizer.lookahead_word == partial[2]
    final = [Word("recognise", 0, 0.7), Word("speech", 0.7, 1.2)]
    assert stabilizer.accept_final(final) == [Word("speech", 0.7, 1.2)]


def test_last_word_is_stable_only_if_complete_and_in_hypothesis():
    stabilizer, words = HypothesisStabilizer(), [Word("yes", 0, 0.3)]
    assert stabilizer.accept_partial(words, ["yes"], False) == []
    assert stabilizer.accept_partial(words, ["yesterday"], True) == []
    assert stabilizer.accept_partial(words, ["yes"], True) == words
    assert (stabilizer.accept_partial(words, ["yes"], True), stabilizer.lookahead_word) == (
        [],
        None,
    )


HYPOTHESIS = st.tuples(st.lists(st.integers(1, 9), max_size=9), st.booleans())


@given(st.lists(HYPOTHESIS, min_size=1, max_size=6))
def test_stable_words_never_overlap_for_any_revisions(hypotheses):
    stabilizer, stable_words = HypothesisStabilizer(), []
    for lengths, is_last_complete in hypotheses:
        ends = np.cumsum(lengths) / 10
        words = [Word(f"w{n}", end - n / 10, end) for n, end in zip(lengths, ends, strict=True)]
        stable_words += stabilizer.accept_partial(
            words, [word.word for word in words], is_last_complete
        )
    stable_words += stabilizer.accept_final(words)
    assert all(a.end <= b.start <= b.end for a, b in pairwise(stable_words))
