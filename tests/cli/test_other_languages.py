"""Synthetic speech in other languages, through the real recognizers."""

import subprocess
import wave

import pytest

import streamer
from tests.conftest import require_programs
from tests.fixtures import parse_events, run_streamer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("vosk", "whisper")]

OPENING = ("en-us", "The new warehouse will not be ready until next year.")
CLOSING = ("en-us", "We should talk about the budget before the end of the week.")
FRENCH = ("fr", "Nous devons envoyer le rapport à tous les clients avant la fin du mois prochain.")


def synthesize_speech(path, *sentences):
    """Write `sentences`, each a (voice, text), with a pause of 1.5 s after each."""
    require_programs("espeak-ng")
    with wave.open(str(path), "wb") as output:
        output.setparams((1, 2, 22050, 0, "NONE", ""))
        for voice, text in sentences:
            sentence_path = path.with_name("sentence.wav")
            subprocess.run(["espeak-ng", "-v", voice, "-w", sentence_path, text], check=True)
            with wave.open(str(sentence_path)) as sentence:
                output.writeframes(sentence.readframes(sentence.getnframes()) + bytes(3 * 22050))
    return path


def summarize_events(text):
    events = (event for event in parse_events(text) if event["type"] in ("act", "gap"))
    return [(e["type"], e["start"], e["end"], e.get("text"), e.get("cause")) for e in events]


@pytest.mark.parametrize("preset", ["both", "whisper"])
def test_language_switch_is_gap_and_english_is_transcribed(tmp_path, preset):
    recording = synthesize_speech(tmp_path / "ana.wav", OPENING, FRENCH, CLOSING)
    log = tmp_path / "log.jsonl"
    result = run_streamer("replay", recording, "--recogniser", preset, "--log", log)

    gap, acts = parse_events(result.stdout, "gap")[-1], parse_events(result.stdout, "act")
    assert (gap["cause"], gap["ongoing"]) == ("not_english", False)
    assert all(act["end"] < 4.0 or act["start"] > gap["end"] for act in acts)
    assert "ready" in acts[0]["text"] and "week" in acts[-1]["text"]
    assert result.stderr.count("the speech is not English") == 1
    assert summarize_events(run_streamer("replay", log).stdout) == summarize_events(result.stdout)
    assert "the speech is not English" in run_streamer("export", log, "--to", "csv").stdout


def test_recording_without_english_raises_error(tmp_path):
    events = []
    with (
        pytest.raises(streamer.StreamerError, match="not English"),
        streamer.replay(synthesize_speech(tmp_path / "ana.wav", FRENCH)) as session,
    ):
        events += session
    assert [type(event) for event in events] == [
        streamer.Start,
        streamer.Gap,
        streamer.Gap,
        streamer.End,
    ]


def test_unavailable_language_model_warns_once(tmp_path, monkeypatch):
    monkeypatch.delenv("STREAMER_LANGUAGE_MODEL")
    result = run_streamer("replay", synthesize_speech(tmp_path / "ana.wav", OPENING))
    assert result.stderr.count("other languages will not be detected") == 1
    assert parse_events(result.stdout, "act")
