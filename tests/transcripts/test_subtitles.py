"""Speakers, timing lines and markup in subtitles."""

from itertools import pairwise

import pytest

import streamer
from streamer.core.errors import StreamerError
from streamer.transcripts.subtitle_cues import read_cues
from streamer.transcripts.subtitles import read_subtitles
from streamer.transcripts.transcript import Transcript
from tests.transcripts.helpers import (
    read_texts,
    read_words,
    write_file,
)
from tests.transcripts.writers import format_timestamp


def format_cues(*texts):
    return "".join(
        f"{n}\n{format_timestamp(2 * n, ',')} --> {format_timestamp(2 * n + 2, ',')}\n{text}\n\n"
        for n, text in enumerate(texts, 1)
    )


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Note: it is late.", "Yes.", "The plan is: ship."], {"a": "Note: it is late. Yes. The plan is: ship."}),
        (["Ana: Note: late.", "Ben (he/him): At 10:30.", "Ana: Yes.", "So the plan is: ship."], {"Ana": "Note: late. Yes.", "Ben (he/him)": "At 10:30.", "unknown": "So the plan is: ship."}),
        ([">> ANA: We", "should", "go.", ">> BEN: No,", "stay."], {"ANA": "We should go.", "BEN": "No, stay."}),
        (["Ana Silva: We", "should", "go.", "Ben Okoro: No,", "stay."], {"Ana Silva": "We should go.", "Ben Okoro": "No, stay."}),
        (["- Ana: Ready?\n- Ben: Yes."], {"Ana": "Ready?", "Ben": "Yes."}),
        (["<v.loud Ana>Ready?</v> <v Ben>Plan: go.</v>", "Who?"], {"Ana": "Ready?", "Ben": "Plan: go.", "unknown": "Who?"}),
        (["(speaker 0) Ready?", "(speaker 1) Yes."], {"speaker 0": "Ready?", "speaker 1": "Yes."}),
        (["Ana: Ready?", "[EXT] Ben Okoro: Yes."], {"Ana": "Ready?", "Ben Okoro": "Yes."}),
        (["- [Ana] Is it", "ready?", "(Ben Okoro)\nYes.", "[Music] [BELL] Go."], {"Ana": "Is it ready?", "Ben Okoro": "Yes. Go."}),
        (["[Thunder] Go.", "[Thunder]", "[Music] Now.", "[Applause] Yes."], {"a": "Go. Now. Yes."}),
        (["Yeah.", "Yeah.", "42", "", "5"], {"a": "Yeah. Yeah. 42 5"}),
        (["one two", "one two\nthree", "three\nthree", "three\nfour"], {"a": "one two three three four"}),
        (["<u>one</u> two", "one two", "one <u>two</u>", "three"], {"a": "one two three"}),
        (["{\\an8}<font color=red>a < b</font> &amp; c\n\nd\n\nNOTE not\nspoken"], {"a": "a < b & c d"}),
        (["[door\nslams] Hello ?", "\u266a\u266a"], {"a": "Hello?"}),
    ],
)  # fmt: skip
def test_speaker_labels_and_repeated_lines(tmp_path, texts, expected):
    assert read_texts(write_file(tmp_path / "a.srt", format_cues(*texts))) == expected


@pytest.mark.parametrize(
    "timing",
    ["NaN --> 00:00:06,000", "00:00:0x,000 --> 00:00:06,000", "00:00:04,000 --> 00:00:01,000"],
)
def test_cue_with_invalid_times_preserves_words(tmp_path, timing):
    text = format_cues("one", "two", "three").replace("00:00:04,000 --> 00:00:06,000", timing)
    assert read_texts(write_file(tmp_path / "a.srt", text)) == {"a": "one two three"}


def test_overlapping_cues_of_one_speaker_do_not_interleave(tmp_path):
    text = "0:0:1.0 --> 0:0:5.0\na b c d\n0:0:2.5 --> 0:0:6.0\ne f g h\n"
    words = read_words(write_file(tmp_path / "a.vtt", text))["a"]
    assert [word.word for word in words] == list("abcdefgh")
    assert words[3].end <= words[4].start == 2.5


def test_text_without_cues_is_refused(tmp_path):
    with pytest.raises(StreamerError, match="no timing line"):
        read_words(write_file(tmp_path / "a.srt", "Minutes\n\nAna: hello\n"))


def get_words_before_pauses(path):
    return [a.word for a, b in pairwise(read_words(path)["a"]) if b.start > a.end]


