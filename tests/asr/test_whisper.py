from types import SimpleNamespace

import ctranslate2
import numpy as np
import pytest

from streamer.asr.whisper import WhisperModel
from streamer.core.types import Phrase, Word
from tests.asr.speech import SequentialSecondPass, create_open_segment


def load_mock_model(monkeypatch, directory, width):
    """Return a model whose encoder has `width`, and the list of the frame counts it encodes."""
    frame_counts = []

    def encode(features, to_cpu):
        frame_counts.append(features.shape[2])
        return np.zeros((1, features.shape[2] // 2, width), np.float32)

    backend = SimpleNamespace(is_multilingual=False, n_mels=80, encode=encode)
    monkeypatch.setattr(ctranslate2.models, "Whisper", lambda *_, **__: backend)
    return WhisperModel(directory, "cpu"), frame_counts


@pytest.mark.parametrize(("width", "expected"), [(768, 400), (1024, 3000), (1280, 3000)])
def test_models_wider_than_small_use_full_window(monkeypatch, whisper_directory, width, expected):
    model, frame_counts = load_mock_model(monkeypatch, whisper_directory, width)
    model.encode_window(np.ones(16000, np.float32), 0)
    assert frame_counts[-1] == expected


def test_large_model_does_not_decode_noise(monkeypatch, whisper_directory):
    model, _ = load_mock_model(monkeypatch, whisper_directory, 1280)
    noise = np.random.default_rng(0).normal(0, 0.1, 32000) * np.hanning(32000)
    second_pass = SequentialSecondPass(model, create_open_segment(noise.astype(np.float32)))
    assert second_pass.transcribe(Phrase("ana", 0.5, 1.5, (Word("the", 0.5, 1.5),), 0, 2)) == []
