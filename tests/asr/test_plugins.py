"""Fake recognizers of both public protocols, through the engine-independent stages."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

import streamer
from streamer import StreamerError, Word
from streamer.asr.base import StreamResult
from streamer.asr.second_pass import SecondPassRecognizer
from streamer.audio.vad_segmenter import SpeechChunk
from streamer.core.errors import MAX_WORD_LENGTH
from streamer.core.types import CHUNK_SAMPLES, SAMPLE_RATE, NotEnglish, Phrase, RecognitionUpdate
from tests.asr.speech import (
    SPEAKERS,
    SequentialSecondPass,
    assert_in_order,
    collect_words,
    create_open_segment,
    create_phrase,
    join_words,
    run_streams,
)

TEXT = "Purple lions dream quietly at night."
FIRST_PASS_WORDS = tuple(
    Word(text, 2.8 + 0.5 * index, 3.3 + 0.5 * index)
    for index, text in enumerate("we have to decide".split())
)
PHRASE = create_phrase("ana", FIRST_PASS_WORDS)


class FakePhraseRecognizer:
    name = "fake-phrase"

    def __init__(self, result=TEXT):
        self.result, self.inputs = result, []

    def transcribe(self, samples):
        self.inputs.append(samples.copy())
        samples[:] = 0
        return self.result


class FakeStream:
    """Returns one word for each 0.5 s of audio."""

    def __init__(self):
        self._duration_s = self._word_start = 0.0

    def accept_audio(self, samples):
        self._duration_s += len(samples) / SAMPLE_RATE
        samples[:] = 0
        if self._duration_s - self._word_start < 0.45:
            return StreamResult(unstable_text="wo")
        return self.flush()

    def flush(self):
        start, self._word_start = self._word_start, self._duration_s
        return [Word("word", start, self._duration_s)] if start < self._duration_s else []


class ConstantStream:
    def __init__(self, result, flush_result=()):
        self.accept_audio, self.flush = lambda _: result, lambda: flush_result


class FakeStreamingRecognizer:
    name = "fake-streaming"

    def __init__(self, create_stream=FakeStream):
        self.create_stream = create_stream


class FakeLanguageModel:
    def __init__(self, score):
        self.score_non_english = lambda samples, accurate=False: score


@pytest.fixture(scope="module")
def segment(demo_tracks):
    """The first 6.5 s of Ana's track. She speaks from 2.6 s."""
    return create_open_segment(demo_tracks[0, : 65 * CHUNK_SAMPLES])


def create_segment(first_index, chunk_count):
    samples = np.full(CHUNK_SAMPLES, 0.1, np.float32)
    starts = [(first_index + offset) * CHUNK_SAMPLES for offset in range(chunk_count)]
    return [
        SpeechChunk(0, start, samples, start if start == starts[0] else None, start == starts[-1])
        for start in starts
    ]


def assert_loggable(updates):
    assert (
        msgspec.json.decode(msgspec.json.encode(updates), type=list[RecognitionUpdate]) == updates
    )


@pytest.mark.parametrize(
    ("options", "expected_name", "expected_text"),
    [
        ({"first_pass": FakePhraseRecognizer()}, "fake-phrase", "lions"),
        ({"first_pass": FakeStreamingRecognizer()}, "fake-streaming", "word"),
        (
            {"first_pass": FakeStreamingRecognizer(), "second_pass": FakePhraseRecognizer()},
            "fake-phrase",
            "lions",
        ),
    ],
    ids=["phrase", "streaming", "two-passes"],
)
def test_acts_have_plugin_words_and_name(speech, options, expected_name, expected_text):
    options = streamer.Options(**{"second_pass": "none"} | options)
    with streamer.replay(speech["ana"], options=options) as session:
        acts = [event for event in session if isinstance(event, streamer.Act)]
    assert any(act.recogniser == expected_name and expected_text in act.text for act in acts)


def test_transcribe_receives_private_copy_of_phrase_with_margins(segment, demo_tracks):
    recognizer = FakePhraseRecognizer()
    second_pass = SequentialSecondPass(recognizer, segment)
    second_pass.transcribe(PHRASE)
    second_pass.transcribe(create_phrase("ana", (Word("what", 4.8, 5.5),), previous_end=4.8))
    first, second = recognizer.inputs
    assert first.dtype == np.float32
    np.testing.assert_array_equal(first, demo_tracks[0, 40_000:80_000])
    assert len(second) <= 0.9 * SAMPLE_RATE and second.any()


