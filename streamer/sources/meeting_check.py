"""Detects input files that are separate meetings or consecutive parts, not simultaneous tracks.

The tracks of one meeting share crosstalk or show turn-taking. Utterances in unrelated files overlap
as much as independent signals do.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streamer.audio.channels.envelopes import (
    Mask,
    detect_speech,
    dilate_mask,
    find_shared_sound,
    iter_envelope_prefixes,
)
from streamer.audio.channels.source_files import are_from_one_call
from streamer.core.errors import StreamerError
from streamer.core.types import CHUNK_S
from streamer.transcripts.transcript import UNKNOWN_SPEAKER, Transcript

if TYPE_CHECKING:
    from streamer.audio.recording import Recording

_MAX_AUDIO_CHUNKS, _MAX_TRANSCRIPT_CHUNKS = round(960 / CHUNK_S), round(3600 / CHUNK_S)
_MAX_WORD_S = 0.6
"""A longer word usually comes from a cue that spans silence."""
_PAUSE_RADIUS_CHUNKS, _BACKCHANNEL_RADIUS_CHUNKS = 2, 5
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)([-_.]?)(0[1-9]|1[0-2])\2(0[1-9]|[12]\d|3[01])")
_PART_NAME = re.compile(r"(?<![a-z])(?:part|pt|chunk|segment)[-_ .]?\d", re.IGNORECASE)
_SERIAL_NAME = re.compile(r"\d{3}|(?:rec|recording|meeting|take|week|day)[-_ .]?\d", re.IGNORECASE)


class _Overlap(NamedTuple):
    """Seconds of simultaneous utterances, summed over all pairs of rows."""

    observed_s: float
    expected_s: float
    """The expected value for independent rows."""

    def exceeds(self, ratio: float, min_expected_s: float) -> bool:
        return self.expected_s >= min_expected_s and self.observed_s > ratio * self.expected_s

    @property
    def indicates_turn_taking(self) -> bool:
        return self.expected_s >= 8 and self.observed_s < 0.4 * self.expected_s


def make_separate_meetings_error(
    subject: str, reason: str, remedy: str, option: str
) -> StreamerError:
    return StreamerError(
        f"{subject} {reason}, so they seem to be separate meetings or consecutive parts of one; "
        f"{remedy}, or add {option} if they are simultaneous tracks."
    )


def find_archive_conflict(files: Sequence[Path], is_audio: bool) -> str | None:
    """Return why an archive's directory is not one meeting. Unequal durations also count."""
    if len(files) < 2 or (is_audio and are_from_one_call(files)):
        return None
    if not is_audio:
        return find_transcript_conflict(files, Transcript(files))
    from streamer.audio.recording import Recording  # Lazy, as transcripts do not need PyAV.

    recording = Recording(files)
    durations_s = [duration_s for duration_s in _get_durations(recording).values() if duration_s]
    if durations_s and min(durations_s) < max(durations_s) / 2:
        return f"last from {min(durations_s):.0f} to {max(durations_s):.0f} seconds"
    return find_audio_conflict(recording)


def find_audio_conflict(recording: Recording) -> str | None:
    """Return why the files are not one meeting. Files excluded as redundant are ignored."""
    durations_s = _get_durations(recording)
    files = list(durations_s)
    if len(files) < 2 or are_from_one_call(files):
        return None
    sources = np.array([signals[0].track.source for signals in recording.signals.values()])
    is_same_file = np.equal.outer(sources, sources)
    # Speech in the longest file after the others end would resemble turn-taking.
    end_chunk = round(
        median_low(duration_s or 1e9 for duration_s in durations_s.values()) / CHUNK_S
    )
    overlap = _Overlap(0, 0)
    for envelopes in iter_envelope_prefixes(recording.read_frames()):
        groups = _find_components(is_same_file | find_shared_sound(envelopes))
        if len(groups) == 1:
            return None
        speech = np.array([detect_speech(envelope) for envelope in envelopes])
        overlap = _measure_overlap((groups @ speech)[:, :end_chunk])
        if overlap.indicates_turn_taking or overlap.exceeds(0.9, 60):
            break
        if envelopes.shape[1] >= min(end_chunk, _MAX_AUDIO_CHUNKS):
            break
    return _find_conflict(files, overlap)


