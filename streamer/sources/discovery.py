"""Resolves the inputs of a replay (files, directories, pipes and URLs) to a `Source`."""

import os
import re
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path

from streamer.audio.channels.source_files import (
    TRACK_CHOICES,
    SourceFile,
    is_craig_raw,
    is_zoom_tracks,
)
from streamer.core.errors import StreamerError
from streamer.session_log.reader import SessionLogReader
from streamer.sources.base import Source
from streamer.sources.file import AudioFileSource, SessionLogSource, TranscriptSource
from streamer.sources.meeting_check import (
    find_audio_conflict,
    find_transcript_conflict,
    make_separate_meetings_error,
)
from streamer.transcripts.transcript import (
    TRANSCRIPT_SUFFIXES,
    Transcript,
    has_transcript_content,
    is_transcript,
)

STANDARD_INPUT = "-"
_LOG_SUFFIXES = (".jsonl", ".ndjson", ".log")
_URL = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_CHANNEL_RANGE = re.compile(r"(.+):(\d{1,4})(?:-(\d{1,4}))?", re.DOTALL)

type PathLike = str | os.PathLike[str]
type _Shingle = tuple[str, ...]


def open_replay(
    inputs: Sequence[PathLike],
    speed: float,
    meeting: str | None = None,
    tracks: str | None = None,
    one_meeting: bool = False,
) -> Source:
    """Open `inputs` as one meeting. Only a `str` can be a URL, standard input or `NAME=FILE`."""
    if not (isinstance(speed, Real) and speed > 0):
        raise StreamerError(f"Invalid speed {speed!r:.40}: expected a number above 0, or math.inf.")
    if tracks is not None and tracks not in TRACK_CHOICES:
        raise StreamerError(f"Invalid tracks value {tracks!r:.40}: expected auto, all or mix.")
    named_inputs, tracks = [*map(_split_speaker_name, inputs)], tracks or "auto"
    if any(_is_stream(location) for _, location in named_inputs):
        if len(named_inputs) > 1:
            raise StreamerError(
                "A pipe or URL cannot be synchronized with other inputs; give just one."
            )
        return _open_stream(*named_inputs[0], tracks)
    roots = [_parse_source_file(*named_input) for named_input in named_inputs]
    discovered = [(root, find_meeting_files(root.path)) for root in roots]
    files = [root._replace(path=path) for root, paths in discovered for path in paths]
    source = _open_files(_derive_meeting_name(roots), files, speed, meeting, tracks, one_meeting)
    skipped = (text for root, paths in discovered for text in _describe_skipped(root.path, paths))
    source.warnings = [*source.warnings, *skipped]
    return source


def _split_speaker_name(value: PathLike) -> tuple[str | None, PathLike]:
    """Split `NAME=LOCATION`, unless `value` is itself a URL or an existing path."""
    if not isinstance(value, str) or _is_url(value) or os.path.lexists(value):
        return None, value
    name, _, location = value.partition("=")
    return (name, location) if name and location else (None, value)


def _parse_source_file(speaker: str | None, location: PathLike) -> SourceFile:
    """A named input may end in a 1-based channel range: `FILE:2` or `FILE:2-3`."""
    match = _CHANNEL_RANGE.fullmatch(str(location))
    if speaker and match and not os.path.lexists(location):
        channels = range(int(match[2]) - 1, int(match[3] or match[2]))
        return SourceFile(Path(match[1]), speaker, channels)
    return SourceFile(Path(location), speaker)


def _derive_meeting_name(roots: Sequence[SourceFile]) -> str:
    paths = [root.path.resolve() for root in roots]
    return (paths and (paths[0] if len(set(paths)) == 1 else paths[0].parent).stem) or "meeting"


def _is_url(location: PathLike) -> bool:
    return isinstance(location, str) and bool(_URL.match(location))


def _is_stream(location: PathLike) -> bool:
    is_audio_fifo = Path(location).is_fifo() and _classify_file(Path(location)) == "audio"
    return location == STANDARD_INPUT or _is_url(location) or is_audio_fifo


def _open_stream(speaker: str | None, location: PathLike, tracks: str) -> Source:
    from streamer.audio import streams  # Lazy, as transcripts do not need PyAV.
    from streamer.sources.stream import StreamSource

    if _is_url(location):
        return StreamSource(streams.open_url(str(location)), tracks, speaker)
    path = None if location == STANDARD_INPUT else Path(location)
    return StreamSource(streams.open_pipe(path), tracks, speaker)


