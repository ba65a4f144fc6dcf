"""Self-contained HTML export: minutes, timeline, and a searchable transcript with audio."""

from base64 import b64encode
from collections.abc import Iterator, Mapping
from html import escape
from importlib import resources
from string import Template

from streamer.core.events import Act
from streamer.core.labels import is_backchannel, is_question
from streamer.core.text import escape_control_characters
from streamer.exports.document import UNFINISHED_NOTICE, MeetingDocument
from streamer.exports.minutes import DISCLAIMER, MinutesEntry, build_minutes
from streamer.exports.quotations import Quotation
from streamer.utils.formatting import describe_gap, format_sentence, format_timestamp

_COLORS = (
    "#4477aa #e69f00 #44aa66 #aa55aa #dd5544 #33aabb #997700 #7766dd "
    "#888888 #ee88aa #116644 #bb6622 #99aa22 #225588 #882244"
).split()
_SCRIPTS = ("list.js", "timeline.js", "player.js")
_ROWS_PER_BLOCK = 50


def _read_static_file(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text("utf-8")


def _escape_text(text: str) -> str:
    return escape(escape_control_characters(text))


def _render_quotation(quotation: Quotation) -> str:
    return (
        f'<a href="#act-{quotation.acts[0].seq}">'
        f'<span class="timestamp">{format_timestamp(quotation.start)}</span> '
        f"<b>{_escape_text(quotation.speaker)}:</b> {_escape_text(quotation.text)}</a>"
    )


def _render_entry(entry: MinutesEntry) -> str:
    responses = "".join(f"<li>{_render_quotation(response)}</li>" for response in entry.responses)
    return f"<li>{_render_quotation(entry.quotation)}{responses and f'<ul>{responses}</ul>'}</li>"


def _render_label(label: str, number: int) -> str:
    return f'<i class="l{number}"></i>{_escape_text(label.replace("_", " "))}'


def _render_rows(
    document: MeetingDocument, speakers: Mapping[str, int], labels: Mapping[str, int]
) -> Iterator[str]:
    acts = {act.seq: act for act in document.acts}
    for item in document.list_by_start():
        if not isinstance(item, Act):
            yield f'<li class="gap">{escape(describe_gap(item))}</li>'
            continue
        reply = ""
        if source := acts.get(item.replies_to or 0):
            tooltip = (
                f"Seems to reply to {_escape_text(source.speaker)} "
                f"at {format_timestamp(source.start)}"
            )
            reply = f'<a class="reply" href="#act-{source.seq}" title="{tooltip}">\u21b0</a>'
        yield (
            f'<li id="act-{item.seq}" class="act{" backchannel" * is_backchannel(item.label)}" '
            f'data-label="{labels[item.label]}" data-speaker="{speakers[item.speaker]}" '
            f'data-start="{item.start}" data-end="{item.end}">'
            f'<a class="timestamp" href="#act-{item.seq}">{format_timestamp(item.start)}</a>'
            f"<b>{_escape_text(item.speaker)}</b><p>{escape(format_sentence(item))}</p>"
            f'<span class="tag">{_render_label(item.label, labels[item.label])}{reply}</span></li>'
        )


def _render_audio(document: MeetingDocument) -> str:
    if document.audio:
        encoded = b64encode(document.audio).decode()
        return (
            f'<audio data-start="0"></audio><script id="sound" type="text/plain">{encoded}</script>'
        )
    return "\n".join(
        f'<audio data-start="{link.start}" preload="none" '
        f'src="{escape(link.relative_url)}"></audio>'
        for link in sorted(document.links, key=lambda link: link.start)
    )


def render_html(document: MeetingDocument) -> str:
    minutes, counts, duration_s = (
        build_minutes(document),
        document.label_counts,
        document.duration_s or 1.0,
    )
    # A label has the same color in every meeting with its tag set.
    numbered = enumerate(dict.fromkeys([*document.start.labels, *counts]))
    labels = {label: index for index, label in numbered if counts[label]}
    active_speakers = {act.speaker for act in document.acts}
    speakers = {
        name: index for index, name in enumerate(document.talk_s) if name in active_speakers
    }
    rows = list(_render_rows(document, speakers, labels))
    color_rules = (
        f".l{index} {{ background: {_COLORS[index % len(_COLORS)]}; }}" for index in labels.values()
    )
    return Template(_read_static_file("meeting.html")).substitute(
        title=_escape_text(minutes.title),
        style=_read_static_file("meeting.css") + "\n".join(color_rules),
        script="\n".join(map(_read_static_file, _SCRIPTS)),
        notice="" if document.is_finished else f'<p class="gap">{UNFINISHED_NOTICE}</p>',
        summary=_escape_text(minutes.summary),
        disclaimer=DISCLAIMER,
        minutes="\n".join(
            f"<h2>{_escape_text(section.heading)}</h2>"
            f"<ul>{''.join(map(_render_entry, section.entries))}</ul>"
            for section in minutes.sections
        ),
        duration=duration_s,
        timeline_rows="\n".join(
            f'<span id="speaker-{index}">{_escape_text(name)}</span>'
            f'<div class="speaker-track" data-speaker="{index}" '
            f'tabindex="0" role="slider" aria-labelledby="speaker-{index}" aria-valuenow="0" '
            f'aria-valuemax="{duration_s}"><canvas></canvas></div>'
            for name, index in speakers.items()
        ),
        axis="".join(
            f"<span>{format_timestamp(duration_s * quarter / 4)}</span>" for quarter in range(5)
        ),
        legend="".join(
            f"<span>{_render_label(label, index)}</span>" for label, index in labels.items()
        ),
        speaker_boxes="\n".join(
            f'<label><input type="checkbox" name="speaker" value="{index}" checked>'
            f"{_escape_text(name)}</label>"
            for name, index in speakers.items()
        ),
        label_boxes="\n".join(
            f'<label><input type="checkbox" name="label" value="{index}" checked'
            f"{' data-question' * is_question(label)}>{_render_label(label, index)} "
            f"<small>{counts[label]}</small></label>"
            for label, index in labels.items()
        ),
        rows="\n".join(
            "<ol>\n{}\n</ol>".format("\n".join(rows[first : first + _ROWS_PER_BLOCK]))
            for first in range(0, len(rows), _ROWS_PER_BLOCK)
        ),
        sound=_render_audio(document),
    )
