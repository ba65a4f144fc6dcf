"""Subword joining, time repair and removal of non-speech annotations."""

import json
import random
from itertools import pairwise

import pytest

from streamer.core.types import Word
from streamer.transcripts.timestamps import validate_pushed_words
from streamer.transcripts.transcript import Transcript
from tests.transcripts.helpers import (
    join_words,
    read_texts,
    read_words,
    write_file,
)

SENTENCE = "We still need the figures."


def create_segment(words, start=4, **fields):
    texts = words.split("|") if "|" in words else words.split()
    timed = [
        {"word": word, "start": round(start + 0.3 * n, 2), "end": round(start + 0.3 * n + 0.25, 2)}
        for n, word in enumerate(texts)
    ]
    return {
        "start": start,
        "end": timed[-1]["end"],
        "text": words.replace("|", ""),
        "words": timed,
        **fields,
    }


@pytest.fixture
def write_segments(tmp_path):
    return lambda *segments: write_file(tmp_path / "a.json", json.dumps({"segments": segments}))


@pytest.mark.parametrize("has_text", [True, False])
def test_subwords_are_joined(write_segments, has_text):
    segment = create_segment(
        " The| follow|-up| costs| $1|,500.", **({} if has_text else {"text": None})
    )
    words = read_words(write_segments(segment))["a"]
    assert join_words(words) == "The follow-up costs $1,500."
    assert words[1] == Word("follow-up", 4.3, 4.85)


def test_unspaced_script_words_are_not_joined(write_segments):
    assert read_texts(write_segments(create_segment("\u4f60\u597d|\u4e16\u754c"))) == {
        "a": "\u4f60\u597d \u4e16\u754c"
    }


@pytest.mark.parametrize("words", [None, [], [{"word": word} for word in SENTENCE.split()]])
def test_unaligned_segment_is_interpolated(write_segments, words):
    path = write_segments(
        create_segment("Ready?", 1),
        {**create_segment(SENTENCE), "words": words},
        create_segment("Yes.", 8),
    )
    interpolated = read_words(path)["a"][1:-1]
    assert (join_words(interpolated), interpolated[0].start, interpolated[-1].end) == (
        SENTENCE,
        4,
        5.45,
    )
    assert all(a.start < a.end == b.start for a, b in pairwise(interpolated))
    assert Transcript([path]).times == "estimated"


@pytest.mark.parametrize("is_listed", [True, False])
def test_untimed_numerals_fill_gaps(write_segments, is_listed):
    segment = create_segment("Room 42 costs 12 50")
    segment["words"] = [
        w if w["word"].isalpha() else {"word": w["word"]}
        for w in segment["words"]
        if is_listed or w["word"].isalpha()
    ]
    words = read_words(write_segments(segment))["a"]
    assert words[1] == Word("42", 4.25, 4.6)
    assert words[3:] == [Word("12", 4.85, 5.15), Word("50", 5.15, 5.45)]


@pytest.mark.parametrize("key", ["start", "end"])
@pytest.mark.parametrize("value", [0, 4.2, 4.55, 400, -5, 1e30, None, "soon", float("nan")])
def test_invalid_time_changes_no_other_word(write_segments, key, value):
    expected = read_words(
        write_segments(create_segment(SENTENCE), create_segment("Is it late?", 8))
    )["a"]
    for index in range(1, 5):
        invalid = create_segment(SENTENCE)
        invalid["words"][index][key] = value
        words = read_words(write_segments(invalid, create_segment("Is it late?", 8)))["a"]
        assert join_words(words) == join_words(expected)
        assert words[-1].end < 10
        if value not in (4.2, 4.55):  # With these, an adjacent word could be the outlier.
            assert words[:index] + words[index + 1 :] == expected[:index] + expected[index + 1 :]


def test_random_times_preserve_words_and_order(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        words = [
            {"word": f"w{n}", "start": n / 2, "end": n / 2 + 0.4, "speaker": "a"} for n in range(12)
        ]
        for word in rng.sample(words, 4):
            word[rng.choice(["start", "end"])] = rng.choice([None, rng.uniform(0, 9)])
        path = write_file(tmp_path / "a.json", json.dumps({"words": words}))
        actual = read_words(path)["a"]
        assert [word.word for word in actual] == [word["word"] for word in words]
        assert all(word.start <= word.end for word in actual)


def test_long_word_is_split(write_segments):
    assert read_texts(write_segments(create_segment("so " + "o" * 250))) == {
        "a": f"so {'o' * 200} {'o' * 50}"
    }


def test_segment_without_speaker_is_unknown(write_segments):
    labeled = create_segment("It costs 12", 1)
    labeled["words"][0]["speaker"] = "ana"
    assert read_texts(write_segments(labeled, create_segment(SENTENCE))) == {
        "ana": "It costs 12",
        "unknown": SENTENCE,
    }


@pytest.mark.parametrize(
    ("source_text", "expected"),
    [
        ("(upbeat music) [door slams] \u266a Hello.", "Hello."),
        ("So [a very long noise of some chairs being moved about] yes.", "So yes."),
        ("Right. (a phone vibrates on the table) So (clears throat) no.", "Right. So no."),
        ("*door slams* \u266a soft music \u266a <inaudible> [BLANK_AUDIO] Fine[laughs].", "Fine."),
        ("The budget (about ten thousand) is *really* fine. (I think so.)", None),
        ("So (funky music) we [printer whirs] go (Ben clears his throat) on.", "So we go on."),
        ("Send the file (audio) to them (no rush).", None),
        ("Take a[0] and [the rest", None),
        ("The date is set. (Monday at nine.) (Maybe later)", None),
        ("Ask legal (ring Ben today) and then (close the door) go.", None),
        ("Fill in [order number] and {region} and [TBD] too.", None),
        ("Add a column (foreign key) for less effort (fewer clicks).", None),
        ("Done. [Monday at nine] Ask them (the music team) first.", None),
        (
            "So [inaudible 00:12:03] we (both laughing) go [vocalized-noise] [ __ ] on.",
            "So we go on.",
        ),
        ("(speaking in foreign language) Yes (phone ringing) [NOISE] {vocalsound} go.", "Yes go."),
        (
            "(sighs heavily) Well [tires screeching] no (dog barks) [Crosstalk] then.",
            "Well no then.",
        ),
    ],
)
def test_non_speech_is_removed_and_parentheticals_are_preserved(
    write_segments, source_text, expected
):
    timed = create_segment(source_text)
    assert (
        read_texts(write_segments(timed))
        == read_texts(write_segments({**timed, "words": []}))
        == {"a": expected or source_text}
    )
    assert join_words(validate_pushed_words("a", [Word(**word) for word in timed["words"]])) == (
        expected or source_text
    )
