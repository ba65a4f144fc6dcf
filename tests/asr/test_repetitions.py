import numpy as np
import pytest

from streamer.asr.base import WordHypothesis
from streamer.asr.hallucination_filters import filter_words
from streamer.asr.repetitions import correct_repetitions
from streamer.core.types import Word
from tests.asr.speech import synthesize_speech


def create_hypothesis(text, start, end):
    words = text.split()
    times = np.linspace(start, end, len(words) + 1).tolist()
    return [
        WordHypothesis(word, *times[index : index + 2], 0.9) for index, word in enumerate(words)
    ]


def correct_text(hypothesis, samples, **options):
    return " ".join(
        w.text for w in filter_words(correct_repetitions(hypothesis, samples, 0, **options))
    )


@pytest.mark.parametrize(
    ("sentence", "decoded_text", "expected"),
    [
        ("nine " * 6, "999999999.", "999999."),
        ("three " * 5, "3-3-3", "3-3-3-3-3"),
        ("wait, " * 7, "Wait, " + "wait, " * 8 + "wait.", "Wait, " + "wait, " * 5 + "wait."),
        ("come on, " * 4, "come on " * 6, "come on come on come on come on"),
        ("ten thousand", "10,000", "10,000"),
        ("that seems reasonable to me", "so " * 20, "so"),
    ],
)
def test_repetition_count_comes_from_audio(sentence, decoded_text, expected):
    samples = synthesize_speech(sentence)
    hypothesis = create_hypothesis(decoded_text, 0.5, len(samples) / 16000 - 0.7)
    assert correct_text(hypothesis, samples) == expected


def test_first_pass_gives_count_for_dissimilar_repetitions():
    samples = synthesize_speech("red, blue, black, green")
    end = len(samples) / 16000 - 0.7
    first_pass = [Word(w.text, w.start, w.end) for w in create_hypothesis("go " * 4, 0.5, end)]
    hypothesis = create_hypothesis("go " * 6, 0.5, end)
    assert correct_text(hypothesis, samples, first_pass=first_pass) == "go go go go"


def test_repetition_of_context_without_audio_is_dropped():
    samples = synthesize_speech("stop, stop")
    end = len(samples) / 16000 - 0.7
    context = [Word(w.text, w.start, w.end) for w in create_hypothesis("stop stop", 0.5, end)]
    assert correct_text(create_hypothesis("stop", end, end), samples, context=context) == ""


@pytest.mark.parametrize("sample_count", [1600, 32000])
def test_loop_over_digital_silence_is_truncated(sample_count):
    hypothesis = create_hypothesis("so " * 9, 0, 2)
    assert correct_text(hypothesis, np.zeros(sample_count, np.float32)) == "so"
