"""Reads a session log: JSON Lines of every event except drafts, and of the records defined here."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from streamer.core.errors import (
    MAX_LINE_BYTES,
    MAX_LOGGED_SPEAKERS,
    StreamerError,
    check_name,
    check_speakers,
)
from streamer.core.events import NOT_ENGLISH, Act, End, Event, Gap, Start
from streamer.core.types import AudioGap, ClockUpdate, RecognitionUpdate, SecondPassResult, Update


class PauseRecord(
    Struct, frozen=True, tag="paused", rename={"is_paused": "is_on"}, tag_field="type"
):
    """The user paused or unpaused the input."""

    is_paused: bool


class ResourcePaths(Struct, frozen=True, tag="places", tag_field="type"):
    """The paths of user-supplied models, for resuming. `start` is published, so it omits them."""

    paths: dict[str, str]


class SpeakerNameRecord(Struct, frozen=True, tag="named", tag_field="type"):
    """Sets a speaker's display name, or clears it if empty. Speakers with one name are merged."""

    speaker: str
    name: str


LogRecord = (
    Event | RecognitionUpdate | SecondPassResult | PauseRecord | ResourcePaths | SpeakerNameRecord
)

RECOGNITION_UPDATE_PREFIX = b'{"type":"heard"'
"""Most lines have this prefix, so a reader of events can skip them without parsing."""

_decoder: msgspec.json.Decoder[LogRecord] = msgspec.json.Decoder(LogRecord)


def decode_record(line: bytes) -> LogRecord:
    return _decoder.decode(line.decode("utf-8-sig"))


def read_records(file: IO[bytes], path: Path) -> Iterator[LogRecord]:
    """Yield the records from the current position, ignoring a partially written last line."""
    for line in iter(lambda: file.readline(MAX_LINE_BYTES), b""):
        if not line.strip():
            continue
        try:
            yield decode_record(line)
        except (ValueError, RecursionError) as error:
            if not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES:
                return
            remedy = "upgrade Streamer" if "$.v" in str(error) else "repair or remove that line"
            if isinstance(error, UnicodeDecodeError):
                remedy = f"save the file as UTF-8, or {remedy}"
            raise StreamerError(
                f"{path} has an invalid session log record ({error}: {line[:60]!r}); {remedy}."
            ) from error


class SessionLogReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        first = next(self.read_records(), None)
        if not isinstance(first, Start):
            raise StreamerError(f"{path} does not begin with a `start` event; give a session log.")
        check_name(first.meeting, "meeting")
        check_speakers(first.speakers)
        self.start = first

    def read_records(self) -> Iterator[LogRecord]:
        with self.path.open("rb") as file:
            yield from read_records(file, self.path)

    def read_events(self) -> Iterator[Event]:
        return (record for record in self.read_records() if isinstance(record, Event))

    def read_diarized_channels(self) -> tuple[str, ...]:
        """Return the channels that any run of the meeting diarized."""
        starts = (record for record in self._read_valid_records() if isinstance(record, Start))
        return tuple(dict.fromkeys(channel for start in starts for channel in start.mixed))

    def has_ended(self) -> bool:
        events = (record for record in self._read_valid_records() if isinstance(record, Event))
        return isinstance(deque(events, 1)[0], End)

    def read_names(self) -> dict[str, str]:
        """Return the latest display name by speaker ID. Names do not change an act's `speaker`."""
        names = {
            r.speaker: r.name
            for r in self._read_valid_records()
            if isinstance(r, SpeakerNameRecord)
        }
        return {speaker: name for speaker, name in names.items() if name}

    def _read_valid_records(self) -> Iterator[LogRecord]:
        """Stop silently at a corrupt line, which `read_records` raises for when it gets there."""
        with suppress(StreamerError):
            yield from self.read_records()

    def read_updates(self) -> Iterator[Update]:
        """Yield the decoder's logged inputs, so that the meeting can be decoded again."""
        has_words, speakers, speaker_ids = False, set[str](), set[str]()
        for record in self.read_records():
            if isinstance(record, Start):
                speakers.update(check_speakers(record.speakers))
            elif isinstance(record, RecognitionUpdate | SecondPassResult):
                if record.speaker not in speakers:
                    raise StreamerError(
                        f"{self.path} has words of {record.speaker[:30]!r}, who is not in "
                        "`start.speakers`; repair or remove that line."
                    )
                if isinstance(record, SecondPassResult) and record.speaker_id is not None:
                    speaker_ids.add(check_name(record.speaker_id, "speaker"))
                    if len(speaker_ids) > MAX_LOGGED_SPEAKERS:
                        raise StreamerError(
                            f"{self.path} has over {MAX_LOGGED_SPEAKERS} speaker IDs, the limit; "
                            "give a valid session log."
                        )
                lookahead = record.lookahead_word if isinstance(record, RecognitionUpdate) else None
                if any(word and word.end < word.start for word in (*record.words, lookahead)):
                    raise StreamerError(
                        f"{self.path} has a word that ends before it starts, in the record at "
                        f"{record.at} s; repair or remove that line."
                    )
                has_words = True
                yield record
            elif isinstance(record, Gap) and record.cause != NOT_ENGLISH:
                # The decoder derives `NOT_ENGLISH` gaps again from the recognition records.
                yield AudioGap(
                    record.speaker, record.start, record.end, record.reason, record.ongoing
                )
            elif isinstance(record, End):
                yield ClockUpdate(record.at)
            elif isinstance(record, Act) and not has_words:
                raise StreamerError(
                    f"{self.path} has acts but no recognition records; replay a log that was "
                    "written with --log."
                )
