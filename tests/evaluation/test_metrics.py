"""Act error metrics, word alignment and word error counts."""

import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.core.types import Word
from streamer.corpora.alignment import align_words, count_word_errors
from streamer.corpora.base import LabeledAct, LabeledMeeting
from streamer.evaluation.metrics import MISSED, score_words
from streamer.evaluation.results import compute_bootstrap_interval, compute_calibration_error
from streamer.evaluation.runner import score_acts
from streamer.evaluation.trials import create_recognized_trial
from streamer.transcripts.word_clock import generate_speaker_updates


def score_notation(reference, system):
    def parse_acts(line):
        acts = [act.split(".") for act in line.split("|")]
        return [n for n, act in enumerate(acts) for _ in act], [act[0] for act in acts]

    return score_words(*parse_acts(reference), *parse_acts(system))[0]


PAPER_EXAMPLE = ("S|Q.Q.Q.Q|S.S.S|B|S.S", "S|Q|S|Q.Q|D.D.D|S.S|S")


@pytest.mark.parametrize(
    ("metric", "percent"), [("nist_su", 80), ("dser", 60), ("strict", 91), ("der", 80)]
)
def test_metrics_match_figures_2_and_3_of_a_star_paper(metric, percent):
    assert round(score_notation(*PAPER_EXAMPLE).compute_rate(metric)) == percent


def test_remaining_metrics_on_paper_example():
    errors = score_notation(*PAPER_EXAMPLE)
    assert errors.compute_rate("lenient") == pytest.approx(100 * 5 / 11)
    assert errors.compute_rate("boundary") == pytest.approx(100 * 4 / 11)
    assert errors.compute_rate("strict_segmentation") == pytest.approx(100 * 7 / 11)
    assert errors.compute_rate("nist_su_recognition") == pytest.approx(100)
    assert errors.confusion["S", "D"] == errors.confusion["B", "S"] == 1


def make_words(text, start=0.0):
    return [
        Word(word, start + 0.3 * n, start + 0.3 * (n + 1)) for n, word in enumerate(text.split())
    ]


@given(*[st.lists(st.sampled_from(["cat", "dog", "owl"]), min_size=1, max_size=9)] * 2)
def test_edit_count_is_minimal_without_time_constraint(reference, hypothesis):
    expected = jiwer.process_words(" ".join(reference), " ".join(hypothesis))
    edits, _ = count_word_errors(
        *([Word(w, 0, 0.1) for w in side] for side in (reference, hypothesis))
    )
    assert edits == expected.substitutions + expected.deletions + expected.insertions


def test_align_words_does_not_pair_distant_words():
    assert align_words(make_words("yes"), make_words("yes", start=5)) == [None]


def test_recognized_words_are_scored_against_aligned_acts():
    acts = (
        LabeledAct("a", "S", tuple(make_words("we ship today"))),
        LabeledAct("a", "B", tuple(make_words("mm-hmm", 4))),
        LabeledAct("a", "Q", tuple(make_words("any news", 8))),
    )
    hypothesis = make_words("we sheep to day") + make_words("any news", 8) + make_words("the", 20)
    trial = create_recognized_trial(
        LabeledMeeting("m", acts), list(generate_speaker_updates({"a": hypothesis})), "transcript"
    )
    errors, is_correct = score_acts(trial, [("a", "S", 4), ("a", "Q", 2), ("a", "S", 1)])
    assert is_correct == [True, True, False]
    assert errors.confusion["B", MISSED] == 1
    assert errors.compute_rate("der") == pytest.approx(100 / 3)
    assert errors.compute_rate("nist_su") == pytest.approx(
        200 / 3
    )  # One deleted act and one inserted word.


def test_bootstrap_resamples_meetings():
    correct, incorrect = score_notation("S|Q", "S|Q"), score_notation("S|Q", "Q|S")
    assert compute_bootstrap_interval([correct] * 5, "der") == (0, 0)
    low, high = compute_bootstrap_interval([correct, incorrect] * 10, "der")
    assert 20 <= low < 50 < high <= 80


def test_calibration_error():
    assert compute_calibration_error([0.75] * 4, [True, True, True, False]) == 0
    assert compute_calibration_error([0.9, 0.1], [False, True]) == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("reference_text", "hypothesis_text"),
    [
        ("twenty five euros", "€25."),
        ("twenty-five percent", "25%,"),
        ("the um second T_V_ is three D_", "The 2nd TV is 3D"),
        ("one thousand five hundred", "1,500"),
        ("all right it's gonna b- be okay mm-hmm", "Alright, it's going to be O.K."),
    ],
)
def test_normalization_ignores_written_form(reference_text, hypothesis_text):
    reference = [Word(word, 0, 1) for word in reference_text.split()]
    assert (
        count_word_errors(reference, [Word(word, 0, 1) for word in hypothesis_text.split()])[0] == 0
    )
    assert (
        count_word_errors(reference, [Word(word, 0, 1) for word in f"{hypothesis_text} 7".split()])[
            0
        ]
        == 1
    )


def test_der_is_sum_of_deleted_missegmented_and_mislabeled_acts():
    texts = ["yeah", "we ship", "do we", "no"]
    acts = [LabeledAct("ana", "s", tuple(make_words(text, 9 * n))) for n, text in enumerate(texts)]
    hypothesis = [*(word for act in acts[1:] for word in act.words), Word("the", 50, 51)]
    meeting = LabeledMeeting("m", tuple(acts))
    trial = create_recognized_trial(
        meeting, list(generate_speaker_updates({"ana": hypothesis})), "audio"
    )
    predicted = [("s", 1), ("s", 1), ("q", 2), ("s", 1), ("s", 1)]
    errors, _ = score_acts(trial, [("ana", *act) for act in predicted])
    assert [errors.compute_rate(m) for m in ("unheard", "miscut", "mislabelled", "der")] == [
        25,
        25,
        25,
        75,
    ]
    assert errors.counts["inserted_acts"] == 1
