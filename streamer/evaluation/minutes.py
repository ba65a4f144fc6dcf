"""Evaluates the annotator and the minutes against AMI's summaries and adjacency pairs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from streamer.core.events import Act, Start
from streamer.core.labels import has_content, is_proposal, is_question
from streamer.decoder.annotator import OUTPUT_NAMES, ActPrediction, Annotator, AnnotatorNetwork
from streamer.evaluation.minutes_dataset import AlignedMeeting, build_targets, get_reply_sources
from streamer.exports.document import build_document
from streamer.exports.minutes import MinutesEntry, SectionKind, build_minutes
from streamer.exports.quotations import Quotation

ENTRY_CATEGORIES = ("actions", "proposals", "reception", "answered", "unanswered", "points", "all")
"""The categories of minutes entries whose precision is measured."""


class AnnotatorMetrics(NamedTuple):
    importance: float
    """Average precision, as are the next three."""
    length_alone: float
    """The baseline for `importance`, which ranks acts by word count."""
    actions: float
    decisions: float
    top_tenth: float
    """The precision of each meeting's top 10% by importance."""
    replies: float
    """The accuracy of `replies_to` on the acts that AMI links. Null counts as an error."""
    last_substantive: float
    """The baseline for `replies`."""
    replies_given: float
    """The fraction of all acts that have a `replies_to`."""
    replies_confirmed: float
    """The fraction of those that AMI links to the same act."""


def compute_average_precision(scores: ArrayLike, is_positive: ArrayLike) -> float:
    """Equal scores share one threshold, so their order has no effect."""
    _, ranks = np.unique(-np.asarray(scores, float), return_inverse=True)
    positives = np.bincount(ranks, np.asarray(is_positive, float))
    precision = positives.cumsum() / np.bincount(ranks).cumsum()
    return float(precision @ positives / max(positives.sum(), 1))


def _predict_baseline_replies(acts: Sequence[Act]) -> Iterator[int | None]:
    """Link each act to another speaker's last substantive act, or else to the same speaker's."""
    last_seqs: dict[str, int] = {}
    for act in acts:
        others = (seq for speaker, seq in last_seqs.items() if speaker != act.speaker)
        yield max(others, default=last_seqs.get(act.speaker))
        if has_content(act.label):
            last_seqs[act.speaker] = act.seq


def _score_replies(meeting: AlignedMeeting, replies: Sequence[int | None]) -> list[bool]:
    sources = get_reply_sources(meeting.reference)
    return [
        seq is not None and meeting.reference_indices[seq - 1] in sources[index]
        for seq, index in zip(replies, meeting.reference_indices, strict=True)
        if index in sources
    ]


def assess_acts(meeting: AlignedMeeting, network: AnnotatorNetwork) -> list[ActPrediction]:
    annotator = Annotator(network)
    return [annotator.predict(act) for act in meeting.acts]


def compute_annotator_metrics(
    meetings: Sequence[AlignedMeeting], assessments_by_meeting: Sequence[Sequence[ActPrediction]]
) -> AnnotatorMetrics:
    top_hits, reply_hits, baseline_hits = [], [], []
    for meeting, assessments in zip(meetings, assessments_by_meeting, strict=True):
        pairs = zip(assessments, meeting.reference_indices, strict=True)
        top = sorted(pairs, key=lambda pair: -pair[0].importance)[: len(assessments) // 10]
        top_hits += [index in meeting.reference.summary_acts for _, index in top]
        reply_hits += _score_replies(meeting, [a.replies_to for a in assessments])
        baseline_hits += _score_replies(meeting, [*_predict_baseline_replies(meeting.acts)])
    targets = dict(
        zip(OUTPUT_NAMES, np.vstack([build_targets(m) for m in meetings]).T, strict=True)
    )
    outputs = [assessment for assessments in assessments_by_meeting for assessment in assessments]
    word_counts = [len(act.words) for meeting in meetings for act in meeting.acts]
    reply_count = sum(output.replies_to is not None for output in outputs)
    return AnnotatorMetrics(
        compute_average_precision([o.importance for o in outputs], targets["importance"]),
        compute_average_precision(word_counts, targets["importance"]),
        compute_average_precision([o.action for o in outputs], targets["action"]),
        compute_average_precision([o.decision for o in outputs], targets["decision"]),
        float(np.mean(top_hits)),
        float(np.mean(reply_hits)),
        float(np.mean(baseline_hits)),
        reply_count / len(outputs),
        sum(reply_hits) / max(reply_count, 1),
    )


def _score_entry(
    kind: SectionKind, entry: MinutesEntry, meeting: AlignedMeeting
) -> dict[str, bool]:
    """A quotation is correct for a category if any of its acts is."""

    def get_reference_indices(*quotations: Quotation) -> set[int]:
        return {meeting.reference_indices[act.seq - 1] for q in quotations for act in q.acts}

    reference, quoted = meeting.reference, get_reference_indices(entry.quotation)
    labels = [reference.meeting.acts[index].label for index in quoted]
    replies = {pair.target for pair in reference.pairs if pair.source in quoted}
    is_linked = bool(replies & get_reference_indices(*entry.responses))
    is_in_summary = bool(quoted & reference.summary_acts)
    is_correct = {
        "actions": bool(quoted & reference.actions),
        "proposals": any(map(is_proposal, labels)),
        "answered": any(map(is_question, labels)) and is_linked,
        "unanswered": any(map(is_question, labels)) and not replies,
        "points": is_in_summary,
    }
    reception = {"reception": is_linked} if kind == "proposals" and entry.responses else {}
    return {kind: is_correct[kind], **reception, "all": is_in_summary}


def evaluate_sections(
    meetings: Sequence[AlignedMeeting], network: AnnotatorNetwork
) -> dict[str, list[bool]]:
    """Return, for each of `ENTRY_CATEGORIES`, whether each of its entries is correct."""
    results: dict[str, list[bool]] = defaultdict(list)
    for meeting in meetings:
        document = build_document(Start(meeting=meeting.reference.meeting.name), meeting.acts)
        for section in build_minutes(document, network).sections:
            for entry in section.entries:
                for category, is_correct in _score_entry(section.kind, entry, meeting).items():
                    results[category].append(is_correct)
    return results
