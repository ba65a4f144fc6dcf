"""Punctuation and disfluency profiles, fitted to their own simulation."""

import numpy as np
import pytest

from streamer.core.text import Punctuation, get_trailing_punctuation, normalize_word
from streamer.core.types import Word
from streamer.corpora.base import LabeledAct, LabeledMeeting
from streamer.corpora.simulated_asr import (
    SECOND_PASS_PROFILE,
    load_bundled_profile,
    measure_profile,
    simulate_errors,
    simulate_punctuation,
)
from streamer.training.error_profiles import fit_lexical_cues, fit_punctuation_profile

ACTS = {"we need um the the report": "statement", "do you have it": "question"}


def create_meeting(acts):
    labeled_acts, word_index = [], 0
    for text, label in acts:
        words = [
            Word(w, (word_index + n) / 4, (word_index + n + 1) / 4)
            for n, w in enumerate(text.split())
        ]
        labeled_acts.append(LabeledAct("ana", label, tuple(words)))
        word_index += len(words)
    return LabeledMeeting("m", tuple(labeled_acts))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("so t_v_ b- Mr. U.S. 3.5 o'", Punctuation.NONE),
        ("so, well... this:", Punctuation.COMMA),
        ('so. 3. no! it."', Punctuation.PERIOD),
        ("so? what?! (it?)", Punctuation.QUESTION),
    ],
)
def test_punctuation_is_read_from_word_end(words, expected):
    assert {get_trailing_punctuation(word) for word in words.split()} == {expected}


def test_simulated_punctuation_correlates_imperfectly_with_acts():
    meeting, profile = (
        create_meeting([*ACTS.items()] * 500),
        load_bundled_profile(SECOND_PASS_PROFILE).punctuation,
    )
    punctuated = simulate_punctuation(meeting, profile, seed=0)
    words, indices = punctuated.words_by_speaker["ana"]
    assert [normalize_word(w.word) for w in words] == [
        w.word for w in meeting.words_by_speaker["ana"].words
    ]
    ends = np.array([get_trailing_punctuation(act.words[-1].word) for act in punctuated.acts])
    inside = np.array(
        [get_trailing_punctuation(w.word) for act in punctuated.acts for w in act.words[:-1]]
    )
    assert 0 < np.mean(inside > 0) < np.mean(ends > 0) < 0.9
    assert np.mean(ends[1::2] == Punctuation.QUESTION) > 3 * np.mean(
        ends[::2] == Punctuation.QUESTION
    )
    fitted = fit_punctuation_profile(
        [(words, [punctuated.acts[i] for i in indices])], profile.lexical_model
    )
    assert fitted.weights[0][1] > 0.5


def test_lexical_cues_are_fitted_from_punctuated_sentences():
    texts = ["well, do you think so?", "we think it is fine."] * 50
    cues = fit_lexical_cues(act.words for act in create_meeting((t, "") for t in texts).acts)
    assert "do you" in cues.question_bigrams
    assert "we think" not in cues.question_bigrams
    assert cues.after["well"][0] > 0 > cues.after["think"][0]
    assert cues.before["we"][1] > 0 > cues.before["think"][1]


def test_disfluencies_are_deleted_at_profile_rates():
    meeting, profile = (
        create_meeting([*ACTS.items()] * 500),
        load_bundled_profile(SECOND_PASS_PROFILE),
    )
    recognized = simulate_errors(meeting, profile, 0.1).words_by_speaker["ana"].words
    measured = measure_profile(
        [(meeting.words_by_speaker["ana"].words, recognized)], omits_disfluencies=True
    )
    assert measured.omission_rates == pytest.approx(profile.omission_rates, abs=0.15)
