"""Runs every combination of system, commit rule and condition on every meeting, in parallel."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from streamer.core.errors import StreamerError
from streamer.core.labels import TagSet
from streamer.decoder.scorers.model import Model
from streamer.evaluation.asr_cache import DecoderConfig
from streamer.evaluation.conditions import Condition, ReferenceCondition, TrialFactory
from streamer.evaluation.results import ResultRow, summarize_runs
from streamer.evaluation.runner import TrialRun, run_trial, score_tagging
from streamer.evaluation.trials import Trial
from streamer.model_store.loading import load_model
from streamer.utils.resources import compute_stat_fingerprint


class DecoderSystem(NamedTuple):
    name: str
    model_path: Path
    tuning: str | None = None
    """None selects the condition's default."""
    uses_pitch_and_energy: bool = True

    def load_model(self, condition: Condition) -> Model:
        model = load_model(self.model_path).select_tuning(self.tuning or condition.tuning)
        if condition.is_punctuated and not self.tuning:
            model = model.for_second_pass()
        return model if self.uses_pitch_and_energy else model.without_pitch_and_energy()


def _run_meeting(
    setups: Sequence[tuple[DecoderSystem, str]], condition: Condition, create_trial: TrialFactory
) -> list[TrialRun]:
    """Return one run for each (system, commit rule name) of `setups`."""
    prepared, runs = create_trial(), []
    for system, commit in setups:
        model = system.load_model(condition)
        cache_key = repr((system, commit, compute_stat_fingerprint(system.model_path)))
        decoder = DecoderConfig(model, model.get_commit_rule(commit), cache_key)
        trial = prepared if isinstance(prepared, Trial) else prepared(decoder)
        runs.append(run := run_trial(trial, model, decoder.rule))
        if commit == "offline" and isinstance(condition, ReferenceCondition):
            run.tagging_counts = score_tagging(trial, model)
    return runs


def run_experiment(
    tags: TagSet,
    trials: Sequence[tuple[Condition, Sequence[TrialFactory]]],
    systems: Sequence[DecoderSystem],
    commits: Sequence[str],
    job_count: int,
    on_trial_done: Callable[[], None],
) -> Iterator[tuple[ResultRow, Sequence[TrialRun]]]:
    """Yield each row of the results, with the runs that it summarizes."""
    for system, commit in product(systems, commits):
        model = system.load_model(trials[0][0])
        model.get_commit_rule(commit)  # Raises before any slow work if the rule is unknown.
        if missing := set(tags.labels) - set(model.tags.labels):
            raise StreamerError(
                f"{system.model_path} lacks this corpus's labels ({min(missing)!r:.40}); give "
                "another --model."
            )
    pool = ProcessPoolExecutor(job_count, multiprocessing.get_context("spawn"))
    try:
        for condition, factories in trials:
            # A second pass needs each phrase while its audio is still buffered.
            rules = [c for c in commits if c != "offline" or not condition.has_two_passes]
            setups, runs_by_meeting = list(product(systems, rules)), []
            job, is_parallel = (
                partial(_run_meeting, setups, condition),
                min(job_count, len(factories)) > 1,
            )
            for runs in pool.map(job, factories) if is_parallel else map(job, factories):
                runs_by_meeting.append(runs)
                on_trial_done()
            results = []
            for (system, commit), *runs in zip(setups, *runs_by_meeting, strict=True):
                labels = system.load_model(condition).tags.labels
                row = summarize_runs(system.name, commit, str(condition), labels, runs)
                results.append((row, runs))
            offline_der = {r.system: r.errors["der"] for r, _ in results if r.commit == "offline"}
            for row, _ in results:
                if row.system in offline_der and row.commit != "offline":
                    row.streaming_cost = round(row.errors["der"] - offline_der[row.system], 2)
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)
