"""What each release stored, and the programs written for it, work with this code."""

import asyncio
import csv
import io
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import suppress

import pytest

import streamer
from streamer.evaluation.benchmark import write_wav
from tests import fixtures
from tests.compatibility.releases import (
    RELEASES,
    TIMEOUT_S,
    Release,
    build_script_arguments,
    kill_on_exit,
    run_current_python,
)
from tests.conftest import require_programs
from tests.fixtures import parse_events, read_log, wait_until
from tests.media import encode_audio

pytestmark = pytest.mark.slow
SAMPLE_RATE = 16_000
REPLAYED = ["transcript", "transcript-killed", "audio", "audio-killed"]
LIVE = ["live-killed", "live-killed-paused"]
LIVE_LOGS = [pytest.param(name, marks=pytest.mark.realtime) for name in LIVE]


@pytest.fixture(scope="session", params=RELEASES)
def release(request, vosk_directory, tmp_path_factory):
    """A release with one recognizer and no diarization, which every version supports."""
    environment = {f"STREAMER_{name}": tmp_path_factory.mktemp(name) for name in ("CACHE", "DATA")}
    settings = {"STREAMER_RECOGNISER": "vosk", "STREAMER_VOICES": "off"}
    return Release(request.param, environment | settings | {"STREAMER_VOSK_MODEL": vosk_directory})


@pytest.fixture(scope="session")
def opening_tracks(demo_tracks):
    """Ana and Ben in the first quarter of the synthetic demo."""
    return demo_tracks[:2, : 16 * SAMPLE_RATE]


