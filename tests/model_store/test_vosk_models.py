"""Downloading a Vosk model from a loopback server, and loading it."""

import hashlib
import json
import shutil
import sys
import tempfile
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pytest

from streamer.asr import vosk as vosk_recognizer
from streamer.core.errors import StreamerError
from streamer.model_store import vosk_models as vosk_models
from tests.fixtures import DEMO, parse_events, run_streamer

LARGER_MODEL = "vosk-model-en-us-0.22-lgraph"
FILES = {"am/final.mdl": "network", "conf/model.conf": "options", "graph/Gr.fst": "grammar"}


@pytest.fixture
def mirror_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "site").mkdir()
    for name in (vosk_models.DEFAULT_MODEL, LARGER_MODEL):
        with zipfile.ZipFile(directory / f"{name}.zip", "w") as archive:
            for file, content in FILES.items():
                archive.writestr(f"{name}/{file}", content)
    md5 = hashlib.md5((directory / f"{LARGER_MODEL}.zip").read_bytes()).hexdigest()
    (directory / "model-list.json").write_text(
        json.dumps([{"name": LARGER_MODEL, "md5": md5, "lang": "en"}])
    )
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("STREAMER_VOSK_MIRROR", f"http://127.0.0.1:{server.server_port}")
        yield directory
        server.shutdown()


def test_model_is_downloaded_once_with_progress(mirror_directory):
    progress = []
    directory = vosk_models.locate_model(LARGER_MODEL, lambda *step: progress.append(step))
    size = (mirror_directory / f"{LARGER_MODEL}.zip").stat().st_size
    assert progress[-1] == (size, size)
    (mirror_directory / f"{LARGER_MODEL}.zip").unlink()
    assert run_streamer("model", "fetch", LARGER_MODEL).stdout.strip() == str(directory)
    assert [
        line.split()[0] for line in run_streamer("model").stdout.splitlines() if " fetched " in line
    ] == [LARGER_MODEL]


def test_wrong_checksum_leaves_no_directory(mirror_directory):
    with pytest.raises(StreamerError, match="checksum"):
        vosk_models.locate_model(None)
    assert not [path for path in vosk_models.get_cache_directory().iterdir() if path.is_dir()]