def test_untimed_words_take_first_pass_times(segment):
    recognizer = FakePhraseRecognizer("We had to decide.")
    words = SequentialSecondPass(recognizer, segment).transcribe(PHRASE)
    assert join_words(words) == "We had to decide."
    assert [(w.start, w.end) for w in words] == [(w.start, w.end) for w in FIRST_PASS_WORDS]


def test_word_times_are_relative_to_samples(segment):
    recognizer = FakePhraseRecognizer([Word("Purple", 0.4, 1.0), Word("lions.", 1.5, 2.25)])
    words = SequentialSecondPass(recognizer, segment).transcribe(PHRASE)
    assert words == [Word("Purple", 2.9, 3.5), Word("lions.", 4.0, 4.75)]


@pytest.mark.parametrize(
    "result",
    [
        [Word("one", math.nan, math.inf), Word("two", 0, 1)],
        [Word("one", -5, 1e30), Word("two", 9, 3)],
        [Word("one", 0, 0), Word("two", 0, 0)],
        [Word("one", None, None), Word("two", None, None)],
        [Word(" one two ", np.float32(0.5), np.float32(1.5)), Word("", 2, 3)],
        ["one", "x" * 5000],
        "one\ntw\ud800o",
    ],
)
def test_invalid_times_and_words_are_repaired(segment, result):
    recognizer = FakePhraseRecognizer(result)
    words = SequentialSecondPass(recognizer, segment).transcribe(PHRASE)
    assert len(words) == 2 and all(len(word.word) <= MAX_WORD_LENGTH for word in words)
    assert_in_order(words, 2.5, 5.0)
    (updates,) = run_streams(recognizer, segment)
    assert len(collect_words(updates)) == 2
    assert_loggable([*updates, RecognitionUpdate("ana", 6, tuple(words))])


@pytest.mark.parametrize(
    "result", [None, 7, b"text", {"text": "a"}, [("a", 0, 1)], [Word(7, 0, 1)], [Word("a", "0", 1)]]
)
def test_wrong_result_type_names_the_recognizer(segment, result):
    with pytest.raises(StreamerError, match=r"'fake-phrase' returned .*; expected"):
        SequentialSecondPass(FakePhraseRecognizer(result), segment).transcribe(PHRASE)


@pytest.mark.parametrize("result", ["", " ".join(map(str, range(1000, 1040)))])
def test_implausible_length_falls_back_to_first_pass(segment, result):
    assert SequentialSecondPass(FakePhraseRecognizer(result), segment).transcribe(PHRASE) is None


def test_noise_is_not_passed_to_plain_recognizer():
    noise = np.random.default_rng(0).normal(0, 0.1, 32000) * np.hanning(32000)
    recognizer, chunks = FakePhraseRecognizer(), create_open_segment(noise.astype(np.float32))
    phrase = Phrase("ana", 0.5, 1.5, (Word("the", 0.5, 1.5),), 0, 2)
    assert SequentialSecondPass(recognizer, chunks).transcribe(phrase) == []
    assert not collect_words(run_streams(recognizer, chunks)[0]) and not recognizer.inputs


def test_glossary_without_scores_matches_only_distinctive_keys(segment):
    recognizer = FakePhraseRecognizer("Will it use data bricks?")
    second_pass = SequentialSecondPass(recognizer, segment, ["IT", "DataBricks", "Grafana"])
    assert join_words(second_pass.transcribe(PHRASE)) == "Will it use DataBricks?"


@pytest.mark.parametrize(("score", "is_english"), [(2.0, True), (6.0, False)])
def test_plain_recognizer_uses_strict_language_threshold(segment, score, is_english):
    model = FakeLanguageModel(score)
    (updates,) = run_streams(FakePhraseRecognizer(), segment, language_model=model)
    assert bool(collect_words(updates)) == is_english == (not updates[-1].not_english)

    second_pass = SecondPassRecognizer(FakePhraseRecognizer(), SPEAKERS, language_model=model)
    for chunk in segment:
        second_pass.accept_audio(chunk)
    audio = second_pass.extract_audio(PHRASE)
    result = second_pass.transcribe_phrase(PHRASE, audio, ())
    assert (second_pass.filter_language(PHRASE, audio, result) != NotEnglish()) == is_english


