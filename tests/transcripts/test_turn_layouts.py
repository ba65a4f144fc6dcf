"""The exports of Teams, Zoom and Otter, and text files that are not transcripts."""

import os
import threading
import zipfile

import docx
import pytest

from streamer.core.errors import StreamerError
from streamer.sources.discovery import open_replay
from streamer.transcripts.transcript import Transcript, is_transcript
from tests.transcripts import writers
from tests.transcripts.helpers import (
    read_texts,
    read_words,
    write_file,
)
from tests.transcripts.writers import generate_meeting, serialize_meeting


def write_docx(path, paragraphs):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    document.save(path)
    return path


def get_starts(path):
    return {speaker: words[0].start for speaker, words in read_words(path).items()}


@pytest.mark.parametrize("has_line_breaks", [True, False])
def test_teams_export_with_time_ranges(tmp_path, has_line_breaks):
    turns = [
        "0:0:2.90 --> 0:0:3.480\nOkoro, Ben\nShall we begin?",
        "0:0:3.500 --> 0:0:3.900\nOkoro, Ben\n",
        "0:0:4.0 --> 0:0:4.500\n\nYes.",
        "1:2:5.0 --> 1:2:6.5\nAna Silva (Guest)\nWe are done.",
    ]
    path = write_docx(
        tmp_path / "a.docx", turns if has_line_breaks else "\n".join(turns).split("\n")
    )
    assert read_texts(path) == {
        "Okoro, Ben": "Shall we begin?",
        "unknown": "Yes.",
        "Ana Silva (Guest)": "We are done.",
    }
    assert get_starts(path) == {"Okoro, Ben": 2.09, "unknown": 4, "Ana Silva (Guest)": 3725}


def test_teams_export_with_title_lines_and_start_times(tmp_path):
    paragraphs = [
        "Budget-20260509_140500-Meeting Recording",
        "9 May 2026, 14:05",
        "1h 2m 9s",
        "\nAna Silva started transcription",
        "\nAna Silva   0:03\nWe meet again at 10:30\n11:15\nBen left the meeting",
        "\nOkoro, Ben\xa0\xa0 1:02:05\nFine.",
        "\nAna Silva stopped transcription",
    ]
    path = write_docx(tmp_path / "a.docx", paragraphs)
    assert read_texts(path) == {
        "Ana Silva": "We meet again at 10:30 11:15 Ben left the meeting",
        "Okoro, Ben": "Fine.",
    }
    assert get_starts(path) == {"Ana Silva": 3, "Okoro, Ben": 3725}
    assert read_words(path)["Ana Silva"][-1].end < 15
    assert "1h 2m 9s" in Transcript([path]).warnings[0]


def test_tracked_insertion_is_read(tmp_path):
    document = docx.Document()
    paragraph = document.add_paragraph("Ana   0:03\nWe do")
    run = paragraph.add_run(" not").element
    insertion = docx.oxml.OxmlElement("w:ins")
    run.addprevious(insertion)
    insertion.append(run)
    paragraph.add_run(" agree.")
    document.save(tmp_path / "a.docx")
    assert read_texts(tmp_path / "a.docx") == {"Ana": "We do not agree."}


def test_truncated_or_oversized_docx_is_refused(tmp_path):
    path = write_docx(tmp_path / "a.docx", ["Ana   0:03\nHello."])
    with pytest.raises(StreamerError, match="not a readable Word document"):
        read_words(write_file(tmp_path / "b.docx", path.read_bytes()[:2000]))
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/padding.xml", bytes(64 << 20))
    with pytest.raises(StreamerError, match="expands to over 64 MB"):
        read_words(path)


@pytest.mark.parametrize(
    ("first", "second"),
    [("09:10:58", "09:11:03"), ("23:59:58", "00:00:03"), ("12:59:58 PM", "1:00:03 PM")],
)
def test_zoom_times_count_from_the_first_caption(tmp_path, first, second):
    path = write_file(tmp_path / "a.txt", f"[Ana [HR]] {first}\nReady?\n\n[ben] {second}\nYes.\n")
    assert get_starts(path) == {"Ana [HR]": 0, "ben": 5}
    write_file(path, f"{first} Ana: Ready?\n{second} ben: Yes.\n")
    assert get_starts(path) == {"Ana": 0, "ben": 5}
    write_file(path, f"{first} Ready?\n{second} Yes.\n")
    assert [(w.word, w.start) for w in read_words(path)["a"]] == [("Ready?", 0), ("Yes.", 5)]


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_zoom_captions_preserve_order_when_time_decreases(tmp_path, separator):
    captions = {"19:00:00": "one", "19:00:09": "two", "19:00:08": "three", "19:00:12": "four"}
    path = write_file(
        tmp_path / "a.txt", "".join(f"{t}{separator}{w}\n" for t, w in captions.items())
    )
    assert read_texts(path) == {"a": "one two three four"}
    assert read_words(path)["a"][-1].start == 12


