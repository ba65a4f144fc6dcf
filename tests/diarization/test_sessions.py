"""Diarization end to end, with the real speaker model on a downmix of the synthetic demo."""

import asyncio
import json
import signal
import subprocess
from collections import Counter

import numpy as np
import pytest

import streamer
from streamer.evaluation.benchmark import write_wav
from streamer.session_log.reader import SessionLogReader
from tests import fixtures
from tests.fixtures import parse_events, read_log

pytestmark = [pytest.mark.real_data, pytest.mark.usefixtures("vosk", "voices")]

RATE, DURATION_S = 16000, 32
SPEAKERS = ("ana", "ben", "cleo")


@pytest.fixture
def mixture(demo_tracks, tmp_path):
    write_wav(path := tmp_path / "standup.wav", demo_tracks[:, : DURATION_S * RATE].sum(0)[None])
    return path


def map_ids_to_speakers(acts, tracks, offset_s=0.0):
    """Return each ID's true speaker, and check that over 90% of the words are attributed so."""
    counts = Counter()
    for act in acts:
        for word in act["words"]:
            start, end = (round((word[edge] - offset_s) * RATE) for edge in ("start", "end"))
            counts[act["speaker"], SPEAKERS[tracks[:, start:end].std(1).argmax()]] += 1
    speakers = {speaker_id: speaker for (speaker_id, speaker), _ in reversed(counts.most_common())}
    assert sum(counts[pair] for pair in speakers.items()) > 0.9 * counts.total()
    return speakers


def replay_acts(*inputs, **options):
    with streamer.replay(*inputs, options=streamer.Options(**options)) as session:
        return [event.to_dict() for event in session if isinstance(event, streamer.Act)]


def clear_run_ids(acts):
    return [act | {"run": ""} for act in acts]


@pytest.mark.parametrize("recognizer", ["vosk", "both", "whisper"])
def test_recording_is_diarized_and_its_log_replays_identically(
    recognizer, mixture, demo_tracks, request
):
    if recognizer != "vosk":
        request.getfixturevalue("whisper")
    acts = replay_acts(
        mixture, log=(log := mixture.with_suffix(".jsonl")), recogniser=recognizer, drafts=True
    )
    speakers = map_ids_to_speakers(acts, demo_tracks)
    assert speakers == {"standup-1": "ana", "standup-2": "ben", "standup-3": "cleo"}
    assert clear_run_ids(replay_acts(log)) == clear_run_ids(acts)
    assert max(map(len, log.read_text().splitlines())) < 2500  # Too short for an embedding.
    assert not list(log.parent.glob("*.voices"))


def test_interrupted_replay_resumes_to_the_same_log(mixture, speech):
    replay_acts(
        mixture,
        log=(log := mixture.with_suffix(".jsonl")),
        enrol={"Ana": speech["ana"]},
        drafts=True,
    )
    complete_log = log.read_bytes()
    log.write_bytes(complete_log[: len(complete_log) // 2])
    replay_acts(mixture, resume=log)
    assert log.read_bytes() == complete_log


def test_single_speaker_and_named_file_are_not_diarized(mixture, demo_tracks, tmp_path):
    single_speaker = write_wav(tmp_path / "memo.wav", demo_tracks[:1, : DURATION_S * RATE])
    short = write_wav(tmp_path / "two.wav", demo_tracks[:, : 10 * RATE].sum(0)[None])
    assert {act["speaker"] for act in replay_acts(single_speaker)} == {"memo"}
    assert {act["speaker"] for act in replay_acts(f"Ana={short}")} == {"Ana"}
    assert {act["speaker"] for act in replay_acts(short, voices="off")} == {"two"}


def test_enrolled_speakers_get_names_and_unknown_speaker_gets_number(
    mixture, demo_tracks, tmp_path
):
    later = demo_tracks[:, DURATION_S * RATE :]
    samples = [
        f"--enrol={n}={write_wav(tmp_path / f'{n}.wav', later[i : i + 1])}"
        for i, n in ((0, "Ana"), (2, "Cleo"))
    ]
    acts = parse_events(fixtures.run_streamer("replay", mixture, *samples).stdout, "act")
    assert map_ids_to_speakers(acts, demo_tracks) == {
        "Ana": "ana",
        "standup-1": "ben",
        "Cleo": "cleo",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"voices": "0"}, "number of voices"),
        ({"voices": "off", "enrol": ["Ana=a.wav"]}, "drop --enrol"),
        ({"enrol": ["Ana"]}, "NAME=FILE"),
        ({"enrol": ["Ana=silence.wav"]}, "too little speech"),
        ({"speaker_model": "silence.wav"}, "not a speaker model"),
        ({"enrolled": "standup.wav"}, "standup.wav"),
    ],
)
def test_invalid_options_are_reported(options, message, mixture, monkeypatch):
    monkeypatch.chdir(mixture.parent)
    write_wav(mixture.with_name("silence.wav"), np.zeros((1, 2 * RATE)))
    with pytest.raises(streamer.StreamerError, match=message):
        replay_acts(mixture, **options)


