"""Exports that are edited and read back."""

import csv
import io
import re

import pympi
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.cli.main import run_command
from streamer.core.errors import StreamerError
from streamer.core.events import Gap
from streamer.corpora.custom import open_corpus
from streamer.exports import EXPORT_FORMATS
from streamer.exports import csv as csv_export
from streamer.exports import eaf as eaf_export
from streamer.exports.corrections.reader import read_corrected_export
from streamer.exports.document import build_document
from streamer.session_log.reader import SessionLogReader
from tests.exports.meetings import ACTS, create_act, write_log
from tests.fixtures import run_streamer
from tests.utils.test_formatting import EVENTS

GAP = Gap(meeting="standup", speaker=None, start=5.2, end=5.8, reason="paused")
WORDS = ACTS[1].words


def make_document(directory, acts=ACTS):
    log = SessionLogReader(write_log(directory / "standup.jsonl", acts, [GAP]))
    return build_document(log.start, log.read_events())


def write_export(directory, kind, document=None):
    render = {"csv": csv_export.render_csv, "eaf": eaf_export.render_eaf}[kind]
    (path := directory / f"m.{kind}").write_bytes(
        render(document or make_document(directory)).encode()
    )
    return path


def read_exported_rows(directory):
    return list(csv.DictReader(io.StringIO(write_export(directory, "csv").read_text("utf-8-sig"))))


