"""`live` and `setup`, through real PortAudio and Vosk, with virtual microphones."""

import re
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager

import pytest

from streamer.audio.recording import Recording
from tests.fixtures import (
    MosquittoSubscriber,
    parse_events,
    read_log,
    run_streamer,
    start_streamer,
    wait_until,
)
from tests.terminal import Terminal

pytestmark = [pytest.mark.realtime, pytest.mark.usefixtures("vosk")]


@contextmanager
def run_live(microphones, log, *arguments, option="--log", **options):
    start_count = len(read_log(log, "start"))
    speaker_options = () if "--room" in arguments else microphones.speaker_options()
    with start_streamer(
        "live", *speaker_options, option, log, *arguments, env=microphones.env, **options
    ) as run:
        try:
            wait_until(lambda: len(read_log(log, "start")) > start_count or run.poll() is not None)
            assert run.poll() is None, run.stderr.read()
            yield run
        finally:
            run.kill()


def stop_streamer(run):
    run.send_signal(signal.SIGINT)
    stdout, stderr = run.communicate(timeout=60)
    assert run.returncode == 0, stderr
    return stdout


def read_words(log, speaker, record_type="act"):
    return [
        word["word"]
        for record in read_log(log, record_type)
        if record["speaker"] == speaker
        for word in record.get("words", ())
    ]


def test_two_microphones_publish_to_mosquitto_and_sigint_commits_pending_words(
    microphones, broker, speech, tmp_path
):
    log = tmp_path / "log.jsonl"
    with (
        MosquittoSubscriber(broker) as subscriber,
        run_live(microphones, log, "--mqtt", broker.url, "--record") as run,
    ):
        microphones.play("ana", speech["ana"]).wait()
        microphones.play("ben", speech["ben"]).wait()
        acts = parse_events(stop_streamer(run), "act")
        wait_until(lambda: subscriber.messages("end"))
    assert subscriber.messages("act") == acts
    assert "decide" in read_words(log, "ana")
    assert "yesterday" in read_words(log, "ben")
    assert "decide" not in read_words(log, "ben")
    assert read_words(log, "ben") == read_words(log, "ben", "heard")
    assert not read_log(log, "gap")
    (directory,) = tmp_path.glob("log-audio*")
    assert {path.stat().st_mode & 0o777 for path in (log, *directory.iterdir())} == {0o600}
    assert Recording(sorted(directory.iterdir())).duration_s == pytest.approx(
        read_log(log, "end")[0]["at"], abs=2.5
    )
    assert "yesterday" in run_streamer("replay", directory).stdout


def test_unplugged_microphone_reconnects(microphones, speech, tmp_path):
    log = tmp_path / "log.jsonl"
    with run_live(microphones, log) as run:
        microphones.play("ben", speech["ben"]).wait()
        microphones.unplug("ben")
        wait_until(lambda: read_log(log, "gap"))
        words_before_unplug = read_words(log, "ben")
        microphones.play("ana", speech["ana"]).wait()
        microphones.plug("ben")
        wait_until(lambda: len(read_log(log, "gap")) == 2)
        microphones.play("ben", speech["ben"]).wait()
        stop_streamer(run)
    gap_start, gap_end = read_log(log, "gap")
    assert (
        gap_start["speaker"],
        gap_start["reason"],
        gap_start["ongoing"],
        gap_end["ongoing"],
    ) == (
        "ben",
        "device",
        True,
        False,
    )
    assert gap_end["start"] == gap_start["start"] < gap_end["end"] - 6
    assert "yesterday" in words_before_unplug
    assert read_words(log, "ben").count("yesterday") == 2
    assert "decide" in read_words(log, "ana")
    assert "decide" not in read_words(log, "ben")


FAST_OPTIONS = ("--recogniser", "vosk", "--voices", "off", "--scorer", "ngram")


def test_lost_microphone_is_reported_on_stderr_and_in_status(microphones, broker, tmp_path):
    def wait_for_inputs(**expected):
        wait_until(lambda: broker.status().get("inputs") == expected)
        assert broker.status()["state"] == "live"

    arguments = (*FAST_OPTIONS, "--mqtt", broker.url, "--meeting", "standup")
    with run_live(microphones, tmp_path / "log.jsonl", *arguments) as run:
        wait_for_inputs(ana="ok", ben="ok")
        microphones.unplug("ben")
        wait_for_inputs(ana="ok", ben="lost")
        microphones.plug("ben")
        wait_for_inputs(ana="ok", ben="ok")
        run.send_signal(signal.SIGINT)
        stderr = run.communicate(timeout=60)[1]
    subject = r"The input of 'ben' \(mic_ben\)"
    assert re.search(rf"{subject} is lost.*\n(.*\n)*.*{subject} is back after \d", stderr)


def test_lost_microphone_is_logged(microphones, tmp_path):
    # PortAudio reads ALSA's configuration once in a process, so this needs its own.
    script = """
import logging, sys, streamer
logging.basicConfig(filename=sys.argv[1], format="%(name)s %(levelname)s %(message)s")
options = streamer.Options(recogniser="vosk", voices="off", scorer="ngram")
with streamer.live({"ana": "mic_ana", "ben": "mic_ben"}, options=options):
    print(flush=True)
    sys.stdin.read()
"""
    path, pipes = tmp_path / "python.log", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    expected = "streamer WARNING The input of 'ben' (mic_ben) is"
    with subprocess.Popen(
        [sys.executable, "-c", script, path], env=microphones.env, **pipes
    ) as run:
        run.stdout.readline()
        microphones.unplug("ben")
        wait_until(lambda: f"{expected} lost" in path.read_text())
        microphones.plug("ben")
        wait_until(lambda: f"{expected} back" in path.read_text())


