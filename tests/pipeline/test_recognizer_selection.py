"""The two passes in a session, and the fallback to one. The speech is the synthetic demo's."""

import os
import sys

import pytest

import streamer as library
from streamer.evaluation.benchmark import write_wav
from tests import fixtures
from tests.cli.test_live import read_words, run_live, stop_streamer
from tests.fixtures import parse_events, read_log, run_streamer, wait_until


@pytest.fixture
def wav(demo_tracks, tmp_path):
    return write_wav(tmp_path / "a.wav", demo_tracks[:, : 19 * 16_000])


@pytest.fixture
def no_hub(monkeypatch):
    """Select the default recognizers. The test environment's `HF_ENDPOINT` is a closed port."""
    monkeypatch.delenv("STREAMER_RECOGNISER", raising=False)


def extract_acts(events):
    return [act | {"run": ""} for act in events if act["type"] == "act"]


def extract_text(result):
    return " ".join(act["text"] for act in parse_events(result.stdout, "act"))


@pytest.mark.slow
def test_default_acts_use_whisper_and_replay_and_resume_identically(vosk, whisper, wav, tmp_path):
    log = tmp_path / "log.jsonl"
    result = run_streamer("replay", wav, "--log", log)
    (start,), acts = read_log(log, "start"), extract_acts(read_log(log))
    assert (start["recogniser"], start["models"].keys()) == ("both", {"vosk", "whisper", "scorer"})
    assert "search page going?" in extract_text(result)
    assert sum(act["recogniser"] == "whisper" for act in acts) >= len(acts) - 1
    with library.replay(log) as session:
        assert extract_acts(event.to_dict() for event in session) == acts
    with library.replay(wav, speed=8, options=library.Options(drafts=True)) as session:
        assert extract_acts(event.to_dict() for event in session) == acts

    log.write_bytes((complete_log := log.read_bytes())[: len(complete_log) // 2])
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_MODEL")}
    run_streamer("replay", wav, "--resume", log, env=environment)
    assert log.read_bytes() == complete_log


def test_transcript_acts_have_no_recogniser_field(ctm):
    assert "recogniser" not in parse_events(run_streamer("replay", ctm).stdout, "act")[0]


@pytest.mark.slow
def test_whisper_runs_alone_without_a_vosk_model(whisper, wav):
    result = run_streamer("replay", wav)
    (start,) = parse_events(result.stdout, "start")
    assert (start["recogniser"], start["unavailable"]) == ("whisper", ["vosk"])
    assert "Continuing with Whisper alone" in result.stderr
    assert "next release" in extract_text(result)


def test_vosk_runs_alone_without_a_whisper_model(vosk, no_hub, wav):
    result = run_streamer("replay", wav)
    (start,) = parse_events(result.stdout, "start")
    assert (start["recogniser"], start["unavailable"]) == ("vosk", ["whisper"])
    assert "Continuing with Vosk alone" in result.stderr
    assert {act["recogniser"] for act in parse_events(result.stdout, "act")} == {"vosk"}


@pytest.mark.parametrize(
    "arguments",
    [("--recogniser", "both"), ("--recogniser", "whisper"), ("--whisper-model", "base.en")],
)
def test_explicit_recognizer_or_model_is_never_replaced(vosk, no_hub, wav, arguments):
    result = run_streamer("replay", wav, *arguments, status=1)
    assert "Could not fetch the Whisper model" in result.stderr
    assert not result.stdout


def test_run_fails_without_any_model(no_hub):
    result = run_streamer("demo", status=1)
    assert "--vosk-model" in result.stderr and "--whisper-model" in result.stderr
    assert not result.stdout


def test_glossary_is_rejected_without_a_phrase_recognizer(vosk, wav, tmp_path):
    (tmp_path / "terms.txt").write_text("Streamer\n")
    result = run_streamer("replay", wav, "--glossary", tmp_path / "terms.txt", status=1)
    assert "needs Whisper" in result.stderr


SLOW_SECOND_PASS = """
import time
from streamer.asr.second_pass import ScoredWords, SecondPassRecognizer
from streamer.cli.main import main
SecondPassRecognizer.transcribe_phrase = lambda _, p, *__: time.sleep({}) or ScoredWords(p.words, 1)
main()
"""


@pytest.mark.parametrize("phrase_s, recognizers", [(2, {"vosk", "whisper"}), (3600, {"vosk"})])
def test_overload_or_stall_skips_the_second_pass_and_drops_no_audio(
    vosk, whisper, microphones, speech, tmp_path, monkeypatch, phrase_s, recognizers
):
    monkeypatch.setattr(
        fixtures, "STREAMER", [sys.executable, "-c", SLOW_SECOND_PASS.format(phrase_s)]
    )
    log = tmp_path / "log.jsonl"
    with run_live(microphones, log) as run:
        players = [microphones.play(name, speech[name]) for name in ("ana", "ben")]
        for player in players:
            player.wait()
        stop_streamer(run)
    assert {act["recogniser"] for act in read_log(log, "act")} == recognizers
    assert "decide" in read_words(log, "ana")
    assert not read_log(log, "gap")


def test_words_pending_the_second_pass_survive_a_kill(vosk, whisper, microphones, speech, tmp_path):
    log = tmp_path / "log.jsonl"
    with run_live(microphones, log):
        microphones.play("ana", speech["ana"])
        wait_until(lambda: "decide" in read_words(log, "ana", "heard"))
    with run_live(microphones, log, option="--resume") as run:
        microphones.play("ben", speech["ben"]).wait()
        stop_streamer(run)
    text = " ".join(act["text"] for act in read_log(log, "act"))
    assert (text.count("decide"), text.count("yesterday")) == (1, 1)
    replayed_text = extract_text(run_streamer("replay", log))
    assert (replayed_text.count("decide"), replayed_text.count("yesterday")) == (1, 1)


class FixedRecognizer:
    name = "fixed"

    def __init__(self, text):
        self.text = text

    def transcribe(self, samples):
        return " ".join(f"{self.text}{index}" for index in range(len(samples) // 6000 + 1))


def test_replay_resumes_after_the_second_pass_has_changed(vosk, wav, tmp_path):
    def replay(text, **options):
        options = library.Options(second_pass=FixedRecognizer(text), **options)
        with library.replay(wav, options=options) as session:
            list(session)
        return [word["word"] for act in read_log(log, "act") for word in act["words"]]

    log = tmp_path / "log.jsonl"
    original = replay("old", log=log)
    log.write_bytes((content := log.read_bytes())[: len(content) // 2])
    logged_acts = read_log(log, "act")
    resumed = replay("new", resume=log)
    assert read_log(log, "act")[: len(logged_acts)] == logged_acts != []
    assert [word.replace("new", "old") for word in resumed] == original != resumed