def save_and_read(directory, rows, **dialect):
    with (directory / "m.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return read_corrected_export(directory / "m.csv").document.acts


def save_eaf_and_read(document, directory):
    document.to_file(str(directory / "edited.eaf"))
    return read_corrected_export(directory / "edited.eaf").document.acts


def annotate(document, speaker, start, end, text, label):
    document.add_annotation(f"words@{speaker}", start, end, text)
    document.add_ref_annotation(f"act@{speaker}", f"words@{speaker}", (start + end) // 2, label)


def remove(document, speaker, ms):
    document.remove_ref_annotation(f"act@{speaker}", ms)
    document.remove_annotation(f"words@{speaker}", ms)


@pytest.mark.parametrize("kind", ["csv", "eaf"])
def test_unedited_export_round_trips(tmp_path, kind):
    overlapping = make_document(tmp_path).rename_speakers({"Zoë": "ana"})
    for document in (make_document(tmp_path), overlapping, build_document(EVENTS[0], EVENTS)):
        document = document.rename_speakers({})
        assert read_corrected_export(write_export(tmp_path, kind, document)) == (document, (), [])


def test_label_speaker_and_word_edits_apply(tmp_path):
    rows = read_exported_rows(tmp_path)
    rows[0] |= {"label": "Statement", "speaker": "cleo"}
    rows[1]["text"] = "the TV doesn't work we should ship on Friday"
    rows[4]["sentence"] = "Who tells the kitchen staff?"
    acts = save_and_read(tmp_path, rows)
    assert (acts[0].speaker, acts[0].label, acts[0].confidence) == ("cleo", "statement", 1)
    assert acts[1].text == "the T_V_ doesn't work we should ship on Friday"
    assert acts[4].text == "who tells the kitchen staff"
    for edited, before in zip(acts, ACTS, strict=True):
        assert [(w.start, w.end) for w in edited.words] == [(w.start, w.end) for w in before.words]


@pytest.mark.parametrize("how", ["copied", "inserted", "timed", "another speaker"])
def test_split_row_preserves_word_times(tmp_path, how):
    rows = read_exported_rows(tmp_path)
    rest = {"speaker": "Zoë", "label": "statement", "text": "we could ship on friday"}
    rest |= {"speaker": "ana"} if how == "another speaker" else {}
    rest |= {"start": WORDS[4].start, "end": WORDS[-1].end} if how == "timed" else {}
    rows.insert(2, rows[1] | rest if how == "copied" else rest)
    rows[1]["text"] = "the TV doesn't work"
    acts = sorted(save_and_read(tmp_path, rows), key=lambda act: act.seq)
    assert [act.seq for act in acts] == list(range(1, 9))
    assert (acts[1].words, acts[2].words) == (WORDS[:4], WORDS[4:])
    assert (acts[1].end, acts[2].start) == (WORDS[3].end, WORDS[4].start)
    assert acts[acts[6].replies_to - 1].text == "who tells the café staff"


def test_word_moves_to_next_row(tmp_path):
    rows = read_exported_rows(tmp_path)
    rows[3]["text"], rows[4]["text"] = "but th- who", "tells the café staff"
    acts = save_and_read(tmp_path, rows)
    assert (acts[3].words, acts[3].end) == ((*ACTS[3].words, ACTS[4].words[0]), 7.8)
    assert (acts[4].words, acts[4].start) == (ACTS[4].words[1:], 7.85)


@pytest.mark.parametrize("has_new_end", [True, False])
def test_rows_merge_delete_and_reorder(tmp_path, has_new_end):
    rows = read_exported_rows(tmp_path)
    second = rows.pop(4)
    rows[3]["text"] += f" {second['text']}"
    rows[3] |= {"end": second["end"]} if has_new_end else {}
    acts = save_and_read(tmp_path, rows[:0:-1])
    assert [(act.seq, act.replies_to) for act in acts] == [(seq, None) for seq in (2, 3, 4, 6, 7)]
    assert acts[2].words[:2] == ACTS[3].words
    assert acts[2].end == ACTS[4].end if has_new_end else acts[2].end > 7.5
    assert "estimated for 5 of 19 words" in read_corrected_export(tmp_path / "m.csv").warnings[0]


def test_regional_number_formats_are_not_edits(tmp_path):
    rows = read_exported_rows(tmp_path)
    for row in rows:
        row |= {name: row[name].replace(".", ",") for name in ("start", "end")}
    rows[0]["start"] = "125"
    rows[5] |= {"text": "7", "sentence": "7"}
    rows[6] |= {"start": "12345", "text": "=1+1"}
    assert save_and_read(tmp_path, [*rows, {}], delimiter=";") == ACTS


def save_edited_cell(directory, original, cell):
    document = make_document(directory, [create_act(1, "ana", "statement", original, 0)])
    (row,) = csv.DictReader(
        io.StringIO(write_export(directory, "csv", document).read_text("utf-8-sig"))
    )
    return save_and_read(directory, [row | {"text": cell}])[0].text


@pytest.mark.parametrize(
    ("original", "cell"),
    [
        *(("June 9", cell) for cell in ("10-Jun", "9-Jul", "6/10/2026", "6/9/1990", "9:00:00")),
        *(("40%", cell) for cell in ("40", "$40", "41%")),
        *(("7", cell) for cell in ("007", "7.0", "7%")),
        ("$30", "30"),
        ("2000", "2,000"),
        ("2,5", "2.5"),
        ("3/4/2026", "4/3/2026"),
        ("10:30", "10:45:00"),
        ("10:30", "10:30:00 PM"),
        ("room 12", "12-Mar"),
    ],
)
def test_edit_resembling_conversion_is_preserved(tmp_path, original, cell):
    assert save_edited_cell(tmp_path, original, cell) == cell


@pytest.mark.parametrize(
    ("original", "cell"),
    [
        *(("june 9", cell) for cell in ("9-Jun", "09-Jun", "6/9/2026", "09.06.26", "2026-06-09")),
        ("June 2031", "Jun-31"),
        ("June 9, 2031", "9-Jun-31"),
        ("3-4", "4-Mar"),
        ("2031-03-04", "3/4/2031"),
        ("40%", "40.00%"),
        ("$1200", "$1,200.00"),
        ("2.50", "2.5"),
        ("2,000", "2000"),
        ("15.", "15"),
        ("447700900123", "4.47701E+11"),
        ("3 pm", "3:00 PM"),
        ("9:30", "09:30:00 AM"),
        ("true", "TRUE"),
    ],
)
def test_automatic_conversion_is_reverted(tmp_path, original, cell):
    assert save_edited_cell(tmp_path, original, cell) == original


def test_csv_without_word_times_is_read(tmp_path):
    rows = [dict(list(row.items())[:8]) for row in read_exported_rows(tmp_path)]
    acts = save_and_read(tmp_path, rows)
    assert [(a.start, a.end, a.label) for a in acts] == [(a.start, a.end, a.label) for a in ACTS]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"label": ""}, "no label"),
        ({"text": ""}, "no text"),
        ({"start": "01. Mai"}, "give seconds"),
        ({"end": "1"}, "correct its times"),
        ({"original": "[1]"}, "damaged"),
        ({"label": "statement question"}, "several labels"),
        ({"text": "we ship on friday", "sentence": "We ship."}, "lost 'friday' from `sentence`"),
        ({"original": "", "start": "", "end": "", "text": "new"}, "no times"),
    ],
)
def test_invalid_row_error_has_location(tmp_path, edit, message):
    rows = read_exported_rows(tmp_path)
    rows[1] |= edit
    with pytest.raises(StreamerError, match=f"row 3, .*{message}"):
        save_and_read(tmp_path, rows)


@given(
    st.lists(st.sampled_from([*ACTS[1].text.split(), "new", "did", "yeah"]), min_size=1),
    st.sampled_from([0, 2, 2.7, 4]),
    st.sampled_from([4, 4.2, ACTS[1].end, 30]),
)
def test_any_edit_gives_ordered_word_times(tmp_path_factory, texts, start, end):
    rows = read_exported_rows(directory := tmp_path_factory.mktemp("edit"))
    rows[1] |= {"text": " ".join(texts), "start": start, "end": end, "speaker": "edited"}
    (edited,) = (act for act in save_and_read(directory, rows) if act.speaker == "edited")
    times = [edited.start, *(t for w in edited.words for t in (w.start, w.end)), edited.end]
    assert [word.word for word in edited.words] == texts
    assert times == sorted(times)


