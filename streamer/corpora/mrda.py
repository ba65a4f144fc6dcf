"""Reads the ICSI MRDA corpus, which has a `.dadb` and a `.trans` file for each meeting."""

import re
from collections.abc import Iterator
from pathlib import Path

from streamer.core.errors import StreamerError
from streamer.core.labels import MRDA
from streamer.corpora.base import Corpus, LabeledAct, LabeledMeeting, assign_splits, parse_word

_DEV_MEETINGS = "Bed003 Bed010 Bmr005 Bmr014 Bmr019 Bmr024 Bmr030 Bro004 Bro011 Bro018 Bro024"
_TEST_MEETINGS = "Bed006 Bed012 Bed016 Bmr001 Bmr010 Bmr022 Bmr028 Bro008 Bro014 Bro021 Bro027"
_EXCLUDED_MEETINGS = ("Btr001", "Btr002")
"""These are a different type of meeting from the rest."""
_LABEL_BY_INITIAL = {
    "s": "statement",
    "q": "question",
    "b": "backchannel",
    "f": "floor_grabber",
    "h": "floor_grabber",
}


def open_mrda(directory: Path) -> Corpus:
    databases = {path.stem: path for path in directory.rglob("*.dadb")}
    transcripts = {path.stem: path for path in directory.rglob("*.trans")}
    if missing := sorted(databases.keys() - transcripts.keys()):
        raise StreamerError(f"{directory} lacks {missing[0]}.trans; unpack the whole MRDA corpus.")
    names = [name for name in databases if name not in _EXCLUDED_MEETINGS]
    return Corpus(
        MRDA,
        assign_splits(names, _DEV_MEETINGS.split(), _TEST_MEETINGS.split()),
        lambda name: _read_meeting(databases[name], transcripts[name]),
        lambda name: {row[7]: f"{name}/chan{row[6][-1]}" for row in _read_rows(databases[name])},
    )


def _read_rows(path: Path) -> list[list[str]]:
    return [line.split(",") for line in path.read_text("latin-1").splitlines() if line]


def _read_meeting(database: Path, transcript: Path) -> LabeledMeeting:
    texts = {row[0]: row[-1] for row in _read_rows(transcript)}
    acts: list[LabeledAct] = []
    for row_number, row in enumerate(_read_rows(database), 1):
        try:
            acts += _parse_row(row, texts[row[2]] if "|" in row[5] else "")
        except (ValueError, LookupError) as error:
            raise StreamerError(
                f"{database}, row {row_number}, is not MRDA as distributed ({error!r}); "
                "unpack the corpus again."
            ) from error
    return LabeledMeeting(database.stem, tuple(sorted(acts, key=lambda act: act.words[0].start)))


def _parse_row(row: list[str], text: str) -> Iterator[LabeledAct]:
    """Yield the acts of a `.dadb` row. Only the transcript `text` has their boundaries."""
    timed_words, tags, speaker = row[4], row[5].split("|"), row[7]
    entries = [entry.split("+", 2) for entry in timed_words.split("|") if timed_words]
    for index, (tag, part) in enumerate(zip(tags, text.split("|"), strict=False)):
        count = sum(bool(re.search("[a-z]|{", token)) for token in part.split())
        if index == len(tags) - 1:
            count = len(entries)
        act_entries, entries = entries[:count], entries[count:]
        # The forced aligner inserted each <word>, often far from the act. A {word} has no times.
        words = tuple(
            parse_word(w, start, end) for start, end, w in act_entries if w[0] not in "<{"
        )
        if words and (label := _map_tag_to_label(tag)):
            yield LabeledAct(speaker, label, words, _parse_detail(tag))


def _map_tag_to_label(tag: str) -> str | None:
    """Map a tag to one of five classes. The tag of quoted speech, after a colon, is ignored."""
    return "disruption" if re.search(r"%|(^|\.)x", tag) else _LABEL_BY_INITIAL.get(tag[:1])


def _parse_detail(tag: str) -> str:
    general, _, disruption = tag.split(":")[0].partition(".")
    return disruption or "^".join(general.replace("^rt", "").split("^")[:2])
