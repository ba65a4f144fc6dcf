"""Decides, phrase by phrase, whether one channel's speech is in a language other than English.

Language identification is expensive, and unreliable on short, accented or distant speech. So it
runs only where recognition confidence is low, on consecutive such phrases together, with a
threshold that depends on the channel's previous language.
"""

import math
from collections.abc import Sequence
from difflib import SequenceMatcher
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from streamer.core.text import normalize_word
from streamer.core.types import SAMPLE_RATE, Samples, Word

_MIN_WINDOW_SAMPLES, _MAX_WINDOW_SAMPLES = SAMPLE_RATE // 10, 6 * SAMPLE_RATE
_CONTEXT_TIMEOUT_S = 10.0
"""After a longer pause, earlier phrases are no evidence of another language."""
_MIN_ENGLISH_WORDS = 3
_SHORT_PHRASE_S, _SHORT_WINDOW_S = 1.0, 3.0
_HIGH_CONFIDENCE, _MEDIUM_CONFIDENCE, _LONG_PHRASE_CONFIDENCE = 0.5, 0.35, 0.4
NEUTRAL_CONFIDENCE = 0.45
"""For words without probabilities: the language is classified, with the strictest thresholds."""

# Log odds against English.
_INITIAL_THRESHOLD, _SWITCH_THRESHOLD, _SCREENING_MARGIN = 2.5, 3.0, 1.0
_UNINTELLIGIBLE_THRESHOLD = 1.0
_RETURN_THRESHOLD, _STRICT_RETURN_THRESHOLD = 0.0, -1.5


class LanguageModel(Protocol):
    def score_non_english(self, samples: Samples, *, accurate: bool = False) -> float:
        """Return the log odds that `samples` (0.1 to 28 s) are in a language other than English.

        `accurate` requests a slower and more reliable estimate.
        """


class Utterance(NamedTuple):
    start: float
    end: float
    samples: Samples
    word_count: int
    confidence: float
    """The English recognizers' confidence in its words, from 0 to 1."""
    following: Samples = np.zeros(0, np.float32)
    """The speech that continues it without a pause, as far as it has been received."""
    has_probabilities: bool = True
    """If false, `confidence` cannot confirm English, so the language model must."""

    @property
    def is_short(self) -> bool:
        return self.end - self.start + len(self.following) / SAMPLE_RATE < _SHORT_PHRASE_S

    @property
    def is_recognized(self) -> bool:
        return self.confidence >= _HIGH_CONFIDENCE


class _Language(Enum):
    UNKNOWN = auto()
    ENGLISH = auto()
    OTHER = auto()


def measure_agreement(first: Sequence[Word], second: Sequence[Word]) -> float:
    """Return the fraction of words, from 0 to 1, that two transcriptions share."""
    first_tokens, second_tokens = (
        [normalize_word(w.word) for w in words] for words in (first, second)
    )
    return SequenceMatcher(None, first_tokens, second_tokens, autojunk=False).ratio()


class LanguageDetector:
    """Tracks one channel's language. Its results depend only on the sequence of utterances."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._language = _Language.UNKNOWN
        self._suspect_samples: Samples = np.zeros(0, np.float32)
        self._previous_end = -math.inf

    def is_non_english(self, utterance: Utterance) -> bool:
        """Classify the channel's next utterance."""
        if utterance.start - self._previous_end > _CONTEXT_TIMEOUT_S:
            self._suspect_samples = self._suspect_samples[:0]
            if self._language is _Language.OTHER:
                self._language = _Language.UNKNOWN
        self._previous_end = utterance.end
        is_confirmed = utterance.is_recognized and utterance.word_count >= _MIN_ENGLISH_WORDS
        if self._language is _Language.OTHER:
            if not self._continues_other_language(utterance, is_confirmed):
                self._language = _Language.ENGLISH if is_confirmed else _Language.UNKNOWN
        elif is_confirmed:
            self._language, self._suspect_samples = _Language.ENGLISH, self._suspect_samples[:0]
        elif not utterance.is_recognized and self._starts_other_language(utterance):
            self._language, self._suspect_samples = _Language.OTHER, self._suspect_samples[:0]
        return self._language is _Language.OTHER

    def _starts_other_language(self, utterance: Utterance) -> bool:
        suspect = np.concatenate([self._suspect_samples, utterance.samples])[-_MAX_WINDOW_SAMPLES:]
        self._suspect_samples = suspect
        if utterance.is_short:
            return False
        window = np.concatenate([suspect, utterance.following])[-_MAX_WINDOW_SAMPLES:]
        is_short_window = len(window) < _SHORT_WINDOW_S * SAMPLE_RATE
        if is_short_window and utterance.confidence >= _MEDIUM_CONFIDENCE:
            return False  # In a short window, a strong accent can score as another language.
        threshold = _SWITCH_THRESHOLD if self._language is _Language.ENGLISH else _INITIAL_THRESHOLD
        is_long = utterance.end - utterance.start >= _SHORT_WINDOW_S
        if is_long and utterance.confidence < _LONG_PHRASE_CONFIDENCE:
            threshold = _UNINTELLIGIBLE_THRESHOLD
        score = self._model.score_non_english(window)
        if not utterance.has_probabilities and score < _RETURN_THRESHOLD:
            self._suspect_samples = suspect[:0]  # English would dilute the next phrase's window.
        if score < threshold - _SCREENING_MARGIN:
            return False
        return self._model.score_non_english(window, accurate=True) > threshold

    def _continues_other_language(self, utterance: Utterance, is_confirmed: bool) -> bool:
        is_short = utterance.end - utterance.start < _SHORT_PHRASE_S
        if is_short or utterance.confidence < _MEDIUM_CONFIDENCE:
            threshold = _STRICT_RETURN_THRESHOLD
        else:
            threshold = _INITIAL_THRESHOLD if is_confirmed else _RETURN_THRESHOLD
        window = np.concatenate([utterance.samples, utterance.following])[:_MAX_WINDOW_SAMPLES]
        if len(window) < _MIN_WINDOW_SAMPLES:
            return True
        return self._model.score_non_english(window) > threshold