class CrashError(Exception):
    pass


def test_speaker_ids_survive_pause_and_resume_and_embeddings_are_deleted_at_end(
    demo_tracks, tmp_path
):
    log, embeddings_path = tmp_path / "log.jsonl", tmp_path / "log.jsonl.voices"
    first, second = demo_tracks[:, : 14 * RATE], demo_tracks[:, 24 * RATE : 40 * RATE]

    async def run_meeting(tracks, has_ended, **options):
        options = streamer.Options(**options)
        async with streamer.stream(["room"], RATE, options=options) as session:
            session.pause()
            await session.push_audio(np.zeros((RATE, 1)))
            session.unpause()
            await session.push_audio(tracks.sum(0)[:, None])
            if not has_ended:
                await anext(e async for e in session if getattr(e, "speaker", "") == "room-2")
                session.name("room-2", "Ben")
                raise CrashError
            assert session.names == {"room-2": "Ben"}
            await session.end_input()
            return [event.to_dict() async for event in session], session.start.at

    with pytest.raises(CrashError):
        asyncio.run(run_meeting(first, False, log=log))
    assert embeddings_path.stat().st_mode & 0o777 == 0o600
    before = map_ids_to_speakers(read_log(log, "act"), first, 1)
    events, at = asyncio.run(run_meeting(second, True, resume=log))
    after = map_ids_to_speakers(
        [e for e in events if e["type"] == "act" and e["start"] > at], second, at + 1
    )
    assert len(before.items() & after.items()) >= 2
    assert len({*before.items(), *after.items()}) == len({*before.values(), *after.values()})
    assert not embeddings_path.exists() and SessionLogReader(log).read_names() == {"room-2": "Ben"}
    transcripts = [
        [(a["speaker"], a["words"]) for a in acts]
        for acts in (replay_acts(log), read_log(log, "act"))
    ]
    assert transcripts[0] == transcripts[1]


@pytest.mark.realtime
def test_setup_enrols_speakers_who_share_one_microphone(microphones, speech, tmp_path):
    room, log, options = tmp_path / "room.toml", tmp_path / "log.jsonl", {"env": microphones.env}
    command = ("setup", "--room", room, "--device", "mic_ana")
    with fixtures.start_streamer(*command, stdin=subprocess.PIPE, **options) as setup:
        for name in ("ana", "ben"):
            print(name.title(), file=setup.stdin, flush=True)
            assert "say a sentence" in setup.stdout.readline()
            microphones.play("ana", speech[name]).wait()
            assert "Found" in setup.stdout.readline()
        assert "room.toml.voices" in setup.communicate("\n")[1]
    assert (embeddings_path := tmp_path / "room.toml.voices").stat().st_mode & 0o777 == 0o600
    assert [v["name"] for v in json.loads(embeddings_path.read_text())["channels"]["room"]] == [
        "Ana",
        "Ben",
    ]
    with fixtures.start_streamer("live", "--room", room, "--log", log, **options) as live:
        try:
            fixtures.wait_until(lambda: read_log(log, "start"), 90)
            microphones.play("ana", speech["ben"]).wait()
            fixtures.wait_until(lambda: read_log(log, "act"), 90)
        finally:
            live.send_signal(signal.SIGINT)
            live.communicate(timeout=60)
    assert read_log(log, "act")[0]["speaker"] == "Ben"
    assert list(tmp_path.glob("*.voices")) == [embeddings_path]
