"""The meeting model that every export format renders, and its serialization for corrections."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from streamer.core.events import NOT_ENGLISH, Act, End, Event, Gap, Start

SPREADSHEET_SUFFIXES, ELAN_SUFFIX = (".csv", ".tsv"), ".eaf"


def is_export(path: Path) -> bool:
    """Distinguish an export from a log by suffix, without importing the slow readers."""
    return path.suffix.lower() in (*SPREADSHEET_SUFFIXES, ELAN_SUFFIX)


UNFINISHED_NOTICE = (
    "This meeting is unfinished: its log has no end, so later speech may be missing."
)


class Link(NamedTuple):
    """An audio file of the meeting, or of one speaker, that begins at `start` seconds."""

    path: Path
    relative_url: str
    """Relative to the directory of the export."""
    start: float = 0.0


@dataclass(frozen=True)
class MeetingDocument:
    start: Start
    acts: list[Act]
    """Sorted by start time."""
    gaps: list[Gap]
    talk_s: dict[str, float]
    is_finished: bool
    links: tuple[Link, ...] = ()
    audio: bytes = b""
    """The meeting's mix as WebM, for embedding in HTML."""

    @property
    def duration_s(self) -> float:
        return max((act.end for act in self.acts), default=0.0)

    @property
    def label_counts(self) -> Counter[str]:
        return Counter(act.label for act in self.acts)

    @property
    def non_english_gaps(self) -> list[Gap]:
        return [gap for gap in self.gaps if gap.cause == NOT_ENGLISH]

    def get_talk_fraction(self, speaker: str) -> float:
        return self.talk_s[speaker] / (sum(self.talk_s.values()) or 1)

    def list_by_start(self) -> list[Act | Gap]:
        items: list[Act | Gap] = [*self.acts, *self.gaps]
        return sorted(items, key=lambda item: item.start)

    def iter_events(self) -> Iterator[Event]:
        """Yield the events from which `build_document` rebuilds this document."""
        yield self.start
        yield from self.acts
        yield from self.gaps
        if self.is_finished:
            last_seq = max((act.seq for act in self.acts), default=0)
            yield End(meeting=self.start.meeting, at=self.duration_s, last_seq=last_seq)

    def rename_speakers(self, names: Mapping[str, str]) -> MeetingDocument:
        """Apply the old-to-new `names`. Speakers with the same new name are merged."""
        speakers = dict.fromkeys(names.get(speaker, speaker) for speaker in self.talk_s)
        events = (
            replace(event, speaker=names[event.speaker])
            if isinstance(event, Act | Gap) and event.speaker and event.speaker in names
            else event
            for event in self.iter_events()
        )
        return build_document(replace(self.start, speakers=tuple(speakers)), events)


def build_document(start: Start, events: Iterable[Event]) -> MeetingDocument:
    acts, gaps, is_finished = [], {}, False
    talk_s = {speaker: 0.0 for speaker in start.speakers if speaker not in start.mixed}
    for event in events:
        is_finished = isinstance(event, End)
        if isinstance(event, Act):
            acts.append(event)
            talk_s[event.speaker] = talk_s.get(event.speaker, 0.0) + event.end - event.start
        elif isinstance(event, Gap):
            gaps[event.speaker, event.start, event.reason] = event
    acts.sort(key=lambda act: act.start)
    return MeetingDocument(start, acts, list(gaps.values()), talk_s, is_finished)


_WORD_FIELDS = ("word", "start", "end")


def serialize_events(events: Iterable[Event]) -> str:
    """Return compact JSON. It is ASCII, so an editor's choice of encoding cannot alter it."""
    packed = []
    for event in events:
        fields = event.to_dict()
        if isinstance(event, Act):
            fields["words"] = [(word.word, word.start, word.end) for word in event.words]
            if event.words and event.text == " ".join(word.word for word in event.words):
                del fields["text"]
        packed.append(fields)
    return json.dumps(packed, separators=(",", ":"))


def deserialize_events(text: str) -> list[Event]:
    """Invert `serialize_events`; raise `ValueError` if `text` is malformed."""
    try:
        packed = json.loads(text)
        for fields in packed:
            if words := fields.get("words"):
                fields["words"] = [dict(zip(_WORD_FIELDS, word, strict=True)) for word in words]
                fields.setdefault("text", " ".join(word for word, _, _ in words))
    except (TypeError, AttributeError, RecursionError) as error:
        raise ValueError(error) from error
    return msgspec.convert(packed, list[Event])
