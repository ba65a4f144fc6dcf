"""A meeting's audio files as synchronized frames, with one row per speaker."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from streamer.audio.channels.source_files import SourceFile
from streamer.audio.channels.speaker_map import build_speaker_map
from streamer.audio.frames import Frame
from streamer.audio.reader import read_synchronized_frames


class Recording:
    """`names` assigns a speaker to each of `paths`; otherwise `tracks` selects the mapping."""

    def __init__(
        self, paths: Sequence[Path | SourceFile], names: Sequence[str] = (), tracks: str = "auto"
    ) -> None:
        sources = [
            path if isinstance(path, SourceFile) else SourceFile(path, name)
            for path, name in zip_longest(paths, names)
        ]
        self.signals, self.mixed_channels, self.warnings = build_speaker_map(sources, tracks)
        self.speakers = tuple(self.signals)
        all_signals = [signal.track for signals in self.signals.values() for signal in signals]
        self.duration_s = max(track.duration_s or 0 for track in all_signals) or None

    def read_frames(self) -> Iterator[Frame]:
        """Read from the start of the files, on every call."""
        return read_synchronized_frames(self.signals)
