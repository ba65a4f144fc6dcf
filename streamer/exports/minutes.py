"""Extractive minutes: selects quotations for each section, independently of the format."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from msgspec.structs import replace

from streamer.core.events import Act
from streamer.core.labels import AMI, MRDA, has_content, is_question, is_unfinished
from streamer.core.text import escape_control_characters
from streamer.decoder.annotator import (
    STATED_TASK_PROBABILITY,
    ActPrediction,
    Annotator,
    AnnotatorNetwork,
)
from streamer.exports.document import MeetingDocument
from streamer.exports.quotations import Quotation, QuotationBuilder, remove_disfluencies
from streamer.model_store.loading import load_bundled_annotator_network
from streamer.utils.formatting import is_answer_to, is_substantive_question

DISCLAIMER = "Quoted and sorted automatically from recognised speech, so expect errors."

SectionKind = Literal["actions", "proposals", "answered", "unanswered", "points"]

_HEADINGS: dict[SectionKind, str] = {
    "actions": "Possible action items",
    "proposals": "Proposals, and what followed",
    "answered": "Questions, and what followed",
    "unanswered": "Questions that may be open",
    "points": "Key points",
}
_CUMULATIVE_BUDGET: dict[SectionKind, float] = {
    "actions": 0.2,
    "proposals": 0.42,
    "answered": 0.62,
    "unanswered": 0.68,
    "points": 1.0,
}
"""Fraction of the line budget that each section and its predecessors may use."""
_LINES_PER_HOUR, _MIN_LINES, _LINE_CHARACTERS = 76, 45, 95
_QUESTION_THRESHOLD, _PROPOSAL_THRESHOLD = 0.5, 0.5
_LINK_THRESHOLD, _IMPORTANCE_THRESHOLD = 0.25, 0.3
_MAX_RESPONSE_DELAY_S = 2.5
_MIN_WORDS = 4


@dataclass(frozen=True)
class MinutesEntry:
    quotation: Quotation
    responses: tuple[Quotation, ...] = ()
    """The answer to a question, or the responses to a proposal."""


@dataclass(frozen=True)
class Section:
    kind: SectionKind
    heading: str
    entries: tuple[MinutesEntry, ...]
    """Sorted by start time; never empty."""


@dataclass(frozen=True)
class Minutes:
    title: str
    date: str
    """Formatted for display; empty if the log has none."""
    length: str
    shares: dict[str, float]
    """Each speaker's fraction of the talk time, in descending order."""
    sections: tuple[Section, ...]

    @property
    def summary(self) -> str:
        shares = ", ".join(
            f"{name} {get_talk_fraction:.0%}" for name, get_talk_fraction in self.shares.items()
        )
        summary = (self.date, f"Length: {self.length}", shares and f"Share of the talk: {shares}")
        return ". ".join(filter(None, summary)) + "."


def build_minutes(document: MeetingDocument, network: AnnotatorNetwork | None = None) -> Minutes:
    shares = {name: document.get_talk_fraction(name) for name in document.talk_s}
    return Minutes(
        escape_control_characters(document.start.meeting),
        _format_date(document.start.started),
        _format_duration(document.duration_s),
        dict(sorted(shares.items(), key=lambda item: -item[1])),
        tuple(
            _SectionSelector(
                document, Annotator(network or load_bundled_annotator_network())
            ).select_sections()
        ),
    )


def _format_date(started: str) -> str:
    """Format `started`, the time of transcription, which may be later than the meeting."""
    try:
        local = datetime.fromisoformat(started).astimezone()
    except ValueError, OverflowError, OSError:
        return ""
    return f"Transcribed on {local.day} {local:%B %Y, %H:%M %Z}"


def _format_duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 60:
        return f"{seconds:.0f} s"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _count_lines(entry: MinutesEntry) -> int:
    quotations = (entry.quotation, *entry.responses)
    lines = (f"00:00 {quotation.speaker}: {quotation.text}" for quotation in quotations)
    return sum(math.ceil(len(text) / _LINE_CHARACTERS) for text in lines)


def _apply_assessment(act: Act, assessment: ActPrediction) -> Act:
    """Set `replies_to`, and relabel a custom label as a question if the network predicts it."""
    is_custom_label = act.label not in MRDA.labels and act.label not in AMI.labels
    label = (
        "question" if is_custom_label and assessment.question >= _QUESTION_THRESHOLD else act.label
    )
    return replace(act, label=label, replies_to=assessment.replies_to)


