"""The events of a meeting. Their JSON is the same on stdout, in the session log and on MQTT."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from streamer.core.types import GapReason, Seconds, Word


class _Event(Struct, frozen=True, kw_only=True, tag_field="type", tag=str.lower):
    v: Literal[1] = 1
    meeting: str
    run: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return the event as JSON-compatible built-in types."""
        return msgspec.json.decode(encode_json(self))


class Start(_Event, frozen=True, kw_only=True):
    """A meeting starts, or is resumed at `at` with the same `run`."""

    at: Seconds = 0.0
    started: str = ""
    speakers: tuple[str, ...] = ()
    tags: str = ""
    labels: tuple[str, ...] = ()
    scorer: str = ""
    commit: str = ""
    source: Literal["audio", "transcript"] = "transcript"
    times: Literal["measured", "estimated"] = "measured"
    tracks: str | None = None
    recogniser: str | None = None
    first_pass: str | None = None
    """With two passes, the first-pass recognizer, whose words are also the fallback."""
    second_pass: str | None = None
    """With two passes, the second-pass recognizer."""
    unavailable: tuple[str, ...] = ()
    """The recognizers that were skipped because their models were unavailable."""
    voices: str | None = None
    """The configured speaker count of a diarized channel: `auto` or a number. Null is `off`."""
    mixed: tuple[str, ...] = ()
    """The diarized channels among `speakers`. Their acts have speaker IDs that are not listed."""
    models: dict[str, str] = {}
    tuning: str = ""
    version: str = ""

    @property
    def first_pass_name(self) -> str:
        return self.first_pass or self.recogniser or ""

    def uses_phrases(self, channel: str) -> bool:
        """Return whether `channel` has a second pass or is diarized, and so is cut into phrases."""
        return self.first_pass is not None or channel in self.mixed


class Draft(_Event, frozen=True, kw_only=True):
    """A speaker's uncommitted words. It replaces their previous draft; empty text clears it."""

    speaker: str
    label: str | None
    text: str
    at: Seconds


class Act(_Event, frozen=True, kw_only=True):
    """A committed dialogue act. It never changes."""

    seq: Annotated[int, Meta(ge=1, le=10**9)]
    speaker: str
    label: str
    confidence: Annotated[float, Meta(ge=0, le=1)]
    start: Seconds
    end: Seconds
    committed_at: Seconds
    text: str
    words: tuple[Word, ...]
    recogniser: str | UnsetType = UNSET
    """The recognizer of most of the words. It is unset for a transcript."""
    importance: Annotated[float, Meta(ge=0, le=1)] | None = None
    """The probability that the act would be selected for the minutes."""
    replies_to: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    """The `seq` of the earlier act that it answers or reacts to."""


NOT_ENGLISH = "not_english"
"""The `cause` of a gap whose speech is in another language."""


class Gap(_Event, frozen=True, kw_only=True):
    """An interval without transcription, for one speaker or (null) for all.

    An ongoing gap is sent again, with the same `start`, when it ends.
    """

    speaker: str | None
    start: Seconds
    end: Seconds
    reason: GapReason
    ongoing: bool = False
    cause: str | UnsetType = UNSET
    """More specific than `reason`. `not_english`: the speech is in another language."""


class End(_Event, frozen=True, kw_only=True):
    """The meeting has ended. `last_seq` is the `seq` of its last act."""

    at: Seconds
    last_seq: Annotated[int, Meta(ge=0, le=10**9)]


Event = Start | Draft | Act | Gap | End

encode_json = msgspec.json.Encoder().encode
event_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


def build_event_schema() -> dict[str, object]:
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": "Streamer event", **msgspec.json.schema(Event)}
