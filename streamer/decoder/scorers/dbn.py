"""The switching dynamic Bayesian network of Dielmann and Renals (2007).

The paper's counters derive from the act length: C is the length mod 5, and the block N is the
length div 5. Its boundary node E is the STAY or CLOSE decision, and its act history is the label
history of the search state.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamer.decoder.grammar import NO_SCORES, Grammar, Scorer, Scores
from streamer.decoder.prosody import PAUSE_CAP_S, Lexicon, MeetingWordStatistics, SpeakerProsody
from streamer.decoder.scorers.backoff import (
    BOUNDARY_WORD_ID,
    UNKNOWN_WORD_ID,
    Arrays,
    BackoffLevel,
    build_word_ids,
)
from streamer.decoder.timeline import Observation, SilenceObservation, WordObservation


class GaussianMixture(NamedTuple):
    """A diagonal-covariance mixture. A feature is marginalized out if it or its mean is NaN."""

    log_weights: NDArray[np.float64]
    means: NDArray[np.float64]
    variances: NDArray[np.float64]

    def compute_component_log_densities(self, features: NDArray[np.float64]) -> NDArray[np.float64]:
        terms = (features[..., None, :] - self.means) ** 2 / self.variances
        terms += np.log(2 * np.pi * self.variances)
        terms[np.isnan(terms)] = 0.0
        return self.log_weights - 0.5 * terms.sum(-1)

    def compute_log_density(self, features: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(np.logaddexp.reduce(self.compute_component_log_densities(features), -1))


BLOCK_WORDS = 5
BLOCK_COUNT = 15
DBN_ACT_LENGTHS = BLOCK_WORDS * (BLOCK_COUNT - 1) + 1
_SOURCES = ("own", "other", "text")
"""The labelled corpus, the other meeting corpus, and any additional text."""

# Row 0 is an act's first word, and row 1 + N a later word in block N.
_ROW_BY_ACT_LENGTH = np.array(
    [0] + [1 + length // BLOCK_WORDS for length in range(1, DBN_ACT_LENGTHS)]
)
_IS_LATER_ROW = np.array([0] + [1] * BLOCK_COUNT)


class FactoredLanguageModel:
    """p(word | previous word, block, act), backing off to p(word | block, act), p(word | block).

    A source without labels has one act type, which is broadcast to all labels.
    """

    def __init__(self, arrays: Arrays, name: str, vocabulary_size: int) -> None:
        self._label_count, self._vocabulary_size = int(arrays[f"{name}.acts"]), vocabulary_size
        self._block_level = BackoffLevel(arrays, f"{name}.block", BLOCK_COUNT)
        self._act_level = BackoffLevel(arrays, f"{name}.act", BLOCK_COUNT * self._label_count)
        self._previous_level = BackoffLevel(
            arrays, f"{name}.previous", BLOCK_COUNT * self._label_count
        )
        self._get_lower_order = lru_cache(maxsize=1 << 11)(self._compute_lower_order)

    def _compute_lower_order(self, word_id: int) -> NDArray[np.float64]:
        by_block = self._block_level.compute_probabilities(0, word_id, 1 / self._vocabulary_size)
        return self._act_level.compute_probabilities(0, word_id, by_block.repeat(self._label_count))

    def compute_probabilities(
        self, previous_id: int, word_id: int, use_start_token: bool
    ) -> NDArray[np.float64]:
        """Return probabilities indexed [row, label].

        As in the paper, an act's first word backs off, unless `use_start_token` conditions it on
        the act boundary.
        """
        first = lower_order = self._get_lower_order(word_id)
        if use_start_token:
            first = self._previous_level.compute_probabilities(
                BOUNDARY_WORD_ID, word_id, lower_order
            )
        later = self._previous_level.compute_probabilities(previous_id, word_id, lower_order)
        return np.concatenate([first[: self._label_count], later]).reshape(-1, self._label_count)


class DbnEngine:
    """The weights named in `_SOURCES` interpolate the language models. If `hybrid` is 1, the
    labelled corpus's model is also a factor. `prosody` scales the mixtures' costs.

    `extended` adds three dependencies to the paper's: of a first word on the act boundary, of the
    boundary on the word, and of the mixture weights on the label.
    """

    def __init__(self, arrays: Arrays) -> None:
        self.word_ids = build_word_ids(arrays["vocabulary"].tolist())
        self.language_models = {
            name: FactoredLanguageModel(arrays, name, len(self.word_ids) + 2)
            for name in _SOURCES
            if f"{name}.acts" in arrays
        }
        self.mixtures = [
            GaussianMixture(*(arrays[f"{outcome}.{field}"] for field in GaussianMixture._fields))
            for outcome in ("stay", "close")
        ]
        self.label_shares = [arrays[f"{outcome}.label_shares"] for outcome in ("stay", "close")]
        self.word_endings = arrays["word_endings"].astype(float)
        self._lexicon = Lexicon(*(arrays[f"lexicon.{field}"].tolist() for field in Lexicon._fields))
        self._discourse, self._boundary = arrays["discourse"], arrays["boundary"].astype(float)

    def build_grammar(self, weights: Mapping[str, float]) -> Grammar:
        return Grammar(self._discourse.shape[-1], DBN_ACT_LENGTHS, self._discourse, self._boundary)

    def create_scorer_factory(self, weights: Mapping[str, float]) -> Callable[[], Scorer]:
        statistics = MeetingWordStatistics(self._lexicon)
        return lambda: _DbnScorer(self, weights, SpeakerProsody(statistics))


class PendingWordBuffer:
    """Delays each word until the pause after it is known or reaches `PAUSE_CAP_S`."""

    def __init__(self) -> None:
        self._pending: WordObservation | None = None

    def accept_observation(self, observation: Observation) -> tuple[WordObservation, float] | None:
        """Return the word that `observation` completes, if any, and the pause after it."""
        pending = self._pending
        if isinstance(observation, WordObservation):
            self._pending, pause_s = observation, observation.pause_before_s
        elif isinstance(observation, SilenceObservation) and observation.seconds >= PAUSE_CAP_S:
            self._pending, pause_s = None, observation.seconds
        else:
            return None
        return (pending, pause_s) if pending else None


class _DbnScorer:
    def __init__(self, engine: DbnEngine, weights: Mapping[str, float], prosody: SpeakerProsody):
        self._engine, self._weights, self._prosody = engine, weights, prosody
        self._sources = [name for name in engine.language_models if weights.get(name)]
        self._buffer = PendingWordBuffer()
        self._previous_id = BOUNDARY_WORD_ID
        self._word_count = 0

    def step(self, observation: Observation) -> Scores:
        released = self._buffer.accept_observation(observation)
        if released is None:
            return NO_SCORES
        engine, weights, (word_observation, pause_s) = self._engine, self._weights, released
        word_id = engine.word_ids.get(word_observation.token, UNKNOWN_WORD_ID)
        context = (self._previous_id, word_id, bool(weights.get("extended")))
        by_source = {
            name: engine.language_models[name].compute_probabilities(*context)
            for name in self._sources
        }
        probabilities = np.asarray(
            sum(weights[source] * values for source, values in by_source.items())
        )
        if weights.get("hybrid"):
            probabilities = probabilities * by_source["own"]
        log_densities = self._compute_log_densities(
            np.array(self._prosody.extract_features(word_observation, word_id, pause_s))
        )
        costs = -np.log(probabilities)[:, None, :] - weights["prosody"] * log_densities
        if weights.get("extended") and word_id < len(engine.word_endings):
            costs += engine.word_endings[word_id, _IS_LATER_ROW]
        self._previous_id = word_id
        self._word_count += 1
        return Scores(self._word_count - 1, [costs[_ROW_BY_ACT_LENGTH]])

    def _compute_log_densities(self, features: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return an array that broadcasts to [row, STAY or CLOSE, label]."""
        engine = self._engine
        if not self._weights.get("extended"):
            return np.array(
                [[mixture.compute_log_density(features)] for mixture in engine.mixtures]
            )
        by_outcome = []
        for mixture, label_weights in zip(engine.mixtures, engine.label_shares, strict=True):
            components = mixture.compute_component_log_densities(features) - mixture.log_weights
            maximum = components.max()
            by_outcome.append(maximum + np.log(label_weights @ np.exp(components - maximum)))
        return np.stack(by_outcome, 1)[_IS_LATER_ROW]