def test_killed_meeting_resumes_while_broker_is_down(microphones, broker, speech, tmp_path):
    log = tmp_path / "log.jsonl"
    with run_live(microphones, log) as run:
        microphones.play("ana", speech["ana"])
        wait_until(lambda: "decide" in read_words(log, "ana", "heard"))
        run.kill()
    with log.open("a") as file:
        file.write('{"type":"act","v":1,"mee')
    broker.kill()
    with run_live(microphones, log, "--mqtt", broker.url, option="--resume") as run:
        microphones.play("ben", speech["ben"]).wait()
        with MosquittoSubscriber(broker.start()):
            stop_streamer(run)
    acts = read_log(log, "act")
    assert [act["seq"] for act in acts] == list(range(1, len(acts) + 1))
    assert len({act["run"] for act in acts}) == 1
    assert read_words(log, "ana") == read_words(log, "ana", "heard")
    assert [gap["reason"] for gap in read_log(log, "gap")] == ["restart"]
    assert broker.status(acts[0]["meeting"])["last_seq"] == len(acts)


def test_overload_drops_audio_reports_gap_and_recovers(microphones, speech, tmp_path):
    log = tmp_path / "log.jsonl"
    with run_live(microphones, log) as run:
        microphones.play("ana", speech["ana"])
        wait_until(lambda: read_log(log, "heard"))
        run.send_signal(signal.SIGSTOP)
        time.sleep(5)  # Longer than the backlog limit.
        run.send_signal(signal.SIGCONT)
        wait_until(lambda: "overload" in [gap["reason"] for gap in read_log(log, "gap")])
        time.sleep(2.5)  # The capture processes restart after the stall, with no event.
        microphones.play("ben", speech["ben"]).wait()
        stop_streamer(run)
    (overload,) = [gap for gap in read_log(log, "gap") if gap["reason"] == "overload"]
    assert overload["end"] - overload["start"] > 3.5
    assert "yesterday" in read_words(log, "ben")


def test_paused_audio_is_neither_recognized_nor_recorded(microphones, speech, tmp_path):
    log = tmp_path / "log.jsonl"
    with (
        Terminal() as terminal,
        run_live(microphones, log, "--record", **terminal.popen_options) as run,
    ):
        terminal.wait_for_output("RECORDING")
        terminal.send_keys("p")
        terminal.wait_for_output("OFF THE RECORD")
        microphones.play("ana", speech["ana"]).wait()
        time.sleep(0.5)  # The sound server still buffers the end of the file.
        terminal.send_keys("p")
        microphones.play("ben", speech["ben"]).wait()
        terminal.send_keys("q")
        assert run.wait(30) == 0
    assert not read_words(log, "ana", "heard")
    assert "yesterday" in read_words(log, "ben")
    assert [(gap["reason"], gap["ongoing"]) for gap in read_log(log, "gap")] == [
        ("paused", True),
        ("paused", False),
    ]
    assert not any(
        frame.samples.any()
        for frame in Recording([*tmp_path.glob("log-audio*/ana.flac")]).read_frames()
    )


def test_setup_detects_each_speakers_microphone(microphones, speech, tmp_path):
    room, log = tmp_path / "room.toml", tmp_path / "log.jsonl"
    assert "mic_ben" in run_streamer("devices", env=microphones.env).stdout
    with start_streamer(
        "setup", "--room", room, env=microphones.env, stdin=subprocess.PIPE
    ) as setup:
        for name, microphone in (("Zoë", "ben"), ("Max", "ben"), ("Max", "ana")):
            print(name, file=setup.stdin, flush=True)
            assert "say a sentence" in setup.stdout.readline()
            microphones.play(microphone, speech[microphone]).wait()
            assert (
                "Zoë's microphone" if (name, microphone) == ("Max", "ben") else f"mic_{microphone}"
            ) in setup.stdout.readline()
        setup.communicate("\n")
    entries = tomllib.loads(room.read_text("utf-8"))["speaker"]
    assert [(entry["name"], entry["device"]) for entry in entries] == [
        ("Zoë", "mic_ben"),
        ("Max", "mic_ana"),
    ]
    with run_live(microphones, log, "--room", room) as run:
        stop_streamer(run)
    assert read_log(log, "start")[0]["speakers"] == ["Zoë", "Max"]
    assert not read_log(log, "act")


def test_default_microphone_is_one_speaker_without_diarization(microphones):
    with start_streamer("live", env=microphones.env) as run:
        assert parse_events(run.stdout.readline())[0]["speakers"] == ["room"]
        assert "Listening" in run.stderr.readline()
        assert "diarization is off" in run.stderr.readline()
        stop_streamer(run)
    assert (
        "No input device"
        in run_streamer("live", "--speaker", "a=nope", env=microphones.env, status=1).stderr
    )
