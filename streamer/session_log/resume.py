"""Recovers the state of an interrupted run from its session log, for `--resume`."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby, islice
from typing import Any

from streamer.core.errors import StreamerError
from streamer.core.events import Act, End, Gap, Start
from streamer.core.text import format_speaker_id
from streamer.core.types import (
    CHUNK_S,
    NO_ACOUSTICS,
    Acoustics,
    AudioGap,
    RecognitionUpdate,
    SecondPassResult,
    Update,
    Word,
)
from streamer.session_log.reader import (
    LogRecord,
    PauseRecord,
    ResourcePaths,
    SessionLogReader,
    read_records,
)
from streamer.session_log.writer import SessionLogWriter


class ResumeState:
    """The state at the end of a log. Creating it truncates a partially written last line."""

    def __init__(self, writer: SessionLogWriter) -> None:
        self.log = SessionLogReader(writer.path)
        self.start, self.resource_paths = self.log.start, ResourcePaths({})
        """Those of the latest run."""
        self.last_seq, self.at, self.has_ended, self.record_count = 0, 0.0, False, 0
        self.channels: set[str] = set()
        self.diarized_channels: set[str] = set()
        self.speaker_channels: dict[str, str] = {}
        """The channel of each diarized speaker ID."""
        self._last_speaker_ids: dict[str, str] = {}
        self.pause_gap: AudioGap | None = None
        self._is_pause_requested = False
        self._first_pass_words: dict[str, deque[tuple[Word, Acoustics]]] = defaultdict(deque)
        self._second_pass_words: dict[str, deque[tuple[Word, str]]] = defaultdict(deque)
        self._speech_starts: dict[str, float | None] = {}
        valid_bytes = 0
        with writer.path.open("rb") as file:
            for record in read_records(file, writer.path):
                self.record_count, valid_bytes = self.record_count + 1, file.tell()
                self.apply_record(record)
        writer.truncate_partial_line(valid_bytes)

    @property
    def is_paused(self) -> bool:
        """Either record suffices, because a crash can separate a pause request from its gap."""
        return self._is_pause_requested or self.pause_gap is not None

    def create_fallback_results(self) -> Iterator[SecondPassResult]:
        """Yield the first-pass result for the words that were pending a second pass."""
        for channel, pending in self._first_pass_words.items():
            is_diarized = channel in self.diarized_channels
            if pending and (self.start.first_pass or is_diarized):
                words, recognizer = tuple(word for word, _ in pending), self.start.first_pass_name
                last_id = self._last_speaker_ids.get(channel, format_speaker_id(channel, 1))
                speaker_id = last_id if is_diarized else None
                yield SecondPassResult(channel, self.at, len(words), words, recognizer, speaker_id)

    def get_uncommitted_updates(self) -> Iterator[Update]:
        """Yield updates with the final words that are not yet in an act."""
        for speaker, results in self._second_pass_words.items():
            channel = self.speaker_channels.get(speaker, speaker)
            speaker_id = speaker if speaker in self.speaker_channels else None
            for recognizer, pairs in groupby(results, key=lambda pair: pair[1]):
                words = tuple(word for word, _ in pairs)
                yield SecondPassResult(channel, self.at, 0, words, recognizer, speaker_id)
        for channel, pending in self._first_pass_words.items():
            if pending:
                words, acoustics = zip(*pending, strict=True)
                yield RecognitionUpdate(
                    channel, self.at, words, acoustics, self._speech_starts[channel]
                )

    def get_next_chunk_index(self, by_wall_clock: bool) -> int:
        """Return the chunk index at which live input continues."""
        if self.has_ended:
            raise StreamerError(f"The meeting in {self.log.path} has ended; omit --resume.")
        try:
            elapsed = datetime.now(UTC) - datetime.fromisoformat(self.start.started)
        except (ValueError, TypeError) as error:
            raise StreamerError(
                f"{self.log.path} has the invalid `started` time {self.start.started!r:.40}; "
                "omit --resume."
            ) from error
        return math.ceil(max(elapsed.total_seconds() * by_wall_clock, self.at) / CHUNK_S)

    def apply_record(self, record: LogRecord) -> None:
        match record:
            case ResourcePaths():
                self.resource_paths = record
            case PauseRecord():
                self._is_pause_requested = record.is_paused
            case Start():
                self.start, self.resource_paths = record, ResourcePaths({})
                self.at, self.has_ended = max(self.at, record.at), False
                self.channels.update(record.speakers)
                self.diarized_channels.update(record.mixed)
            case RecognitionUpdate():
                self.at = max(self.at, record.at)
                self._speech_starts[record.speaker] = record.pending_speech_start
                acoustics = record.acoustics or [NO_ACOUSTICS] * len(record.words)
                self._first_pass_words[record.speaker] += zip(record.words, acoustics, strict=True)
            case Act():
                self.last_seq, self.at = record.seq, max(self.at, record.committed_at)
                remaining_count = _drop_oldest(
                    self._second_pass_words[record.speaker], len(record.words)
                )
                _drop_oldest(self._first_pass_words[record.speaker], remaining_count)
            case SecondPassResult():
                _drop_oldest(self._first_pass_words[record.speaker], record.replaced_word_count)
                results = self._second_pass_words[record.speaker_id or record.speaker]
                results += [(word, record.recognizer) for word in record.words]
                if record.speaker_id and record.words:
                    self.speaker_channels[record.speaker_id] = record.speaker
                    self._last_speaker_ids[record.speaker] = record.speaker_id
            case Gap():
                self.at = max(self.at, record.end)
                if record.reason == "paused":
                    gap = AudioGap(None, record.start, record.end, "paused", ongoing=True)
                    self.pause_gap = gap if record.ongoing else None
            case End():
                self.at, self.has_ended = max(self.at, record.at), True


def _get_decision(act: Act) -> object:
    return act.speaker, act.label, act.words


def _drop_oldest(words: deque[Any], count: int) -> int:
    """Drop up to `count` items, and return the shortfall."""
    shortfall = max(count - len(words), 0)
    for _ in range(count - shortfall):
        words.popleft()
    return shortfall


def _is_same_phrase(*records: LogRecord | None) -> bool:
    """Return whether `records` are second-pass results for the same first-pass words."""
    results = [record for record in records if isinstance(record, SecondPassResult)]
    keys = {(result.speaker, result.at, result.replaced_word_count) for result in results}
    return len(results) == len(records) and len(keys) == 1


class ReplayVerifier:
    """Checks that a restarted replay repeats the logged input before it appends to the log.

    After an upgrade, second-pass results and acts may diverge. The logged ones are then preserved,
    and the decoder restarts from the uncommitted words.
    """

    def __init__(self, state: ResumeState) -> None:
        self._state = state
        self._inputs = self._read_logged(RecognitionUpdate | SecondPassResult | Gap)
        self._acts = self._read_logged(Act)
        self._next_input = next(self._inputs, None)
        self._has_diverged = False

    @property
    def must_restart_decoder(self) -> bool:
        is_caught_up = self._next_input is None and not self._state.has_ended
        return self._has_diverged and is_caught_up

    def is_new(self, record: LogRecord) -> bool:
        """Tell whether to append `record`. Raise `StreamerError` if it contradicts the log."""
        has_ended = self._state.has_ended
        if isinstance(record, Act):
            logged = next(self._acts, None)
            if isinstance(logged, Act):
                self._has_diverged |= _get_decision(logged) != _get_decision(record)
            return not (logged or self._has_diverged or has_ended)
        logged, self._next_input = self._next_input, next(self._inputs, None)
        if isinstance(record, End) and logged is None:
            self._has_diverged |= next(self._acts, None) is not None
            return not (self._has_diverged or has_ended)
        if logged != record and _is_same_phrase(logged, record):
            self._has_diverged = True
        elif has_ended if logged is None else logged != record:
            raise StreamerError(
                f"{self._state.log.path} was made from other input, or was ended early; "
                "replay into a new log."
            )
        return logged is None

    def _read_logged(self, record_type: Any) -> Iterator[LogRecord]:
        records = islice(self._state.log.read_records(), self._state.record_count)
        return (record for record in records if isinstance(record, record_type))
