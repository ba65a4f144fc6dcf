"""CSV export, with one row per act."""

from streamer.core.events import Act, Event
from streamer.exports.document import MeetingDocument, serialize_events
from streamer.utils.formatting import (
    describe_gap,
    format_csv,
    format_sentence,
    join_spelled_letters,
)

_COLUMNS = (
    *("seq", "start", "end", "speaker", "label", "confidence", "text", "sentence"),
    *("importance", "replies_to", "original"),
)
_MAX_EVENTS_PER_CELL = 50
"""An Excel cell is limited to 32,767 characters."""


def render_csv(document: MeetingDocument) -> str:
    # Status goes in columns, because readers would parse an extra row as an act.
    extra_columns = {} if document.is_finished else {"unfinished": "yes"}
    if gaps := document.non_english_gaps:
        extra_columns["not_english"] = "; ".join(map(describe_gap, gaps[:_MAX_EVENTS_PER_CELL]))
    rows: list[list[object]] = [[*_COLUMNS, *extra_columns]]
    metadata_events = [event for event in document.iter_events() if not isinstance(event, Act)]
    pending_events: list[Event] = []
    for index, act in enumerate(document.acts):
        # Stored three times, because the first and last rows are often deleted.
        if not pending_events and index in (0, len(document.acts) // 2, len(document.acts) - 1):
            pending_events = [*metadata_events]
        original, pending_events = (
            serialize_events([act, *pending_events[:_MAX_EVENTS_PER_CELL]]),
            pending_events[_MAX_EVENTS_PER_CELL:],
        )
        fields = [act.seq, act.start, act.end, act.speaker, act.label, act.confidence]
        texts = [join_spelled_letters(act.text), format_sentence(act)]
        rows.append(
            [*fields, *texts, act.importance, act.replies_to, original, *extra_columns.values()]
        )
        if gaps:
            extra_columns["not_english"] = ""  # Only the first row lists them.
    return format_csv(rows)
