"""Runs the real command with scripted recognizer plug-ins instead of Vosk and Whisper.

A fork server imports this module once, so that no run pays for imports or for loading a model.
"""

import json
import os
import sys
import threading
import time
from importlib import import_module
from unittest.mock import patch

from msgspec.structs import replace

from streamer.asr.registry import AsrConfig
from streamer.asr.second_pass import ScoredWords
from streamer.cli.main import run_command
from streamer.core.types import SAMPLE_RATE, Word
from streamer.model_store.loading import get_bundled_model_path, load_model
from streamer.pipeline import config, second_pass_executor
from tests.fixtures import PHRASES, read_log

TIMEOUT_S = 0.4
STALLS_S = {"stalls briefly": 0.1, "stalls past the timeout": 0.7, "stalls for ever": None}
SECOND_PASS_FAULTS = ("crashes", *STALLS_S)
PLUGIN_OPTIONS = (
    *("--first-pass", f"{__name__}:FakeFirstPass"),
    *("--second-pass", f"{__name__}:FakeSecondPass"),
)
_WORD_S = 0.25
_VOCABULARY = " ".join(PHRASES).split()


class FakeFirstPass:
    """Recognizes one word per `_WORD_S` of speech, and sleeps for `delay_s` after each segment."""

    name, delay_s = "fake-first", 0.0

    def __init__(self):
        self._first_sample, self._next_start = 0, None

    def create_stream(self):
        return FakeFirstPass()

    def set_position(self, first_sample, is_last):
        self._first_sample = first_sample

    def accept_audio(self, samples):
        now, words = (self._first_sample + len(samples)) / SAMPLE_RATE, []
        if self._next_start is None:
            self._next_start = round(self._first_sample / SAMPLE_RATE, 2)
        while (end := round(self._next_start + _WORD_S, 2)) <= now:
            text = _VOCABULARY[int(end / _WORD_S) % len(_VOCABULARY)]
            words.append(Word(text, self._next_start, end))
            self._next_start = end
        return words

    def flush(self):
        self._next_start = None
        time.sleep(self.delay_s)
        return []


class FakeSecondPass:
    """Converts words to upper case. Each (time, fault) in `schedule` occurs once across resumes.

    It is selected as a plug-in, but also replaces `SecondPassRecognizer`, which would hide the
    phrase from it and reject the synthetic audio as noise.
    """

    name, max_concurrency = "fake-second", 2

    def __init__(self, schedule=(), fault_log=None):
        self._fault_log, self._lock = fault_log, threading.Lock()
        self._schedule = list(schedule[len(read_log(fault_log, "fault")) :] if fault_log else ())

    def transcribe(self, samples):
        raise NotImplementedError

    def accept_audio(self, chunk):
        pass

    def extract_audio(self, phrase):
        return ()

    def transcribe_phrase(self, phrase, audio, previous_words):
        with self._lock:
            is_due = phrase.words and self._schedule and self._schedule[0][0] <= phrase.start
            if fault := is_due and self._schedule.pop(0)[1]:
                self._log_fault("fault", fault, phrase)
        if fault:
            try:
                if fault == "crashes":
                    raise RuntimeError("a scheduled crash")
                threading.Event().wait(STALLS_S[fault])
            finally:
                self._log_fault("recovery", fault, phrase)
        return ScoredWords([replace(word, word=word.word.upper()) for word in phrase.words], 1.0)

    def filter_language(self, phrase, audio, result):
        return result.words

    def _log_fault(self, record_type, fault, phrase):
        record = {"type": record_type, "fault": fault, "pid": os.getpid()}
        record |= {"speaker": phrase.speaker, "start": phrase.words[0].start}
        with self._fault_log.open("a") as file:
            file.write(json.dumps(record) + "\n")


def run_with_fakes(arguments, directory, schedule, first_pass_delay_s, stdin):
    """The target of a forked process. Standard error goes to PID.stderr in `directory`."""
    if stdin:
        os.dup2(stdin.fileno(), 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(directory / f"{os.getpid()}.stderr", os.O_WRONLY | os.O_CREAT, 0o600), 2)
    FakeFirstPass.delay_s = first_pass_delay_s
    second_pass = FakeSecondPass(schedule, directory / "faults.jsonl")
    with (
        patch.multiple(second_pass_executor, LIVE_TIMEOUT_S=TIMEOUT_S, REPLAY_TIMEOUT_S=TIMEOUT_S),
        patch.object(AsrConfig, "load_second_pass", return_value=second_pass),
        patch.object(config, "_locate_language_model", return_value=None),
    ):
        sys.exit(run_command([str(argument) for argument in arguments]))


for _module in ("cli.commands.mqtt", "cli.commands.run", "sinks.mqtt.sink", "sources.stream"):
    import_module(f"streamer.{_module}")
load_model(get_bundled_model_path("mrda", "ngram"))
