"""Export formats, including the escaping of hostile names and words."""

import csv
import io
import re

import pympi
import pytest
import webvtt

from streamer.core.events import End, encode_json
from streamer.exports import EXPORT_FORMATS
from streamer.session_log.reader import SpeakerNameRecord
from tests.exports.meetings import write_log
from tests.fixtures import run_streamer
from tests.utils.test_formatting import ACTS, EVENTS, MARKUP_TEXTS


@pytest.fixture
def export(tmp_path):
    (tmp_path / "log.jsonl").write_bytes(b"".join(encode_json(event) + b"\n" for event in EVENTS))

    def run(kind):
        text = run_streamer("export", tmp_path / "log.jsonl", "--to", kind).stdout
        assert "\x1b" not in text
        return text

    return run


@pytest.mark.parametrize("kind", EXPORT_FORMATS)
def test_log_without_end_is_exported_as_unfinished(tmp_path, kind):
    end, log = End(meeting="m", at=50, last_seq=10), tmp_path / "log.jsonl"
    for ending, is_unfinished in [([], True), ([end], False), ([end, EVENTS[0]], True)]:
        log.write_bytes(b"".join(encode_json(event) + b"\n" for event in [*EVENTS, *ending]))
        result = run_streamer("export", log, "--to", kind)
        assert ("unfinished" in result.stdout) == ("unfinished" in result.stderr) == is_unfinished


def test_csv_has_byte_order_mark(export):
    assert export("csv").startswith('\ufeff"seq",')


def test_csv_escapes_formulas(export):
    rows = list(csv.DictReader(io.StringIO(export("csv"))))
    assert len(rows) == len(ACTS)
    assert [row["text"] for row in rows if "1+1" in row["speaker"]] == ["'=1+1"]
    assert not [cell for row in rows for cell in row.values() if cell.startswith("=")]


def test_webvtt_parses(export):
    cues = webvtt.from_string(export("vtt")).captions
    assert len(cues) == len(ACTS)
    assert (cues[1].voice, cues[1].start, cues[1].end) == ("ben", "00:00:02.000", "00:00:03.500")
    assert any(cue.raw_text.endswith(">&lt;script&gt;alert(1)&lt;/script&gt;.") for cue in cues)


def test_eaf_parses(export, tmp_path):
    (tmp_path / "m.eaf").write_text(export("eaf"), "utf-8")
    document = pympi.Eaf(str(tmp_path / "m.eaf"))
    assert document.get_annotation_data_for_tier("act@ben")[0] == (
        2000,
        3500,
        "suggest",
        "We could ship on friday.",
    )
    assert (
        document.get_annotation_data_for_tier(f"words@{MARKUP_TEXTS[1]}")[0][2]
        == f"{MARKUP_TEXTS[1]}."
    )


def test_csv_has_stable_columns_and_raw_text(export):
    first = next(csv.DictReader(io.StringIO(export("csv")[1:])))
    assert " ".join(first).startswith("seq start end speaker label confidence text sentence")
    assert (first["text"], first["sentence"]) == ("did i miss anything", "Did I miss anything?")


def export_speaker_names(directory, *names, status=0):
    named = [SpeakerNameRecord("Zoë", "a=b"), SpeakerNameRecord("ana", "Ana")]
    log = write_log(directory / "log.jsonl", others=named)
    result = run_streamer(
        "export", log, "--to", "vtt", *(f"--name={n}" for n in names), status=status
    )
    return result.stderr if status else list(dict.fromkeys(re.findall("<v (.*?)>", result.stdout)))


def test_speakers_are_renamed_and_merged(tmp_path):
    assert export_speaker_names(tmp_path) == ["Ana", "a=b"]
    assert export_speaker_names(tmp_path, "ana=a=b", "a=b=Ana") == ["a=b", "Ana"]
    assert export_speaker_names(tmp_path, "Zoë=Ana") == ["Ana"]
    assert "choose from Ana, a=b" in export_speaker_names(tmp_path, "ben=Ben", status=1)