@pytest.mark.parametrize("max_concurrency", [None, 2])
def test_calls_overlap_across_sessions_only_if_declared(segment, max_concurrency):
    barrier = threading.Barrier(2, timeout=30 if max_concurrency else 0.3)

    class Recognizer:
        name = "barrier"

        def transcribe(self, samples):
            try:
                barrier.wait()
            except threading.BrokenBarrierError:
                return "serial"
            return "concurrent"

    if max_concurrency:
        Recognizer.max_concurrency = max_concurrency
    recognizer = Recognizer()
    sessions = [SequentialSecondPass(recognizer, segment) for _ in range(2)]
    with ThreadPoolExecutor(2) as executor:
        texts = set(executor.map(lambda s: join_words(s.transcribe(PHRASE)), sessions))
    assert texts == {"concurrent" if max_concurrency else "serial"}


@pytest.mark.parametrize("limit", [0, "2", None])
def test_invalid_max_concurrency_is_rejected(limit):
    recognizer = FakePhraseRecognizer()
    recognizer.max_concurrency = limit
    with pytest.raises(StreamerError, match="max_concurrency"):
        SecondPassRecognizer(recognizer, SPEAKERS)


def test_stream_times_are_mapped_across_gated_audio():
    chunks = [*create_segment(10, 7), *create_segment(600, 5)]
    (updates,) = run_streams(FakeStreamingRecognizer(), chunks)
    assert [(w.start, w.end) for w in collect_words(updates)] == [(1, 1.5), (1.5, 1.7), (60, 60.5)]
    assert (updates[0].unstable_words, updates[0].pending_speech_start) == (("wo",), 1.0)
    assert updates[-1].pending_speech_start is None
    assert all(len(update.acoustics) == len(update.words) for update in updates)
    assert chunks[0].samples.all()


def test_stream_without_progress_is_flushed():
    recognizer = FakeStreamingRecognizer(lambda: ConstantStream([], [Word("late", 0, 1)]))
    (updates,) = run_streams(recognizer, create_segment(0, 300))
    assert next(update.at for update in updates if update.words) == pytest.approx(20.1)


def test_stream_times_and_text_are_clamped():
    words = [Word("a" * 999, 1e9, -1), Word("b c", -3, np.float64(0.05))]
    result = StreamResult(words, "x" * 999, Word("d", -1e9, 1e9), -1e9)
    recognizer = FakeStreamingRecognizer(lambda: ConstantStream(result))
    (updates,) = run_streams(recognizer, create_segment(10, 3))
    assert_in_order(collect_words(updates), 1.0, 1.3)
    assert all(len(word.word) <= MAX_WORD_LENGTH for word in collect_words(updates))
    assert_loggable(updates)


@pytest.mark.parametrize(
    "stream",
    [
        None,
        ConstantStream(None),
        ConstantStream("untimed"),
        ConstantStream([Word("a", math.nan, 1)]),
        ConstantStream([Word("a", 0, 1)] * 501),
        ConstantStream(StreamResult(unstable_text=["a"])),
        ConstantStream(StreamResult(pending_speech_start="0")),
        ConstantStream([], None),
    ],
)
def test_invalid_stream_names_the_recognizer(stream):
    with pytest.raises(StreamerError, match=r"'fake-streaming' returned .*; expected"):
        run_streams(FakeStreamingRecognizer(lambda: stream), create_segment(0, 2))


def test_first_pass_exception_becomes_streamer_error(segment):
    phrase_recognizer, stream = FakePhraseRecognizer(), FakeStream()
    phrase_recognizer.transcribe = stream.flush = lambda *_: 1 / 0
    for recognizer in (phrase_recognizer, FakeStreamingRecognizer(lambda: stream)):
        with pytest.raises(StreamerError, match=r"'fake-\w+' failed \(ZeroDivisionError"):
            run_streams(recognizer, segment)
