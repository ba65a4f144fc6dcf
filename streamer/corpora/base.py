"""Corpus-independent types for meetings with reference dialogue acts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from streamer.core.errors import StreamerError
from streamer.core.labels import TagSet
from streamer.core.text import ROOM_CHANNEL
from streamer.core.types import MAX_SECONDS, Acoustics, RecognitionUpdate, Word
from streamer.transcripts.word_clock import generate_speaker_updates

SPLITS = ("train", "dev", "test")


class LabeledAct(NamedTuple):
    speaker: str
    label: str
    words: tuple[Word, ...]
    detail: str = ""
    """The corpus's fine-grained tag, if it has one."""


class SpeakerWords(NamedTuple):
    """One speaker's words, sorted by start time, and the index of each word's act."""

    words: list[Word]
    act_indices: list[int]


@dataclass(frozen=True)
class LabeledMeeting:
    name: str
    acts: tuple[LabeledAct, ...]
    acoustics: Mapping[tuple[str, Word], Acoustics] = field(default_factory=dict)
    """Pitch and energy features by (speaker, word)."""

    @cached_property
    def words_by_speaker(self) -> dict[str, SpeakerWords]:
        pairs_by_speaker: dict[str, list[tuple[Word, int]]] = defaultdict(list)
        for index, act in enumerate(self.acts):
            pairs_by_speaker[act.speaker] += [(word, index) for word in act.words]
        for pairs in pairs_by_speaker.values():
            pairs.sort(key=lambda pair: pair[0].start)
        return {
            speaker: SpeakerWords([word for word, _ in pairs], [index for _, index in pairs])
            for speaker, pairs in pairs_by_speaker.items()
        }

    def generate_updates(self) -> Iterator[RecognitionUpdate]:
        """Yield the words as a transcript source does, with no information about the acts."""
        for update in generate_speaker_updates(
            {k: v.words for k, v in self.words_by_speaker.items()}
        ):
            features = update.words and self.acoustics.get((update.speaker, update.words[0]))
            yield (
                RecognitionUpdate(
                    update.speaker,
                    update.at,
                    update.words,
                    (features,),
                    update.pending_speech_start,
                )
                if features
                else update
            )

    def merge_speakers(self) -> LabeledMeeting:
        """Attribute every act to the single speaker `ROOM`."""
        return LabeledMeeting(
            self.name, tuple(act._replace(speaker=ROOM_CHANNEL) for act in self.acts)
        )

    def crop_interval(self, start_s: float, duration_s: float) -> LabeledMeeting:
        """Select the words whose midpoint is in the interval, with times relative to `start_s`."""
        acts = []
        for act in self.acts:
            if words := tuple(
                Word(w.word, round(max(w.start - start_s, 0), 3), round(w.end - start_s, 3))
                for w in act.words
                if 0 <= (w.start + w.end) / 2 - start_s < duration_s
            ):
                acts.append(act._replace(words=words))
        return LabeledMeeting(self.name, tuple(acts))


@dataclass(frozen=True)
class Corpus:
    tags: TagSet
    splits: Mapping[str, list[str]]
    read_meeting: Callable[[str], LabeledMeeting]
    get_audio_stems: Callable[[str], dict[str, str]]
    """Maps a meeting name to each speaker's audio file stem, relative to an audio directory."""
    unlabeled_names: Sequence[str] = ()
    """Meetings outside the splits. They supply reference words, and their labels are empty."""

    def read_meetings(self, split: str) -> list[LabeledMeeting]:
        if not self.splits[split]:
            raise StreamerError(
                f"The {self.tags.name} corpus has no {split} meetings; check that it is complete."
            )
        return [self.read_meeting(name) for name in self.splits[split]]

    def read_labeled_meetings(self, names: Sequence[str]) -> Iterator[LabeledMeeting]:
        return (self.read_meeting(name) for name in names if name not in self.unlabeled_names)

    def find_audio_files(self, meeting_name: str, directory: Path) -> dict[str, Path]:
        """Return the audio file of each speaker that has one anywhere under `directory`."""
        return {
            speaker: path
            for speaker, stem in self.get_audio_stems(meeting_name).items()
            if (path := next(directory.rglob(f"{stem}.*"), None))
        }


def assign_splits(
    names: list[str], dev_prefixes: list[str], test_prefixes: list[str]
) -> dict[str, list[str]]:
    """Partition meeting names by prefix. Names that match no prefix are training data."""
    splits: dict[str, list[str]] = {split: [] for split in SPLITS}
    for name in sorted(names):
        split = "dev" if name.startswith(tuple(dev_prefixes)) else "test"
        splits[split if name.startswith((*dev_prefixes, *test_prefixes)) else "train"].append(name)
    return splits


def parse_word(text: str, start: str, end: str) -> Word:
    """Parse times in seconds. Forced aligners may put `end` just before `start`; it is clamped."""
    times = float(start), float(end)
    if not all(0 <= time <= MAX_SECONDS for time in times):
        raise ValueError(f"the times of {text!r} are out of range: {start} to {end}")
    return Word(text, times[0], max(times))