@pytest.fixture(scope="session")
def inputs(opening_tracks, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    audio = [directory / "ana.m4a", directory / "ben.m4a"]
    for path, track in zip(audio, opening_tracks, strict=True):
        encode_audio(path, track[None], "aac")
    return {"audio": audio, "transcript": [fixtures.write_ctm(directory / "standup.ctm", turns=60)]}


@pytest.fixture(scope="session")
def speech(opening_tracks, tmp_path_factory):
    """A sentence of Ana's that contains the word "decide"."""
    path = tmp_path_factory.mktemp("speech") / "ana.wav"
    return write_wav(path, opening_tracks[:1, int(2.3 * SAMPLE_RATE) : int(6.5 * SAMPLE_RATE)])


def truncate_log(log, is_last):
    """Simulate a kill: return the log up to a record, and a partial line."""
    lines = log.splitlines(keepends=True)
    count = 1 + next(n for n, line in enumerate(lines) if is_last(json.loads(line)))
    return "".join(lines[:count]) + lines[count][:20]


@pytest.fixture(scope="session")
def replayed_logs(release, inputs, tmp_path_factory):
    directory, logs = tmp_path_factory.mktemp("replayed"), {}
    for kind, paths in inputs.items():
        release.run_streamer("replay", *paths, "--meeting", "standup", "--log", directory / kind)
        logs[kind] = (directory / kind).read_text("utf-8")
        middle = (acts := parse_events(logs[kind], "act"))[len(acts) // 2 - 1]
        logs[f"{kind}-killed"] = truncate_log(
            logs[kind], lambda record, at=middle["committed_at"]: record.get("at", 0) > at
        )
    return logs


@pytest.fixture(scope="session")
def room(release, speech, tmp_path_factory):
    """A room file in which the release's `setup` assigned `mic_ana` to Zoë."""
    require_programs("pulseaudio", "paplay")
    path = tmp_path_factory.mktemp("room") / "room.toml"
    command = ("-m", "streamer", "setup", "--room", path)
    with (
        fixtures.VirtualMicrophones(["ana", "ben"]) as microphones,
        kill_on_exit(
            release.start_python(*command, env=microphones.env, stdin=subprocess.PIPE)
        ) as run,
    ):
        print("Zoë", file=run.stdin, flush=True)
        assert "say a sentence" in run.stdout.readline()
        microphones.play("ana", speech)
        assert "mic_ana" in run.stdout.readline()
        run.communicate("\n", TIMEOUT_S)
    return path


def play_until(microphones, speech, condition):
    """Play `speech` repeatedly, as live audio may be dropped under load."""
    player = microphones.play("ana", speech)

    def is_met():
        nonlocal player
        if player.poll() is not None:
            player = microphones.play("ana", speech)
        return condition()

    wait_until(is_met, TIMEOUT_S)
    player.kill()


@pytest.fixture(scope="session")
def live_logs(release, room, speech, tmp_path_factory):
    """Zoë speaks, goes off the record and back, and is speaking again when Streamer is killed."""
    log, (keyboard, terminal) = tmp_path_factory.mktemp("live") / "log.jsonl", pty.openpty()
    screen = bytearray()

    def read_screen():
        with suppress(OSError), open(keyboard, "rb", 0) as file:
            while data := file.read(65536):
                screen.extend(data)

    def read_pauses():
        return [gap for gap in read_log(log, "gap") if gap["reason"] == "paused"]

    def is_mid_act():
        records = read_log(log)
        return collect_words(records, "heard") != collect_words(records, "act")

    threading.Thread(target=read_screen, daemon=True).start()
    command = ("-m", "streamer", "live", "--room", room, "--meeting", "standup", "--log", log)
    with (
        fixtures.VirtualMicrophones(["ana", "ben"]) as microphones,
        kill_on_exit(
            release.start_python(*command, env=microphones.env, stdin=terminal, stdout=terminal)
        ),
    ):
        os.close(terminal)
        wait_until(lambda: "Zoë".encode() in screen, TIMEOUT_S)
        play_until(microphones, speech, lambda: collect_words(read_log(log), "heard"))
        for count in (1, 2):
            os.write(keyboard, b"p")
            wait_until(lambda count=count: len(read_pauses()) == count, TIMEOUT_S)
        play_until(microphones, speech, is_mid_act)
    killed = log.read_text("utf-8")
    return {
        "live-killed": killed,
        "live-killed-paused": truncate_log(killed, read_pauses()[0].__eq__),
    }


@pytest.fixture
def log(request, release, name, tmp_path):
    logs = request.getfixturevalue("live_logs" if name in LIVE else "replayed_logs")
    (path := tmp_path / "standup.jsonl").write_text(logs[name], "utf-8")
    return path


def collect_words(records, kind):
    words = defaultdict(list)
    for record in records:
        for word in record.get("words", ()) if record["type"] == kind else ():
            words[record["speaker"]].append((word["word"], word["start"], word["end"]))
    return words


def decode_events(path, **options):
    with streamer.replay(path, options=streamer.Options(**options)) as session:
        return [event.to_dict() for event in session]


def summarize_acts(acts):
    return [(act["seq"], act["speaker"], act["label"], act["text"]) for act in acts]


def assert_log_continues(log, before):
    after = read_log(log)
    acts = read_log(log, "act")
    assert after[: len(before)] == before
    assert [act["seq"] for act in acts] == list(range(1, len(acts) + 1))
    assert {act["run"] for act in acts} == {before[0]["run"]}
    assert collect_words(after, "act") == collect_words(after, "heard")
    assert (after[-1]["type"], after[-1]["last_seq"]) == ("end", len(acts))


@pytest.mark.parametrize("name", REPLAYED + LIVE_LOGS)
def test_released_log_replays(log):
    events = decode_events(log)
    assert collect_words(events, "act") == collect_words(read_log(log), "heard") != {}
    gaps = {(gap["reason"], gap["start"]) for gap in read_log(log, "gap")}
    assert {(e["reason"], e["start"]) for e in events if e["type"] == "gap"} == gaps


@pytest.mark.parametrize("name", REPLAYED + LIVE_LOGS)
def test_released_log_exports(log):
    rows = csv.DictReader(
        io.StringIO(fixtures.run_streamer("export", log, "--to", "csv").stdout[1:])
    )
    # An export has capitals, as in "I", where Vosk has none.
    exported = summarize_acts(
        row | {"seq": int(row["seq"]), "text": row["text"].lower()} for row in rows
    )
    assert sorted(exported) == summarize_acts(read_log(log, "act")) != []


@pytest.mark.parametrize("name", LIVE_LOGS[:1])
@pytest.mark.parametrize("format_name", ["md", "html", "vtt", "eaf"])
def test_released_log_exports_to_every_other_format(log, format_name):
    document = fixtures.run_streamer("export", log, "--to", format_name).stdout.lower()
    for word, *_ in collect_words(read_log(log), "act")["Zoë"]:
        assert word.split("'")[0] in document


@pytest.mark.parametrize("name", REPLAYED + LIVE_LOGS)
def test_released_log_is_published(log, broker):
    acts = read_log(log, "act")
    with fixtures.MosquittoSubscriber(broker) as subscriber:
        fixtures.run_streamer("publish", log, "--mqtt", broker.url)
        wait_until(lambda: len(subscriber.messages("act")) >= len(acts))
    # Fields may have been added since.
    assert [{key: m[key] for key in acts[0]} for m in subscriber.messages("act")] == acts


@pytest.mark.parametrize("name", REPLAYED)
def test_released_replay_resumes(log, name, inputs, replayed_logs, vosk, whisper):
    kind, before = name.removesuffix("-killed"), read_log(log)
    fixtures.run_streamer("replay", *inputs[kind], "--resume", log)
    assert_log_continues(log, before)
    assert collect_words(read_log(log), "act") == collect_words(
        parse_events(replayed_logs[kind]), "act"
    )


@pytest.mark.parametrize("name", LIVE_LOGS)
def test_released_live_meeting_resumes_in_its_room(
    log, name, room, microphones, speech, vosk, whisper
):
    before = read_log(log)
    command = ("live", "--room", room, "--resume", log)
    with kill_on_exit(fixtures.start_streamer(*command, env=microphones.env)) as run:
        wait_until(lambda: len(read_log(log, "start")) > 1 or run.poll() is not None, TIMEOUT_S)
        assert run.poll() is None, run.stderr.read()
        if name.endswith("paused"):
            microphones.play("ana", speech).wait()
        else:
            play_until(
                microphones, speech, lambda: collect_words(read_log(log)[len(before) :], "heard")
            )
        run.send_signal(signal.SIGINT)
        stderr = run.communicate(timeout=TIMEOUT_S)[1]
    assert run.returncode == 0, stderr
    assert_log_continues(log, before)
    new_words = collect_words(read_log(log)[len(before) :], "heard")
    assert list(new_words) == ([] if name.endswith("paused") else ["Zoë"])


@pytest.mark.parametrize(
    "model",
    [f"{scorer}/{tags}" for scorer in ("ngram", "dbn", "neural") for tags in ("mrda", "ami")],
)
def test_released_shipped_model_decodes_alike(release, inputs, model):
    assert_decodes_alike(release, release.source / f"models/{model}.json", *inputs["transcript"])


def test_model_trained_by_release_decodes_alike(release, inputs, replayed_logs, tmp_path):
    for split in ("train", "dev"):
        (tmp_path / "ours" / split).mkdir(parents=True)
        (tmp_path / f"ours/{split}/{split}.jsonl").write_text(replayed_logs["transcript"], "utf-8")
    release.run_streamer("train", "ngram", tmp_path / "ours", "--output", tmp_path)
    assert_decodes_alike(release, tmp_path / "ngram/ours.json", *inputs["transcript"])


def assert_decodes_alike(release, model, transcript):
    old = parse_events(release.run_streamer("replay", transcript, "--model", model), "act")
    new = [event for event in decode_events(transcript, model=model) if event["type"] == "act"]
    assert collect_words(new, "act") == collect_words(old, "act")
    # The search may improve, so a few acts may differ.
    old, new = ({(a["speaker"], a["label"], a["start"], a["end"]) for a in x} for x in (old, new))
    assert len(old & new) >= 0.9 * len(old) > 0


def find_documented_python(release, call):
    (block,) = [code for _, code in release.read_documented_python() if f"streamer.{call}(" in code]
    return block


def build_subscriber_arguments(release, broker):
    """Return the arguments that run the documented subscriber against `broker`."""
    block = find_documented_python(release, "subscribe").replace(
        "mqtt://localhost:1883", broker.url
    )
    assert broker.url in block
    return build_script_arguments(block)


def format_acts(acts):
    return [" ".join(map(str, act)) for act in summarize_acts(acts)]


def test_released_subscribe_catches_up_with_a_new_publisher_and_follows_it(
    release, broker, opening_tracks, vosk, whisper, tmp_path
):
    log = tmp_path / "log.jsonl"
    options = streamer.Options(meeting="standup", mqtt=broker.url, log=log)

    async def run_meeting():
        async with streamer.stream(["ana", "ben"], SAMPLE_RATE, options=options) as session:
            await session.push_audio(opening_tracks[:, : 9 * SAMPLE_RATE].T)
            async for event in session:
                if isinstance(event, streamer.Act):
                    break
            with kill_on_exit(
                release.start_python(*build_subscriber_arguments(release, broker))
            ) as old:
                first = await asyncio.to_thread(old.stdout.readline)
                session.pause()
                await session.push_audio(opening_tracks[:, 9 * SAMPLE_RATE : 10 * SAMPLE_RATE].T)
                session.unpause()
                await session.push_audio(opening_tracks[:, 10 * SAMPLE_RATE :].T)
                await session.end_input()
                rest = await asyncio.to_thread(old.stdout.read)
                assert await asyncio.to_thread(old.wait) == 0
                return first + rest

    stdout = asyncio.run(asyncio.wait_for(run_meeting(), TIMEOUT_S))
    assert stdout.splitlines() == format_acts(read_log(log, "act"))
    assert read_log(log, "gap")
    assert "whisper" in {act["recogniser"] for act in read_log(log, "act")}


@pytest.fixture
def published(replayed_logs, broker, tmp_path):
    (log := tmp_path / "published.jsonl").write_text(replayed_logs["transcript"], "utf-8")
    command = ("publish", log, "--mqtt", broker.url, "--stay")
    with kill_on_exit(fixtures.start_streamer(*command)) as server:
        assert "Answering" in server.stderr.readline()
        yield read_log(log, "act")


def test_released_documented_subscribe_runs(release, broker, published):
    assert run_current_python(
        *build_subscriber_arguments(release, broker)
    ).splitlines() == format_acts(published)


def test_released_documented_replay_runs(release, inputs, vosk, whisper, tmp_path):
    for path in inputs["audio"]:
        shutil.copy(path, tmp_path)
    stdout = run_current_python(
        *build_script_arguments(find_documented_python(release, "replay")), cwd=tmp_path
    ).lower()
    assert re.search(r"^ana \w+ .*decide", stdout, re.M)
    assert re.search(r"^ben \w+ .*yesterday", stdout, re.M)


def test_released_names_are_still_exported(release):
    names = release.run_python("-c", "import streamer; print(*streamer.__all__)").split()
    assert "subscribe" in names
    assert all(name in streamer.__all__ and getattr(streamer, name) for name in names)


def test_released_summariser_runs(release, broker, published):
    stdout = run_current_python(release.source / "examples/summariser.py", broker.url, "standup")
    _, *summary = stdout.split("Summary up to")[-1].splitlines()
    assert sum(" replies: " not in line for line in summary) == 5
    assert all(any(repr(act["text"]) in line for act in published) for line in summary)


def test_released_language_model_example_runs(release, broker, published):
    stdout = run_current_python(
        release.source / "examples/language_model.py", broker.url, "standup"
    )
    expected = [act for act in published if act["label"] not in ("backchannel", "floor_grabber")]
    prompted = [json.loads(line) for line in stdout.splitlines() if line.startswith("{")]
    assert [act["text"] for act in prompted] == [act["text"] for act in expected] != []


def test_released_in_process_example_runs(release, inputs):
    stdout = run_current_python(release.source / "examples/in_process.py", *inputs["transcript"])
    assert "asked 'did anyone test the new search page" in stdout


def test_released_assistant_runs_on_a_recording(release, inputs, vosk, whisper):
    stdout = run_current_python(release.source / "examples/assistant.py", *inputs["audio"])
    assert "yields to 'ana'" in stdout
    assert "yields to 'ben'" in stdout


@pytest.mark.realtime
def test_released_assistant_runs_on_a_microphone(release, microphones, speech, vosk, tmp_path):
    command, stdout = [sys.executable, release.source / "examples/assistant.py"], tmp_path / "out"
    with (
        stdout.open("w") as file,
        kill_on_exit(subprocess.Popen(command, env=microphones.env, stdout=file)) as run,
    ):
        play_until(microphones, speech, lambda: "yields" in stdout.read_text() or run.poll())
        assert run.poll() is None
    assert "yields to 'room'" in stdout.read_text()
