"""Scheduling, timeouts and load shedding of the second pass."""

import threading
from contextlib import closing

import pytest

import streamer
from streamer.asr.second_pass import ScoredWords
from streamer.core.types import NotEnglish, Phrase, Word
from streamer.evaluation.benchmark import write_wav
from streamer.pipeline import second_pass_executor
from streamer.pipeline.second_pass_executor import SecondPassExecutor
from streamer.sources.base import Source
from tests.fixtures import wait_until


class FakeRecognizer:
    """Returns the phrase's word in capitals, after calling `on_phrase` with its text."""

    name, max_concurrency = "fake", 2

    def __init__(self, on_phrase=lambda text: None):
        self.on_phrase, self.contexts = on_phrase, {}

    def extract_audio(self, phrase):
        return "audio"

    def transcribe_phrase(self, phrase, audio, previous_words):
        (word,) = phrase.words
        self.on_phrase(word.word)
        self.contexts[word.word] = [previous.word for previous in previous_words]
        return ScoredWords([Word(word.word.upper(), word.start, word.end)], 1.0)

    def filter_language(self, phrase, audio, result):
        return NotEnglish() if phrase.words[0].word == "hola" else result.words


class LiveSource(Source):
    is_live, backlog_s = True, 0.0

    def get_backlog_s(self, at):
        return self.backlog_s


def create_phrase(text, start, channel="ana"):
    end = start + 0.5
    return Phrase(channel, start, end, (Word(text, start, end),), start, end, end)


def test_independent_phrases_run_concurrently():
    barrier = threading.Barrier(2, timeout=30)
    with closing(SecondPassExecutor(FakeRecognizer(lambda _: barrier.wait()))) as executor:
        pending = [executor.submit(create_phrase(*args)) for args in (("a", 0), ("b", 5))]
        assert [wait()[0].word for wait in pending] == ["A", "B"]


def test_context_is_the_second_pass_words_of_adjacent_phrases_on_the_channel():
    phrases = [("a", 0), ("b", 0.5, "ben"), ("c", 0.6), ("d", 1.2), ("e", 9)]
    with closing(SecondPassExecutor(recognizer := FakeRecognizer())) as executor:
        for wait in [executor.submit(create_phrase(*args)) for args in phrases]:
            wait()
    assert recognizer.contexts == {"a": [], "b": [], "c": ["A"], "d": ["A", "C"], "e": []}


def test_failure_ends_a_replay_but_not_live_input():
    recognizer, warnings = FakeRecognizer(lambda text: 1 / (text != "bad")), []
    with (
        closing(SecondPassExecutor(recognizer)) as executor,
        pytest.raises(streamer.StreamerError, match=r"second pass failed \(division"),
    ):
        executor.submit(create_phrase("bad", 0))()
    with closing(SecondPassExecutor(recognizer, LiveSource(["ana"]), warnings.append)) as executor:
        results = [
            executor.submit(create_phrase(t, i))() for i, t in enumerate(["bad", "bad", "ok"])
        ]
    assert results == [None, None, [Word("OK", 2, 2.5)]] and len(warnings) == 1


def test_stall_skips_phrases_until_the_recognizer_returns(monkeypatch):
    monkeypatch.setattr(second_pass_executor, "LIVE_TIMEOUT_S", 0.2)
    release = threading.Event()
    recognizer = FakeRecognizer(lambda _: release.wait())
    with closing(SecondPassExecutor(recognizer, LiveSource(["ana"]))) as executor:
        assert executor.submit(create_phrase("a", 0))() is None
        assert executor.submit(create_phrase("b", 5))() is None
        release.set()
        assert wait_until(lambda: executor.submit(create_phrase("c", 9))())[0].word == "C"
    assert "b" not in recognizer.contexts


def test_stall_is_remembered_after_a_concurrent_phrase_returns(monkeypatch):
    monkeypatch.setattr(second_pass_executor, "LIVE_TIMEOUT_S", 0.2)
    releases = {"a": threading.Event(), "b": threading.Event()}
    recognizer = FakeRecognizer(lambda text: text in releases and releases[text].wait())
    with closing(SecondPassExecutor(recognizer, LiveSource(["ana"]))) as executor:
        pending = [executor.submit(create_phrase(*args)) for args in (("a", 0), ("b", 5))]
        assert [wait() for wait in pending] == [None, None]
        releases["b"].set()
        wait_until(lambda: "b" in recognizer.contexts)
        assert executor.submit(create_phrase("c", 9))() is None
        releases["a"].set()


def test_overload_skips_a_phrase_and_keeps_its_channels_language():
    with closing(SecondPassExecutor(FakeRecognizer(), source := LiveSource(["ana"]))) as executor:
        assert executor.submit(create_phrase("hola", 0))() == NotEnglish()
        source.backlog_s = 2.0
        assert executor.submit(create_phrase("a", 5))() == NotEnglish()
        assert executor.submit(create_phrase("b", 5, "ben"))() is None
        assert executor.last_skipped_at == 5.5


@pytest.mark.real_data
def test_concurrency_changes_no_act(vosk, whisper, voices, demo_tracks, tmp_path, monkeypatch):
    path = write_wav(tmp_path / "mix.wav", demo_tracks[:, : 14 * 16_000].sum(0)[None])
    initialize = SecondPassExecutor.__init__

    def replay_with(worker_count):
        def initialize_with_count(self, recognizer, *arguments):
            recognizer.max_concurrency = worker_count
            initialize(self, recognizer, *arguments)

        monkeypatch.setattr(SecondPassExecutor, "__init__", initialize_with_count)
        with streamer.replay(path) as session:
            return [e.to_dict() | {"run": ""} for e in session if isinstance(e, streamer.Act)]

    sequential = replay_with(1)
    assert len({act["speaker"] for act in sequential}) > 1
    assert replay_with(3) == sequential
