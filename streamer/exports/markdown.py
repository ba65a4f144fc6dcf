"""Markdown export: the minutes, followed by the transcript."""

import re
from collections.abc import Iterator

from streamer.core.events import Act
from streamer.core.labels import is_backchannel
from streamer.core.text import escape_control_characters
from streamer.exports.document import UNFINISHED_NOTICE, MeetingDocument
from streamer.exports.minutes import DISCLAIMER, Section, build_minutes
from streamer.exports.quotations import Quotation, remove_disfluencies
from streamer.utils.formatting import (
    describe_gap,
    format_sentence,
    format_timestamp,
    is_answer_to,
    is_substantive_question,
)

_MARKUP = re.compile(r"[\\`*_\[\]#|~$]|:(?=//)|(?<=www)\.")
_MAX_PARAGRAPH_S = 45.0


def _escape_text(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", escape_control_characters(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _format_utterance(speaker: str, start: float, text: str) -> str:
    return f"{format_timestamp(start)} **{_escape_text(speaker.strip())}**: {_escape_text(text)}"


def _format_quotation(quotation: Quotation) -> str:
    return _format_utterance(quotation.speaker, quotation.start, quotation.text)


def _format_entries(section: Section) -> Iterator[str]:
    for entry in section.entries:
        yield f"- {_format_quotation(entry.quotation)}"
        yield from (f"  - {_format_quotation(response)}" for response in entry.responses)


def _select_transcript_acts(document: MeetingDocument) -> Iterator[Act]:
    """Leave out lone hesitations, and the backchannels that answer no question."""
    questions = {act.seq: act for act in document.acts if is_substantive_question(act)}
    for act in document.acts:
        question = questions.get(act.replies_to or 0)
        is_filler = is_backchannel(act.label) or not remove_disfluencies(act.text)
        if not is_filler or (question and is_answer_to(act, question)):
            yield act


def _group_paragraphs(document: MeetingDocument) -> Iterator[list[Act]]:
    paragraph: list[Act] = []
    for act in _select_transcript_acts(document):
        if paragraph and (
            act.speaker != paragraph[0].speaker or act.start - paragraph[0].start > _MAX_PARAGRAPH_S
        ):
            yield paragraph
            paragraph = []
        paragraph.append(act)
    if paragraph:
        yield paragraph


def _format_transcript(document: MeetingDocument) -> Iterator[str]:
    for acts in _group_paragraphs(document):
        yield (
            _format_utterance(acts[0].speaker, acts[0].start, " ".join(map(format_sentence, acts)))
            + "\n"
        )


def render_markdown(document: MeetingDocument) -> str:
    minutes = build_minutes(document)
    lines = [
        f"# {_escape_text(minutes.title)}\n",
        *([] if document.is_finished else [f"**{UNFINISHED_NOTICE}**\n"]),
        f"{_escape_text(minutes.summary)}\n",
        f"*{DISCLAIMER}*\n",
    ]
    sections = {
        **{section.heading: list(_format_entries(section)) for section in minutes.sections},
        "Gaps": [f"- {_escape_text(describe_gap(gap))}" for gap in document.gaps],
        "Transcript": list(_format_transcript(document)),
    }
    for title, entries in sections.items():
        if entries:
            lines += [f"## {title}\n", *entries, ""]
    return "\n".join(lines).rstrip() + "\n"
