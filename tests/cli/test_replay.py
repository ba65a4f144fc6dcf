"""`replay` and `demo` on audio. The speech is the synthetic demo's."""

import math

import numpy as np
import pytest

import streamer as library
from tests.fixtures import parse_events, run_streamer
from tests.media import SAMPLE_RATE, encode_audio


@pytest.fixture(scope="module")
def short_tracks(demo_tracks):
    return demo_tracks[:, : 22 * SAMPLE_RATE]


@pytest.mark.slow
def test_block_size_and_speed_do_not_change_acts(vosk, short_tracks, tmp_path):
    def replay_acts(path, speed):
        with library.replay(path, speed=speed) as session:
            return [
                (e.label, e.words, e.committed_at) for e in session if isinstance(e, library.Act)
            ]

    quantized = np.round(short_tracks[:2] * 32768) / 32768
    wav_path = encode_audio(tmp_path / "a.wav", quantized, "pcm_s16le", SAMPLE_RATE)
    odd_block_path = encode_audio(
        tmp_path / "a.nut", quantized, "pcm_s16le", SAMPLE_RATE, frame_samples=337
    )
    assert replay_acts(wav_path, math.inf) == replay_acts(odd_block_path, 25) != []


@pytest.mark.slow
def test_directory_of_unequal_tracks_with_accented_names(vosk, short_tracks, tmp_path):
    encode_audio(tmp_path / "Zoe\u0308 Ng.m4a", short_tracks[:1, : 7 * SAMPLE_RATE], "aac")
    encode_audio(tmp_path / "José.flac", short_tracks[1:2], "flac", 44_100)
    (tmp_path / "._José.flac").write_bytes(b"resource fork")
    (tmp_path / "chat.txt").write_text("hello")
    acts = parse_events(run_streamer("replay", tmp_path).stdout, "act")
    assert {act["speaker"] for act in acts} == {"Zoë Ng", "José"}
    assert any("yesterday" in act["text"] for act in acts if act["speaker"] == "José")


@pytest.mark.slow
def test_demo_log_replays_to_same_acts_without_audio(vosk, tmp_path):
    def parse_acts(result):
        return [act | {"run": ""} for act in parse_events(result.stdout, "act")]

    demo_acts = parse_acts(run_streamer("demo", "--log", tmp_path / "log.jsonl"))
    assert {"question", "statement", "backchannel"} <= {act["label"] for act in demo_acts}
    assert parse_acts(run_streamer("replay", tmp_path / "log.jsonl")) == demo_acts
    assert "suggest" in {
        act["label"]
        for act in parse_acts(run_streamer("replay", tmp_path / "log.jsonl", "--tags", "ami"))
    }
