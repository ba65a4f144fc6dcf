"""The `archive` command on this machine."""

import os
import shutil
import signal
from contextlib import suppress
from functools import partial

import psutil
import pytest

from streamer.corpora.simulated_audio import add_crosstalk
from streamer.evaluation.benchmark import write_wav
from streamer.model_store.loading import get_bundled_model_path
from streamer.sources.meeting_check import find_archive_conflict
from tests import fixtures
from tests.fixtures import read_log, run_streamer, start_streamer, wait_until
from tests.media import SAMPLE_RATE, create_zoom_directory, encode_audio

FAST_OPTIONS = ("--scorer", "ngram")
PLUGIN_SOURCE = """
class Recognizer:
    name = "constant"

    def transcribe(self, samples):
        return {text!r}
"""


@pytest.mark.slow
def test_archive_continues_after_invalid_file_and_skips_done_meetings(
    ctm, input_directory, tmp_path
):
    shutil.copy(ctm, input_directory / "a.ctm")
    (input_directory / "b.ctm").write_text("not a transcript")
    shutil.copy(ctm, input_directory / "c.ctm")
    command = ("archive", input_directory, "--output", tmp_path / "out", *FAST_OPTIONS)
    assert "b.ctm, line 1" in run_streamer(*command, status=1).stderr
    first_log = (tmp_path / "out/a.ctm.jsonl").read_bytes()
    shutil.copy(ctm, input_directory / "b.ctm")
    assert "1 meetings were replayed, and 2 were done before" in run_streamer(*command).stderr
    assert (tmp_path / "out/a.ctm.jsonl").read_bytes() == first_log


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_archive(input_directory, output_directory):
    def run(*options, **checks):
        return run_streamer(
            "archive",
            input_directory,
            "--output",
            output_directory,
            *FAST_OPTIONS,
            *options,
            **checks,
        ).stderr

    return run


def check_plugin_is_fingerprinted(tmp_path, demo_tracks, *arguments):
    """Archive `in` to `out` with a plug-in in the working directory, and then edit the plug-in."""
    write_wav(tmp_path / "in/ana.wav", demo_tracks[:1, : 4 * SAMPLE_RATE])
    options = ("--first-pass", "constant:Recognizer", "--second-pass", "none", "--voices", "off")
    for text, replayed_count in [("hello there", 1), ("hello there", 0), ("good morning", 1)]:
        (tmp_path / "constant.py").write_text(PLUGIN_SOURCE.format(text=text))
        result = run_streamer(*arguments, *options, cwd=tmp_path)
        assert f"{replayed_count} meetings were replayed" in result.stderr
        assert text in " ".join(a["text"] for a in read_log(tmp_path / "out/ana.wav.jsonl", "act"))


def write_tracks(directory, tracks):
    directory.mkdir()
    for index, track in enumerate(tracks):
        write_wav(directory / f"{index}.wav", track[None], len(track) / SAMPLE_RATE)
    return sorted(directory.iterdir())