@pytest.mark.parametrize(
    ("texts", "pauses"),
    [
        (["Fine. So we", "ask Dr. Ng and go."], ["Fine."]),
        (["we sent it but", "the rest is late"], ["it"]),
    ],
)
def test_slack_becomes_pause_only_at_likely_boundary(tmp_path, texts, pauses):
    assert get_words_before_pauses(write_file(tmp_path / "a.srt", format_cues(*texts))) == pauses


def test_long_cue_does_not_give_long_word(tmp_path):
    (word,) = read_words(write_file(tmp_path / "a.srt", "00:00:01,000 --> 00:00:30,000\nYes.\n"))[
        "a"
    ]
    assert word.start == 1 < word.end < 2.5


def get_cue_times(path):
    return [(cue.start, cue.end) for cue in read_cues(path)]


@pytest.mark.parametrize(
    ("timing", "expected"),
    [
        ("2.500 --> 4.000", (2.5, 4)),
        ("2,5 --> 4", (2.5, 4)),
        ("2 --> 4 align:start", (2, 4)),
        ("2.5s --> 4.0s", (2.5, 4)),
        ("59.000 --> 1:02.000", (59, 62)),
        ("99:75.000 --> 100:20.000", (6015, 6020)),
        ("00:00:02:500 --> 00:04:250", (2.5, 4.25)),
        ("00:00:02:15 --> 00:00:04;00", (2.5, 4)),
        ("00.00.02.500 --> 00.00.04.000", (2.5, 4)),
        ("00: 00: 02,500 -> 00: 00: 04,000", (2.5, 4)),
        ("00:00:02,500 \u2014> 00:00:04,000 X1:10 X2:20", (2.5, 4)),
        ("00:00:02.500 --&gt; 00:00:04.000", (2.5, 4)),
        ("00:00:02,500 - 00:00:04,000", (2.5, 4)),
        ("00:02 --> 00:04", (2, 4)),
        ("00:00:02.5 --> 00:00:04.250", (2.5, 4.25)),
        ("0:00:02.50 --> 0:00:04.25", (2.5, 4.25)),
        ("0:0:2.5 --> 0:0:4.25", (2.5, 4.25)),
        ("0:0:2.50 --> 0:0:4.250", (2.05, 4.25)),
        ("0:0:2.0 --> 0:0:4.70", (2, 4.07)),
    ],
)
def test_timestamp_forms(tmp_path, timing, expected):
    path = write_file(tmp_path / "a.vtt", f"WEBVTT\n\n{timing}\nGood morning.\n")
    assert get_cue_times(path) == [expected]
    assert read_texts(path) == {"a": "Good morning."}


def test_unpadded_milliseconds_apply_to_the_whole_file(tmp_path):
    text = "0:0:0.0 --> 0:0:2.340\nOne.\n\n0:12:30.80 --> 0:12:31.60\nTwo.\n"
    assert get_cue_times(write_file(tmp_path / "a.vtt", text)) == [(0, 2.34), (750.08, 751.06)]


@pytest.mark.parametrize(
    ("body", "message"),
    [("one --> two\nHello.\n", "'one --> two'"), ("at 3 s\nHello.\n", "no timing line")],
)
def test_unreadable_cue_is_an_error(tmp_path, body, message):
    with pytest.raises(StreamerError, match=message):
        read_texts(write_file(tmp_path / "a.vtt", f"WEBVTT\n\n{body}"))


def test_unreadable_timestamps_give_warning(tmp_path):
    text = format_cues("one", "two", "three").replace("00:00:04,000", "00:00:0x,000")
    warning = Transcript([write_file(tmp_path / "a.srt", text)]).warnings[0]
    assert "2 of the timestamps" in warning
    assert "'00:00:0x,000'" in warning


def test_text_on_timing_line_is_preserved(tmp_path):
    path = write_file(
        tmp_path / "a.srt", "00:00:01,000 --> 00:00:03,000 Good morning,\neveryone.\n"
    )
    assert read_texts(path) == {"a": "Good morning, everyone."}


@pytest.mark.parametrize(
    "text",
    [
        "Use <3 retries and >10 workers.",
        "If a<b and c>d then stop.",
        "Type <user name> into List<String> here.",
        "10:30 -> 11:00 suits me.",
        "5 --> 10 percent.",
    ],
)
def test_text_that_resembles_syntax_is_preserved(tmp_path, text):
    assert read_texts(write_file(tmp_path / "a.srt", format_cues(text))) == {"a": text}


def test_sbv_rows_have_speakers_and_times(tmp_path):
    text = "0:00:01.500,0:00:03.000\nAna: Is it[br]late?\n\n0:00:04.000,0:00:05.250\nBen: No.\n"
    rows = read_subtitles(write_file(tmp_path / "a.sbv", text))
    assert [(row.speaker, row.text.strip(), row.start, row.end) for row in rows] == [
        ("Ana", "Is it", 1.5, None),
        ("Ana", "late?", None, 3),
        ("Ben", "No.", 4, 5.25),
    ]


