"""Matching a recording to its run, and resuming a log."""

import asyncio
import os
import re
import threading
from contextlib import closing
from datetime import UTC, datetime
from urllib.parse import unquote

import av
import numpy as np
import pytest

from streamer.api import create_replay_source_factory
from streamer.audio.frames import Frame
from streamer.audio.writer import AudioRecorder
from streamer.cli.main import run_command
from streamer.core.events import End, Start, encode_json
from streamer.decoder.annotator import Annotator
from streamer.pipeline.builder import PipelineBuilder
from streamer.pipeline.config import Options
from streamer.pipeline.runner import PipelineRunner
from tests.media import encode_audio as encode_audio

STARTED = datetime(2026, 3, 2, 9, tzinfo=UTC).timestamp()


@pytest.fixture
def replay(vosk, demo_tracks, tmp_path, capfd):
    def run_replay(*options, offset_s=0, status=0):
        audio = tmp_path / "input" / str(offset_s) / "ana.wav"
        audio.parent.mkdir(parents=True, exist_ok=True)
        samples = demo_tracks[:1, offset_s * 16_000 : (offset_s + 4) * 16_000]
        encode_audio(audio, samples, "pcm_s16le", 16_000)
        settings = "--recogniser vosk --voices off --scorer ngram --format jsonl".split()
        assert run_command(["replay", *map(str, (audio, *settings, *options))]) == status

    return run_replay


def get_linked_files(log):
    document = log.parent / "out.eaf"
    assert (
        run_command(["export", str(log), "--to", "eaf", "--output", str(document), "--force"]) == 0
    )
    return list(map(unquote, re.findall(r'RELATIVE_MEDIA_URL="\./(.*?)"', document.read_text())))


def read_samples(path):
    with av.open(str(path)) as container:
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode()])


def write_ended_log(path, started, duration_s=10, speaker="ana"):
    identity = {"meeting": "m", "run": f"run{started}"}
    timestamp = datetime.fromtimestamp(started, UTC).isoformat()
    start = Start(**identity, started=timestamp, speakers=(speaker,), source="audio")
    path.write_bytes(
        encode_json(start) + b"\n" + encode_json(End(**identity, at=duration_s, last_seq=0))
    )
    os.utime(path, (started + duration_s,) * 2)
    return path


@pytest.fixture
def untagged_recording(tmp_path):
    """Ten seconds from `STARTED` on, without a run ID."""
    directory = tmp_path / "m-audio-from-0.0s"
    with closing(AudioRecorder(directory, ["ana"], pytest.fail)) as recorder:
        recorder.write_frames(Frame(index, np.zeros((1, 1600), np.float32)) for index in range(100))
    os.utime(directory, (STARTED + 0.1,) * 2)
    os.utime(directory / "ana.flac", (STARTED + 10,) * 2)
    return ["m-audio-from-0.0s/ana.flac"]


@pytest.mark.slow
def test_recording_follows_its_run_when_the_log_name_is_reused(replay, tmp_path):
    log = tmp_path / "m.jsonl"
    replay("--log", log, "--record")
    first = log.rename(tmp_path / "first.jsonl")
    replay("--log", log, offset_s=1)
    assert get_linked_files(log) == []
    assert run_command(["export", str(log), "--to", "html", "--audio"]) == 1
    log.unlink()
    replay("--log", log, "--record", offset_s=1)
    assert get_linked_files(first) == ["m-audio-from-0.0s/ana.flac"]
    assert get_linked_files(log) == ["m-audio-from-0.0s-2/ana.flac"]


def test_untagged_recording_is_found_for_its_own_log_only(untagged_recording, tmp_path):
    log = write_ended_log(tmp_path / "m.jsonl", STARTED)
    assert get_linked_files(log) == untagged_recording
    renamed = log.rename(tmp_path / "renamed.jsonl")
    assert get_linked_files(write_ended_log(log, STARTED + 11)) == []
    assert get_linked_files(renamed) == untagged_recording


def test_partial_untagged_recording_is_found(untagged_recording, tmp_path):
    log = write_ended_log(tmp_path / "m.jsonl", STARTED, duration_s=30)
    assert get_linked_files(log) == untagged_recording


def test_untagged_recording_is_not_found_for_a_concurrent_run(untagged_recording, tmp_path):
    write_ended_log(tmp_path / "m.jsonl", STARTED)
    assert get_linked_files(write_ended_log(tmp_path / "other.jsonl", STARTED - 1)) == []


@pytest.mark.parametrize("difference", [{}, {"duration_s": 30}, {"speaker": "ben"}])
def test_copied_untagged_recording_needs_the_duration_and_channels_of_its_log(
    untagged_recording, tmp_path, difference
):
    log = write_ended_log(tmp_path / "m.jsonl", STARTED, **difference)
    for path in (file := tmp_path / untagged_recording[0], file.parent):
        os.utime(path)
    assert get_linked_files(log) == ([] if difference else untagged_recording)


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--record"], []])
def test_resumed_replay_completes_its_recording(replay, tmp_path, options):
    log, file = tmp_path / "m.jsonl", tmp_path / "m-audio-from-0.0s" / "ana.flac"
    replay("--log", log, "--record")
    expected_log, expected_samples = log.read_bytes(), read_samples(file)
    log.write_bytes(b"".join(expected_log.splitlines(keepends=True)[:-2]))
    file.write_bytes(partial := file.read_bytes()[: file.stat().st_size // 2])
    replay("--resume", log, *options, offset_s=1, status=1)
    assert file.read_bytes() == partial
    replay("--resume", log, *options)
    assert log.read_bytes() == expected_log
    assert np.array_equal(read_samples(file), expected_samples)
    assert list(tmp_path.glob("*-audio*")) == [file.parent]


def test_resuming_does_not_annotate_on_the_event_loop(ctm, tmp_path, monkeypatch):
    async def run_replay(**options):
        builder = PipelineBuilder(
            create_replay_source_factory([ctm], float("inf")), Options(**options), print
        )
        async with PipelineRunner(builder.build, print) as runner:
            await runner.wait()

    def annotate(_, act):
        threads.add(threading.current_thread())
        return act

    threads, log = set(), tmp_path / "m.jsonl"
    monkeypatch.setattr(Annotator, "annotate", annotate)
    asyncio.run(run_replay(log=log, scorer="ngram"))
    asyncio.run(run_replay(resume=log))
    assert threads and threading.current_thread() not in threads
