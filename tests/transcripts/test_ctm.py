"""CTM variants, and one CTM file per speaker."""

import pytest

from streamer.core.errors import StreamerError
from streamer.core.types import Word
from streamer.transcripts.transcript import Transcript
from tests.fixtures import parse_events, run_streamer
from tests.transcripts.helpers import (
    read_texts,
    read_words,
    write_file,
)

CTM = "m ana 61.20 0.21 any 0.9\nm ana 61.41 0.54 blockers\nm ben 62.5 0.3 no\n"
WORDS = {
    "ana": [Word("any", 61.2, 61.41), Word("blockers", 61.41, 61.95)],
    "ben": [Word("no", 62.5, 62.8)],
}


@pytest.mark.parametrize(
    "text",
    [
        CTM,
        "\ufeff" + CTM.replace("\n", "\r\n"),
        ";; a comment\n\n" + CTM.replace(" ", "\t"),
        "".join(reversed(CTM.splitlines(keepends=True))),
        CTM + "m ana 70 1 <unk>\nm ben 71 1 [NOISE] NA\nm ben 72 0 ?\n",
        "m 1 61.20 0.21 any NA lex ana\nm 1 61.41 0.54 blockers 1 lex ana\nm 1 62.5 0.3 no 1 lex ben\n",
    ],
)
def test_ctm_variants_give_same_words(tmp_path, text):
    assert read_words(write_file(tmp_path / "a.ctm", text)) == WORDS


def test_uppercase_is_preserved_and_changes_no_label(ctm, tmp_path):
    uppercase_path = write_file(
        tmp_path / "uppercase.ctm",
        "".join(f"{row[:-1].rsplit(' ', 1)[0]} {row.split()[-1].upper()}\n" for row in ctm.open()),
    )
    expected, actual = (
        parse_events(run_streamer("replay", path).stdout, "act") for path in (ctm, uppercase_path)
    )
    assert [(a["label"], a["end"]) for a in expected] == [(a["label"], a["end"]) for a in actual]
    assert actual[0]["text"].isupper()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CTM.replace("61.41", "61,41"), "line 2"),
        ("m ana 1000 250 any\nm ana 1300 250 blockers\n", "milliseconds"),
        (CTM.replace("no", "no way"), "one word a line"),
        (CTM.replace("m ben", "other ben"), "several meetings"),
        (CTM.encode("utf-16"), "UTF-8"),
        ("x" * (2 << 20), "limit"),
        ("".join(f"m s{n} 1 1 hi\n" for n in range(65)), "64 speakers"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_invalid_ctm_error_names_cause(tmp_path, text, message):
    with pytest.raises(StreamerError, match=message):
        read_words(write_file(tmp_path / "a.ctm", text))


@pytest.mark.parametrize("duration", ["-0.3", "nan", "NA", "1e99"])
def test_invalid_duration_loses_no_word(tmp_path, duration):
    path = write_file(tmp_path / "a.ctm", CTM.replace("0.54", duration))
    assert read_texts(path) == {"ana": "any blockers", "ben": "no"}


@pytest.mark.parametrize(
    "prefixes",
    [("ana 1", "ben 1"), ("rec0 A", "rec1 A"), ("audio 1", "audio 1"), ("x ana", "y ben")],
)
def test_file_per_headset_gives_speaker_per_file(tmp_path, prefixes):
    paths = [
        write_file(tmp_path / f"{speaker}.ctm", f"{prefix} {n} 0.2 word{n}\n")
        for n, (speaker, prefix) in enumerate(zip(("ana", "ben"), prefixes, strict=True))
    ]
    assert read_texts(*paths) == {"ana": "word0", "ben": "word1"}
    assert Transcript(paths).warnings == ["Read each file as one speaker: ana, ben."]


def test_files_of_different_meetings_are_not_speakers(tmp_path):
    paths = [
        write_file(tmp_path / f"{day}.ctm", f"{day} ana 1 0.2 {day}\n") for day in ("mon", "tue")
    ]
    with pytest.raises(StreamerError, match="several meetings"):
        Transcript(paths)
    assert Transcript(paths, "tue").meetings == ["tue"]
