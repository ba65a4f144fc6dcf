"""Selects scorer weights, commit rules and confidence calibration on development meetings."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace as replace_dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamer.decoder.calibration import Calibration, ConfidenceFeatures, create_default_calibration
from streamer.decoder.commit_policy import CommitRule
from streamer.decoder.grammar import Scorer, Scores
from streamer.decoder.prosody import PAUSE_CAP_S
from streamer.decoder.scorers.model import Engine, Model, Tuning
from streamer.decoder.speaker_decoder import CommittedAct, DecodedAct, SpeakerDecoders
from streamer.decoder.timeline import Observation, TimelineStep, generate_steps
from streamer.evaluation.metrics import ErrorCounts
from streamer.evaluation.runner import score_committed_acts
from streamer.evaluation.trials import Trial
from streamer.training.prosody import fit_logistic
from streamer.training.recipes import CommitPreset, Objective, SearchSpace, Weights

logger = logging.getLogger(__name__)


class TuningResult(NamedTuple):
    error_counts: ErrorCounts
    acts: list[DecodedAct]
    is_correct: list[bool]
    median_lag_s: float
    p95_lag_s: float

    def compute_error(self, objective: Objective) -> float:
        return fmean(self.error_counts.compute_rate(metric) for metric in objective)

    def log_summary(self, description: str) -> None:
        metrics = ("nist_su", "dser", "strict", "der")
        rates = ", ".join(f"{name} {self.error_counts.compute_rate(name):.1f}" for name in metrics)
        logger.info(
            "%s: %s, lag %.2f / %.2f s", description, rates, self.median_lag_s, self.p95_lag_s
        )


class _CachedScorer:
    """An engine and scorer for one meeting, which precomputes the scores of `steps`."""

    def __init__(
        self, engine: Engine, weights: Mapping[str, float], steps: Sequence[TimelineStep]
    ) -> None:
        self.build_grammar = engine.build_grammar
        scorers: dict[str, Scorer] = defaultdict(engine.create_scorer_factory(weights))
        self._scores = {id(s.observation): scorers[s.speaker].step(s.observation) for s in steps}

    def create_scorer_factory(self, weights: Mapping[str, float]) -> Callable[[], Scorer]:
        return lambda: self

    def step(self, observation: Observation) -> Scores:
        return self._scores[id(observation)]


class _TuningEvaluator:
    """Decodes `trials` repeatedly, and rescores their words only when the weights change."""

    def __init__(self, model: Model, trials: Sequence[Trial]) -> None:
        self._model, self._trials = model, trials
        self._steps = [list(generate_steps(trial.first_pass_updates)) for trial in trials]
        self._weights: Mapping[str, float] | None = None
        self._engines: list[_CachedScorer] = []

    def evaluate_tuning(self, tuning: Tuning, rule: CommitRule) -> TuningResult:
        model = replace_dataclass(self._model, tuning=tuning)
        if tuning.weights != self._weights:
            self._weights = tuning.weights
            self._engines = [_CachedScorer(model.engine, tuning.weights, s) for s in self._steps]

        def decode_steps(steps: list[TimelineStep], engine: _CachedScorer) -> list[CommittedAct]:
            # Closing an act before the pause cap needs scores that are not in the cache.
            is_cached = rule.silence_s >= PAUSE_CAP_S
            scoring_model = replace_dataclass(model, engine=engine) if is_cached else model
            create_scorer = scoring_model.create_scorer_factory()
            decoders = SpeakerDecoders(lambda _: model.create_decoder(create_scorer(), rule))
            return decoders.decode_and_close(steps)

        return score_trials(
            model, self._trials, map(decode_steps, self._steps, self._engines, strict=True)
        )


def score_trials(
    model: Model, trials: Sequence[Trial], hypotheses: Iterable[Sequence[CommittedAct]]
) -> TuningResult:
    """`hypotheses` has the decoded acts of each trial."""
    error_counts, acts, is_correct, lags_s = ErrorCounts(), [], [], []
    for trial, committed in zip(trials, hypotheses, strict=True):
        trial_counts, trial_is_correct = score_committed_acts(trial, model, committed)
        error_counts.add(trial_counts)
        is_correct += trial_is_correct
        acts += [act for _, act, _ in committed]
        lags_s += [committed_at - act.words[-1].end for _, act, committed_at in committed]
    median_lag_s, p95_lag_s = np.percentile(lags_s, [50, 95]).round(3).tolist()
    return TuningResult(error_counts, acts, is_correct, median_lag_s, p95_lag_s)


def create_default_tuning(weights: Weights, label_count: int) -> Tuning:
    return Tuning(weights, 0.0, {}, create_default_calibration(label_count))


def search_tunings(model: Model, trials: Sequence[Trial], space: SearchSpace) -> dict[str, Tuning]:
    """Return a tuning per objective. Search the weights, then the act penalty, then the rules."""
    evaluator, results = _TuningEvaluator(model, trials), list[tuple[Tuning, TuningResult]]()
    rule = (
        model.get_commit_rule("offline") if space.is_offline else space.presets["balanced"].rules[0]
    )

    def find_best(new_candidates: Iterable[Tuning], objective: Objective) -> Tuning:
        for tuning in new_candidates:
            if all(tuning != evaluated for evaluated, _ in results):
                results.append((tuning, result := evaluator.evaluate_tuning(tuning, rule)))
                result.log_summary(f"{tuning.weights}, act penalty {tuning.act_penalty}")
        return min(results, key=lambda pair: pair[1].compute_error(objective))[0]

    grid = [create_default_tuning(weights, len(model.tags.labels)) for weights in space.weight_grid]
    for objective in space.objectives.values():
        best = find_best(grid, objective)
        find_best([replace(best, act_penalty=p) for p in space.act_penalties], objective)
    return {
        name: _select_commit_rules(evaluator, find_best((), objective), space.presets)
        for name, objective in space.objectives.items()
    }


def _select_commit_rules(
    evaluator: _TuningEvaluator, tuning: Tuning, presets: Mapping[str, CommitPreset]
) -> Tuning:
    """Select each preset's first rule within its lag limits, or its last, and calibrate on all."""
    rules, results = {}, []
    for name, preset in presets.items():
        for rules[name] in preset.rules:
            result = evaluator.evaluate_tuning(tuning, rules[name])
            result.log_summary(f"{name} {rules[name]}")
            if result.median_lag_s <= preset.median_lag_s and result.p95_lag_s <= preset.p95_lag_s:
                break
        results.append(result)
    return calibrate_confidence(replace(tuning, commit_rules=rules), results)


def calibrate_confidence(tuning: Tuning, results: Sequence[TuningResult]) -> Tuning:
    """Return `tuning` with a logistic model of whether an act in `results` is correct."""
    acts = [act for result in results for act in result.acts]
    one_hot_labels = np.eye(len(tuning.calibration.label_offsets))[[act.label for act in acts]]
    inputs = np.hstack([np.array([act.confidence_features for act in acts]), one_hot_labels])
    targets = np.array([value for result in results for value in result.is_correct], float)
    slopes = tuple(fit_logistic(inputs, targets, ridge=1.0).round(4).tolist())
    feature_count = len(ConfidenceFeatures._fields)
    return replace(tuning, calibration=Calibration(slopes[:feature_count], slopes[feature_count:]))
