"""Audio captured while the models load. The speech is synthetic, and slow loading is simulated."""

import os
import signal
import sys
import time
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import psutil
import pytest

from streamer.audio.recording import Recording
from streamer.cli.commands import setup
from streamer.cli.main import run_command
from streamer.evaluation.benchmark import write_wav
from tests import fixtures
from tests.cli.test_live import read_words, run_live, stop_streamer
from tests.fixtures import read_log, start_streamer, wait_until
from tests.terminal import Terminal

SLOW_LOADING_SCRIPT = """
import ctypes, pathlib, time
from streamer.asr import registry
from streamer.audio.capture import synchronizer
from streamer.cli.main import main

def create_vosk_slowly(*arguments, create_vosk=registry._create_vosk, **options):
    recognizer = create_vosk(*arguments, **options)
    (marker := pathlib.Path({marker!r})).touch()
    while marker.exists():
        time.sleep(0.05)
        if marker.with_name("hold-gil").exists():
            ctypes.PyDLL(None).sleep(3)  # Holds the GIL, as loading a library does.
    return recognizer

registry._create_vosk = create_vosk_slowly
{patch_code}
main()
"""
SLOW_VAD_CODE = """
from streamer.audio.vad_segmenter import VadSegmenter

def process_slowly(segmenter, frames, process_frames=VadSegmenter.process_frames):
    time.sleep(0.3 * len(frames))
    return process_frames(segmenter, frames)

VadSegmenter.process_frames = process_slowly
"""


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


@pytest.fixture
def start_loading(vosk, tmp_path, monkeypatch):
    """Start a command whose models keep loading until `process.marker` is removed."""

    @contextmanager
    def start(*arguments, patch_code="", **options):
        marker = tmp_path / "loading"
        script = SLOW_LOADING_SCRIPT.format(marker=str(marker), patch_code=patch_code)
        with monkeypatch.context() as patch:
            patch.setattr(fixtures, "STREAMER", [sys.executable, "-c", script])
            process = start_streamer(*arguments, **options)
        with process:
            try:
                process.marker = marker
                yield process
            finally:
                process.kill()

    return start


@pytest.fixture
def start_live(start_loading, microphones, log):
    @contextmanager
    def start(*arguments, option="--log", **options):
        speaker_options = microphones.speaker_options()
        with start_loading(
            "live", *speaker_options, option, log, *arguments, env=microphones.env, **options
        ) as process:
            wait_until(process.marker.exists, 60)
            yield process

    return start


def finish_loading(process, log):
    start_count = len(read_log(log, "start"))
    process.marker.unlink()
    wait_until(lambda: len(read_log(log, "start")) > start_count)
    if process.stdout:
        process.stdout.readline()  # From here on, Ctrl-C ends the meeting instead of the loading.


def get_word_time(log, word):
    """Return the logged start of `word`, as a Unix time."""
    start_time = datetime.fromisoformat(read_log(log, "start")[0]["started"]).timestamp()
    words = (each for update in read_log(log, "heard") for each in update.get("words", ()))
    return start_time + next(each["start"] for each in words if each["word"] == word)


@pytest.mark.realtime
def test_speech_during_loading_gets_both_passes_and_is_recorded(
    whisper, start_live, microphones, speech, log
):
    with start_live("--record") as process:
        assert "Listening" in process.stderr.readline()
        process.marker.with_name("hold-gil").touch()
        start_time = time.time()
        microphones.play("ana", speech["ana"]).wait()
        turn_time = time.time()
        microphones.play("ben", speech["ben"]).wait()
        time.sleep(5)  # Adds silence to the backlog.
        finish_loading(process, log)
        stop_streamer(process)
    assert not read_log(log, "gap")
    assert (
        start_time
        < get_word_time(log, "decide")
        < turn_time
        < get_word_time(log, "yesterday")
        < turn_time + 6
    )
    assert {act["recogniser"] for act in read_log(log, "act")} == {"whisper"}
    recording = Recording(sorted(log.parent.glob("log-audio-from-0.0s/*")))
    assert recording.duration_s == pytest.approx(read_log(log, "end")[0]["at"], abs=2.5)


@pytest.mark.realtime
def test_audio_beyond_startup_backlog_becomes_gap(start_live, microphones, speech, log):
    with start_live("--record", patch_code="synchronizer.MAX_STARTUP_BACKLOG_S = 9") as process:
        assert "Listening" in process.stderr.readline()
        microphones.play("ana", speech["ana"]).wait()
        time.sleep(4)  # Pushes that speech out of the backlog.
        microphones.play("ben", speech["ben"]).wait()
        finish_loading(process, log)
        stop_streamer(process)
    (gap,) = read_log(log, "gap")
    assert (gap["reason"], gap["start"]) == ("overload", 0)
    assert not read_words(log, "ana")
    assert "yesterday" in read_words(log, "ben")
    recording = Recording(sorted(log.parent.glob("log-audio*/*")))
    assert recording.duration_s == pytest.approx(read_log(log, "end")[0]["at"], abs=2.5)