def _open_files(
    name: str,
    files: Sequence[SourceFile],
    speed: float,
    meeting: str | None,
    tracks: str,
    one_meeting: bool,
) -> Source:
    paths = [file.path for file in files]
    kinds = set(map(_classify_file, paths))
    if len(kinds) != 1 or (kinds == {"log"} and len(paths) > 1):
        raise StreamerError(
            "These inputs cannot form one meeting; give audio files, or transcripts, or one log."
        )
    needs_check = len(paths) > 1 and not (one_meeting or all(file.speaker for file in files))
    if kinds == {"audio"}:
        source = AudioFileSource(name, files, speed, tracks)
        if needs_check and (reason := find_audio_conflict(source.recording)):
            raise _create_conflict_error(paths, reason)
        return source
    if any(file.speaker for file in files):
        raise StreamerError("Only a recording accepts a speaker name; remove NAME=.")
    if kinds == {"log"}:
        return SessionLogSource(SessionLogReader(paths[0]), speed)
    transcript = Transcript(paths, meeting)
    needs_check &= meeting not in transcript.meetings  # A matching meeting ID is conclusive.
    if needs_check and (reason := find_transcript_conflict(paths, transcript)):
        raise _create_conflict_error(paths, reason)
    return TranscriptSource(name, transcript, speed)


def _create_conflict_error(paths: Sequence[Path], reason: str) -> StreamerError:
    names = ", ".join(path.name for path in paths[:3]) + (", ..." if paths[3:] else "")
    remedy = "replay each separately, run `streamer archive` on their directory"
    option = "--one-meeting (in Python, `Options(one_meeting=True)`)"
    return make_separate_meetings_error(f"The files ({names})", reason, remedy, option)


def _classify_file(path: Path) -> str:
    """Return `log`, `transcript` or, by elimination, `audio`. The file is not decoded."""
    if path.suffix.lower() in _LOG_SUFFIXES:
        return "log"
    return "transcript" if is_transcript(path) else "audio"


def is_listed_transcript(path: Path) -> bool:
    """Tell whether directory discovery accepts `path` as a transcript."""
    has_known_suffix = path.suffix.lower() in TRANSCRIPT_SUFFIXES
    return (has_known_suffix and path.is_file()) or has_transcript_content(path)


def is_audio(path: Path) -> bool:
    if not path.is_file() or _classify_file(path) != "audio":
        return False
    from streamer.audio.decoding import has_audio  # Lazy, as transcripts do not need PyAV.

    return has_audio(path)


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the sorted entries, without system files such as `.DS_Store` and `__MACOSX`."""
    entries = directory.iterdir() if directory.is_dir() and os.access(directory, os.R_OK) else ()
    return sorted(path for path in entries if not path.name.startswith((".", "__")))


def find_meeting_files(path: Path) -> list[Path]:
    """Return a directory's recordings, or else its transcripts. For a file, return `[path]`."""
    if not path.exists():
        raise StreamerError(f"{path} does not exist; check the path.")
    if not path.is_dir():
        return [path]
    entries = list_visible_entries(path)
    tracks = [
        file for entry in filter(is_zoom_tracks, entries) for file in list_visible_entries(entry)
    ]
    recordings = [file for file in entries + tracks if is_audio(file) and not is_craig_raw(file)]
    if files := recordings or _select_transcripts(entries):
        return files
    raise StreamerError(f"{path} contains no audio or transcripts; give the directory that does.")


def _select_transcripts(entries: Sequence[Path]) -> list[Path]:
    """Return the transcripts, without those that duplicate one in a preferred format."""
    files = sorted(filter(is_listed_transcript, entries), key=_get_format_rank)
    if len({file.suffix.lower() for file in files}) < 2:
        return sorted(files)
    selected: dict[Path, set[_Shingle]] = {}
    for file in files:
        others = [other for other in selected if other.suffix.lower() != file.suffix.lower()]
        if any(other.stem == file.stem for other in others):
            continue
        try:
            shingles = _read_shingles(file)
        except StreamerError:
            # JSON is often metadata. Any other file is selected, so that its error is raised later.
            if file.suffix.lower() != ".json":
                selected[file] = set()
            continue
        known = set[_Shingle]().union(*(selected[other] for other in others))
        if 2 * len(shingles & known) <= len(shingles):
            selected[file] = shingles
    return sorted(selected)


def _get_format_rank(path: Path) -> int:
    return (*TRANSCRIPT_SUFFIXES, path.suffix.lower()).index(path.suffix.lower())


def _read_shingles(path: Path) -> set[_Shingle]:
    """Return the word trigrams or, for under three words, (word, approximate time) pairs."""
    words = [word for update in Transcript([path]).read_updates() for word in update.words]
    texts = [re.sub(r"\W", "", word.word.casefold()) for word in words]
    if len(words) < 3:
        return {(text, str(round(word.start / 5))) for text, word in zip(texts, words, strict=True)}
    return set(zip(texts, texts[1:], texts[2:], strict=False))


def _describe_skipped(directory: Path, selected: Sequence[Path]) -> Iterator[str]:
    """Yield a warning for each unread file, except logs, which are often stored with the audio."""
    for entry in list_visible_entries(directory):
        for path in list_visible_entries(entry) if entry.is_dir() else [entry]:
            if path in selected or path.suffix.lower() in _LOG_SUFFIXES:
                continue
            if path != entry:
                if is_audio(path):
                    yield f"Skipped {path}: it is in a subdirectory."
            elif is_listed_transcript(path) or is_craig_raw(path):
                yield f"Skipped {path}: the meeting is read from other files in its directory."
            else:
                yield f"Skipped {path}: it has no readable audio."
