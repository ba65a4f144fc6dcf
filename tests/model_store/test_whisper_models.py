"""Downloading and converting a Whisper model from a loopback server."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import ctranslate2
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save

from streamer.asr.whisper import load_whisper
from streamer.core.errors import StreamerError
from streamer.model_store import whisper_models as whisper_models
from streamer.model_store.whisper_models import (
    ModelUnavailableError,
    fetch_model,
    is_cached,
    locate_model,
)
from tests import fixtures
from tests.model_server import serve_models

pytestmark = pytest.mark.slow

WIDTH, TOKENS = 16, 51864


@pytest.fixture(scope="module")
def model_files(whisper_directory):
    """The files of a very small Whisper with random weights."""
    shapes = {
        "encoder.conv1": (WIDTH, 80, 3),
        "encoder.conv2": (WIDTH, WIDTH, 3),
        "encoder.embed_positions": (1500, WIDTH),
        "decoder.embed_positions": (448, WIDTH),
        "decoder.embed_tokens": (TOKENS, WIDTH),
    }
    for side in ("encoder", "decoder"):
        layer, attentions = f"{side}.layers.0", ("self_attn", "encoder_attn")
        matrices = [
            "fc1",
            "fc2",
            *(
                f"{attention}.{role}_proj"
                for attention in attentions
                for role in ("q", "k", "v", "out")
            ),
        ]
        shapes |= {f"{layer}.{name}": (WIDTH, WIDTH) for name in matrices}
        shapes |= {f"{layer}.{name}_layer_norm": (WIDTH,) for name in (*attentions, "final")}
        shapes[f"{side}.layer_norm"] = (WIDTH,)
    rng = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": rng.random(shape, np.float32) for name, shape in shapes.items()
    }
    weights |= {f"model.{name}.bias": np.zeros(WIDTH, np.float32) for name in shapes}
    config = {
        f"{side}_{setting}": 1
        for side in ("encoder", "decoder")
        for setting in ("layers", "attention_heads")
    }
    return {
        "model.safetensors": save(weights),
        "config.json": json.dumps(config | {"vocab_size": TOKENS}).encode(),
        "generation_config.json": b"{}",
        "tokenizer.json": (whisper_directory / "tokenizer.json").read_bytes(),
    }


@pytest.fixture(autouse=True)
def hub(model_files, isolated_environment, monkeypatch):
    with serve_models(model_files) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        digest = hashlib.sha256(model_files["model.safetensors"]).hexdigest()
        monkeypatch.setitem(
            whisper_models.KNOWN_MODELS,
            "base.en",
            whisper_models.KNOWN_MODELS["base.en"]._replace(sha256=digest),
        )
        yield server


def test_default_model_is_downloaded_once_at_pinned_revision(hub):
    progress, size = [], len(hub.files["model.safetensors"])
    assert not is_cached(None)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(
            lambda _: locate_model(None, lambda *step: progress.append(step)), range(2)
        )
    assert first == second == locate_model("base.en") == fetch_model("openai/whisper-base.en")
    assert is_cached(None) and progress == sorted(progress) and progress[-1] == (size, size)
    revision = whisper_models.KNOWN_MODELS["base.en"].revision
    assert sorted(path for method, path, _ in hub.requests if method == "GET") == [
        f"/openai/whisper-base.en/resolve/{revision}/{name}" for name in sorted(hub.files)
    ]
    load_whisper(first)


@pytest.mark.parametrize("name", ["someone/whisper-tuned", "medium.en"])
def test_any_hub_repository_can_be_named(hub, name):
    del hub.files["generation_config.json"]
    assert (locate_model(name) / "model.bin").exists()
    assert all(f"{name}/resolve/main/" in path for _, path, _ in hub.requests)


def test_local_directory_is_converted_once_or_used_directly(hub, tmp_path):
    (source := tmp_path / "downloaded").mkdir()
    for name, content in hub.files.items():
        (source / name).write_bytes(content)
    converted = locate_model(source)
    assert locate_model(str(source)) == converted != source and is_cached(source)
    assert (
        locate_model(shutil.copytree(converted, tmp_path / "converted")) == tmp_path / "converted"
    )
    (source / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(ModelUnavailableError, match="Could not convert"):
        locate_model(source)
    assert not hub.requests


@pytest.mark.parametrize("name", ["bse.en", "/no/such/directory", "../up", "a/b/c", "tests/asr"])
def test_unknown_name_sends_no_request(hub, name):
    with pytest.raises(StreamerError, match="neither a directory"):
        locate_model(name)
    assert not hub.requests


@pytest.mark.parametrize("fault", ["closed", "offline", "missing", "checksum", "page"])
def test_failed_download_leaves_no_file(hub, monkeypatch, fault):
    if fault == "closed":
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{fixtures.reserve_port()}")
    elif fault == "offline":
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    elif fault == "missing":
        del hub.files["tokenizer.json"]
    else:
        hub.files["model.safetensors" if fault == "checksum" else "config.json"] = b"<html>"
    with pytest.raises(ModelUnavailableError, match="--whisper-model"):
        locate_model(None)
    assert not [
        path
        for path in whisper_models.get_cache_directory().glob("whisper/*")
        if path.suffix != ".lock"
    ]


def test_damaged_model_is_repaired(hub):
    weights = locate_model(None) / "model.bin"
    original = weights.read_bytes()
    weights.write_bytes(original[:1000])
    assert not is_cached(None)
    with pytest.raises(StreamerError, match="streamer model fetch"):
        load_whisper(weights.parent)
    assert (locate_model(None) / "model.bin").read_bytes() == original
    weights.write_bytes(original[:-1] + b"?")
    assert (fetch_model(None) / "model.bin").read_bytes() == original


def test_unusable_gpu_falls_back_to_cpu(monkeypatch):
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 1)
    window = load_whisper(locate_model(None)).encode_window(np.ones(16000, np.float32), 0)
    assert len(window.samples) == 16000 and window.encoder_output is not None
