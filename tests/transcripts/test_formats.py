"""One meeting in every format: encodings, malformed files and size limits."""

import json
import re
import tracemalloc
import unicodedata
from collections import defaultdict, deque

import pytest

from streamer.core.errors import StreamerError
from streamer.core.types import Word
from streamer.transcripts import json_document
from streamer.transcripts.transcript import Transcript
from tests.fixtures import parse_events, run_streamer
from tests.transcripts import writers
from tests.transcripts.helpers import (
    fuzz_reader,
    join_words,
    read_texts,
    read_words,
    write_file,
)
from tests.transcripts.writers import FORMATS, generate_meeting, serialize_meeting

for_each_format = pytest.mark.parametrize("writer", FORMATS, ids=lambda writer: writer.__name__)


def write_meeting(directory, writer, meeting):
    return write_file(
        directory / f"meeting{FORMATS[writer][0]}", serialize_meeting(writer, meeting)
    )


@for_each_format
def test_every_format_gives_same_words_and_speakers(tmp_path, writer):
    _, map_speaker, has_word_times = FORMATS[writer]
    for seed in range(8):
        meeting, expected = generate_meeting(seed), defaultdict(list)
        for speaker, words in meeting:
            expected[map_speaker(speaker)] += words
        path = write_meeting(tmp_path, writer, meeting)
        assert read_texts(path) == {
            speaker: join_words(words) for speaker, words in expected.items()
        }
        assert Transcript([path]).times == ("measured" if has_word_times else "estimated")
        for speaker, words in read_words(path).items():
            assert words == expected[speaker] or not has_word_times
            assert all(
                abs(a.start - b.start) < 4 for a, b in zip(words, expected[speaker], strict=True)
            )


TEXT_VARIANTS = [
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: text.replace("\n", "\r"),
    lambda text: "\n\n" + text.replace("\n", "\n\n"),
    lambda text: text.replace("\n", "  \n"),
    lambda text: text.rstrip(),
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: text.replace("WEBVTT", "webvtt").replace("<v ", "<V\xa0"),
    lambda text: re.sub(r'("speaker": \d)', r"\1.0", text),
]


@for_each_format
def test_line_endings_and_normalization_change_no_word(tmp_path, writer):
    path = write_meeting(tmp_path, writer, generate_meeting(0))
    for transform in TEXT_VARIANTS:
        other = write_file(
            tmp_path / "other" / f"meeting{path.suffix.upper()}", transform(path.read_text("utf-8"))
        )
        assert read_words(other) == read_words(path)


@pytest.mark.parametrize(
    "name",
    """teams youtube ctm whisper whisper_cpp_full deepgram assemblyai elevenlabs amazon_turns otter
    zoom_captions stm rttm seglst vosk_concatenated paragraph_speakers textgrid_aligned""".split(),
)
def test_fuzzed_file_raises_only_streamer_error(tmp_path, name):
    path = write_meeting(tmp_path, getattr(writers, f"format_{name}"), generate_meeting(1, turns=2))
    fuzz_reader(read_words, path, path.read_text("utf-8"))


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_subtitle_memory_is_constant(tmp_path):
    def measure_replay(turn_count):
        path = write_meeting(tmp_path, writers.format_teams, generate_meeting(0, turn_count))
        return measure_peak_bytes(lambda: deque(Transcript([path]).read_updates(), 0))

    assert measure_replay(1000) < measure_replay(200) + 300_000


@pytest.mark.parametrize("item", ["{},", "[],", "0,", "{}"])
def test_json_value_limit_applies_before_parsing(tmp_path, monkeypatch, item):
    monkeypatch.setattr(json_document, "MAX_JSON_LENGTH", 1_000_000)
    monkeypatch.setattr(json_document, "MAX_JSON_VALUES", 1000)
    path = write_file(tmp_path / "a.json", "[" * ("," in item) + item * 300_000)

    def read_transcript():
        with pytest.raises(StreamerError, match="over 1000 JSON values"):
            Transcript([path])

    assert measure_peak_bytes(read_transcript) < 4_000_000


def test_json_over_length_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_document, "MAX_JSON_LENGTH", 100)
    with pytest.raises(StreamerError, match="over 100 characters of JSON"):
        read_words(write_file(tmp_path / "a.json", '{"segments": []}' + " " * 100))


def test_deeply_nested_json_is_refused(tmp_path):
    with pytest.raises(StreamerError, match="nested too deeply"):
        read_words(write_file(tmp_path / "a.json", "[" * 1_000_000))


