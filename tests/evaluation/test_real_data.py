"""Checks that need the corpora and real audio; docs/development.md says how to provide them."""

import json
from collections import Counter

import numpy as np
import pytest

from streamer.audio.prosody import HOP_SAMPLES, WINDOW_SAMPLES, track_pitch
from streamer.corpora.custom import open_corpus
from streamer.corpora.excerpts import read_manifest
from tests.fixtures import run_streamer

pytestmark = pytest.mark.real_data


def test_mrda_test_counts_are_within_one_percent_of_table_2(corpora):
    counts = Counter(
        act.label for m in open_corpus(corpora / "mrda").read_meetings("test") for act in m.acts
    )
    published_counts = {
        "backchannel": 1946,
        "disruption": 2220,
        "floor_grabber": 1918,
        "question": 1159,
        "statement": 8889,
    }
    assert counts == pytest.approx(published_counts, rel=0.01)


def test_ami_has_expected_splits_and_restored_pauses(corpora):
    ami = open_corpus(corpora / "ami")
    assert [len(ami.splits[split]) for split in ("dev", "test")] == [22, 20]
    assert ami.get_audio_stems("IS1000a")["D"] == "IS1000a.Headset-3"
    acts = ami.read_meeting("ES2003b").acts
    gaps = [b.start - a.end for act in acts for a, b in zip(act.words, act.words[1:], strict=False)]
    assert np.mean(np.array(gaps) > 0.02) > 0.08


def test_pitch_agrees_with_praat(test_data):
    import parselmouth  # It has no build for Linux on Arm.

    actual, expected = [], []
    for excerpt in read_manifest(test_data / "audio/manifest.tsv"):
        # Single-speaker tracks only, because overlapped speech has no single pitch.
        for track in excerpt.read_samples() if len(excerpt.files) > 1 else ():
            praat = parselmouth.Sound(track.astype(float), 16_000).to_pitch(0.01, 70, 500)
            for first in range(0, len(track) - 8000, 8000):  # About one word.
                pitches = track_pitch(track[first : first + 8000])
                times = (
                    first + WINDOW_SAMPLES / 2 + HOP_SAMPLES * np.arange(len(pitches))
                ) / 16_000
                actual += pitches.tolist()
                expected += [praat.get_value_at_time(time) for time in times]
    ratios = np.array(actual)[np.isfinite(expected)] / np.array(expected)[np.isfinite(expected)]
    errors = np.abs(ratios[np.isfinite(ratios)] - 1)
    print(
        f"voiced {len(errors) / len(ratios):.1%}, gross {np.mean(errors > 0.2):.1%}, median {np.median(errors):.2%}"
    )
    assert len(errors) / len(ratios) > 0.8
    assert np.mean(errors > 0.2) < 0.06
    assert np.median(errors) < 0.01


def test_crosstalk_keeps_word_errors_and_lag_within_limits(corpora, test_data, vosk, tmp_path):
    conditions = [f"{kind}={test_data}/audio/manifest.tsv" for kind in ("excerpts", "bleed")]
    run_streamer(
        "evaluate",
        corpora / "ami",
        "--words",
        *conditions,
        "--recogniser",
        "vosk",
        "--commit",
        "balanced",
        "--json",
        tmp_path / "r.json",
        timeout=900,
    )
    clean, oracle, crosstalk, _ = json.loads((tmp_path / "r.json").read_text())["rows"]
    assert clean["acts"] == oracle["acts"] == 74  # Another 25 lie in digital silence.
    assert oracle["errors"]["der"] < clean["errors"]["der"]
    assert crosstalk["word_error_rate"] < clean["word_error_rate"] + 5
    assert crosstalk["lag"]["commit"]["median"] <= 1.5
    assert crosstalk["lag"]["commit"]["p95"] <= 4