def test_elan_edits_preserve_word_times(tmp_path):
    document = pympi.Eaf(str(write_export(tmp_path, "eaf")))
    for speaker, ms in [("Zoë", 2500), ("ana", 6200), ("ana", 8000), ("ana", 500)]:
        remove(document, speaker, ms)
    annotate(document, "Zoë", 125, 1475, "Did I miss anything?", "statement")
    annotate(document, "Zoë", 2000, 3350, "The TV doesn't work.", "statement")
    annotate(document, "Zoë", 3400, 5500, "We could ship on friday?", "question")
    annotate(document, "ana", 6000, 9200, "But th — Who tells the café staff?", "question question")
    first, before, _, after, merged, *_ = save_eaf_and_read(document, tmp_path)
    assert (first.speaker, first.label, first.words) == ("Zoë", "statement", ACTS[0].words)
    assert (before.words, after.words[:-1]) == (WORDS[:4], WORDS[4:-1])
    assert (after.text, after.words[-1].end) == ("we could ship on friday", 5.5)
    assert (merged.label, merged.words) == ("question", ACTS[3].words + ACTS[4].words)


def test_elan_tier_or_participant_renames_speaker(tmp_path):
    document = pympi.Eaf(str(write_export(tmp_path, "eaf")))
    document.tiers["words@ana"][2]["PARTICIPANT"] = "Ana"
    document.tiers["words@Zoë"][2]["TIER_ID"] = "words@Ben"
    assert {act.speaker for act in save_eaf_and_read(document, tmp_path)} == {"Ana", "Ben"}


def test_corrected_file_is_reexported(tmp_path):
    rows = read_exported_rows(tmp_path)
    rows[2] |= {"label": "decision", "text": "ship it"}
    save_and_read(tmp_path, rows)
    result = run_streamer("export", tmp_path / "m.csv", "--to", "vtt")
    assert "3 decision\n00:00:03.000 --> 00:00:03.300\n<v ana>Ship it." in result.stdout
    assert "labels of its own: decision" in result.stderr


@pytest.mark.parametrize("where", ["text", "sentence", "both", "row", "eaf"])
def test_deleted_text_is_absent_from_reexports(tmp_path, where, capsys):
    gap = Gap(meeting="standup", speaker="Zoë", start=1, end=2, reason="device")
    log = SessionLogReader(write_log(tmp_path / "standup.jsonl", ACTS, [gap]))
    edited = write_export(
        tmp_path, "eaf" if where == "eaf" else "csv", build_document(log.start, log.read_events())
    )
    if where == "eaf":
        text = edited.read_text("utf-8").replace(" on friday.<", ".<")
        edited.write_text(text.replace('PARTICIPANT="Zoë"', 'PARTICIPANT="P1"'), "utf-8")
    else:
        rows = list(csv.DictReader(io.StringIO(edited.read_text("utf-8-sig"))))
        for column in {"both": ["text", "sentence"], "row": []}.get(where, [where]):
            rows[1][column] = rows[1][column].replace(" on friday", "")
        rows = [row | {"speaker": row["speaker"].replace("Zoë", "P1")} for row in rows]
        save_and_read(tmp_path, [row for row in rows if where != "row" or row["seq"] != "2"])
    for kind in EXPORT_FORMATS:
        again = tmp_path / f"again.{kind}"
        assert run_command(["export", str(edited), "--to", kind, "--output", str(again)]) == 0
        assert set(re.findall(r"friday|\bZo|P1", again.read_text("utf-8"))) == {"P1"}
        assert ("a copy of its words" in capsys.readouterr().err) == (kind in ("csv", "eaf"))
    assert [gap.speaker for gap in read_corrected_export(edited).document.gaps] == ["P1"]


def test_metadata_survives_deleting_first_and_last_rows(tmp_path):
    save_and_read(tmp_path, read_exported_rows(tmp_path)[1:-1])
    document = read_corrected_export(tmp_path / "m.csv").document
    assert (document.start.started, document.gaps) == ("2026-03-02T09:00:00Z", [GAP])


@pytest.mark.parametrize("kind", ["csv", "eaf"])
def test_utf16_is_rejected(tmp_path, kind):
    path = write_export(tmp_path, kind)
    path.write_bytes(path.read_text("utf-8-sig").encode("utf-16"))
    with pytest.raises(StreamerError, match="not UTF-8"):
        read_corrected_export(path)


def test_corrected_files_open_as_corpus(tmp_path):
    for split, kind in [("train", "csv"), ("dev", "eaf")]:
        (directory := tmp_path / "ours" / split).mkdir(parents=True)
        write_export(tmp_path, kind).rename(directory / f"{split}.{kind}")
        (directory / f"~${split}.{kind}").write_text("a lock")
        (meeting,) = open_corpus(tmp_path / "ours").read_meetings(split)
        assert [act.words for act in meeting.acts] == [act.words for act in ACTS]
