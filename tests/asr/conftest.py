import pytest

from streamer.asr.vosk import VoskRecognizer
from streamer.asr.whisper import load_whisper
from tests.asr.speech import SPEAKERS, collect_words, run_gate, run_streams


@pytest.fixture(scope="session")
def whisper_model(whisper_directory):
    return load_whisper(whisper_directory)


@pytest.fixture(scope="session")
def chunks(demo_tracks):
    return run_gate(demo_tracks)


@pytest.fixture(scope="session")
def first_pass(chunks, vosk_directory):
    """Vosk's words for the demo, by speaker."""
    updates = run_streams(VoskRecognizer(vosk_directory), chunks, len(SPEAKERS))
    return dict(zip(SPEAKERS, map(collect_words, updates), strict=True))
