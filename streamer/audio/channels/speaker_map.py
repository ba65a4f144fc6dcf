"""Maps the files, streams and channels of a recording to speakers."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from streamer.audio.channels.downmix import estimate_downmix, is_single_mix
from streamer.audio.channels.mixing_model import is_exact_mix, iter_windows
from streamer.audio.channels.redundancy import ChannelPrior, find_redundant_channels
from streamer.audio.channels.room_microphones import find_room_microphones
from streamer.audio.channels.source_files import (
    SourceFile,
    derive_speaker_names,
    is_named_as_mix,
    is_zoom_mix,
)
from streamer.audio.decoding import Track, open_tracks
from streamer.audio.frames import Frame
from streamer.audio.reader import ChunkReader, TrackSignal, read_synchronized_frames
from streamer.core.errors import StreamerError, check_speakers
from streamer.core.text import ROOM_CHANNEL
from streamer.core.types import CHUNK_S

OVERRIDE_HINT = "To override this, give NAME=FILE, or --tracks all or mix."
_MAX_LISTED_TIMES = 5
_EXACT_MIX_WINDOWS = 8


class SpeakerChannelMap(NamedTuple):
    speakers: dict[str, list[TrackSignal]]
    mixed_channels: tuple[str, ...]
    """Keys of `speakers` that may contain several speakers, and so need diarization."""
    warnings: list[str]


def make_speaker_names(name: str, speaker_count: int) -> list[str]:
    return (
        [name] if speaker_count == 1 else [f"{name}-{index + 1}" for index in range(speaker_count)]
    )


class _InputFile:
    def __init__(self, source: SourceFile, name: str) -> None:
        self.source, self.name = source, name
        self.tracks = open_tracks(source.path)
        self.channels = [
            (track, channel) for track in self.tracks for channel in range(track.channels)
        ]
        check_speakers([str(number) for number in range(len(self.channels))])
        requested = source.channels
        if requested is not None and not 0 <= requested.start < requested.stop <= len(
            self.channels
        ):
            raise StreamerError(
                f"{source.path} has no such channel for {source.speaker}; "
                f"choose from 1 to {len(self.channels)}."
            )
        self.selected = [self.channels[number] for number in requested or range(len(self.channels))]

    def downmix_tracks(self) -> list[TrackSignal]:
        selected = {
            track: [channel for owner, channel in self.selected if owner == track]
            for track in self.tracks
        }
        return [_create_signal(track, channels) for track, channels in selected.items() if channels]

    def describe_channels(self, channels: Sequence[tuple[Track, int]]) -> str:
        """Format `channels` in the command line's `FILE:N-M` syntax."""
        numbers = [self.channels.index(channel) + 1 for channel in channels]
        if len(numbers) == len(self.channels):
            return self.source.path.name
        if len(numbers) == numbers[-1] - numbers[0] + 1 > 1:
            return f"{self.source.path.name}:{numbers[0]}-{numbers[-1]}"
        return f"{self.source.path.name}:{','.join(map(str, numbers))}"


@dataclass(eq=False)
class _Candidate:
    """Signals that become one speaker unless `exclusion_reason` is set."""

    file: _InputFile
    signals: list[TrackSignal]
    name: str
    exclusion_reason: str | None = field(default=None, init=False)
    is_gated: bool = field(default=False, init=False)
    """A room microphone that is audible only where the other candidates lack its sound."""

    @property
    def channels(self) -> list[tuple[Track, int]]:
        return [
            (track, channel) for track, downmix, _ in self.signals for channel in downmix.channels
        ]

    @property
    def label(self) -> str:
        return self.file.describe_channels(self.channels)

    @property
    def is_named(self) -> bool:
        return self.file.source.speaker is not None


