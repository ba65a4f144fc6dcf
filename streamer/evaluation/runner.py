"""Streams a trial through the decoder, and scores the committed acts."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from streamer.core.events import Act, Draft, Event, Start
from streamer.decoder.commit_policy import CommitRule
from streamer.decoder.grammar import CLOSE, STAY, Scorer, Scores
from streamer.decoder.scorers.model import Model
from streamer.decoder.speaker_decoder import CommittedAct, SpeakerDecoders
from streamer.decoder.timeline import Observation, generate_steps
from streamer.evaluation.metrics import ErrorCounts, score_words
from streamer.evaluation.trials import (
    Prediction,
    Trial,
    get_speaker,
    list_predictions,
    select_final_updates,
)
from streamer.pipeline.processor import UpdateProcessor


@dataclass
class DraftRevisions:
    """Counts the drafts that retract words or the label of the speaker's previous draft."""

    total: int = 0
    reworded: int = 0
    relabeled: int = 0
    _previous: dict[str, Draft] = field(default_factory=dict, repr=False)

    def count_event(self, event: Event) -> None:
        if isinstance(event, Act):
            self._previous.pop(event.speaker, None)
        elif isinstance(event, Draft) and event.text:
            self.total += 1
            if previous := self._previous.get(event.speaker):
                self.reworded += not f"{event.text} ".startswith(f"{previous.text} ")
                self.relabeled += previous.label not in (None, event.label)
            self._previous[event.speaker] = event


@dataclass
class TrialRun:
    meeting: str
    error_counts: ErrorCounts
    confidences: list[float]
    is_correct: list[bool]
    """One entry per committed act, as in `confidences`. Both are empty without reference labels."""
    lags_s: dict[str, list[float]]
    """Each act's lag, by key of `ResultRow.lag`."""
    drafts: DraftRevisions
    audio_s: float
    cpu_s: float
    predictions: list[Prediction]
    tagging_counts: ErrorCounts | None = None


def sum_error_counts(parts: Iterable[ErrorCounts]) -> ErrorCounts:
    result = ErrorCounts()
    for part in parts:
        result.add(part)
    return result


def score_acts(
    trial: Trial, acts: Sequence[tuple[str, str, int]]
) -> tuple[ErrorCounts, list[bool]]:
    """Return the errors of `acts`, each (speaker, label, word count), and which are correct."""
    predicted_indices: dict[str, list[int]] = defaultdict(list)
    for index, (speaker, _, word_count) in enumerate(acts):
        predicted_indices[speaker] += [index] * word_count
    reference_labels, labels = [act.label for act in trial.reference], [act[1] for act in acts]
    errors, correct_indices = ErrorCounts(), set()
    errors.counts.update(trial.word_counts)
    if not all(reference_labels):
        return errors, []
    for speaker, reference_indices in trial.reference_act_indices.items():
        predicted = predicted_indices[speaker]
        assert len(reference_indices) == len(predicted), "each word belongs to exactly one act"
        speaker_errors, correct = score_words(
            reference_indices, reference_labels, predicted, labels
        )
        errors.add(speaker_errors)
        correct_indices |= correct
    for index in set(range(len(trial.reference))).difference(*trial.reference_act_indices.values()):
        errors.count_deleted_act(reference_labels[index], len(trial.reference[index].words))
    return errors, [index in correct_indices for index in range(len(acts))]


def score_committed_acts(
    trial: Trial, model: Model, committed: Iterable[CommittedAct]
) -> tuple[ErrorCounts, list[bool]]:
    labels = model.tags.labels
    return score_acts(
        trial, [(name, labels[act.label], len(act.words)) for name, act, _ in committed]
    )


def run_trial(trial: Trial, model: Model, rule: CommitRule) -> TrialRun:
    first_pass = "first pass" if trial.has_two_passes else None
    start = Start(
        meeting=trial.name, source=trial.source, first_pass=first_pass, mixed=trial.mixed_channels
    )
    # Offline drafts have no reader, and would span entire turns.
    processor = UpdateProcessor(start, model, rule, drafts=rule.window_s < math.inf)
    acts, compute_lags, revisions = list[Act](), list[float](), DraftRevisions()
    delays_s, delay_s = iter(trial.compute_delays_s), 0.0
    cpu_start, step_start = time.process_time(), time.perf_counter()
    for item in processor.process(trial.updates):
        if not isinstance(item, Event):
            # The events that follow an update inherit the time that it waited for the recognizers.
            delay_s, step_start = next(delays_s, 0.0), time.perf_counter()
            continue
        revisions.count_event(item)
        if isinstance(item, Act):
            acts.append(item)
            compute_lags.append(delay_s + time.perf_counter() - step_start)
    cpu_s = time.process_time() - cpu_start
    word_times = {
        (get_speaker(u), word): u.at
        for u in select_final_updates(trial.updates)
        for word in u.words
    }
    stable_times = [(act, word_times[act.speaker, act.words[-1]]) for act in acts]
    errors, is_correct = score_acts(
        trial, [(act.speaker, act.label, len(act.words)) for act in acts]
    )
    lags_s = {
        "total": [a.committed_at - a.end + lag for a, lag in zip(acts, compute_lags, strict=True)],
        "commit": [act.committed_at - act.end for act in acts],
        # Without a recognizer, each word is delivered at its end time.
        "recognition": [at - act.end for act, at in stable_times if trial.source == "audio"],
        "decoding": [act.committed_at - at for act, at in stable_times],
        "compute": compute_lags,
    }
    return TrialRun(
        trial.name,
        errors,
        [act.confidence for act in acts] if is_correct else [],
        is_correct,
        lags_s,
        revisions,
        max(word_times.values(), default=0.0),
        cpu_s,
        list_predictions(trial, acts),
    )


class _OracleBoundaryScorer:
    """Forces the reference boundaries, which turns any scorer into a tagger."""

    def __init__(self, scorer: Scorer, act_indices: Sequence[int]) -> None:
        self._scorer = scorer
        self._is_last = [a != b for a, b in zip(act_indices, [*act_indices[1:], None], strict=True)]

    def step(self, observation: Observation) -> Scores:
        first_index, costs = self._scorer.step(observation)
        for index, word_costs in enumerate(costs, first_index):
            word_costs[:, STAY if self._is_last[index] else CLOSE] = 1e4
        return Scores(first_index, costs)


def score_tagging(trial: Trial, model: Model) -> ErrorCounts:
    """Label the reference segmentation offline. The DER of the result is the tagging error rate."""
    create_scorer, rule = model.create_scorer_factory(), model.get_commit_rule("offline")
    decoders = SpeakerDecoders(
        lambda speaker: model.create_decoder(
            _OracleBoundaryScorer(create_scorer(), trial.reference_act_indices[speaker]), rule
        )
    )
    committed = decoders.decode_and_close(list(generate_steps(trial.first_pass_updates)))
    return score_committed_acts(trial, model, committed)[0]
