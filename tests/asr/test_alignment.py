from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.asr.alignment import Span, align_words, interpolate_times
from streamer.asr.base import WordHypothesis
from streamer.asr.hallucination_filters import filter_words
from streamer.core.types import Word
from tests.asr.speech import assert_in_order, join_words


def create_hypothesis(sentence, probability=0.9):
    return [
        WordHypothesis(word, index / 2, (index + 1) / 2, probability)
        for index, word in enumerate(sentence.split())
    ]


def create_words(sentence):
    return [Word(word.text, word.start, word.end) for word in create_hypothesis(sentence)]


@st.composite
def draw_timed_words(draw):
    words = draw(st.lists(st.sampled_from(["a", "b", "25", "longer"]), max_size=8))
    steps = draw(st.lists(st.floats(0, 0.7), min_size=2 * len(words), max_size=2 * len(words)))
    times = list(accumulate(steps))
    return list(zip(words, times[::2], times[1::2], strict=True))


@given(
    st.lists(st.sampled_from(["a", "b", "25", "."]), max_size=8),
    draw_timed_words(),
    draw_timed_words(),
)
def test_interpolate_times_returns_every_word_in_bounds(texts, first_pass, activity):
    active_spans = [Span(*word[1:]) for word in activity]
    words = interpolate_times(texts, [Word(*w) for w in first_pass], active_spans, Span(0, 12))
    assert [word.word for word in words] == texts
    assert all(0 <= word.start <= word.end <= 12.001 for word in words)


@given(draw_timed_words(), draw_timed_words(), draw_timed_words(), st.floats(0, 2), st.floats(0, 8))
def test_aligned_words_are_in_order_and_in_bounds(
    hypothesis, first_pass, activity, start, duration_s
):
    bounds = Span(start, start + duration_s)
    words = align_words(
        [WordHypothesis(*w, 0.9) for w in hypothesis],
        [Word(*w) for w in first_pass],
        [Span(*w[1:]) for w in activity],
        bounds,
    )
    assert_in_order(words, *bounds)
    assert first_pass or [word.word for word in words] == [word for word, _, _ in hypothesis]


def test_numeral_takes_times_of_its_words():
    hypothesis = [
        WordHypothesis("For", 0, 0.5, 1),
        WordHypothesis("25", 0.5, 1.5, 1),
        WordHypothesis("euros.", 1.5, 2, 1),
    ]
    assert align_words(hypothesis, create_words("for twenty five euros"), [], Span(0, 2))[
        1
    ] == Word("25", 0.5, 1.5)


def test_deleted_clause_is_restored_from_first_pass():
    hypothesis = [WordHypothesis("So", 0, 0.5, 1), WordHypothesis("go.", 0.5, 2.5, 1)]
    assert (
        join_words(align_words(hypothesis, create_words("so i think we go"), [], Span(0, 3)))
        == "So I think we go."
    )


def test_inserted_words_require_audio():
    hypothesis = create_hypothesis("Fine. Thanks for watching.")
    assert (
        join_words(align_words(hypothesis, create_words("fine"), [Span(0, 0.5)], Span(0, 2)))
        == "Fine."
    )
    assert (
        join_words(align_words(hypothesis, create_words("fine"), [Span(0, 2)], Span(0, 2)))
        == "Fine. Thanks for watching."
    )


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("so and and and and and and", "so and"),
        ("By the way. By the way. By the way. By", "By the way."),
        ("no, no, no, we had we had it", "no, no, no, we had we had it"),
        ("Ha ha! Hahaha. He had - R & D ♪", "He had R and D"),
        ("so " + "a" * 300, "so"),
    ],
)
def test_filter_words_removes_loops_laughter_and_punctuation(sentence, expected):
    assert " ".join(word.text for word in filter_words(create_hypothesis(sentence))) == expected
