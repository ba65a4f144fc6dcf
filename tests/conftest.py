import os
import shutil
import tarfile
from pathlib import Path

# As `streamer` does, so that parallel test processes have no idle BLAS threads that spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import huggingface_hub.constants  # noqa: F401  It reads the environment once, before any test changes it.
import numpy as np
import platformdirs
import pytest
from hypothesis import settings

from streamer.audio.recording import Recording
from streamer.evaluation.benchmark import write_wav
from streamer.model_store import whisper_models
from streamer.model_store.cache import ModelUnavailableError
from tests import fixtures

HUB_ENDPOINT = os.environ.get("HF_ENDPOINT", "")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def require(is_present, description):
    if not is_present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{description} is missing")


def require_programs(*names):
    for name in names:
        require(shutil.which(name, path=fixtures.SEARCH_PATH), name)


def pytest_addoption(parser):
    parser.addoption("--fault-runs", type=int, default=4, help="how many seeded fault runs")


def pytest_generate_tests(metafunc):
    if "fault_seed" in metafunc.fixturenames:
        metafunc.parametrize("fault_seed", range(metafunc.config.getoption("--fault-runs")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "microphones" in item.fixturenames:
            item.add_marker("realtime")
        if item.get_closest_marker("realtime") or item.get_closest_marker("real_data"):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """No test sees the user's files or settings, or contacts a model's publisher."""
    for name in [
        name for name in os.environ if name.startswith("STREAMER_") and "TEST" not in name
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("STREAMER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("STREAMER_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("STREAMER_VOSK_MIRROR", f"http://127.0.0.1:{fixtures.reserve_port()}")
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{fixtures.reserve_port()}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    # The second pass and diarization are off unless a test requests `whisper` or `voices`.
    monkeypatch.setenv("STREAMER_RECOGNISER", "vosk")
    monkeypatch.setenv("STREAMER_VOICES", "off")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def hub_access(isolated_environment, monkeypatch):
    """Allow downloads from Hugging Face, for a test that needs a real pretrained model."""
    monkeypatch.setenv("HF_ENDPOINT", HUB_ENDPOINT)


@pytest.fixture(scope="session")
def vosk_directory():
    directory = fixtures.fetch_test_model()
    require(directory, "The Vosk model")
    return directory


@pytest.fixture
def vosk(vosk_directory, isolated_environment, monkeypatch):
    monkeypatch.setenv("STREAMER_VOSK_MODEL", str(vosk_directory))
    return vosk_directory


def fetch_whisper(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STREAMER_CACHE", platformdirs.user_cache_dir("streamer-tests"))
        patch.setenv("HF_ENDPOINT", HUB_ENDPOINT)
        try:
            return whisper_models.locate_model(name)
        except ModelUnavailableError:
            require(False, f"The Whisper model {name}")


@pytest.fixture(scope="session")
def whisper_directory():
    return fetch_whisper(whisper_models.DEFAULT_MODEL)


@pytest.fixture(scope="session")
def language_directory():
    return fetch_whisper(whisper_models.LANGUAGE_MODEL)


@pytest.fixture
def whisper(whisper_directory, language_directory, isolated_environment, monkeypatch):
    monkeypatch.setenv("STREAMER_LANGUAGE_MODEL", str(language_directory))
    monkeypatch.setenv("STREAMER_WHISPER_MODEL", str(whisper_directory))
    monkeypatch.delenv("STREAMER_RECOGNISER")
    return whisper_directory


@pytest.fixture
def voices(test_data, isolated_environment, monkeypatch):
    monkeypatch.setenv("STREAMER_SPEAKER_MODEL", str(path := test_data / "models/campplus.onnx"))
    monkeypatch.delenv("STREAMER_VOICES")
    return path


@pytest.fixture
def broker(tmp_path):
    require_programs("mosquitto", "mosquitto_sub")
    with fixtures.Mosquitto(tmp_path) as running:
        yield running


@pytest.fixture
def microphones():
    require_programs("pulseaudio", "paplay")
    with fixtures.VirtualMicrophones(["ana", "ben"]) as running:
        yield running


@pytest.fixture(scope="session")
def demo_tracks():
    """The synthetic demo as [ana, ben, cleo] by samples."""
    frames = Recording(sorted(fixtures.DEMO.glob("*.opus"))).read_frames()
    return np.concatenate([frame.samples for frame in frames], 1)


@pytest.fixture
def speech(demo_tracks, tmp_path):
    """WAV paths of Ana's first lines (with "release") and Ben's (with "yesterday")."""
    paths = {}
    for name, track in zip(("ana", "ben"), demo_tracks, strict=False):
        first = max(int((abs(track) > 0.05).argmax()) - 4000, 0)
        paths[name] = write_wav(tmp_path / f"{name}.wav", track[None, first : first + 6 * 16000])
    return paths


@pytest.fixture
def ctm(tmp_path):
    return fixtures.write_ctm(tmp_path / "standup.ctm", turns=60)


@pytest.fixture(scope="session")
def test_data():
    directory = os.environ.get("STREAMER_TEST_DATA")
    require(directory, "STREAMER_TEST_DATA, the directory of corpora and real audio,")
    return Path(directory)


@pytest.fixture(scope="session")
def corpora(test_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpora")
    for name in ("mrda", "ami"):
        with tarfile.open(test_data / f"corpora/{name}.tar.xz") as archive:
            archive.extractall(directory, filter="data")
    return directory