@pytest.mark.realtime
def test_backlog_that_keeps_growing_is_an_overload(start_live, log):
    with start_live(patch_code=SLOW_VAD_CODE) as process:
        time.sleep(6)  # Builds a backlog.
        finish_loading(process, log)
        gap = wait_until(lambda: read_log(log, "gap"), 60)[0]
    assert gap["reason"] == "overload"
    assert gap["start"] > 0


@pytest.mark.realtime
def test_pause_during_loading_mutes_only_paused_audio(start_live, microphones, speech, log):
    with Terminal() as terminal, start_live(**terminal.popen_options) as process:
        terminal.wait_for_output("Listening")
        microphones.play("ben", speech["ben"]).wait()
        terminal.send_keys("p")
        terminal.wait_for_output("Off the record")
        microphones.play("ana", speech["ana"]).wait()
        finish_loading(process, log)
        terminal.wait_for_output("OFF THE RECORD")
        terminal.send_keys("q")
        assert process.wait(60) == 0
    assert "yesterday" in read_words(log, "ben")
    assert not read_words(log, "ana", "heard")
    assert read_log(log, "paused")[0]["is_on"]


@pytest.mark.parametrize("is_paused", [False, True])
@pytest.mark.realtime
def test_resumed_meeting_captures_during_loading_unless_paused(
    start_live, microphones, speech, log, is_paused
):
    with Terminal() as terminal, run_live(microphones, log, **terminal.popen_options):
        if is_paused:
            terminal.send_keys("p")
            wait_until(lambda: read_log(log, "gap"))
    with start_live(option="--resume") as process:
        time.sleep(2)  # A paused meeting prints no message when its microphones open.
        assert is_paused or "Listening" in process.stderr.readline()
        start_time = time.time()
        microphones.play("ana", speech["ana"]).wait()
        finish_loading(process, log)
        process.send_signal(signal.SIGINT)
        assert "Listening" not in process.communicate(timeout=60)[1]
    assert read_log(log, "end")[0]["at"] - read_log(log, "start")[1]["at"] > 6
    if is_paused:
        assert not read_log(log, "heard")
    else:
        assert start_time < get_word_time(log, "decide") < start_time + 6
        assert [gap["reason"] for gap in read_log(log, "gap")] == ["restart"]


@pytest.mark.realtime
def test_ctrl_c_during_loading_closes_microphones_and_saves_nothing(start_live, log):
    with start_live() as process:
        assert "Listening" in process.stderr.readline()
        capture_processes = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert "nothing was saved" in process.stderr.read()
        assert process.wait(60) == 130
    assert len(capture_processes) == 2
    assert not any(capture.is_running() for capture in capture_processes)
    assert not log.exists()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--mqtt localhost", "not a broker's address"),
        (f"--meeting {'m' * 201}", "201 characters"),
        ("--log old.jsonl", "never overwritten"),
        ("--voices many", "number of voices"),
        ("--enrol ana", "NAME=FILE"),
        ("--enrol ana=missing", "no file missing; check --enrol"),
        *(
            (f"{option} missing", f"no file missing; check {option}")
            for option in ("--resume", "--model", "--glossary", "--speaker-model")
        ),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_option_opens_no_microphone(
    options, expected_message, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(
        setup, "list_input_devices", lambda: pytest.fail("The devices were listed.")
    )
    monkeypatch.chdir(tmp_path)
    Path("old.jsonl").write_text("original")
    assert run_command(["live", *options.split()]) == 1
    assert expected_message in capsys.readouterr().err
    assert Path("old.jsonl").read_text() == "original"


@pytest.mark.realtime
def test_live_sender_is_not_blocked_by_loading(start_loading, demo_tracks, tmp_path, log):
    wav_path = Path(write_wav(tmp_path / "a.wav", demo_tracks[:1, : 10 * 16_000]))
    os.mkfifo(fifo := tmp_path / "audio")
    with start_loading("replay", fifo, "--log", log) as process:
        fifo.write_bytes(wav_path.read_bytes())  # Five times a pipe's capacity.
        wait_until(process.marker.exists, 60)
        process.marker.unlink()
        assert process.wait(60) == 0
    assert "decide" in read_words(log, "room")
    assert not read_log(log, "gap")
