"""A trained model: its settings, its scoring engine, and the selected tuning."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Protocol

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from streamer.core.errors import StreamerError
from streamer.core.labels import TagSet, is_question
from streamer.core.types import NO_ACOUSTICS, Acoustics
from streamer.decoder.astar_search import Pruning
from streamer.decoder.calibration import Calibration
from streamer.decoder.commit_policy import CommitRule, create_offline_rule
from streamer.decoder.grammar import CLOSE, Grammar, Scorer, Scores
from streamer.decoder.scorers.backoff import Arrays
from streamer.decoder.scorers.neural_inputs import REVISED_WORD_COUNT
from streamer.decoder.speaker_decoder import SpeakerDecoder
from streamer.decoder.timeline import Observation, WordObservation

type Slopes = tuple[float, float, float, float]


def encode_acoustics(acoustics: Acoustics) -> list[float]:
    """Return clipped z-scores. A missing feature is 0, which has no effect on a linear term."""
    return [min(max(value or 0.0, -3.0), 3.0) for value in astuple(acoustics)]


class PitchEnergyTerm(Struct, frozen=True):
    """Log odds that a word ends an act, and that the act is a question, linear in `Acoustics`."""

    boundary: Slopes
    question: Slopes
    boundary_weight: float
    question_weight: float
    words_fitted: int


class _AdjustedScorer:
    """Adds the insertion penalty and the pitch and energy term to a scorer's CLOSE costs."""

    def __init__(
        self, scorer: Scorer, labels: Sequence[str], penalty: float, term: PitchEnergyTerm | None
    ) -> None:
        self._scorer = scorer
        self._penalty = np.zeros((2, len(labels)))
        self._penalty[CLOSE] = penalty
        self._slopes = np.zeros((2, len(labels), len(Acoustics.__struct_fields__)))
        if term:
            questions = [is_question(label) for label in labels]
            self._slopes[CLOSE] -= term.boundary_weight * np.array(term.boundary)
            self._slopes[CLOSE, questions] -= term.question_weight * np.array(term.question)
        self._adjustments: deque[np.ndarray] = deque(maxlen=REVISED_WORD_COUNT)
        self._word_count = 0

    def step(self, observation: Observation) -> Scores:
        if isinstance(observation, WordObservation):
            adjustment = self._penalty
            if observation.acoustics is not NO_ACOUSTICS:
                adjustment = adjustment + self._slopes @ encode_acoustics(observation.acoustics)
            self._adjustments.append(adjustment)
            self._word_count += 1
        first_index, costs = self._scorer.step(observation)
        adjustments = [*self._adjustments, self._penalty]  # The last is for a lookahead word.
        offset = first_index - self._word_count - 1
        return Scores(
            first_index,
            [word_costs + adjustments[index] for index, word_costs in enumerate(costs, offset)],
        )


MODEL_FORMAT = 2
"""The model file format. A format 1 network has no punctuation input."""
REFERENCE_TUNING, FIRST_PASS_TUNING = "reference", "recognised"
SECOND_PASS_TUNING = "refined"


class Engine(Protocol):
    def build_grammar(self, weights: Mapping[str, float]) -> Grammar: ...

    def create_scorer_factory(self, weights: Mapping[str, float]) -> Callable[[], Scorer]:
        """Return a factory of per-speaker scorers, which share the state of one new meeting."""


class Tuning(Struct, frozen=True, omit_defaults=True):
    """Settings chosen on development meetings for one metric or condition."""

    weights: dict[str, float]
    act_penalty: float
    commit_rules: dict[str, CommitRule]
    calibration: Calibration
    join_cost: float | None = None
    """The second pass's cost of continuing an act past the end of a phrase. None forbids it."""


class Settings(Struct, frozen=True, kw_only=True):
    format: int = MODEL_FORMAT
    scorer: Literal["ngram", "dbn", "neural"]
    tags: TagSet
    arrays: str
    trained_on: str
    beam: float
    max_states: int
    pitch_energy: PitchEnergyTerm | None = None
    tunings: dict[str, Tuning]


@dataclass(frozen=True)
class Model:
    settings: Settings
    engine: Engine
    tuning: Tuning

    @property
    def tags(self) -> TagSet:
        return self.settings.tags

    @property
    def pruning(self) -> Pruning:
        return Pruning(self.settings.beam, self.settings.max_states)

    @cached_property
    def grammar(self) -> Grammar:
        return self.engine.build_grammar(self.tuning.weights)

    def create_scorer_factory(self) -> Callable[[], Scorer]:
        """Return a factory of per-speaker scorers, which share the state of one new meeting."""
        create_scorer = self.engine.create_scorer_factory(self.tuning.weights)
        penalty, term = self.tuning.act_penalty, self.settings.pitch_energy
        return lambda: _AdjustedScorer(create_scorer(), self.tags.labels, penalty, term)

    def create_decoder(self, scorer: Scorer, rule: CommitRule) -> SpeakerDecoder:
        return SpeakerDecoder(scorer, self.grammar, self.pruning, rule)

    def get_commit_rule(self, name: str) -> CommitRule:
        rules = {**self.tuning.commit_rules, "offline": create_offline_rule(REVISED_WORD_COUNT)}
        if name not in rules:
            raise StreamerError(f"There is no commit rule {name!r}; use {', '.join(rules)}.")
        return rules[name]

    def select_tuning(self, name: str) -> Model:
        tunings = self.settings.tunings
        if name not in tunings:
            raise StreamerError(f"This model has no tuning {name!r}; use {', '.join(tunings)}.")
        return replace(self, tuning=tunings[name])

    def for_second_pass(self) -> Model:
        return replace(self, tuning=self.settings.tunings.get(SECOND_PASS_TUNING, self.tuning))

    def without_pitch_and_energy(self) -> Model:
        return replace(self, settings=msgspec.structs.replace(self.settings, pitch_energy=None))


def build_model(settings: Settings, arrays: Arrays) -> Model:
    engine: Engine
    # Lazy imports: ONNX Runtime is slow to load, and only the neural scorer needs it.
    if settings.scorer == "neural":
        from streamer.decoder.scorers.neural import NeuralEngine

        engine = NeuralEngine(arrays, settings.tags.name)
    elif settings.scorer == "dbn":
        from streamer.decoder.scorers.dbn import DbnEngine

        engine = DbnEngine(arrays)
    else:
        from streamer.decoder.scorers.ngram import NgramEngine

        engine = NgramEngine(arrays)
    return Model(settings, engine, settings.tunings[REFERENCE_TUNING])
