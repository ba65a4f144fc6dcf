"""The example plug-in, with the real Moonshine model, on the demo."""

import jiwer
import pytest

import streamer
from examples.moonshine_recognizer import MoonshineRecognizer
from tests.asr.speech import SPEAKERS, join_normalized
from tests.cli.test_other_languages import CLOSING, FRENCH, OPENING, synthesize_speech
from tests.conftest import require
from tests.fixtures import DEMO

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def moonshine():
    try:
        return MoonshineRecognizer()
    except OSError as error:
        require(False, f"The Moonshine model ({error})")


@pytest.mark.parametrize("role", ["second_pass", "first_pass"])
def test_moonshine_transcribes_demo(moonshine, vosk, first_pass, role):
    options = streamer.Options(**{"second_pass": "none", role: moonshine})
    with streamer.replay(*sorted(DEMO.glob("*.opus")), options=options) as session:
        acts = [event for event in session if isinstance(event, streamer.Act)]
    assert sum(act.recogniser == "moonshine" for act in acts) > 0.8 * len(acts)
    assert any(act.label == "question" and act.text.endswith("going?") for act in acts)
    actual = [
        join_normalized(word for act in acts if act.speaker == speaker for word in act.words)
        for speaker in SPEAKERS
    ]
    assert jiwer.wer([join_normalized(first_pass[speaker]) for speaker in SPEAKERS], actual) < 0.2


@pytest.mark.parametrize("role", ["second_pass", "first_pass"])
def test_language_is_detected_without_word_probabilities(moonshine, vosk, whisper, tmp_path, role):
    recording = synthesize_speech(tmp_path / "ana.wav", OPENING, FRENCH, CLOSING)
    with streamer.replay(recording, options=streamer.Options(**{role: moonshine})) as session:
        events = list(session)
    acts = [event for event in events if isinstance(event, streamer.Act)]
    assert {event.cause for event in events if isinstance(event, streamer.Gap)} == {"not_english"}
    assert "ready" in acts[0].text and "week" in acts[-1].text
