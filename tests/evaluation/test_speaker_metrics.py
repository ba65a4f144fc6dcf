"""The word diarization error rate, and the selection of enrollment audio."""

import json
from collections import Counter

import pytest

from streamer.core.types import Word
from streamer.corpora.base import LabeledAct, LabeledMeeting
from streamer.evaluation.metrics import match_speakers, score_speakers, select_enrollment_spans
from tests.fixtures import run_streamer


def make_words(text, start):
    return tuple(Word(token, start + n, start + n + 1) for n, token in enumerate(text.split()))


MEETING = LabeledMeeting(
    "m",
    (
        LabeledAct("A", "inform", make_words("we could make it blue", 0)),
        LabeledAct("B", "backchannel", make_words("yeah", 3)),
        LabeledAct("B", "inform", make_words("or red", 6)),
    ),
)


def test_match_speakers_is_optimal_where_greedy_is_not():
    word_counts = Counter({("1", "A"): 5, ("1", "B"): 4, ("2", "A"): 4, ("3", "B"): 1})
    assert match_speakers(word_counts) == {"1": "B", "2": "A"}


def test_score_speakers_counts_errors_with_and_without_overlap():
    hypothesis = {
        "1": make_words("we could make yeah blue", 0),
        "2": make_words("or", 6),
        "3": make_words("red hm", 7),
    }
    speaker_map, counts = score_speakers(MEETING, hypothesis)
    assert speaker_map == {"1": "A", "2": "B"}
    assert (counts["misattributed_nonoverlap_words"], counts["nonoverlap_words"]) == (1, 6)
    assert (counts["misattributed_words"], counts["attributed_words"]) == (2, 7)
    assert score_speakers(MEETING, hypothesis, excluded_spans=[(0, 2)])[1]["nonoverlap_words"] == 4


def test_enrollment_spans_exclude_overlap_and_short_speakers():
    assert select_enrollment_spans(MEETING, 3.5) == {"A": [(0, 3), (4, 4.5)]}


@pytest.mark.real_data
def test_evaluate_scores_diarization_on_real_excerpt(corpora, test_data, vosk, voices, tmp_path):
    room, output_path = f"room={test_data}/audio/manifest.tsv", tmp_path / "results.json"
    result = run_streamer(
        *("evaluate", corpora / "ami", "--split", "dev", "--meetings", "ES2003a", "--words", room),
        *("--recogniser", "vosk", "--voices", "off", "auto", "--hindsight", "off"),
        *("--enrol-seconds", 0, 5, "--commit", "balanced", "--json", output_path),
    )
    off, live, enrolled, _ = json.loads(output_path.read_text())["rows"]
    assert off["errors"]["wrong_person"] > 20 and "wrong person" in result.stdout
    assert live["errors"]["wrong_person"] < 10
    assert live["word_error_rate"] == off["word_error_rate"]
    assert enrolled["words_on_one_microphone"] < live["words_on_one_microphone"]
