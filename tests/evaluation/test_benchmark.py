"""The `bench` command. CPU and memory depend on the machine, so only their presence is checked."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest

from streamer.evaluation.benchmark import write_wav
from tests.evaluation.plugins import SLEEPING
from tests.fixtures import run_streamer


@pytest.mark.realtime
def test_bench_measures_every_system(vosk, whisper, tmp_path):
    result = run_streamer("bench", "--minutes", 0.1, "--json", tmp_path / "speed.json")
    measurements = json.loads((tmp_path / "speed.json").read_text())
    assert len(measurements) == 12
    assert all(m["value"] > 0 and m["name"] in result.stdout for m in measurements)
    assert sum(bool(m["baseline"]) for m in measurements) == 9


@pytest.mark.realtime
def test_bench_names_plugin_and_reports_its_lag(vosk, speech, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_ASR_DELAY_S", "0.5")
    monkeypatch.chdir(Path(__file__).parents[2])  # The worker processes import the plug-in.
    options = ("--minutes", 0.1, "--second-pass", SLEEPING, "--json", tmp_path / "speed.json")
    run_streamer("bench", speech["ana"], *options)
    measurements = json.loads((tmp_path / "speed.json").read_text())
    cpu, memory, lag, _ = (m for m in measurements if "Vosk and sleepASR" in m["name"])
    assert cpu["value"] > 0 and memory["value"] > 0
    assert 0.3 < lag["value"] - lag["baseline"] < 1.2


def test_bench_rejects_duration_over_limit(vosk):
    assert "two hours" in run_streamer("bench", "--replay-minutes", 121, status=1).stderr


def test_bench_rejects_existing_output_before_running(vosk, tmp_path):
    (path := tmp_path / "speed.json").write_text("mine")
    result = run_streamer("bench", "--minutes", 0.05, "--json", path, status=1)
    assert ("--force" in result.stderr, result.stdout, path.read_text()) == (True, "", "mine")


def test_write_wav_repeats_tracks_to_duration(tmp_path):
    tracks = np.random.default_rng(0).uniform(-1, 1, (2, 1600))
    with wave.open(write_wav(tmp_path / "a.wav", tracks, 0.25)) as file:
        samples = np.frombuffer(file.readframes(10**6), "<i2").reshape(-1, 2).T / 32767
    assert np.allclose(samples, np.tile(tracks, 3)[:, :4000], atol=1e-4)
