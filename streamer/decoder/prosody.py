"""The six prosodic word features of Dielmann and Renals (2007), normalized causally."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import astuple

from streamer.core.types import NO_ACOUSTICS, Acoustics
from streamer.decoder.timeline import WordObservation

_MAX_HISTORY_COUNT = 500


class RunningNormalizer:
    """A running mean and variance of the last few hundred values, initialized from a prior."""

    def __init__(self, prior_deviation: float, prior_mean: float | None = None) -> None:
        self._mean = prior_mean or 0.0
        self._mean_weight = 0 if prior_mean is None else 10
        self._variance, self._variance_weight = prior_deviation**2, 10
        self._min_variance = self._variance / 100

    def center(self, value: float) -> float:
        """Update the estimates with `value`, and return its difference from the mean."""
        self._mean_weight = min(self._mean_weight + 1, _MAX_HISTORY_COUNT)
        self._variance_weight = min(self._variance_weight + 1, _MAX_HISTORY_COUNT)
        self._mean += (value - self._mean) / self._mean_weight
        deviation = value - self._mean
        self._variance += (deviation * deviation - self._variance) / self._variance_weight
        return deviation

    def standardize(self, value: float) -> float:
        """Update the estimates with `value`, and return its z-score."""
        return self.center(value) / math.sqrt(max(self._variance, self._min_variance))


class AcousticsNormalizer:
    """Converts z-scores relative to a diarized channel into z-scores for one of its speakers."""

    def __init__(self) -> None:
        self._normalizers = [RunningNormalizer(1.0) for _ in Acoustics.__struct_fields__]

    def normalize(self, acoustics: Acoustics) -> Acoustics:
        if acoustics == NO_ACOUSTICS:
            return acoustics
        pairs = zip(self._normalizers, astuple(acoustics), strict=True)
        return Acoustics(
            *(
                None if value is None else normalizer.standardize(value)
                for normalizer, value in pairs
            )
        )


PAUSE_CAP_S = 0.9
_PRIOR_WORD_COUNT = 2000
_PRIOR_OCCURRENCES = 5


class Prosody(NamedTuple):
    """NaN means missing. The last three are logarithms."""

    f0_mean: float
    f0_variance: float
    energy: float
    relative_duration: float
    pause: float
    relevance: float


class Lexicon(NamedTuple):
    """The relative frequency and mean log duration in the training data, by word ID."""

    frequencies: Sequence[float]
    log_durations: Sequence[float]


def compute_log_duration(duration_s: float) -> float:
    return math.log(min(duration_s, 3.0) + 0.02)


class MeetingWordStatistics:
    """The count and mean energy of each word ID in this meeting, over all speakers."""

    def __init__(self, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self._counts = [0] * len(lexicon.frequencies)
        self._energies = [0.0] * len(lexicon.frequencies)
        self._total_count = 0

    def update_relevance(self, word_id: int) -> float:
        """Count the word, and return its meeting frequency divided by its training frequency."""
        self._counts[word_id] += 1
        self._total_count += 1
        training_frequency = self.lexicon.frequencies[word_id]
        smoothed_count = self._counts[word_id] + _PRIOR_WORD_COUNT * training_frequency
        return smoothed_count / (self._total_count + _PRIOR_WORD_COUNT) / training_frequency

    def update_relative_energy(self, word_id: int, energy: float) -> float:
        relative = energy - self._energies[word_id]
        self._energies[word_id] += relative / (self._counts[word_id] + _PRIOR_OCCURRENCES)
        return relative


class SpeakerProsody:
    def __init__(self, statistics: MeetingWordStatistics) -> None:
        self._statistics = statistics
        self._duration_normalizer = RunningNormalizer(0.4, prior_mean=0.0)

    def extract_features(
        self, observation: WordObservation, word_id: int, pause_after_s: float
    ) -> Prosody:
        statistics, acoustics = self._statistics, observation.acoustics
        log_duration = compute_log_duration(observation.word.end - observation.word.start)
        relevance = statistics.update_relevance(word_id)
        return Prosody(
            math.nan if acoustics.f0_mean is None else acoustics.f0_mean,
            math.nan if acoustics.f0_variance is None else acoustics.f0_variance,
            math.nan
            if acoustics.energy is None
            else statistics.update_relative_energy(word_id, acoustics.energy),
            self._duration_normalizer.center(
                log_duration - statistics.lexicon.log_durations[word_id]
            ),
            math.log(min(pause_after_s, PAUSE_CAP_S) + 0.05),
            math.log(relevance),
        )