def test_json_accepts_nan_null_and_lone_surrogates(tmp_path):
    words = [
        {"word": word, "start": n, "end": n + 0.5, "score": float("nan")}
        for n, word in enumerate(['"a,', "b\\", "NaN", "\U0001f600", "c\ud800"])
    ]
    path = write_file(tmp_path / "a.json", json.dumps({"words": [None, *words], "segments": None}))
    assert read_texts(path) == {"a": '"a, b\\ NaN \U0001f600 c?'}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"monologues": [], "id": 1}, "fields monologues, id"),
        ({"text": "Hello."}, "timestamps"),
        ({"words": "Hello there."}, "no known format"),
        ({"words": [{"text": "hi", "start": 1}], "turns": [{"speaker": 1}] * 2}, "`turns` have no"),
        ([{"start": 0, "text": "hi"}], "no known format"),
        ({"segments": [{"from": 0, "to": 1, "text": "hi"}]}, "no times"),
        ({"words": [{"text": "hi", "start": 1000, "end": 1250}]}, "milliseconds"),
        ({"segments": [{"text": "hi there", "start": 1000, "end": 1900}]}, "milliseconds"),
    ],
)
def test_unknown_json_schema_error_names_cause(tmp_path, document, message):
    with pytest.raises(StreamerError, match=message):
        read_words(write_file(tmp_path / "a.json", json.dumps(document)))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ({"up": 1, "50": 1.3, "%": 1.6, "we": 4, "agree": 4.3, "good": 7}, "Up 50%. We agree. Good."),
        ({"up": 1, "fifty": 1.3, "percent": 1.6, "we": 4, "agree": 4.3, "good": 7}, "Up fifty percent We agree. Good."),
        ({"up": 1, "50": 1.3, "good": 7, "bye": 9}, "Up 50%. We agree. Good. bye"),
        ({"up": 1, "50": 1.3, "we": 1.6, "agree": 1.9, "good": 7}, "Up 50%. We agree. Good."),
        ({"up": 1, "50": 1.3, "we": 4, True: 4.3, "good": 7}, "Up 50%. We True Good."),
    ],
)  # fmt: skip
def test_separate_word_list_is_neither_lost_nor_duplicated(tmp_path, words, expected):
    texts = {1: " Up 50%.", 4: " We agree.", 7: " Good."}
    document = {
        "segments": [
            {"text": text, "start": start, "end": start + 1} for start, text in texts.items()
        ],
        "words": [
            {"word": word, "start": start, "end": start + 0.2} for word, start in words.items()
        ],
    }
    assert read_texts(write_file(tmp_path / "a.json", json.dumps(document))) == {"a": expected}


@pytest.mark.parametrize("writer", [w for w in FORMATS if FORMATS[w][0] != ".TextGrid"])
def test_utf16_error_names_cause(tmp_path, writer):
    path = write_meeting(tmp_path, writer, generate_meeting(0, turns=2))
    path.write_bytes(path.read_text("utf-8").encode("utf-16"))
    with pytest.raises(StreamerError, match="not UTF-8"):
        read_words(path)


@for_each_format
def test_overlong_word_is_refused(tmp_path, writer):
    path = write_meeting(
        tmp_path, writer, [("Ana Silva", [Word("so", 1, 2), Word("o" * 10_001, 2, 3)])]
    )
    with pytest.raises(StreamerError, match="word of over 10000 characters"):
        read_words(path)


@pytest.mark.parametrize(
    ("field", "item", "count", "message"),
    [
        ("text", "so ", 400_000, "segment of over 1048576 characters"),
        ("text", "so ", 3_000_000, "JSON value of over"),
        ("text", "o", 9_000_000, "JSON value of over"),
        ("tokens", [1], 500_001, "segment of over 500000 items"),
    ],
)
def test_overlong_json_segment_is_refused(tmp_path, field, item, count, message):
    document = {"segments": [{"start": 0, "end": 9, "text": "hi", field: item * count}]}
    with pytest.raises(StreamerError, match=message):
        read_words(write_file(tmp_path / "a.json", json.dumps(document)))


@pytest.mark.parametrize("document", [{"transcription": []}, {"segments": []}, [{"text": ""}]])
def test_empty_transcript_is_empty_meeting(tmp_path, document):
    transcript = Transcript([write_file(tmp_path / "a.json", json.dumps(document))])
    assert transcript.warnings == ["The transcript contains no words."]


@pytest.mark.parametrize(
    ("name", "header"), [("a.txt", "Ana  0:01"), ("a.vtt", "00:01.000 --> 00:02.000")]
)
def test_overlong_turn_or_cue_is_refused(tmp_path, name, header):
    path = write_file(tmp_path / name, f"{header}\n" + f"{'understanding ' * 999}\n" * 80)
    with pytest.raises(StreamerError, match="segment of over"):
        read_words(path)


def test_concatenated_whisper_documents_are_refused(tmp_path):
    path = write_file(
        tmp_path / "a.json",
        2 * serialize_meeting(writers.format_whisper, generate_meeting(0, turns=1)),
    )
    with pytest.raises(StreamerError, match="several top-level values"):
        read_words(path)


def test_fractional_seconds_are_not_assemblyai_milliseconds(tmp_path):
    document = {"audio_duration": 2, "words": [{"text": "hi", "start": 1, "end": 1.25}]}
    assert Transcript([write_file(tmp_path / "a.json", json.dumps(document))]).duration_s == 1.25


def test_start_event_marks_estimated_times(tmp_path):
    cues = "WEBVTT\n\n00:01.000 --> 00:02.150\n<v Ana>Is the report ready?\n\n00:08.000 --> 00:09.450\n<v Ben>I will send it tomorrow.\n"
    result = run_streamer("replay", write_file(tmp_path / "a.vtt", cues))
    assert parse_events(result.stdout, "start")[0]["times"] == "estimated"
    acts = [(act["speaker"], act["text"]) for act in parse_events(result.stdout, "act")]
    assert acts == [("Ana", "Is the report ready?"), ("Ben", "I will send it tomorrow.")]
