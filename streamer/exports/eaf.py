"""An ELAN document: for each speaker a tier of sentences, and a dependent tier of labels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from streamer.core.events import Act
from streamer.core.text import escape_control_characters
from streamer.exports.document import UNFINISHED_NOTICE, MeetingDocument, serialize_events
from streamer.utils.formatting import describe_gap, format_sentence

_SCHEMA = {
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv2.8.xsd",
}
_ASSOCIATION = "Symbolic_Association"
_MEDIA_TYPES = {".wav": "audio/x-wav", ".mp4": "video/mp4", ".mov": "video/quicktime"}
ORIGINAL_PROPERTY = "original"
"""Name of the header property that stores the events as exported."""


def iter_intervals_ms(acts: Iterable[Act]) -> Iterator[tuple[Act, int, int]]:
    """ELAN allows neither overlap within a tier nor an empty interval."""
    ends: dict[str, int] = defaultdict(int)
    for act in acts:
        start = max(round(act.start * 1000), ends[act.speaker])
        ends[act.speaker] = max(round(act.end * 1000), start + 1)
        yield act, start, ends[act.speaker]


def _add_annotation(tier: Element, kind: str, value: str, **attributes: str) -> None:
    annotation = SubElement(SubElement(tier, "ANNOTATION"), kind, attributes)
    SubElement(annotation, "ANNOTATION_VALUE").text = value


def render_eaf(document: MeetingDocument) -> str:
    date = escape_control_characters(document.start.started) or "1970-01-01T00:00:00Z"
    root = Element(
        "ANNOTATION_DOCUMENT", _SCHEMA, AUTHOR="", DATE=date, FORMAT="2.8", VERSION="2.8"
    )
    header = SubElement(root, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    for link in document.links:
        SubElement(
            header,
            "MEDIA_DESCRIPTOR",
            MEDIA_URL=link.path.as_uri(),
            RELATIVE_MEDIA_URL=link.relative_url,
            MIME_TYPE=_MEDIA_TYPES.get(link.path.suffix.lower(), "audio/*"),
        )
    SubElement(header, "PROPERTY", NAME=ORIGINAL_PROPERTY).text = serialize_events(
        document.iter_events()
    )
    if not document.is_finished:
        SubElement(header, "PROPERTY", NAME="unfinished").text = UNFINISHED_NOTICE
    if gaps := document.non_english_gaps:
        SubElement(header, "PROPERTY", NAME="not_english").text = "; ".join(map(describe_gap, gaps))
    time_order, annotation_ids = SubElement(root, "TIME_ORDER"), count(1)

    def add_time_slot(milliseconds: int) -> str:
        name = f"ts{len(time_order) + 1}"
        SubElement(time_order, "TIME_SLOT", TIME_SLOT_ID=name, TIME_VALUE=str(milliseconds))
        return name

    acts_by_name = defaultdict(list)
    for act in document.acts:
        acts_by_name[escape_control_characters(act.speaker)].append(act)
    for name, acts in acts_by_name.items():
        words = SubElement(root, "TIER", LINGUISTIC_TYPE_REF="words", TIER_ID=f"words@{name}")
        labels = SubElement(root, "TIER", LINGUISTIC_TYPE_REF="act", TIER_ID=f"act@{name}")
        labels.set("PARENT_REF", f"words@{name}")
        for tier in (words, labels):
            tier.set("PARTICIPANT", name)
        for act, start, end in iter_intervals_ms(acts):
            parent = f"a{next(annotation_ids)}"
            slots = {"TIME_SLOT_REF1": add_time_slot(start), "TIME_SLOT_REF2": add_time_slot(end)}
            _add_annotation(
                words, "ALIGNABLE_ANNOTATION", format_sentence(act), ANNOTATION_ID=parent, **slots
            )
            ids = {"ANNOTATION_ID": f"a{next(annotation_ids)}", "ANNOTATION_REF": parent}
            _add_annotation(labels, "REF_ANNOTATION", escape_control_characters(act.label), **ids)
    SubElement(root, "LINGUISTIC_TYPE", LINGUISTIC_TYPE_ID="words", TIME_ALIGNABLE="true")
    dependent = {"TIME_ALIGNABLE": "false", "CONSTRAINTS": _ASSOCIATION}
    SubElement(root, "LINGUISTIC_TYPE", dependent, LINGUISTIC_TYPE_ID="act")
    SubElement(root, "CONSTRAINT", STEREOTYPE=_ASSOCIATION, DESCRIPTION="One label for each act")
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}\n'
