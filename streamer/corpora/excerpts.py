"""Audio excerpts of a corpus's meetings, and the manifest that lists them."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from streamer.audio.prosody import ProsodyExtractor
from streamer.audio.recording import Recording
from streamer.core.errors import StreamerError
from streamer.core.text import ROOM_CHANNEL
from streamer.core.types import SAMPLE_RATE, Samples, Word
from streamer.corpora.base import LabeledMeeting
from streamer.utils.files import read_numbered_lines

_BLOCK_SAMPLES = 160
"""The resolution at which digital silence is detected."""


class Excerpt(NamedTuple):
    meeting: str
    offset_s: float
    duration_s: float
    files: Mapping[str, Path]
    """Keyed by speaker, or by `ROOM` for a single shared microphone."""

    def open_recording(self) -> Recording:
        return Recording(list(self.files.values()), list(self.files))

    def read_samples(self) -> Samples:
        return np.concatenate([frame.samples for frame in self.open_recording().read_frames()], 1)

    def crop_meeting(self, meeting: LabeledMeeting) -> LabeledMeeting:
        """Restrict `meeting` to this excerpt's time interval and speakers."""
        acts = meeting.crop_interval(self.offset_s, self.duration_s).acts
        selected = (act for act in acts if ROOM_CHANNEL in self.files or act.speaker in self.files)
        return LabeledMeeting(meeting.name, tuple(selected))

    def drop_silent_acts(self, meeting: LabeledMeeting) -> LabeledMeeting:
        """Drop the acts that lie entirely in digital silence, which no recognizer can find."""
        chunks = (frame.samples for frame in self.open_recording().read_frames())
        masks = [chunk.reshape(len(chunk), -1, _BLOCK_SAMPLES).any(2) for chunk in chunks]
        has_signal = dict(zip(self.files, np.concatenate(masks, 1), strict=True))

        def is_audible(speaker: str, word: Word) -> bool:
            first, last = (round(t * SAMPLE_RATE / _BLOCK_SAMPLES) for t in (word.start, word.end))
            mask = has_signal[speaker if speaker in has_signal else ROOM_CHANNEL]
            return bool(mask[first : max(last, first + 1)].any())

        acts = (act for act in meeting.acts if any(is_audible(act.speaker, w) for w in act.words))
        return LabeledMeeting(meeting.name, tuple(acts))

    def add_acoustics(self, meeting: LabeledMeeting) -> LabeledMeeting:
        """Add pitch and energy features. `meeting` must already be cropped to this excerpt."""
        acoustics = {}
        for speaker, (words, _) in meeting.words_by_speaker.items():
            if (channel := speaker if speaker in self.files else ROOM_CHANNEL) in self.files:
                (track,) = self._replace(files={channel: self.files[channel]}).read_samples()
                extractor = ProsodyExtractor()
                for word in words:
                    span = slice(round(word.start * SAMPLE_RATE), round(word.end * SAMPLE_RATE))
                    acoustics[speaker, word] = extractor.extract_features(track[span])
        return LabeledMeeting(meeting.name, meeting.acts, acoustics)


class _ManifestRow(msgspec.Struct):
    file: str
    meeting: str
    offset_s: float
    duration_s: float


def read_manifest(path: Path) -> Iterator[Excerpt]:
    """Read a TSV manifest. Each file is named after its speaker, or `room`.

    The speakers' files for one interval form one excerpt, and a `room` file forms another.
    """
    groups: dict[tuple[str, float, float, bool], dict[str, Path]] = defaultdict(dict)
    try:
        for fields in csv.DictReader(
            (line for _, line in read_numbered_lines(path)), delimiter="\t"
        ):
            row = msgspec.convert(fields, _ManifestRow, strict=False)
            file = path.parent / row.file
            groups[row.meeting, row.offset_s, row.duration_s, file.stem == ROOM_CHANNEL][
                file.stem
            ] = file
    except (ValueError, csv.Error) as error:
        raise StreamerError(
            f"{path} is not a manifest ({error}); expected the tab-separated columns file, "
            "meeting, offset_s and duration_s."
        ) from error
    return (Excerpt(*key[:3], files) for key, files in groups.items())