def find_transcript_conflict(files: Sequence[Path], combined: Transcript) -> str | None:
    """Return why `files`, which `combined` was read from, are not one meeting."""
    speech = np.zeros((len(files), _MAX_TRANSCRIPT_CHUNKS), bool)
    spans, speaker_sets = list[tuple[float, float]](), list[set[str]]()
    for row, file in zip(speech, files, strict=True):
        transcript, start_s = Transcript([file]), None
        for word in (word for update in transcript.read_updates() for word in update.words):
            start_s = word.start if start_s is None else min(start_s, word.start)
            end_s = min(word.end, word.start + _MAX_WORD_S)
            row[round(word.start / CHUNK_S) : round(end_s / CHUNK_S)] = True
        if start_s is not None:
            spans.append((start_s, transcript.duration_s))
            speaker_sets.append(set(transcript.speakers) & set(combined.speakers))
    if len(spans) < 2:
        return None
    end_chunk = round(median_low(end_s for _, end_s in spans) / CHUNK_S)
    spans.sort()
    # Parts that continue one timeline are read in order, whatever their names and speakers.
    is_sequential = all(a[1] <= b[0] for a, b in pairwise(spans))
    if is_sequential and not _have_different_dates(files):
        return None
    if reason := _find_conflict(files, _measure_overlap(speech[:, :end_chunk])):
        return reason
    speaker_sets = [speakers - {UNKNOWN_SPEAKER} for speakers in speaker_sets]
    if sum(len(speakers) > 1 for speakers in speaker_sets) > 1:
        return "each contain several speakers in the same time range"
    file_counts = Counter(speaker for speakers in speaker_sets for speaker in speakers)
    if repeated := sorted(speaker for speaker, count in file_counts.items() if count > 1):
        return f"each contain the speaker {repeated[0]} in the same time range"
    return None


def _get_durations(recording: Recording) -> dict[Path, float | None]:
    tracks = [signal.track for signals in recording.signals.values() for signal in signals]
    return {Path(track.source): track.duration_s for track in tracks}


def _find_components(is_linked: Mask) -> Mask:
    """Return the [component, row] membership of a symmetric, reflexive relation."""
    while not np.array_equal(closure := is_linked @ is_linked, is_linked):
        is_linked = closure
    components: Mask = np.unique(is_linked, axis=0)
    return components


def _measure_overlap(speech: Mask) -> _Overlap:
    """Measure a [row, chunk] speech mask, after bridging pauses and removing backchannels."""
    if not speech.size:
        return _Overlap(0, 0)
    radius = _PAUSE_RADIUS_CHUNKS + _BACKCHANNEL_RADIUS_CHUNKS
    eroded = [~dilate_mask(~dilate_mask(row, _PAUSE_RADIUS_CHUNKS), radius) for row in speech]
    utterances = np.array([dilate_mask(row, _BACKCHANNEL_RADIUS_CHUNKS) for row in eroded])
    per_chunk, per_row = utterances.sum(0), utterances.sum(1)
    expected = (per_row.sum() ** 2 - per_row @ per_row) / speech.shape[1]
    return _Overlap(per_chunk @ (per_chunk - 1) * CHUNK_S / 2, expected * CHUNK_S / 2)


def _find_conflict(files: Sequence[Path], overlap: _Overlap) -> str | None:
    """File names decide only where the overlap is inconclusive, as in short or quiet meetings."""
    if overlap.exceeds(0.8, 8):
        return "all talk at once"
    if overlap.indicates_turn_taking:
        return None
    if _have_different_dates(files):
        return "are named for different dates"
    stems = [file.stem for file in files]
    if len({re.sub(r"\d+", "", stem) for stem in stems}) > 1:
        return None
    if all(map(_PART_NAME.search, stems)):
        return "are named as numbered parts"
    is_serial = all(map(_SERIAL_NAME.search, stems))
    return "are numbered and do not take turns" if is_serial and overlap.exceeds(0.6, 2) else None


def _have_different_dates(files: Sequence[Path]) -> bool:
    matches = [_DATE.search(file.stem) for file in files]
    return len({match.group(1, 3, 4) for match in matches if match}) > 1
