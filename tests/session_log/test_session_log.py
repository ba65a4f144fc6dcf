"""Writing, reading and resuming a session log through the CLI."""

import json
import resource
import shutil
import signal
from pathlib import Path

import pytest

import streamer
from streamer.model_store.loading import get_bundled_model_path, load_model
from tests import fixtures
from tests.fixtures import (
    MosquittoSubscriber,
    parse_events,
    read_log,
    run_streamer,
    start_streamer,
    wait_until,
)

NGRAM_OPTIONS = ("--scorer", "ngram")


@pytest.fixture
def log(ctm, tmp_path):
    run_streamer("replay", ctm, *NGRAM_OPTIONS, "--log", tmp_path / "log.jsonl")
    return tmp_path / "log.jsonl"


def test_log_is_private_and_never_overwritten(log, ctm):
    original = log.read_bytes()
    assert log.stat().st_mode & 0o777 == 0o600
    assert "never overwritten" in run_streamer("replay", ctm, "--log", log, status=1).stderr
    assert (
        "session log" in run_streamer("export", log, "--to", "md", "--output", log, status=1).stderr
    )
    assert log.read_bytes() == original


@pytest.mark.parametrize("fraction", [0.03, 0.5, 0.999])
def test_truncated_log_opens_and_resumes_to_same_bytes(log, ctm, fraction):
    complete_log = log.read_bytes()
    log.write_bytes(complete_log[: int(len(complete_log) * fraction)])
    logged_acts = read_log(log, "act")
    assert (
        len(run_streamer("export", log, "--to", "csv").stdout.splitlines()) == len(logged_acts) + 1
    )
    added = parse_events(run_streamer("replay", ctm, "--resume", log).stdout, "act")
    assert log.read_bytes() == complete_log
    assert logged_acts + added == read_log(log, "act")


def test_utf16_log_error_names_cause(log):
    log.write_text(log.read_text("utf-8"), "utf-16")
    assert "as UTF-8" in run_streamer("export", log, "--to", "md", status=1).stderr


def test_resume_with_different_input_appends_nothing(log, tmp_path):
    log.write_bytes(original := b"".join(log.read_bytes().splitlines(keepends=True)[:50]))
    other = fixtures.write_ctm(tmp_path / "other.ctm", 60, seed=1)
    assert "other input" in run_streamer("replay", other, "--resume", log, status=1).stderr
    assert log.read_bytes() == original


@pytest.mark.slow
def test_log_is_locked_by_its_writer(ctm, tmp_path):
    log = tmp_path / "log.jsonl"
    with start_streamer("replay", ctm, *NGRAM_OPTIONS, "--log", log, "--speed", 1) as process:
        process.stdout.readline()
        assert "is in use" in run_streamer("replay", ctm, "--resume", log, status=1).stderr
        process.send_signal(signal.SIGTERM)


@pytest.mark.slow
def test_meeting_continues_and_publishes_on_full_disk(broker, ctm, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))

    with MosquittoSubscriber(broker) as subscriber:
        arguments = (ctm, *NGRAM_OPTIONS, "--log", tmp_path / "log.jsonl", "--mqtt", broker.url)
        result = run_streamer("replay", *arguments, status=1, preexec_fn=limit_file_size)
        wait_until(lambda: subscriber.messages("end"))
    acts = parse_events(result.stdout, "act")
    assert subscriber.messages("act") == acts
    assert "the meeting continues" in result.stderr
    assert (
        f"last {len(acts) - len(read_log(tmp_path / 'log.jsonl', 'act'))} acts are missing"
        in result.stderr
    )


def test_newer_format_version_is_refused(log, tmp_path):
    log.write_text(log.read_text().replace('"v":1', '"v":2'))
    assert "upgrade Streamer" in run_streamer("replay", log, status=1).stderr
    settings = json.loads(get_bundled_model_path("mrda", "ngram").read_text())
    (tmp_path / "model.json").write_text(json.dumps(settings | {"format": 99}))
    with pytest.raises(streamer.StreamerError, match="upgrade Streamer"):
        load_model(tmp_path / "model.json")


def test_version_1_log_is_read_completely():
    """Never edit log-v1.jsonl: it represents the logs that users have stored."""
    path = Path(__file__).with_name("log-v1.jsonl")
    with streamer.replay(path) as session:
        events = list(session)
    assert [w.word for e in events if isinstance(e, streamer.Act) for w in e.words] == [
        "any",
        "blockers",
        "no",
    ]
    assert [event.reason for event in events if isinstance(event, streamer.Gap)] == ["device"]
    assert "Any blockers?" in run_streamer("export", path, "--to", "vtt").stdout


@pytest.mark.parametrize("field", ["words", "glimpse"])
def test_word_with_negative_duration_is_refused(log, field):
    word = {"word": "so", "start": 1.9, "end": 1.2}
    record = {
        "type": "heard",
        "speaker": "ana",
        "at": 2,
        field: [word] if field == "words" else word,
    }
    log.write_text(f"{log.read_text().splitlines()[0]}\n{json.dumps(record)}\n")
    assert "ends before it starts" in run_streamer("replay", log, status=1).stderr


def test_resume_uses_settings_in_start_event(ctm, tmp_path):
    (directory := tmp_path / "mine").mkdir()
    for suffix in (".json", ".npz"):
        shutil.copy(get_bundled_model_path("ami", "ngram").with_suffix(suffix), directory)
    log, settings = tmp_path / "log.jsonl", ("--tuning", "nist_su", "--commit", "fast")
    result = run_streamer("replay", ctm, "--model", directory / "ami.json", *settings, "--log", log)
    (start,) = parse_events(result.stdout, "start")
    assert (start["models"], start["tuning"]) == ({"scorer": "ami.json"}, "nist_su")
    assert start["version"] in run_streamer("--version").stdout
    assert str(directory) not in result.stdout
    log.write_bytes((complete_log := log.read_bytes())[:9000])
    assert (
        "commit"
        in run_streamer("replay", ctm, "--resume", log, "--commit", "accurate", status=1).stderr
    )
    run_streamer("replay", ctm, "--resume", log)
    assert log.read_bytes() == complete_log
    directory.rename(tmp_path / "moved")
    assert str(directory) in run_streamer("replay", ctm, "--resume", log, status=1).stderr


@pytest.mark.parametrize("fraction", [0.3, 0.995])
def test_resume_with_different_decoder_preserves_acts_and_words(ctm, tmp_path, fraction):
    log = tmp_path / "log.jsonl"
    run_streamer("replay", ctm, "--scorer", "dbn", "--log", log)
    text = log.read_text().replace("dbn", "ngram")
    log.write_text(text[: text.rindex("\n", 0, int(len(text) * fraction)) + 1])
    logged_acts = read_log(log, "act")
    assert "another version or model" in run_streamer("replay", ctm, "--resume", log).stderr
    acts = read_log(log, "act")
    assert acts[: len(logged_acts)] == logged_acts
    assert [act["seq"] for act in acts] == list(range(1, read_log(log, "end")[0]["last_seq"] + 1))
    assert sorted((a["speaker"], w["start"]) for a in acts for w in a["words"]) == sorted(
        row[:2] for row in fixtures.generate_words(60)
    )


def test_acts_have_importance_and_replies_refer_to_earlier_acts(log):
    acts = read_log(log, "act")
    assert all(0 <= act["importance"] <= 1 for act in acts)
    replies = [act for act in acts if act["replies_to"]]
    assert replies and all(act["replies_to"] < act["seq"] for act in replies)
