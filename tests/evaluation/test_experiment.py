"""Evaluation on audio: built-in and plug-in recognizers, their lag, and the recognition cache."""

import json

import numpy as np
import pytest

from streamer.evaluation import asr_cache
from streamer.evaluation.benchmark import write_wav
from tests.evaluation.plugins import SLEEPING, WORDLESS
from tests.fixtures import run_streamer


@pytest.fixture
def arguments(tmp_path, demo_tracks):
    """A backchannel at 2 s, and a statement in digital silence."""
    speech = max(np.split(demo_tracks[0, : 20 * 16_000], 40), key=lambda part: part.std())
    write_wav(tmp_path / "ana.wav", np.pad(speech, (32_000, 56_000))[None])
    (tmp_path / "m.tsv").write_text("file\tmeeting\toffset_s\tduration_s\nana.wav\tm\t0\t6\n")
    acts = (
        {"speaker": "ana", "label": label, "words": [{"word": text, "start": at, "end": at + 0.5}]}
        for label, text, at in (("backchannel", "yeah", 2.0), ("statement", "lost", 4.5))
    )
    (tmp_path / "m.jsonl").write_text("".join(json.dumps(act) + "\n" for act in acts))
    options = "--commit balanced --jobs 1 --force --words".split()
    return ["evaluate", tmp_path / "m.jsonl", *options, f"excerpts={tmp_path / 'm.tsv'}"]


@pytest.fixture
def run_evaluation(arguments, tmp_path):
    def run_with_options(*options):
        stdout = run_streamer(*arguments, "--json", tmp_path / "r.json", *options).stdout
        return json.loads((tmp_path / "r.json").read_bytes())["rows"], stdout

    return run_with_options


def test_each_recognizer_gets_a_row_and_silent_acts_are_excluded(run_evaluation):
    rows, stdout = run_evaluation("--first-pass", WORDLESS, "--second-pass", "none", SLEEPING)
    names = [row["words"].partition(",")[0] for row in rows]
    assert names == ["wordless", "wordless and sleepASR", "True words"]
    assert [row["acts"] for row in rows] == [1, 1, 1]
    assert [row["errors"]["unheard"] for row in rows] == [100, 0, 0]
    _, two_passes, oracle = rows
    assert two_passes["errors"]["miscut"] == two_passes["invented_acts"] == 0
    assert (
        0 < two_passes["lag"]["recognition"]["median"] <= two_passes["lag"]["commit"]["median"] < 1
    )
    assert oracle["lag"]["recognition"] is None
    assert "under 10 meetings" in stdout


@pytest.mark.realtime
@pytest.mark.parametrize("passes", [(WORDLESS, SLEEPING), (SLEEPING, "none")])
def test_total_lag_includes_plugin_delay(run_evaluation, monkeypatch, passes):
    options = ("--first-pass", passes[0], "--second-pass", passes[1])
    run_evaluation(*options)  # Warms up lazy imports.
    (fast, _), _ = run_evaluation(*options)
    monkeypatch.setenv("FAKE_ASR_DELAY_S", "0.5")
    (slow, _), stdout = run_evaluation(*options)
    total_s = slow["lag"]["total"]["median"]
    assert total_s - fast["lag"]["total"]["median"] == pytest.approx(0.5, abs=0.2)
    assert slow["lag"]["commit"] == fast["lag"]["commit"]
    assert f"{total_s:.2f} / " in stdout.partition("Total, s")[2]


def test_plugin_output_is_never_cached(run_evaluation, monkeypatch):
    for text, word_error_rate in (("Yeah.", 0), ("Right.", 100)):
        monkeypatch.setenv("FAKE_ASR_TEXT", text)
        rows, _ = run_evaluation("--first-pass", SLEEPING)
        assert rows[0]["word_error_rate"] == word_error_rate


@pytest.mark.slow
def test_builtin_output_is_cached(run_evaluation, vosk, monkeypatch):
    first, _ = run_evaluation("--recogniser", "vosk")
    monkeypatch.setattr(asr_cache, "_run_asr", lambda *_: pytest.fail("cache miss"))
    second, _ = run_evaluation("--recogniser", "vosk")
    assert first[0]["errors"] == second[0]["errors"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [("--first-pass", WORDLESS), ("--second-pass", SLEEPING)])
def test_unavailable_default_model_is_an_error(arguments, monkeypatch, options):
    monkeypatch.delenv("STREAMER_RECOGNISER")
    result = run_streamer(*arguments, *options, status=1)
    assert "model" in result.stderr and not result.stdout
