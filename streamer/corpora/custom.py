"""Detects a corpus's format, and reads custom corpora: JSON Lines of acts, or corrected exports."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from streamer.core.errors import MAX_LABELS, MAX_NAME_LENGTH, StreamerError
from streamer.core.labels import TagSet
from streamer.core.text import encode_file_name
from streamer.core.types import Word
from streamer.corpora.ami import NO_LEAKS, LeakOptions, open_ami
from streamer.corpora.base import SPLITS, Corpus, LabeledAct, LabeledMeeting
from streamer.corpora.mrda import open_mrda
from streamer.exports.corrections.reader import read_corrected_export
from streamer.exports.document import is_export
from streamer.utils.files import read_numbered_lines

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME_LENGTH)]


class _RecordHeader(msgspec.Struct):
    type: str = "act"


class _ActRecord(msgspec.Struct):
    speaker: _Name
    label: _Name
    words: Annotated[tuple[Word, ...], msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        if any(word.end < word.start for word in self.words):
            raise ValueError("a word ends before it starts")


def open_corpus(path: Path, ami_leaks: LeakOptions = NO_LEAKS) -> Corpus:
    if (path / "dialogueActs").is_dir():
        return open_ami(path, ami_leaks)
    if _is_meeting_file(path) or any((path / split).is_dir() for split in ("train", "test")):
        return _open_custom_corpus(path)
    if any(path.rglob("*.dadb")):
        return open_mrda(path)
    raise StreamerError(
        f"{path} is not a corpus; expected the directory of MRDA (with .dadb files), of AMI (with "
        "dialogueActs/), or of your own meetings (with train/ and dev/)."
    )


def _is_meeting_file(path: Path) -> bool:
    is_hidden = path.name.startswith((".", "~$"))  # Editors' lock files and backups.
    return (path.suffix == ".jsonl" or is_export(path)) and path.is_file() and not is_hidden


def _read_acts(path: Path) -> Iterator[LabeledAct]:
    if is_export(path):
        for act in read_corrected_export(path).document.acts:
            yield LabeledAct(act.speaker, act.label, act.words)
        return
    for line_number, line in read_numbered_lines(path):
        try:
            # Other record types are skipped, so that a corrected session log is valid input.
            if line.strip() and msgspec.json.decode(line, type=_RecordHeader).type == "act":
                record = msgspec.json.decode(line, type=_ActRecord)
                words = tuple(sorted(record.words, key=lambda word: word.start))
                yield LabeledAct(record.speaker, record.label, words)
        except (ValueError, RecursionError) as error:
            raise StreamerError(
                f"{path}, line {line_number}, is not an act ({error}); expected `speaker`, "
                "`label`, and `words` that each have `word`, `start` and `end`."
            ) from error


def _open_custom_corpus(source: Path) -> Corpus:
    """Open a directory with `train`, `dev` and `test`, or a single meeting file as the test set."""
    meetings: dict[str, LabeledMeeting] = {}
    splits: dict[str, list[str]] = {split: [] for split in SPLITS}
    for split, names in splits.items():
        paths = [source] if split == "test" and source.is_file() else source.glob(f"{split}/*")
        for path in sorted(filter(_is_meeting_file, paths)):
            acts = sorted(_read_acts(path), key=lambda act: act.words[0].start)
            if not acts or path.stem in meetings:
                raise StreamerError(f"{path} has no acts, or has a duplicate name; remove it.")
            meetings[path.stem] = LabeledMeeting(path.stem, tuple(acts))
            names.append(path.stem)
    labels = sorted({act.label for meeting in meetings.values() for act in meeting.acts})
    if not 2 <= len(labels) <= MAX_LABELS:
        raise StreamerError(f"{source} uses {len(labels)} labels; use 2 to {MAX_LABELS}.")

    def get_audio_stems(name: str) -> dict[str, str]:
        return {
            speaker: f"{name}/{encode_file_name(speaker)}"
            for speaker in meetings[name].words_by_speaker
        }

    tags = TagSet(source.resolve().name, tuple(labels))
    return Corpus(tags, splits, meetings.__getitem__, get_audio_stems)