@pytest.mark.parametrize("unnamed_count", [0, 20])
def test_zoom_captions_with_and_without_names_in_one_file(tmp_path, unnamed_count):
    content = "10:00:00 so\n" * unnamed_count + "[Ana] 10:00:09\nReady?\n\n10:00:12 Yes.\n"
    expected = {"Ana": "Ready?", "unknown": "so " * unnamed_count + "Yes."}
    assert read_texts(write_file(tmp_path / "a.txt", content)) == expected


def test_captions_with_one_timestamp_are_consecutive(tmp_path):
    path = write_file(
        tmp_path / "a.txt", 3 * "[Ana] 10:00:00\nWe should ship the first version today.\n"
    )
    assert min(word.end - word.start for word in read_words(path)["Ana"]) > 0.09


@pytest.mark.parametrize("separator", ["  ", " "])
def test_otter_with_its_title_footer_and_unidentified_speakers(tmp_path, separator):
    content = (
        "Planning\nMon, May 4, 2026 9:02AM • 1:40:15\n\nSUMMARY KEYWORDS\nbudget\n\n"
        "SPEAKERS\nSpeaker 1, Ana\n\nSpeaker 1|0:01  \nHello.\n\nUnknown Speaker|0:04  \nHi.\n\n"
        "Ana|59:58  \nCall me at 4:30\n\n1:00:07  \nBye.\n\nTranscribed by https://otter.ai\n"
    )
    path = write_file(tmp_path / "a.txt", content.replace("|", separator))
    assert read_texts(path) == {
        "Speaker 1": "Hello.",
        "unknown": "Hi. Bye.",
        "Ana": "Call me at 4:30",
    }
    assert read_words(path)["unknown"][-1].start == 3607


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notes.txt", "Revised on May 9 2026 by Ana.\nWe met at 10:30\nand left.\n"),
        ("agenda.txt", "Welcome 9:00\nAna opens.\nBudget 9:30\nBen presents.\n"),
        ("chat.txt", "10:15:01 From Ana to Everyone:\n\thello\n10:15:09 From Ben to Ana:\n\thi\n"),
        ("chat.txt", "00:01:02\tAna:\thello\n00:01:09\tBen:\thi\n"),
        ("agenda.txt", "Welcome\t2:00\nAna opens.\nBudget\t2:45\nBen presents.\n"),
        ("README.txt", "Weekly call\nDuration  41:07\nRecorded by Ana.\n"),
        ("untimed.txt", "Ana: Hello.\nBen: Hi.\n"),
        ("pasted.txt", "Ana\n0:03\nHello.\nBen\n0:09\nHi.\n"),
        ("minutes.md", "# Minutes\n"),
        ("table.csv", "start,end,text\n1,2,hello\n"),
        ("README", "Recordings of the café.\n"),
    ],
)
def test_other_text_is_refused_as_unknown_transcript(tmp_path, name, content):
    with pytest.raises(StreamerError, match=r"unknown transcript format; give WebVTT.*TextGrid"):
        open_replay([write_file(tmp_path / name, content)], 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [("list", "#EXTM3U\na.ts\n"), ("a.wav", "Not found"), ("a.ul", b"\xff" * 99), ("a", b"\0\1")],
)
def test_playlists_and_media_are_not_transcripts(tmp_path, name, content):
    assert not is_transcript(write_file(tmp_path / name, content))


@pytest.mark.parametrize("name", "ctm stm rttm srt sbv teams vosk_list textgrid_short".split())
def test_content_selects_reader_for_ambiguous_suffix(tmp_path, name):
    writer = getattr(writers, f"format_{name}")
    content = serialize_meeting(writer, generate_meeting(0))
    expected = read_words(write_file(tmp_path / f"a{writers.FORMATS[writer][0]}", content))
    assert read_words(write_file(tmp_path / "a.txt", content)) == expected


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_read_once(tmp_path):
    os.mkfifo(path := tmp_path / "a.txt")
    threading.Thread(target=path.write_text, args=("m ana 1 0.2 hello\n",), daemon=True).start()
    assert read_texts(path) == {"ana": "hello"}


def test_non_transcripts_in_directory_are_skipped(tmp_path):
    write_file(tmp_path / "a.stm", "m 1 ana 1 2 hello there\n")
    write_file(tmp_path / "README.txt", "Transcripts.\n")
    write_file(tmp_path / "turns.rttm", "SPEAKER m 1 1 1 <NA> <NA> ana <NA> <NA>\n")
    write_docx(tmp_path / "notes.docx", ["Budget approved."])
    assert open_replay([tmp_path], 1).speakers == ("ana",)
