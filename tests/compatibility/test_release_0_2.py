"""The formats and documented calls that version 0.2.0 introduced work with this code."""

import csv
import io
import json
import shutil

import pytest

import streamer
from streamer.evaluation.benchmark import write_wav
from tests.compatibility.releases import Release, build_script_arguments, run_current_python
from tests.fixtures import parse_events, read_log, run_streamer

pytestmark = pytest.mark.slow
SAMPLE_RATE = 16_000

INTERRUPTED_MEETING = """
import sys, wave, streamer
with wave.open({path!r}) as file:
    samples = file.readframes(file.getnframes())
options = streamer.Options(log={log!r}, recogniser="vosk", speaker_model={model!r})
try:
    async with streamer.stream(["room"], 16000, options=options) as session:
        await session.push_audio(samples)
        await anext(event async for event in session if getattr(event, "speaker", "") == "room-2")
        raise InterruptedError
except InterruptedError:
    pass
"""


@pytest.fixture(scope="module")
def release(vosk_directory, whisper_directory, tmp_path_factory):
    environment = {f"STREAMER_{name}": tmp_path_factory.mktemp(name) for name in ("CACHE", "DATA")}
    models = {"STREAMER_VOSK_MODEL": vosk_directory, "STREAMER_WHISPER_MODEL": whisper_directory}
    return Release("0.2.0", environment | models | {"HF_HUB_OFFLINE": 1})


@pytest.fixture
def mix_path(demo_tracks, tmp_path):
    return write_wav(tmp_path / "mix.wav", demo_tracks[:, : 14 * SAMPLE_RATE].sum(0)[None])


def summarize_acts(acts):
    return [(act["speaker"], act["label"], act["words"]) for act in acts]


@pytest.mark.real_data
def test_diarized_two_pass_log_decodes_and_resumes(
    release, mix_path, vosk, whisper, voices, tmp_path
):
    log_path = tmp_path / "log.jsonl"
    release.run_streamer("replay", mix_path, "--speaker-model", voices, "--log", log_path)
    expected = read_log(log_path, "act")
    assert {"mix-1", "mix-2"} <= {act["speaker"] for act in expected}
    assert "whisper" in {act["recogniser"] for act in expected}
    replayed = parse_events(run_streamer("replay", log_path).stdout, "act")
    assert summarize_acts(replayed) == summarize_acts(expected)

    log_path.write_bytes((content := log_path.read_bytes())[: len(content) * 2 // 3])
    run_streamer("replay", mix_path, "--resume", log_path)
    assert summarize_acts(read_log(log_path, "act")) == summarize_acts(expected)


@pytest.mark.real_data
def test_speaker_embeddings_resume_and_enrol(release, mix_path, speech, vosk, voices, tmp_path):
    log_path = tmp_path / "log.jsonl"
    script = INTERRUPTED_MEETING.format(path=mix_path, log=str(log_path), model=str(voices))
    release.run_python(*build_script_arguments(script))
    stored = json.loads((embeddings_path := tmp_path / "log.jsonl.voices").read_text())
    for cluster, name in zip(stored["channels"]["room"], ("Ana", "Ben"), strict=False):
        cluster |= {"name": name, "is_enrolled": True}
    (enrolled_path := tmp_path / "room.toml.voices").write_text(json.dumps(stored))
    with streamer.replay(mix_path, options=streamer.Options(enrolled=enrolled_path)) as session:
        assert {e.speaker for e in session if isinstance(e, streamer.Act)} >= {"Ana", "Ben"}

    with open(speech["ben"], "rb") as file:
        resumed = run_streamer("replay", "-", "--resume", log_path, stdin=file)
    (act,) = [act for act in parse_events(resumed.stdout, "act") if "yesterday" in act["text"]]
    assert act["speaker"] == "room-2" and not embeddings_path.exists()


def test_archive_receipts_count_as_done(release, ctm, speech, vosk, whisper, tmp_path):
    (input_directory := tmp_path / "input").mkdir()
    shutil.copy(ctm, input_directory)
    shutil.copy(speech["ana"], input_directory)
    arguments = ("archive", input_directory, "--output", tmp_path / "output", "--voices", "off")
    release.run_streamer(*arguments)
    logs = {path: path.read_bytes() for path in (tmp_path / "output").glob("*.jsonl")}
    assert len(logs) == 2
    run_streamer(*arguments)
    assert {path: path.read_bytes() for path in (tmp_path / "output").rglob("*.jsonl")} == logs


@pytest.mark.parametrize("suffix", ["csv", "eaf"])
def test_corrected_export_opens(release, ctm, tmp_path, suffix):
    log_path, export_path = tmp_path / "log.jsonl", tmp_path / f"corrected.{suffix}"
    release.run_streamer("replay", ctm, "--log", log_path)
    release.run_streamer("export", log_path, "--to", suffix, "--output", export_path)
    export_path.write_bytes(export_path.read_bytes().replace(b"search page", b"login page"))
    current = run_streamer("export", export_path, "--to", "csv").stdout
    released = release.run_streamer("export", export_path, "--to", "csv")

    def parse_rows(text):
        rows = csv.DictReader(io.StringIO(text.removeprefix("\ufeff")))
        return [[row[key] for key in ("speaker", "label", "start", "end", "text")] for row in rows]

    assert parse_rows(current) == parse_rows(released)
    assert len(parse_rows(current)) == len(read_log(log_path, "act")) and "login page" in current


def test_documented_audio_push_runs(release, speech, vosk):
    (block,) = [code for _, code in release.read_documented_python() if "push_audio" in code]
    prelude = f"""
import asyncio, wave, numpy, streamer
async def my_audio():
    with wave.open({str(speech["ana"])!r}) as file:
        samples = numpy.frombuffer(file.readframes(file.getnframes()), "int16").repeat(3)
    yield numpy.stack([samples, samples * 0], 1)
"""
    stdout = run_current_python(*build_script_arguments(prelude + block))
    assert "decide" in stdout and "'type': 'end'" in stdout


def test_documented_word_push_runs(release):
    (block,) = [code for _, code in release.read_documented_python() if "push_words" in code]
    indented = "".join(f"    {line}\n" for line in block.splitlines())
    script = f"""
import streamer
async with streamer.stream(["ana"]) as session:
{indented}
    print(await anext(event.text async for event in session if isinstance(event, streamer.Act)))
"""
    assert run_current_python(*build_script_arguments(script)) == "any blockers\n"


def test_cached_whisper_is_not_downloaded_again(release, whisper_directory, monkeypatch):
    """`HF_ENDPOINT` is a closed port here, and the release verifies the same directory layout."""
    monkeypatch.setenv("STREAMER_CACHE", cache := str(whisper_directory.parents[1]))
    script = f"""
import os; os.environ["STREAMER_CACHE"] = {cache!r}
from streamer.recognition.whisper import models
print(models.locate("base.en"))
"""
    assert release.run_python("-c", script) == run_streamer("model", "fetch", "base.en").stdout
