"""Pausing, and interrupted runs."""

import os
import signal
import subprocess

import pytest

from streamer.evaluation.benchmark import write_wav
from tests import fixtures
from tests.cli.test_live import read_words, run_live, stop_streamer
from tests.fixtures import parse_events, read_log, run_streamer, start_streamer, wait_until
from tests.terminal import Terminal

FAST_OPTIONS = ("--scorer", "ngram")


def read_acts(log):
    return [act | {"run": ""} for act in read_log(log, "act")]


def read_pause_states(log):
    return [gap["ongoing"] for gap in read_log(log, "gap") if gap["reason"] == "paused"]


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE]
)
@pytest.mark.slow
def test_interrupted_replay_is_unfinished_and_resumes(broker, ctm, tmp_path, stop_signal):
    log, reference_log = tmp_path / "log.jsonl", tmp_path / "reference.jsonl"
    options = ("--log", log, "--mqtt", broker.url, "--speed", 5)
    with start_streamer("replay", ctm, *FAST_OPTIONS, *options) as process:
        stdout_text = "".join(process.stdout.readline() for _ in range(4))
        if stop_signal == signal.SIGPIPE:
            process.stdout.close()
        else:
            process.send_signal(stop_signal)
            stdout_text += process.stdout.read()
            assert parse_events(stdout_text, "act") == read_log(log, "act")
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + stop_signal
    assert not read_log(log, "end")
    assert (broker.status()["state"], broker.status()["last_seq"]) == (
        "offline",
        len(read_acts(log)),
    )
    assert "unfinished" in run_streamer("export", log, "--to", "md").stdout
    run_streamer("replay", ctm, "--resume", log, "--mqtt", broker.url)
    run_streamer("replay", ctm, *FAST_OPTIONS, "--log", reference_log)
    assert read_acts(log) == read_acts(reference_log)
    assert broker.status()["state"] == "ended"


@pytest.mark.realtime
def test_replay_stopped_by_q_resumes_to_same_acts(vosk, demo_tracks, tmp_path):
    wav = write_wav(tmp_path / "a.wav", demo_tracks[:2, : 20 * 16_000])
    log, reference_log = tmp_path / "log.jsonl", tmp_path / "reference.jsonl"
    with (
        Terminal() as terminal,
        start_streamer(
            "replay", wav, "--log", log, "--speed", 2, **terminal.popen_options
        ) as process,
    ):
        wait_until(lambda: read_log(log, "act"))
        terminal.send_keys("q")
        assert process.wait(60) == 130
        terminal.wait_for_output("--resume")
    run_streamer("replay", wav, "--resume", log)
    run_streamer("replay", wav, "--log", reference_log)
    assert read_acts(log) == read_acts(reference_log)


@pytest.mark.slow
def test_sigterm_stops_replay_with_blocked_reader(tmp_path):
    ctm, log = fixtures.write_ctm(tmp_path / "x.ctm", 3000), tmp_path / "log.jsonl"
    with start_streamer("replay", ctm, *FAST_OPTIONS, "--log", log) as process:
        wait_until(lambda: log.exists() and b'"type":"end"' in log.read_bytes(), 90)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


@pytest.mark.slow
def test_slow_reader_does_not_block_broker_or_lose_events(broker, tmp_path):
    ctm, log = fixtures.write_ctm(tmp_path / "x.ctm", 3000), tmp_path / "log.jsonl"
    with start_streamer(
        "replay", ctm, *FAST_OPTIONS, "--log", log, "--mqtt", broker.url
    ) as process:
        wait_until(lambda: broker.status().get("state") == "ended", 120)
        stdout_text = process.stdout.read()
    assert process.returncode == 0
    assert parse_events(stdout_text) == [record for record in read_log(log) if "run" in record]


@pytest.mark.parametrize("display", ["ui", "jsonl"])
@pytest.mark.realtime
def test_pause_key_works_while_output_is_blocked(vosk, microphones, speech, tmp_path, display):
    log = tmp_path / "log.jsonl"
    with (
        Terminal() as terminal,
        run_live(microphones, log, "--format", display, **terminal.popen_options) as process,
    ):
        terminal.wait_for_cbreak_mode()
        terminal.send_keys("\x13")
        microphones.play("ben", speech["ben"]).wait()
        terminal.send_keys("p")
        wait_until(lambda: read_pause_states(log))
        microphones.play("ana", speech["ana"]).wait()
        terminal.send_keys("\x11q")
        assert process.wait(60) == 0
    assert "yesterday" in read_words(log, "ben")
    assert not read_words(log, "ana", "heard")


@pytest.mark.realtime
def test_pause_state_survives_kill(vosk, microphones, speech, tmp_path):
    log = tmp_path / "log.jsonl"
    with Terminal() as terminal, run_live(microphones, log, **terminal.popen_options):
        terminal.wait_for_cbreak_mode()
        terminal.send_keys("p")
        terminal.wait_for_output("OFF THE RECORD")
    with (
        Terminal() as terminal,
        run_live(microphones, log, option="--resume", **terminal.popen_options) as process,
    ):
        microphones.play("ana", speech["ana"]).wait()
        assert not read_words(log, "ana", "heard")
        terminal.send_keys("p")
        wait_until(lambda: read_pause_states(log)[-1:] == [False])
        microphones.play("ben", speech["ben"]).wait()
        terminal.send_keys("q")
        assert process.wait(60) == 0
    assert "yesterday" in read_words(log, "ben")
    assert read_pause_states(log) == [True, False]


@pytest.mark.realtime
def test_meeting_resumes_after_terminal_closes(vosk, microphones, speech, tmp_path):
    log = tmp_path / "log.jsonl"
    with Terminal() as terminal, run_live(microphones, log, **terminal.popen_options) as process:
        microphones.play("ana", speech["ana"]).wait()
        terminal.close()
        assert process.wait(60) > 0
    assert not read_log(log, "end")
    with run_live(microphones, log, option="--resume") as process:
        stop_streamer(process)
    assert "decide" in read_words(log, "ana")
    assert read_log(log, "end")


def test_closed_stdout_is_reported(ctm):
    result = run_streamer("replay", ctm, status=1, preexec_fn=lambda: os.close(1))
    assert "Standard output is closed" in result.stderr


@pytest.mark.slow
def test_closed_stderr_does_not_affect_events(ctm):
    command = [*fixtures.STREAMER, "replay", ctm, *FAST_OPTIONS, "--mqtt", "embedded"]
    stdout_text = subprocess.check_output(command, text=True, preexec_fn=lambda: os.close(2))
    assert parse_events(stdout_text)[-1]["type"] == "end"
