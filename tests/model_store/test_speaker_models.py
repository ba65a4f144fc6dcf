"""Downloading the speaker model from a loopback server."""

import hashlib
from argparse import Namespace

import pytest

from streamer.cli.commands.model import run_model
from streamer.core.errors import StreamerError
from streamer.model_store import speaker_models
from streamer.model_store.cache import ModelUnavailableError, fetch_hub_file
from streamer.model_store.download import RemoteFileNotFoundError
from tests.fixtures import parse_events, run_streamer
from tests.model_server import serve_models

CONTENT = b"a network"


@pytest.fixture
def served_files(monkeypatch):
    monkeypatch.setattr(speaker_models, "SHA256", hashlib.sha256(CONTENT).hexdigest())
    with serve_models({speaker_models.FILENAME: CONTENT}) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server.files


def test_default_model_is_downloaded_once(served_files):
    progress = []
    path = speaker_models.locate_model(None, lambda *step: progress.append(step))
    served_files.clear()
    assert speaker_models.locate_model(None) == path and path.read_bytes() == CONTENT
    assert progress == [(len(CONTENT), len(CONTENT))]


def test_fetch_hub_file_downloads_once(served_files):
    with pytest.raises(RemoteFileNotFoundError):
        fetch_hub_file("someone/model", "vocab.txt")
    served_files["vocab.txt"] = CONTENT
    path = fetch_hub_file("someone/model", "vocab.txt")
    served_files.clear()
    assert fetch_hub_file("someone/model", "vocab.txt") == path and path.read_bytes() == CONTENT


def test_model_command_lists_fetches_and_repairs_speaker_model(served_files, capsys):
    def get_list_row():
        run_model(Namespace(action="list"))
        return next(line for line in capsys.readouterr().out.splitlines() if "CAM++" in line)

    assert "fetched" not in get_list_row()
    run_model(Namespace(action="fetch", name="campplus"))
    assert "fetched" in get_list_row()
    speaker_models.get_cache_path().write_bytes(b"a netwOrk")
    assert "damaged" in get_list_row()
    run_model(Namespace(action="fetch", name="campplus"))
    assert "fetched" in get_list_row()


def test_wrong_checksum_leaves_no_file(served_files):
    served_files[speaker_models.FILENAME] = b"something else"
    with pytest.raises(ModelUnavailableError, match="checksum"):
        speaker_models.locate_model(None)
    assert not [
        path for path in speaker_models.get_cache_path().parent.iterdir() if path.stat().st_size
    ]


def test_missing_custom_model_does_not_fall_back_to_default(served_files, tmp_path):
    with pytest.raises(StreamerError, match="no speaker model at"):
        speaker_models.locate_model(tmp_path / "missing.onnx")


@pytest.mark.slow
def test_unavailable_model_disables_diarization(served_files, vosk, speech):
    served_files.clear()
    result = run_streamer("replay", speech["ana"], "--voices", "auto")
    assert "status 404" in result.stderr and "without speaker diarization" in result.stderr
    assert {act["speaker"] for act in parse_events(result.stdout, "act")} == {"ana"}
