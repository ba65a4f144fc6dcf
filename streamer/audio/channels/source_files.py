"""Input files of a recording, and the file naming conventions of Zoom and Craig."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

TRACK_CHOICES = ("auto", "all", "mix")

_ZOOM_TRACK_DIRECTORY = "Audio Record"
_ZOOM_SPEAKER = re.compile(r"audio(.*?\D)\d{9,}|audio_only_\d+_(.+)")
_ZOOM_MIX = re.compile(r"(audio|video)\d+|audio_only(_\d+)?|zoom_\d+")
_CRAIG_SPEAKER = re.compile(r"\d+-(.+?)(?:_0|_\d{4})?")
_CRAIG_RAW = "raw.dat"
_CRAIG_FILES = ("info.txt", _CRAIG_RAW)
_MIX_WORDS = re.compile(r"(?<![a-z])(mix(ed|down)?|master|everyone|all|room|lr)(?![a-z])", re.I)


class SourceFile(NamedTuple):
    path: Path
    speaker: str | None = None
    """The user's name for the file's only speaker."""
    channels: range | None = None
    """Zero-based channels of `speaker`, numbered across all streams of the file."""


def is_zoom_tracks(directory: Path) -> bool:
    """Zoom localizes the directory name, so the file names are checked too."""
    stems = [file.stem for file in directory.glob("audio*.m4a")]
    return directory.name == _ZOOM_TRACK_DIRECTORY or any(map(_ZOOM_SPEAKER.fullmatch, stems))


def is_zoom_mix(path: Path) -> bool:
    return bool(_ZOOM_MIX.fullmatch(path.stem))


def is_named_as_mix(path: Path) -> bool:
    return is_zoom_mix(path) or bool(_MIX_WORDS.search(path.stem))


def is_craig_raw(path: Path) -> bool:
    """Detect Craig's packet log, which FFmpeg misidentifies as audio."""
    return path.name == _CRAIG_RAW and any(map(_parse_speaker_name, path.parent.iterdir()))


def are_from_one_call(paths: Sequence[Path]) -> bool:
    return any(map(_parse_speaker_name, paths))


def derive_speaker_names(paths: Sequence[Path]) -> list[str]:
    """Return each file's stem, without Zoom's or Craig's affixes if that leaves it unique."""
    names = [_parse_speaker_name(path) or path.stem for path in paths]
    pairs = zip(names, paths, strict=True)
    return [name if names.count(name) == 1 else path.stem for name, path in pairs]


def _parse_speaker_name(path: Path) -> str | None:
    if match := _ZOOM_SPEAKER.fullmatch(path.stem):
        return match[1] or match[2]
    match = _CRAIG_SPEAKER.fullmatch(path.stem)
    if match and any(path.with_name(name).exists() for name in _CRAIG_FILES):
        return match[1]
    return None