TITLED_NAME = "Prof. Ben van der Okoro, Head of Research & Development, Acme Ltd."


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Hello.", "Key Decision: We ship.", "Fine.", "Open Questions: None."], None),
        (["Hello.", "Vendor Contract: sign it.", "Fine.", "Office Move: in May.", "Bye."], None),
        (["Action Items: Call Ben.", "Next Steps: Ship it."], None),
        (["TODO: call Ben.", "Fine.", "Yes.", "NOTE: it is late.", "Bye."], None),
        (["Step 1: Open it.", "Step 2: Close it.", "Done."], None),
        (["Ana: Fine.\nAction Item: Call Ben.", "Ben: Yes.\nOffice Move: in May."], {"Ana": "Fine. Action Item: Call Ben.", "Ben": "Yes. Office Move: in May."}),
        (["Ana Silva: hello"], {"Ana Silva": "hello"}),
        (["Ana Silva: so we", "Ana Silva: Next Step: go."], {"Ana Silva": "so we Next Step: go."}),
        (["Ana: Hi.", f"{TITLED_NAME}: Hello.", "Ana: Go."], {"Ana": "Hi. Go.", TITLED_NAME: "Hello."}),
        (["Ana: Hi.", "Ben Okoro, head of sales: Hello.", "Ana: Go."], {"Ana": "Hi. Go.", "Ben Okoro, head of sales": "Hello."}),
        (["ANA: We", "should", "go.", f"{TITLED_NAME}: No,", "stay", "here.", "CLEO: Yes."], {"ANA": "We should go.", TITLED_NAME: "No, stay here.", "CLEO": "Yes."}),
        (["Ana: Hi.", "So we send all of it to Ben on Monday: fine.", "Ana: Go."], {"Ana": "Hi. Go.", "unknown": "So we send all of it to Ben on Monday: fine."}),
        ([">> Ana: We", "should go.", "&gt;&gt; No,", "stay."], {"Ana": "We should go.", "unknown": "No, stay."}),
        ([">> ANA: Ready? >> BEN: Yes.", "Go."], {"ANA": "Ready?", "BEN": "Yes. Go."}),
        (["ANA: We", "should go.", "BEN: Why?", "- Tell me.\n- Later."], {"ANA": "We should go.", "BEN": "Why? Tell me.", "unknown": "Later."}),
        (["[Ana Bell] Ready?", "[Min Song] Yes."], {"Ana Bell": "Ready?", "Min Song": "Yes."}),
        (["Ana: Hi.", "Thanks Ben, the catch is: cost.", "Ana: So.", "We meet on Monday: Fine.", "Ana: Go."], {"Ana": "Hi. Thanks Ben, the catch is: cost. So. We meet on Monday: Fine. Go."}),
        (["Action Item (Ben): Call.", "Next Step - Legal: Sign."], {"a": "Action Item (Ben): Call. Next Step Legal: Sign."}),
        (["-Ready?\n-Yes.", "-5 degrees."], {"a": "Ready? Yes. -5 degrees."}),
    ],
)  # fmt: skip
def test_names_headings_and_markers(tmp_path, texts, expected):
    assert read_texts(write_file(tmp_path / "a.srt", format_cues(*texts))) == (
        expected or {"a": " ".join(texts)}
    )


def get_act_texts(path, **options):
    with streamer.replay(path, options=streamer.Options(scorer="ngram", **options)) as session:
        return [event.text for event in session if isinstance(event, streamer.Act)]


@pytest.mark.parametrize(
    "texts",
    [
        [">> so we need the\n>> new plan for the", ">> rest of the year"],
        [">>> so we need the &gt;&gt; new plan for the >>", "rest of the year"],
        ["- so we need the\n- new plan for the", ">>[laughs] rest of the year"],
    ],
)
def test_act_ends_at_each_speaker_change_marker(tmp_path, texts):
    path, log = write_file(tmp_path / "a.srt", format_cues(*texts)), tmp_path / "a.jsonl"
    expected = ["so we need the", "new plan for the", "rest of the year"]
    assert get_act_texts(path, log=log) == expected
    assert get_act_texts(log) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.srt", format_cues("\x1b[38;5;71mGood\x1b[0m \x1b[1mmorning.\x1b[m")),
        ("a.json", r'{"segments": [{"start": 1, "end": 2, "text": "\u001b[32mGood\u001b[0m morning."}]}'),
    ],
)  # fmt: skip
def test_ansi_color_codes_are_removed(tmp_path, name, content):
    assert read_texts(write_file(tmp_path / name, content)) == {"a": "Good morning."}