class _SectionSelector:
    """Fills each section with its top-scoring acts, within a line budget, without repeats."""

    def __init__(self, document: MeetingDocument, annotator: Annotator) -> None:
        acts_by_seq = sorted(document.acts, key=lambda act: act.seq)
        self._assessments = {act.seq: annotator.predict(act) for act in acts_by_seq}
        acts = [_apply_assessment(act, self._assessments[act.seq]) for act in document.acts]
        self._quotation_builder = QuotationBuilder(acts)
        self._line_budget = max(_LINES_PER_HOUR * document.duration_s / 3600, _MIN_LINES)
        self._has_one_speaker = len({act.speaker for act in acts}) == 1
        self._replies: dict[int | None, list[Act]] = defaultdict(list)
        for act in acts:
            self._replies[act.replies_to].append(act)
        self._acts = [act for act in acts if has_content(act.label)]
        self._statements = [act for act in self._acts if not is_question(act.label)]

    def select_sections(self) -> Iterator[Section]:
        line_count, quoted_seqs = 0, set[int]()
        for kind, candidates in self._rank_candidates().items():
            entries = []
            for entry in candidates:
                seqs = {act.seq for act in entry.quotation.acts}
                if seqs & quoted_seqs:
                    continue
                if line_count + _count_lines(entry) > self._line_budget * _CUMULATIVE_BUDGET[kind]:
                    break
                entries.append(entry)
                line_count += _count_lines(entry)
                quoted_seqs |= seqs | {
                    act.seq for response in entry.responses for act in response.acts
                }
            if entries:
                entries.sort(key=lambda entry: entry.quotation.start)
                yield Section(kind, _HEADINGS[kind], tuple(entries))

    def _rank_candidates(self) -> dict[SectionKind, Iterator[MinutesEntry]]:
        long_acts = [
            act for act in self._acts if len(remove_disfluencies(act.text).split()) >= _MIN_WORDS
        ]
        statements = [act for act in long_acts if not is_question(act.label)]
        question_acts = [act for act in self._acts if is_substantive_question(act)]
        proposal_acts = [
            act for act in statements if self._assessments[act.seq].proposal >= _PROPOSAL_THRESHOLD
        ]
        actions = self._rank_quotations(
            long_acts, lambda assessment: assessment.action, STATED_TASK_PROBABILITY
        )
        proposals = self._rank_quotations(
            proposal_acts, lambda assessment: assessment.importance * assessment.proposal
        )
        questions = self._rank_quotations(question_acts, lambda assessment: assessment.importance)
        exchanges = [MinutesEntry(question, self._find_answer(question)) for question in questions]
        return {
            "actions": (MinutesEntry(action, self._find_answer(action)) for action in actions),
            "proposals": (
                MinutesEntry(proposal, self._find_responses(proposal)) for proposal in proposals
            ),
            "answered": (entry for entry in exchanges if entry.responses),
            "unanswered": (entry for entry in exchanges if self._is_unanswered(entry.quotation)),
            "points": map(
                MinutesEntry,
                self._rank_quotations(
                    statements, lambda assessment: assessment.importance, _IMPORTANCE_THRESHOLD
                ),
            ),
        }

    def _rank_quotations(
        self, acts: list[Act], score: Callable[[ActPrediction], float], min_score: float = 0.0
    ) -> Iterator[Quotation]:
        eligible = [act for act in acts if score(self._assessments[act.seq]) >= min_score]
        return map(
            self._quotation_builder.build_quotation,
            sorted(eligible, key=lambda act: -score(self._assessments[act.seq])),
        )

    def _find_confident_replies(self, quotation: Quotation) -> list[tuple[Act, Act]]:
        """Return (reply, quoted act) pairs, by descending link probability."""
        pairs = [
            (reply, act)
            for act in quotation.acts
            for reply in self._replies[act.seq]
            if self._assessments[reply.seq].link_probability >= _LINK_THRESHOLD
            and (reply.speaker != act.speaker or self._has_one_speaker)
            and reply.seq not in (own.seq for own in quotation.acts)
        ]
        return sorted(pairs, key=lambda pair: -self._assessments[pair[0].seq].link_probability)

    def _find_answer(self, question: Quotation) -> tuple[Quotation, ...]:
        pairs = self._find_confident_replies(question)
        answers = [
            reply for reply, act in pairs if is_question(act.label) and is_answer_to(reply, act)
        ]
        return tuple(map(self._quotation_builder.build_quotation, answers[:1]))

    def _is_unanswered(self, question: Quotation) -> bool:
        """Return whether `question` has no reply, and no statement by anyone follows promptly."""
        if len(question.text.split()) < _MIN_WORDS:
            return False
        if any(
            is_answer_to(reply, act) for act in question.acts for reply in self._replies[act.seq]
        ):
            return False
        index = bisect(self._statements, question.start, key=lambda act: act.start)
        following = self._statements[index : index + 1]
        return all(act.start > question.acts[-1].end + _MAX_RESPONSE_DELAY_S for act in following)

    def _find_responses(self, proposal: Quotation) -> tuple[Quotation, ...]:
        """Quote the most probable response of each of up to two speakers."""
        best_replies: dict[str, Act] = {}
        for reply, _ in self._find_confident_replies(proposal):
            if not is_unfinished(reply.label):
                best_replies.setdefault(reply.speaker, reply)
        chosen = sorted([*best_replies.values()][:2], key=lambda act: act.start)
        return tuple(map(self._quotation_builder.build_quotation, chosen))
