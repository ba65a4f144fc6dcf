"""Result rows, aggregated over meetings, and the published offline results to compare with."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct, field

from streamer.core.labels import is_backchannel
from streamer.evaluation.metrics import METRICS, MISSED, ErrorCounts
from streamer.evaluation.runner import TrialRun, sum_error_counts

MIN_BOOTSTRAP_MEETINGS = 10
"""With fewer meetings, a bootstrap interval is far too narrow."""
_RESAMPLE_COUNT, _CONFIDENCE_BIN_COUNT = 1000, 10

_MRDA_METRICS = ("nist_su", "dser", "strict", "der")
_AMI_METRICS = (
    "tagging",
    "nist_su",
    "dser",
    "strict_segmentation",
    "boundary",
    "nist_su_recognition",
    "der",
    "strict",
    "lenient",
)

_PUBLISHED_RESULTS: dict[str, tuple[tuple[str, ...], dict[tuple[str, str], tuple[float, ...]]]] = {
    # Zimmermann et al. (2005), Table 1. Each group's last two systems are cited there.
    "mrda": (
        _MRDA_METRICS,
        {
            ("A*", "reference words"): (51.0, 48.9, 73.1, 62.3),
            ("sequential, prosody", "reference words"): (34.5, 40.8, 64.4, 54.4),
            ("sequential", "reference words"): (46.0, 53.0, 72.4, 64.1),
            ("hidden-event", "reference words"): (46.3, 55.3, 74.3, 66.5),
            ("A*", "its recogniser"): (71.1, 55.8, 83.9, 71.4),
            ("sequential, prosody", "its recogniser"): (45.5, 49.4, 75.4, 64.3),
            ("sequential", "its recogniser"): (59.5, 62.0, 82.9, 73.2),
            ("hidden-event", "its recogniser"): (59.6, 62.4, 83.8, 73.9),
        },
    ),
    # Dielmann and Renals (2007), Table 2.
    "ami": (
        _AMI_METRICS,
        {
            ("FLM", "reference words"):
                (40.85, 70.68, 78.02, 74.38, 10.76, 93.15, 85.48, 83.16, 40.94),
            ("iFLM1", "reference words"):
                (54.92, 45.97, 65.79, 57.18, 7.0, 81.31, 82.47, 75.4, 46.84),
            ("iFLM2", "reference words"):
                (51.39, 20.39, 12.78, 28.52, 3.1, 73.64, 57.02, 64.42, 51.85),
            ("hybrid", "reference words"):
                (42.79, 25.63, 17.05, 36.86, 3.9, 71.32, 51.86, 62.1, 42.21),
        },
    ),
}  # fmt: skip


def get_published_rows(tags: str) -> dict[tuple[str, str], dict[str, float]]:
    """Return the error rates that the paper on this tag set reports, by (system, words)."""
    metrics, rows = _PUBLISHED_RESULTS.get(tags, ((), {}))
    return {key: dict(zip(metrics, values, strict=True)) for key, values in rows.items()}


class LagPercentiles(Struct):
    median: float
    p95: float
    max: float


class ClassResult(Struct):
    count: int
    der: float
    f1: float


class TrialResult(Struct):
    meeting: str
    acts: int
    der: float
    word_error_rate: float


class ResultRow(Struct, kw_only=True):
    """One system under one condition. Error rates are in percent, and lags are in seconds."""

    system: str
    commit: str
    words: str
    meetings: int
    """The number of meetings with reference acts."""
    meetings_with_words: int
    acts: int
    backchannels: int
    correct_backchannels: int = field(name="backchannels_right")
    inserted_acts: int = field(name="invented_acts")
    """Committed acts with no word near any reference word."""
    word_error_rate: float | None
    diarized_word_counts: tuple[int, int] = field(name="words_on_one_microphone", default=(0, 0))
    """The denominators of the word diarization error rate, without and with overlapped speech."""
    trials: list[TrialResult]
    errors: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    """95% bootstrap intervals over meetings."""
    per_class: dict[str, ClassResult]
    confusion: dict[str, dict[str, int]]
    lag: dict[str, LagPercentiles | None]
    """total = commit + compute, and commit = recognition + decoding. None is not measured."""
    calibration_error: float
    drafts_reworded: float
    drafts_relabeled: float = field(name="drafts_relabelled")
    times_real_time: float
    ms_per_word: float
    streaming_cost: float | None = None
    """DER minus the offline DER of the same system."""


def _compute_percentage(numerator: float, denominator: float) -> float:
    return round(100 * numerator / max(denominator, 1), 2)


def _compute_percentiles(lags_s: Sequence[float]) -> LagPercentiles | None:
    return (
        LagPercentiles(*np.percentile(lags_s, [50, 95, 100]).round(3).tolist()) if lags_s else None
    )


def compute_bootstrap_interval(meetings: Sequence[ErrorCounts], metric: str) -> tuple[float, float]:
    """Return the 95% interval of `metric`, from resampling `meetings` with replacement."""
    pairs = ([meeting.counts[name] for name in METRICS[metric]] for meeting in meetings)
    counts = np.array([pair for pair in pairs if pair[1]] or [[0, 0]])
    indices = np.random.default_rng(0).integers(len(counts), size=(_RESAMPLE_COUNT, len(counts)))
    errors, totals = counts[indices].sum(1).T
    low, high = np.percentile(100 * errors / np.maximum(totals, 1), [2.5, 97.5]).round(2).tolist()
    return low, high


def compute_calibration_error(confidences: Sequence[float], is_correct: Sequence[bool]) -> float:
    """Return the expected calibration error, over bins of equal width."""
    bins = np.minimum(np.multiply(confidences, _CONFIDENCE_BIN_COUNT), _CONFIDENCE_BIN_COUNT - 1)
    overconfidence = np.bincount(bins.astype(int), np.subtract(confidences, is_correct))
    return round(float(np.abs(overconfidence).sum() / max(len(bins), 1)), 4)


def summarize_runs(
    system: str, commit: str, words: str, labels: Sequence[str], runs: Sequence[TrialRun]
) -> ResultRow:
    names = dict.fromkeys(run.meeting for run in runs)
    meetings = [
        sum_error_counts(run.error_counts for run in runs if run.meeting == name) for name in names
    ]
    overall = sum_error_counts(meetings)
    errors = {metric: round(overall.compute_rate(metric), 2) for metric in METRICS}
    intervals = {metric: compute_bootstrap_interval(meetings, metric) for metric in METRICS}
    if tagging_counts := [run.tagging_counts for run in runs if run.tagging_counts]:
        errors["tagging"] = round(sum_error_counts(tagging_counts).compute_rate("der"), 2)
        intervals["tagging"] = compute_bootstrap_interval(tagging_counts, "der")
    draft_count, cpu_s = sum(r.drafts.total for r in runs), sum(r.cpu_s for r in runs) + 1e-9
    backchannels = [label for label in labels if is_backchannel(label)]
    return ResultRow(
        system=system,
        commit=commit,
        words=words,
        meetings=sum(bool(meeting.counts["acts"]) for meeting in meetings),
        meetings_with_words=len(meetings),
        acts=overall.counts["acts"],
        backchannels=sum(overall.reference[label] for label in backchannels),
        correct_backchannels=sum(overall.correct[label] for label in backchannels),
        inserted_acts=overall.counts["inserted_acts"],
        word_error_rate=errors["word_errors"] if overall.counts["reference_words"] else None,
        diarized_word_counts=(
            overall.counts["nonoverlap_words"],
            overall.counts["attributed_words"],
        ),
        trials=[
            TrialResult(
                run.meeting,
                run.error_counts.counts["acts"],
                *(
                    round(run.error_counts.compute_rate(metric), 2)
                    for metric in ("der", "word_errors")
                ),
            )
            for run in runs
        ],
        errors=errors,
        intervals=intervals,
        per_class={
            label: ClassResult(
                count,
                _compute_percentage(count - overall.correct[label], count),
                _compute_percentage(2 * overall.correct[label], count + overall.predicted[label]),
            )
            for label in labels
            if (count := overall.reference[label])
        },
        confusion={a: {b: overall.confusion[a, b] for b in (*labels, MISSED)} for a in labels},
        lag={
            name: _compute_percentiles([lag for run in runs for lag in run.lags_s[name]])
            for name in runs[0].lags_s
        },
        calibration_error=compute_calibration_error(
            [confidence for run in runs for confidence in run.confidences],
            [is_correct for run in runs for is_correct in run.is_correct],
        ),
        drafts_reworded=_compute_percentage(sum(r.drafts.reworded for r in runs), draft_count),
        drafts_relabeled=_compute_percentage(sum(r.drafts.relabeled for r in runs), draft_count),
        times_real_time=round(sum(run.audio_s for run in runs) / cpu_s),
        ms_per_word=round(1000 * cpu_s / max(overall.counts["words"], 1), 3),
    )
