"""With cached models, Streamer opens no network connection and stores no device ID.

Each run has a network namespace of its own, so even a failing test sends nothing.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from streamer.corpora.simulated_audio import TTS_VOICES
from streamer.evaluation.benchmark import write_wav
from streamer.model_store.cache import get_cache_directory
from streamer.model_store.loading import get_bundled_model_path
from tests.conftest import require, require_programs
from tests.fixtures import STREAMER

pytestmark = pytest.mark.slow
PYTHON = [sys.executable, "-c"]
API = """
import sys, streamer
with streamer.replay(sys.argv[1]) as session:
    assert any(isinstance(event, streamer.Act) for event in session)
"""


@pytest.fixture
def isolated(tmp_path):
    """Run a command, and return its calls to any address and the files that it created in $HOME."""
    require_programs("unshare", "strace")
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    require(subprocess.run([*unshare, "true"]).returncode == 0, "A network namespace")
    (home := tmp_path / "home").mkdir()
    trace = tmp_path / "trace"
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", calls, "-o", trace]

    def run(*command, **settings):
        # ONNX Runtime disables telemetry if it sees CI variables, so they are not inherited.
        inherited = {
            n: v for n, v in os.environ.items() if n == "PATH" or n.startswith("STREAMER_")
        }
        result = subprocess.run(
            [*map(str, [*unshare, *strace, *command])],
            env=inherited | settings | {"HOME": str(home)},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        network_calls = [line for line in trace.read_text().splitlines() if "AF_INET" in line]
        return network_calls + [path for path in home.rglob("*") if path.is_file()]

    return run


def test_tracer_detects_a_connection(isolated):
    assert isolated(*PYTHON, "import socket; socket.socket().connect_ex(('127.0.0.1', 9))")


def test_demo_makes_no_connection(isolated, vosk, whisper):
    """Paced, as an uploader waits some seconds before its first try."""
    assert isolated(*STREAMER, "demo", "--speed", 4) == []


@pytest.mark.real_data
def test_diarized_replay_with_cached_models_makes_no_connection(
    isolated, vosk, whisper, voices, demo_tracks, tmp_path, monkeypatch
):
    monkeypatch.delenv("STREAMER_WHISPER_MODEL")
    monkeypatch.setenv("STREAMER_CACHE", str(whisper.parents[1]))
    wav = write_wav(tmp_path / "room.wav", demo_tracks[:, : 12 * 16_000].sum(0, keepdims=True))
    assert isolated(*STREAMER, "replay", wav) == []


def test_api_makes_no_connection(isolated, ctm):
    assert isolated(*PYTHON, API, ctm) == []


def test_archive_workers_make_no_connection(isolated, ctm, tmp_path):
    (directory := tmp_path / "in").mkdir()
    ctm.rename(directory / ctm.name)
    assert isolated(*STREAMER, "archive", directory, "--output", tmp_path / "out") == []


def test_cached_piper_voice_makes_no_connection(isolated):
    require(find_spec("piper_tts"), "The voices extra")
    directory = get_cache_directory() / "hub/rhasspy/piper-voices/en/en_US/ljspeech/medium"
    directory.mkdir(parents=True)
    # The voice is only loaded, so any ONNX graph is sufficient.
    with np.load(get_bundled_model_path("mrda", "neural").with_name("network.npz")) as arrays:
        (directory / f"{TTS_VOICES[0]}.onnx").write_bytes(arrays["judge.0"].tobytes())
    config = {"num_symbols": 1, "num_speakers": 1, "phoneme_id_map": {}}
    config |= {"audio": {"sample_rate": 16_000}, "espeak": {"voice": "en-us"}}
    (directory / f"{TTS_VOICES[0]}.onnx.json").write_text(json.dumps(config))
    script = f"import streamer.corpora.simulated_audio as m; m._load_tts_voice({TTS_VOICES[0]!r})"
    assert isolated(*PYTHON, script) == []


def test_telemetry_events_are_disabled_if_onnxruntime_was_imported_first(isolated, ctm):
    """The import has left an id and started the uploader by then, and nothing undoes that."""
    script = f"""
import onnxruntime
from unittest.mock import Mock
onnxruntime.disable_telemetry_events = spy = Mock(wraps=onnxruntime.disable_telemetry_events)
{API}
assert spy.called
"""
    isolated(*PYTHON, script, ctm)
