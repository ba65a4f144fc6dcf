"""The detector's decisions, with scripted language scores."""

import numpy as np
import pytest

from streamer.asr.language import LanguageDetector, Utterance, measure_agreement
from streamer.core.types import SAMPLE_RATE, Word

ENGLISH = (2.0, 0.9, -4.0)
ACCENTED = (2.0, 0.3, 1.0)
FOREIGN = (3.0, 0.1, 6.0)
SHORT_AMBIGUOUS = (0.4, 1.0, 0.0)


class ScriptedModel:
    def __init__(self):
        self.score, self.window_durations = 0.0, []

    def score_non_english(self, samples, accurate=False):
        self.window_durations.append(len(samples) / SAMPLE_RATE)
        return self.score - 2.0 * accurate


def classify_phrases(phrases, pause_s=0.5, model=None):
    """`phrases` holds (duration_s, confidence, score)."""
    model = model or ScriptedModel()
    detector, start, results = LanguageDetector(model), 0.0, []
    for duration_s, confidence, model.score in phrases:
        samples = np.zeros(round(duration_s * SAMPLE_RATE), np.float32)
        word_count = round(3 * duration_s)
        utterance = Utterance(start, start + duration_s, samples, word_count, confidence)
        results.append(detector.is_non_english(utterance))
        start += duration_s + pause_s
    return results


@pytest.mark.parametrize(
    ("phrases", "expected"),
    [
        ([ENGLISH, FOREIGN, FOREIGN, ENGLISH], [False, True, True, False]),
        ([FOREIGN, SHORT_AMBIGUOUS, ACCENTED], [True, True, True]),
        ([ACCENTED, SHORT_AMBIGUOUS, ACCENTED], [False, False, False]),
        ([ENGLISH, (1.5, 0.0, 3.7)], [False, False]),
        ([ENGLISH, (1.5, 0.45, 9.0)], [False, False]),
        ([ENGLISH, (4.0, 0.1, 3.4)], [False, True]),
        ([(0.5, 0.0, 9.0)], [False]),
        ([FOREIGN, (2.0, 0.8, 1.5)], [True, False]),
    ],
)
def test_ambiguous_phrases_keep_channel_language(phrases, expected):
    assert classify_phrases(phrases) == expected


def test_long_pause_resets_language():
    assert classify_phrases([FOREIGN, SHORT_AMBIGUOUS], pause_s=30.0) == [True, False]


def test_only_unrecognized_speech_is_scored_and_accumulated():
    model = ScriptedModel()
    classify_phrases([ENGLISH, ENGLISH, *[ACCENTED] * 4, ENGLISH, ACCENTED], model=model)
    assert model.window_durations == [2.0, 4.0, 6.0, 6.0, 2.0]


def test_agreement_ignores_case_and_punctuation():
    first, second = (
        [Word(w, 0, 1) for w in text.split()] for text in ("we can go", "We can't go.")
    )
    assert measure_agreement(first, second) == pytest.approx(2 / 3)