@pytest.mark.slow
def test_changed_files_and_options_are_replayed_and_old_logs_superseded(
    run_archive, input_directory, output_directory
):
    def replay_and_read_log(*options):
        assert "1 meetings were replayed" in run_archive(*options)
        return (output_directory / "a.ctm.jsonl").read_bytes()

    path = fixtures.write_ctm(input_directory / "a.ctm", 10)
    logs, before = [replay_and_read_log()], path.stat()
    path.write_text(path.read_text().replace("ana", "eve"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    logs += [replay_and_read_log(), replay_and_read_log("--tuning", "recognised")]
    assert b"eve" in logs[1]
    assert [path.read_bytes() for path in sorted(output_directory.glob("superseded/*"))] == logs[:2]
    path.touch()
    assert "1 were done before" in run_archive("--tuning", "recognised", "--tags", "mrda")
    path.write_text("not a transcript")
    run_archive(status=1)
    assert (output_directory / "a.ctm.jsonl").read_bytes() == logs[2]


@pytest.mark.slow
def test_model_modified_in_place_invalidates_log(run_archive, input_directory, tmp_path):
    fixtures.write_ctm(input_directory / "a.ctm", 10)
    model = (
        shutil.copytree(get_bundled_model_path("mrda", "ngram").parent, tmp_path / "m")
        / "mrda.json"
    )
    run_archive("--model", model)
    shutil.copy(model.with_name("ami.json"), model)
    assert "1 meetings were replayed" in run_archive("--model", model)


@pytest.mark.slow
def test_logs_without_fingerprint_are_adopted_unless_outdated(
    run_archive, input_directory, output_directory
):
    for name in ("good", "truncated", "older", "other"):
        path = fixtures.write_ctm(input_directory / f"{name}.ctm", 10)
        tags = "ami" if name == "other" else "mrda"
        run_streamer(
            "replay",
            path,
            *FAST_OPTIONS,
            "--tags",
            tags,
            "--log",
            output_directory / f"{path.name}.jsonl",
        )
    truncated = output_directory / "truncated.ctm.jsonl"
    truncated.write_bytes(truncated.read_bytes()[:-20])
    fixtures.write_ctm(input_directory / "older.ctm", 12)
    before = {path.name: path.read_bytes() for path in output_directory.iterdir()}
    assert "3 meetings were replayed, and 1 were done before" in run_archive()
    assert (output_directory / "good.ctm.jsonl").read_bytes() == before.pop("good.ctm.jsonl")
    assert {path.read_bytes() for path in output_directory.glob("superseded/*")} == set(
        before.values()
    )


@pytest.mark.slow
def test_every_skipped_entry_is_reported(
    run_archive, input_directory, output_directory, vosk, demo_tracks
):
    encode_audio(input_directory / "call.m4b", demo_tracks[:1, : 3 * SAMPLE_RATE], "aac")
    (input_directory / "standup/later").mkdir(parents=True)
    fixtures.write_ctm(input_directory / "standup/words.ctm", 5)
    for name in ("notes.txt", "standup/chat.txt"):
        (input_directory / name).write_text("hello")
    stderr_text = run_archive()
    assert all(
        f"Skipped {input_directory / n}" in stderr_text for n in ("notes.txt", "standup/chat.txt")
    )
    assert f"Skipped {input_directory / 'standup/later'}" in stderr_text
    assert read_log(output_directory / "call.m4b.jsonl", "end")


@pytest.mark.slow
def test_voices_variable_is_part_of_fingerprint(
    run_archive, input_directory, output_directory, vosk, demo_tracks, monkeypatch
):
    write_wav(input_directory / "room.wav", demo_tracks[:1, : 3 * SAMPLE_RATE])
    run_archive()
    monkeypatch.setenv("STREAMER_VOICES", "1")
    run_archive()
    assert read_log(output_directory / "room.wav.jsonl", "start")[0]["voices"] == "1"


def test_invalid_voices_variable_fails_before_any_job(
    run_archive, input_directory, output_directory, vosk, demo_tracks, monkeypatch
):
    write_wav(input_directory / "ana.wav", demo_tracks[:2, : 3 * SAMPLE_RATE])
    monkeypatch.setenv("STREAMER_VOICES", "many")
    assert "number of voices is 'many'" in run_archive(status=1)
    assert not list(output_directory.glob("*.jsonl"))


@pytest.mark.slow
def test_call_directory_is_one_meeting_and_skipped_file_is_reported_once(
    run_archive, input_directory, output_directory, vosk, demo_tracks
):
    ana, ben = demo_tracks[:2, None, : 15 * SAMPLE_RATE]
    create_zoom_directory(input_directory / "zoom", ana, ben)
    (input_directory / "craig").mkdir()
    encode_audio(input_directory / "craig/1-ana_0.flac", ana, "flac", SAMPLE_RATE)
    encode_audio(
        input_directory / "craig/2-ben_0.flac",
        ana[:, : 3 * SAMPLE_RATE][:, ::-1],
        "flac",
        SAMPLE_RATE,
    )
    (input_directory / "craig/info.txt").write_text("Recording abc")
    (input_directory / "teams.vtt").write_text(
        "WEBVTT\n\n00:01.000 --> 00:02.000\n<v Eve>Hello there.\n"
    )
    stderr_text = run_archive()
    assert stderr_text.count("info.txt") == stderr_text.count("chat.txt") == 1
    assert "Skipped" not in "".join(
        line for line in stderr_text.splitlines() if "Audio Record" in line
    )
    assert {
        path.stem: read_log(path, "start")[0]["speakers"]
        for path in output_directory.glob("*.jsonl")
    } == {
        "zoom": ["AnaSilva", "BenOkoro"],
        "craig": ["ana", "ben"],
        "teams.vtt": ["Eve"],
    }


def test_mix_and_its_copy_are_one_meeting(demo_tracks, tmp_path):
    mix = demo_tracks.sum(0)
    assert find_archive_conflict(write_tracks(tmp_path / "twice", [mix, mix / 2]), True) is None


@pytest.mark.slow
def test_output_directory_may_be_input_directory(input_directory):
    for turns in (5, 6, 7):
        fixtures.write_ctm(input_directory / "a.ctm", turns)
        stderr_text = run_streamer(
            "archive", input_directory, "--output", input_directory, *FAST_OPTIONS
        ).stderr
        assert "1 meetings were replayed" in stderr_text
        assert "Skipped" not in stderr_text


@pytest.mark.slow
def test_directories_of_separate_meetings_are_rejected(
    run_archive, input_directory, output_directory, vosk, demo_tracks
):
    mix = demo_tracks.sum(0)
    write_tracks(
        input_directory / "may", [mix[9 * SAMPLE_RATE : 11 * SAMPLE_RATE], mix[: 6 * SAMPLE_RATE]]
    )
    write_tracks(
        input_directory / "june",
        [mix[: 25 * SAMPLE_RATE], mix[25 * SAMPLE_RATE : 50 * SAMPLE_RATE]],
    )
    (input_directory / "july").mkdir()
    for seed, turns in enumerate((40, 200)):
        fixtures.write_ctm(input_directory / f"july/{seed}.ctm", turns, seed=seed)
    stderr_text = run_archive(status=1)
    assert "may: Its files last from 2 to 6 seconds" in stderr_text
    assert all(f"{name}: Its files all talk at once" in stderr_text for name in ("june", "july"))
    assert "--one-meeting june" in stderr_text
    assert not list(output_directory.glob("*.jsonl"))
    assert "no april" in run_archive("--one-meeting", "april", status=1)
    shutil.rmtree(input_directory / "june")
    assert "but 1 failed" in run_archive("--one-meeting", "may", status=1)
    assert "1 meetings were replayed, and 1 were done before" in run_archive("--one-meeting")


def test_headsets_with_crosstalk_and_shorter_track_are_one_meeting(demo_tracks, tmp_path):
    ana, ben, cleo = add_crosstalk(demo_tracks)
    files = write_tracks(tmp_path / "standup", [ana, ben, cleo[: -15 * SAMPLE_RATE]])
    assert find_archive_conflict(files, is_audio=True) is None


@pytest.mark.real_data
def test_real_tracks_are_one_meeting_and_real_rooms_are_not(test_data, tmp_path):
    excerpts = [sorted(path.glob("?.flac")) for path in (test_data / "audio").glob("*_*")]
    assert {find_archive_conflict(files, True) for files in excerpts if files[1:]} == {None}
    for name in ("EN2002a_0", "EN2004a_0", "EN2005a_0"):
        shutil.copy(test_data / "audio" / name / "room.flac", tmp_path / f"{name}.flac")
    assert find_archive_conflict(sorted(tmp_path.glob("*.flac")), True) == "all talk at once"


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_job_processes_exit_with_command(
    run_archive, input_directory, output_directory, stop_signal
):
    def has_started():
        return any(
            path.is_file() and path.stat().st_size for path in output_directory.rglob("log.jsonl")
        )

    fixtures.write_ctm(input_directory / "a.ctm", 8000)
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with start_streamer(
        "archive", input_directory, "--output", output_directory, preexec_fn=restore_sigint
    ) as process:
        wait_until(has_started, 120)
        workers = psutil.Process(process.pid).children()
        try:
            process.send_signal(stop_signal)
            wait_until(lambda: not any(map(is_running, workers)))
        finally:
            for worker in filter(is_running, workers):
                worker.kill()
    assert process.returncode
    assert not list(output_directory.glob("*.jsonl"))
    fixtures.write_ctm(input_directory / "a.ctm", 5)
    run_archive()
    assert read_log(output_directory / "a.ctm.jsonl")[-1]["type"] == "end"
    assert not list(output_directory.rglob("*unfinished*"))


@pytest.mark.slow
def test_output_directory_is_locked(run_archive, input_directory, output_directory):
    fixtures.write_ctm(input_directory / "a.ctm", 8000)
    with start_streamer("archive", input_directory, "--output", output_directory) as process:
        try:
            wait_until(lambda: list(output_directory.rglob("log.jsonl")), 120)
            process.send_signal(signal.SIGSTOP)
            assert "is in use" in run_archive(status=1)
        finally:
            process.kill()


@pytest.mark.slow
def test_changed_enrolment_sample_or_speaker_model_invalidates_log(
    run_archive, input_directory, ctm, tmp_path
):
    shutil.copy(ctm, input_directory / "a.ctm")
    sample, model = tmp_path / "ana.wav", tmp_path / "voices.onnx"
    options = ("--enrol", f"Ana={sample}", "--speaker-model", model)
    for contents, replayed_count in [("aa", 1), ("aa", 0), ("ba", 1), ("bb", 1)]:
        sample.write_text(contents[0])
        model.write_text(contents[1])
        assert f"{replayed_count} meetings were replayed" in run_archive(*options)
    run_archive("--speaker-model", "campplus")


@pytest.mark.slow
def test_changed_plugin_invalidates_log(input_directory, tmp_path, demo_tracks):
    arguments = ("archive", input_directory, "--output", "out", *FAST_OPTIONS)
    check_plugin_is_fingerprinted(tmp_path, demo_tracks, *arguments)


def test_archive_writes_a_log_per_meeting(run_archive, input_directory, output_directory):
    fixtures.write_ctm(input_directory / "a.ctm", 5)
    assert "1 meetings were replayed" in run_archive()
    assert read_log(output_directory / "a.ctm.jsonl", "act")
    assert "1 were done before" in run_archive()