def build_speaker_map(sources: Sequence[SourceFile], tracks: str) -> SpeakerChannelMap:
    """Assign the channels of `sources` to speakers. `tracks` is one of `TRACK_CHOICES`."""
    names = derive_speaker_names([source.path for source in sources])
    files = [_InputFile(source, name) for source, name in zip(sources, names, strict=True)]
    candidates = [candidate for file in files for candidate in _create_candidates(file, tracks)]
    included = candidates
    if tracks == "auto":
        _exclude_redundant(candidates)
        included = [
            candidate for file in files for candidate in _regroup_channels(file, candidates)
        ]
        _exclude_room_microphones(included)
        included = [candidate for candidate in included if not candidate.exclusion_reason]
    unnamed = [candidate for candidate in included if not candidate.is_named]
    if tracks == "mix" and unnamed[1:]:
        combined = _Candidate(
            unnamed[0].file,
            [signal for candidate in unnamed for signal in candidate.signals],
            ROOM_CHANNEL,
        )
        included = [*(candidate for candidate in included if candidate.is_named), combined]
    # macOS stores file names in decomposed form (NFD).
    speaker_names = check_speakers(
        [unicodedata.normalize("NFC", candidate.name) for candidate in included]
    )
    return SpeakerChannelMap(
        {name: candidate.signals for name, candidate in zip(speaker_names, included, strict=True)},
        speaker_names if len(included) == 1 and unnamed else (),
        _describe_mapping(files, candidates, included) if tracks == "auto" else [],
    )


def _create_signal(track: Track, channels: Sequence[int]) -> TrackSignal:
    return TrackSignal(track, estimate_downmix(ChunkReader(track), channels))


def _split_track(
    track: Track, channels: Sequence[int], may_merge: bool = True
) -> list[TrackSignal]:
    if may_merge and is_single_mix(ChunkReader(track), channels):
        return [_create_signal(track, channels)]
    return [_create_signal(track, [channel]) for channel in channels]


def _create_candidates(file: _InputFile, tracks: str) -> list[_Candidate]:
    if file.source.speaker is not None:
        return [_Candidate(file, file.downmix_tracks(), file.source.speaker)]
    if tracks == "mix":
        return [_Candidate(file, file.downmix_tracks(), file.name)]
    may_merge = tracks == "auto"
    signals = [
        signal
        for track in file.tracks
        for signal in _split_track(track, range(track.channels), may_merge)
    ]
    pairs = zip(signals, make_speaker_names(file.name, len(signals)), strict=True)
    return [_Candidate(file, [signal], name) for signal, name in pairs]


def _exclude_redundant(candidates: Sequence[_Candidate]) -> None:
    if len(candidates) < 2 or all(candidate.is_named for candidate in candidates):
        return
    priors = [
        ChannelPrior(
            duration_s=max(signal.track.duration_s or math.inf for signal in candidate.signals),
            is_speaker=candidate.is_named,
            is_call_mix=is_zoom_mix(candidate.file.source.path),
            penalty=2 * is_named_as_mix(candidate.file.source.path)
            + (candidate.name != candidate.file.name),
        )
        for candidate in candidates
    ]
    redundant = find_redundant_channels(
        (frame.samples for frame in _read_frames(candidates)), priors
    )
    if len(redundant) == len(candidates):
        return  # Without any speech, speakers cannot be distinguished from empty channels.
    for row, component_rows in redundant.items():
        labels = [candidates[component_row].label for component_row in component_rows]
        reason = f"a copy of {labels[0]}" if len(labels) == 1 else "a mix of the others"
        candidates[row].exclusion_reason = reason if labels else "empty"


def _read_frames(candidates: Sequence[_Candidate]) -> Iterator[Frame]:
    return read_synchronized_frames(
        {str(row): candidate.signals for row, candidate in enumerate(candidates)}
    )