def test_unreachable_mirror_reports_manual_steps(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (
        f"/{vosk_models.DEFAULT_MODEL}.zip yourself"
        in run_streamer("model", "fetch", status=1).stderr
    )


def test_directory_without_model_is_rejected(tmp_path):
    with pytest.raises(StreamerError, match="neither a directory"):
        vosk_models.locate_model(tmp_path)


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


def write_model_files(directory, **changes):
    """Write a model without a manifest, as manual extraction or an earlier release does."""
    for file, content in (FILES | changes).items():
        (directory / file).parent.mkdir(parents=True, exist_ok=True)
        (directory / file).write_text(content)
    return directory


CORRUPTIONS = {
    "missing": Path.unlink,
    "truncated": lambda path: path.write_text(path.read_text()[:3]),
    "garbled": lambda path: path.write_text(path.read_text().upper()),
    "directory missing": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("file", ["am/final.mdl", "graph/Gr.fst"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_fetch_repairs_damaged_model(mirror_directory, file, corruption):
    directory = vosk_models.locate_model(LARGER_MODEL)
    CORRUPTIONS[corruption](directory / file)
    run_streamer("model", "fetch", LARGER_MODEL)
    assert read_files(directory).items() >= FILES.items()


def test_damaged_model_is_reported_and_not_repaired_implicitly(mirror_directory):
    CORRUPTIONS["truncated"](vosk_models.locate_model(LARGER_MODEL) / "graph/Gr.fst")
    with pytest.raises(StreamerError, match=f"damaged.*`streamer model fetch {LARGER_MODEL}`"):
        vosk_models.locate_model(LARGER_MODEL)
    assert " damaged " in run_streamer("model").stdout


def test_repair_preserves_replaced_and_added_files(mirror_directory):
    directory = vosk_models.get_cache_directory() / LARGER_MODEL
    for edit in ("first edit", "second edit"):
        write_model_files(directory, **{"conf/model.conf": edit, "notes.txt": "mine"})
        run_streamer("model", "fetch", LARGER_MODEL)
    assert read_files(directory).items() >= (FILES | {"notes.txt": "mine"}).items()
    assert {"first edit", "second edit"} <= set(read_files(directory).values())


def test_failed_repair_changes_nothing(mirror_directory):
    CORRUPTIONS["truncated"]((directory := vosk_models.locate_model(LARGER_MODEL)) / "graph/Gr.fst")
    expected = read_files(directory)
    (mirror_directory / f"{LARGER_MODEL}.zip").write_text("not what was published")
    assert "checksum" in run_streamer("model", "fetch", LARGER_MODEL, status=1).stderr
    assert read_files(directory) == expected


def test_model_without_manifest_is_usable_offline():
    directory = write_model_files(vosk_models.get_cache_directory() / LARGER_MODEL)
    assert vosk_models.locate_model(LARGER_MODEL) == directory
    result = run_streamer("model", "fetch", LARGER_MODEL)
    assert result.stdout.strip() == str(directory)
    assert "not checked" in result.stderr


def test_custom_directory_is_never_modified(mirror_directory, tmp_path):
    custom_directory = write_model_files(
        tmp_path / "own" / LARGER_MODEL, **{"graph/Gr.fst": "my own grammar"}
    )
    expected = read_files(custom_directory)
    run_streamer("model", "fetch", custom_directory)
    run_streamer("model", "fetch", LARGER_MODEL, cwd=custom_directory.parent)
    vosk_models.get_cache_directory().mkdir(exist_ok=True)
    (vosk_models.get_cache_directory() / LARGER_MODEL).symlink_to(custom_directory)
    run_streamer("model", "fetch", LARGER_MODEL)
    assert read_files(custom_directory) == expected
    (custom_directory / "am/final.mdl").unlink()
    assert "link" in run_streamer("model", "fetch", LARGER_MODEL, status=1).stderr
    assert not (custom_directory / "am/final.mdl").exists()


@pytest.fixture
def vosk_copy(vosk_directory, tmp_path):
    return shutil.copytree(vosk_directory, tmp_path / "Zoë Ōta" / "model")


def test_model_with_filter_bank_features_runs(vosk_copy):
    """The network was trained on MFCCs of the same dimension, so the words are meaningless."""
    (vosk_copy / "conf/mfcc.conf").unlink()
    (vosk_copy / "conf/fbank.conf").write_text("--num-mel-bins=40\n")
    result = run_streamer("replay", DEMO / "cleo.opus", "--vosk-model", vosk_copy)
    assert parse_events(result.stdout, "end")


@pytest.mark.parametrize("file", ["conf/mfcc.conf", "graph/HCLr.fst", "ivector/final.ie"])
def test_incomplete_model_is_rejected_on_load(vosk_copy, file):
    (vosk_copy / file).unlink()
    with pytest.raises(StreamerError, match="could not load"):
        vosk_recognizer.load_vosk(vosk_copy)


def test_model_loads_from_non_ascii_path_on_simulated_windows(vosk_copy, tmp_path, monkeypatch):
    """On Windows, Vosk opens only ASCII paths, and users can create junctions but not symlinks."""
    link, load = Path.symlink_to, vosk_recognizer.vosk.Model

    def raise_permission_error(*_, **__):
        raise OSError("a required privilege is not held")

    def load_from_ascii(path):
        assert path.isascii()
        assert Path(path, "am/final.mdl").samefile(vosk_copy / "am/final.mdl")
        return load(path)

    junctions = SimpleNamespace(CreateJunction=lambda target, name: link(Path(name), target))
    monkeypatch.setitem(sys.modules, "_winapi", junctions)
    monkeypatch.setattr(vosk_recognizer, "sys", SimpleNamespace(platform="win32"), raising=False)
    monkeypatch.setattr(Path, "symlink_to", raise_permission_error)
    monkeypatch.setattr(tempfile, "tempdir", str(vosk_copy.parent))
    monkeypatch.setenv("PROGRAMDATA", str(tmp_path))
    monkeypatch.setattr(vosk_recognizer.vosk, "Model", load_from_ascii)
    assert vosk_recognizer.load_vosk(vosk_copy).vosk_model_find_word("meeting") > 0
    assert (vosk_copy / "am/final.mdl").exists()
