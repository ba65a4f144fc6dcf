"""The conventions of STM, RTTM, SegLST and TextGrid."""

import json

import pytest

from streamer.core.errors import StreamerError
from streamer.core.types import Word
from streamer.transcripts.transcript import Transcript
from tests.transcripts.helpers import (
    read_texts,
    read_words,
    write_file,
)
from tests.transcripts.writers import format_textgrid

WORDS = [("", 0, 5e-05), ("café", 5e-05, 0.4), ("sp", 0.4, 0.5), ('"open"', 0.5, 0.9)]
PHONES = [("k", 0, 0.1), ("a", 0.1, 0.2)]
UTTERANCES = [("hello there", 1, 2)]


def test_stm_markup_is_not_speech(tmp_path):
    content = (
        ';; LABEL "F0" "Baseline"\n'
        "m 1 inter_segment_gap 0 1 <o,,unknown> IGNORE_TIME_SEGMENT_IN_SCORING\n"
        "m 1 ana 1 5 <o,f0,female> (uh) we { can / could } { @ / not } (( ship )) it(2) (laughs)\n"
        "m 1 ben 5 6\n"
    )
    assert read_texts(write_file(tmp_path / "a.stm", content)) == {"ana": "uh we can ship it"}


def test_rttm_missing_speaker_comes_from_speaker_records(tmp_path):
    content = (
        "LEXEME m 1 1.1* 0.2* hello lex <NA> <NA>\n"
        "NON-LEX m 1 1.4 0.3 <NA> laugh ana <NA>\n"
        "SPEAKER m 1 1 1 <NA> <NA> ana <NA> <NA>\n"
    )
    assert read_words(write_file(tmp_path / "a.rttm", content)) == {
        "ana": [Word("hello", 1.1, 1.3)]
    }


def test_seglst_with_clock_times_and_several_sessions(tmp_path):
    segments = [
        {"session_id": session, "speaker": "ana", "words": session}
        | {"start_time": "1:00:02.5", "end_time": "1:00:03"}
        for session in ("mon", "tue")
    ]
    path = write_file(tmp_path / "a.seglst.json", json.dumps(segments))
    with pytest.raises(StreamerError, match="several meetings"):
        Transcript([path])
    assert Transcript([path], "tue").duration_s == 3603


@pytest.mark.parametrize("is_long", [True, False])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be", "utf-16-le"])
def test_textgrid_reads_word_tier_and_warns_of_others(tmp_path, is_long, encoding):
    content = format_textgrid({"phones": PHONES, "stress": PHONES, "words": WORDS}, is_long)
    path = write_file(tmp_path / "a.TextGrid", f"\ufeff{content}".encode(encoding))
    assert read_texts(path) == {"a": 'café "open"'}
    assert read_words(path)["a"][0].start < 0.001
    assert Transcript([path]).warnings == [f"Skipped these tiers of {path}: phones, stress."]


@pytest.mark.parametrize(
    ("tiers", "expected"),
    [
        ({"Ana": UTTERANCES, "Ana_words": WORDS[:2], "Ben": UTTERANCES}, {"Ana": "café", "Ben": "hello there"}),
        ({"words": WORDS[:2], "speaker": [("Ana", 0, 1)]}, {"Ana": "café"}),
        ({"speaker_1": UTTERANCES, "comments": UTTERANCES}, {"speaker_1": "hello there"}),
        ({"Ana": [("<UNSURE>so</UNSURE> <UNIN/> yes", 1, 2)]}, {"Ana": "so yes"}),
    ],
)  # fmt: skip
def test_textgrid_tier_names_give_speakers(tmp_path, tiers, expected):
    assert read_texts(write_file(tmp_path / "a.TextGrid", format_textgrid(tiers))) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.stm", "m 1 ana 1 2 hi\nm 1 ana hi there now\n", "line 2, is not STM"),
        ("a.rttm", "LEXEME m 1 1,5 1 hi lex ana <NA>\n", "line 1, is not RTTM"),
        ("a.rttm", "SPEAKER m 1 1 1 <NA> <NA> ana <NA> <NA>\n", "no words: it has SPEAKER"),
        ("a.TextGrid", format_textgrid({"words": WORDS})[:-13], "truncated"),
        ("a.TextGrid", format_textgrid({"phones": PHONES}), "no tier of words"),
        ("a.TextGrid", b"ooBinaryFile\x08TextGrid", "binary"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, name, content, message):
    with pytest.raises(StreamerError, match=message):
        read_words(write_file(tmp_path / name, content))