def _exclude_room_microphones(candidates: Sequence[_Candidate]) -> None:
    named_rows = {row for row, candidate in enumerate(candidates) if candidate.is_named}
    if len(candidates) < 2 or len(named_rows) == len(candidates):
        return
    for row, microphone in find_room_microphones(_read_frames(candidates), named_rows).items():
        candidate, intervals = candidates[row], microphone.unique_chunks
        if microphone.has_unique_speech:
            chunks = frozenset(chain(*intervals))
            candidate.signals = [
                signal._replace(audible_chunks=chunks) for signal in candidate.signals
            ]
            candidate.is_gated = True
        # `_exclude_redundant` retains an exact mix only for speech masked by louder speech.
        elif not _is_exact_mix(row, candidates):
            candidate.exclusion_reason = "a room microphone" + _describe_unique_sound(intervals)


def _is_exact_mix(row: int, candidates: Sequence[_Candidate]) -> bool:
    chunks = (frame.samples for frame in _read_frames(candidates))
    windows = iter_windows(chunks, [math.inf] * len(candidates))
    others = [other for other in range(len(candidates)) if other != row]
    active_windows = islice(
        (window for window in windows if row in window.active_rows), _EXACT_MIX_WINDOWS
    )
    # A separated track can equal the room microphone during one turn, but not throughout.
    return all(is_exact_mix(row, others, window) for window in active_windows)


def _describe_unique_sound(intervals: Sequence[range]) -> str:
    if not intervals:
        return ""
    times = ", ".join(
        f"{interval.start * CHUNK_S:.0f} s" for interval in intervals[:_MAX_LISTED_TIMES]
    )
    remaining_count = len(intervals) - _MAX_LISTED_TIMES
    suffix = f" and {remaining_count} later times" if remaining_count > 0 else ""
    return f", with short sounds at {times}{suffix} that the other tracks lack"


def _regroup_channels(file: _InputFile, candidates: Sequence[_Candidate]) -> Iterator[_Candidate]:
    """Yield the included candidates of `file`, merging a track's if they are a single mix."""
    file_candidates = [candidate for candidate in candidates if candidate.file is file]
    included = [candidate for candidate in file_candidates if not candidate.exclusion_reason]
    for track in file.tracks:
        on_track = [candidate for candidate in included if candidate.signals[0].track == track]
        channels = [channel for candidate in on_track for _, channel in candidate.channels]
        has_redundant = len(on_track) > 1 and len(channels) < track.channels
        if has_redundant and is_single_mix(ChunkReader(track), channels):
            on_track[0].signals = [_create_signal(track, channels)]
            included = [candidate for candidate in included if candidate not in on_track[1:]]
    if len(included) == 1 < len(file_candidates):
        included[0].name = file.name
    yield from included


def _describe_mapping(
    files: Sequence[_InputFile], candidates: Sequence[_Candidate], included: Sequence[_Candidate]
) -> list[str]:
    """Return warnings that describe the mapping, unless each file is its named speaker."""
    excluded = [
        f"{candidate.label} ({candidate.exclusion_reason})"
        for candidate in candidates
        if candidate.exclusion_reason
    ]
    selected = {channel for file in files for channel in file.selected}
    for file in {file.source.path: file for file in files}.values():
        if unassigned := [channel for channel in file.channels if channel not in selected]:
            excluded.append(f"{file.describe_channels(unassigned)} (unassigned)")
    gated_warnings = [
        f"{candidate.label} is a room microphone with speech that the other tracks lack; "
        f"only that speech is read from it, as {candidate.name}."
        for candidate in included
        if candidate.is_gated
    ]
    if not (excluded or gated_warnings) and all(
        candidate.is_named
        or (len(candidate.file.channels) == 1 and candidate.name == candidate.file.source.path.stem)
        for candidate in included
    ):
        return []
    mapping = ", ".join(f"{candidate.label} to {candidate.name}" for candidate in included)
    suffix = f"; left out {', '.join(excluded)}" if excluded else ""
    return [f"Mapped {mapping}{suffix}. {OVERRIDE_HINT}", *gated_warnings]
