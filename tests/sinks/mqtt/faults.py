"""Seeded fault injection: the real command, log, Mosquitto and subscriber, on synthetic input."""

import asyncio
import json
import multiprocessing
import os
import random
import socket
import struct
import threading
import time
from collections import Counter
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from functools import cache

import numpy as np

import streamer
from streamer.asr.first_pass import FirstPassRecognizer, run_first_pass
from streamer.audio.frames import Frame
from streamer.core.events import encode_json
from streamer.core.types import CHUNK_SAMPLES, SAMPLE_RATE, RecognitionUpdate
from streamer.utils.concurrency import WorkerThread
from tests import fixtures
from tests.fixtures import TcpProxy, read_log, wait_until
from tests.sinks.mqtt import fakes
from tests.sinks.mqtt.fakes import SECOND_PASS_FAULTS

FAULTS = ("broker killed", "connection cut", "subscriber disconnected", "processor killed")
SPEAKERS = ("room-1", "room-2")
_AUDIO_S, _TAIL_S = 24, 6
_AUDIO_SEED_COUNT = 8
_TRANSCRIPT_SEED_INTERVAL = 50
_TIMEOUT_S = 90

_fork_context = multiprocessing.get_context("forkserver")
_fork_context.set_forkserver_preload(["__main__", fakes.__name__])
_poll_lock = threading.Lock()
"""Starting a process polls the others, and concurrent polls can misread an exit code."""


@cache
def generate_audio(seed):
    """Return noise bursts as [sample, channel], and the (speaker, start) of each word in them."""
    rng, time_s = np.random.default_rng(seed), 0.5
    audio = rng.normal(0, 3e-4, (_AUDIO_S * SAMPLE_RATE, 2))
    while time_s < _AUDIO_S - 2:
        length_s, offset = rng.uniform(0.3, 0.8), int(time_s * SAMPLE_RATE)
        burst = np.convolve(rng.normal(0, 0.03, int(length_s * SAMPLE_RATE)), np.ones(6), "same")
        audio[offset : offset + len(burst), rng.integers(2)] += burst
        time_s += length_s + rng.choice([0, 0.3, 0.7])
    samples = audio.astype("<f4")
    chunks = samples.T.reshape(2, -1, CHUNK_SAMPLES)
    frames = (Frame(index, chunks[:, index].copy()) for index in range(chunks.shape[1]))
    items = run_first_pass(SPEAKERS, FirstPassRecognizer(fakes.FakeFirstPass()), frames)
    updates = [item for item in items if isinstance(item, RecognitionUpdate)]
    return samples, sorted((update.speaker, w.start) for update in updates for w in update.words)


def create_wav_header(data_bytes):
    """The format is float, as FFmpeg probes 16-bit PCM at length for other formats."""
    format_chunk = struct.pack("<IHHIIHH", 16, 3, 2, SAMPLE_RATE, 8 * SAMPLE_RATE, 8, 32)
    riff_size, data_size = struct.pack("<I", data_bytes + 36), struct.pack("<I", data_bytes)
    return b"RIFF%sWAVEfmt %sdata%s" % (riff_size, format_chunk, data_size)


def list_words(records):
    """Return (speaker, word) pairs, sorted stably by speaker."""
    words = [(record["speaker"], word) for record in records for word in record.get("words", ())]
    return sorted(words, key=lambda pair: pair[0])


class Scenario:
    """A processor and a subscriber, each connected to the broker through its own proxy."""

    schedule, first_pass_delay_s, missed_act_count = (), 0.0, 3

    def __init__(self, directory, seed, stack):
        self.directory, self.seed, self._stack = directory, seed, stack
        self.log, self.fault_log = directory / "log.jsonl", directory / "faults.jsonl"
        self.rng = random.Random(seed)
        self.counts = Counter([f"runs of {type(self).__name__}"])
        self.fault_log.touch()
        self.broker = fixtures.Mosquitto(directory)
        # While the broker is down, its port must not be assigned to a concurrent run.
        reservation = stack.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", self.broker.port))
        stack.enter_context(self.broker)
        self.uplink = stack.enter_context(TcpProxy(self.broker.port))
        self.downlink = stack.enter_context(TcpProxy(self.broker.port))
        self.input_arguments = self.create_input()
        self.start_processor("--log")

    def fork_command(self, *arguments, stdin=None):
        target_arguments = (
            arguments,
            self.directory,
            self.schedule,
            self.first_pass_delay_s,
            stdin,
        )
        process = _fork_context.Process(target=fakes.run_with_fakes, args=target_arguments)
        with _poll_lock:
            process.start()
        self._stack.callback(self.kill_process, process)
        return process

    def get_exit_code(self, process=None):
        with _poll_lock:
            return (process or self.processor).exitcode

    def kill_process(self, process):
        if self.get_exit_code(process) is None:
            process.kill()
        wait_until(lambda: self.get_exit_code(process) is not None)

    def read_stderr(self):
        return (self.directory / f"{self.processor.pid}.stderr").read_text()

    def start_processor(self, log_option, stdin=None):
        options = ["--meeting", "standup", "--scorer", "ngram", "--voices", "off"]
        options += ["--mqtt", self.uplink.url, log_option, self.log]
        self.processor = self.fork_command("replay", *self.input_arguments, *options, stdin=stdin)

    def resume_processor(self):
        log_bytes = self.log.stat().st_size
        self.start_processor("--resume")
        self.wait_for_exit_or(lambda: self.log.stat().st_size > log_bytes)

    def advance_time(self, duration_s):
        time.sleep(duration_s)

    def wait_for_exit_or(self, condition=lambda: False):
        wait_until(lambda: condition() or self.get_exit_code() is not None, _TIMEOUT_S)

    def check_exit_code(self):
        assert self.get_exit_code() in (None, 0), self.read_stderr()

    def count_logged_acts(self):
        return self.log.read_bytes().count(b'"type":"act"') if self.log.exists() else 0

    def inject_fault(self, fault):
        duration_s = self.rng.uniform(0, 0.5)
        self.check_exit_code()
        self.counts[fault if self.get_exit_code() is None else "faults after the end"] += 1
        if fault == "broker killed":
            self.broker.kill()
            self.advance_time(duration_s)
            self.broker.start()
        elif fault == "connection cut":
            uplink, downlink = self.uplink, self.downlink
            for proxy in self.rng.choice([[uplink], [downlink], [uplink, downlink]]):
                proxy.cut()
            self.advance_time(duration_s)
            uplink.is_cut = downlink.is_cut = False
        elif fault == "subscriber disconnected":
            self.downlink.cut()
            self.wait_for_acts(self.count_logged_acts() + self.missed_act_count)
            self.downlink.is_cut = False
        else:
            self.kill_process(self.processor)
            self.resume_processor()

    def wait_for_acts(self, act_count):
        self.wait_for_exit_or(lambda: self.count_logged_acts() > act_count)

    def finish_meeting(self):
        self.wait_for_exit_or()
        assert self.get_exit_code() == 0, self.read_stderr()

    def check_words(self, acts):
        """Check that each first-pass word is in exactly one act, in order. Return the words."""
        words, expected = list_words(acts), list_words(read_log(self.log, "heard"))
        lowered = [(speaker, word | {"word": word["word"].lower()}) for speaker, word in words]
        assert lowered == expected, "the acts' words differ from the first pass's"
        return words


class TranscriptScenario(Scenario):
    """It has no second pass, and is long enough for a subscriber to miss a thousand acts."""

    missed_act_count = 1001

    def create_input(self):
        path, phrases = self.directory / "x.ctm", ["yeah", "right", "i see"]
        self._ctm = fixtures.write_ctm(path, 2000, seed=self.seed, phrases=phrases)
        return [self._ctm, "--speed", 400]

    def check_words(self, acts):
        assert len(super().check_words(acts)) == len(self._ctm.read_text().splitlines())


class AudioScenario(Scenario):
    def create_input(self):
        self.audio, self.expected_words = generate_audio(self.rng.randrange(_AUDIO_SEED_COUNT))
        times_s = sorted(self.rng.uniform(0, _AUDIO_S - _TAIL_S - 4) for _ in range(2))
        faults = [SECOND_PASS_FAULTS[self.seed // 2 % 4], self.rng.choice(SECOND_PASS_FAULTS)]
        self.schedule = list(zip(times_s, faults, strict=True))[: self.rng.randint(1, 2)]
        return fakes.PLUGIN_OPTIONS

    def read_faults(self):
        return read_log(self.fault_log, "fault")

    def check_words(self, acts):
        assert self.read_faults(), "the second pass never failed"
        self.counts.update(f"second pass {record['fault']}" for record in self.read_faults())
        return super().check_words(acts)

    def check_no_audio_lost(self, words):
        starts = [(speaker, word["start"]) for speaker, word in words]
        assert starts == self.expected_words, "audio was lost"


class FileScenario(AudioScenario):
    """A second-pass crash or timeout fails the replay, which is then resumed."""

    first_pass_delay_s = 0.15

    def create_input(self):
        options, path = super().create_input(), self.directory / "room.wav"
        path.write_bytes(create_wav_header(self.audio.nbytes) + self.audio.tobytes())
        return [*(f"{name}={path}:{channel}" for channel, name in enumerate(SPEAKERS, 1)), *options]

    def check_exit_code(self):
        while exit_code := self.get_exit_code():
            stderr_text = self.read_stderr()
            assert exit_code == 1 and "second pass" in stderr_text, stderr_text
            assert "Traceback" not in stderr_text, stderr_text
            assert not read_log(self.log, "end")
            self.counts["replays failed by the second pass"] += 1
            assert self.counts["replays failed by the second pass"] < 6, stderr_text
            self.resume_processor()

    def finish_meeting(self):
        while self.get_exit_code() != 0:
            self.wait_for_exit_or()
            self.check_exit_code()

    def check_words(self, acts):
        self.check_no_audio_lost(words := super().check_words(acts))
        assert all(word["word"].isupper() for _, word in words), "a replay skipped the second pass"


class PipeScenario(AudioScenario):
    """The input is live, so a failed second pass falls back to the first-pass result."""

    _sent_s = 0

    def create_input(self):
        return ["-", "--tracks", "all", *super().create_input()]

    def start_processor(self, log_option):
        reader, self._writer = _fork_context.Pipe(duplex=False)
        self._stack.callback(self._writer.close)
        with closing(reader):
            super().start_processor(log_option, reader)
        self._write_bytes(create_wav_header(2**31))
        # The source opens only after two seconds of speech, and the audio ends in silence.
        if log_option == "--resume":
            self._send_audio(9, may_include_tail=True)

    def _write_bytes(self, data):
        with suppress(BrokenPipeError):  # The exit code and standard error are checked later.
            while data:
                data = data[os.write(self._writer.fileno(), data) :]

    def _send_audio(self, duration_s, may_include_tail=False):
        end_s = self._sent_s + duration_s
        if may_include_tail or end_s <= _AUDIO_S - _TAIL_S:
            indices = np.arange(self._sent_s * SAMPLE_RATE, end_s * SAMPLE_RATE)
            self._write_bytes(self.audio.take(indices, 0, mode="wrap").tobytes())
            self._sent_s = end_s

    def advance_time(self, duration_s):
        self._send_audio(round(duration_s * 10))
        time.sleep(duration_s)

    def wait_for_acts(self, act_count):
        self.advance_time(0.5)

    def finish_meeting(self):
        """The tail of the audio is sent only after every finite stall has ended."""
        self._send_audio(max(_AUDIO_S - _TAIL_S - self._sent_s, 0))
        self._wait_until_idle()
        was_stalled, faults = bool(self._count_active_faults()), self.read_faults()
        self._send_audio(max(_AUDIO_S - self._sent_s, _TAIL_S), may_include_tail=True)
        self._writer.close()
        super().finish_meeting()
        self._has_recovered = not was_stalled and faults and faults == self.read_faults()

    def _count_active_faults(self):
        counts = Counter()
        for record in read_log(self.fault_log):
            if record["pid"] == self.processor.pid:
                counts[record["fault"]] += 1 if record["type"] == "fault" else -1
        return +counts

    def _wait_until_idle(self):
        """Wait until neither log has grown for longer than a finite stall lasts."""
        previous_sizes, changed_at = None, 0

        def is_idle():
            nonlocal previous_sizes, changed_at
            sizes = [path.stat().st_size for path in (self.log, self.fault_log)]
            if sizes != previous_sizes:
                previous_sizes, changed_at = sizes, time.monotonic()
            is_stalled = "stalls past the timeout" in self._count_active_faults()
            return time.monotonic() - changed_at > 1 and not is_stalled

        self.wait_for_exit_or(is_idle)

    def check_words(self, acts):
        words = super().check_words(acts)
        if not self.counts["processor killed"]:  # A kill loses the audio that is in flight.
            self.check_no_audio_lost(words)
        texts = {(speaker, word["start"]): word["word"] for speaker, word in words}
        for record in self.read_faults():
            key = record["speaker"], record["start"]
            # A phrase is submitted before its last update is logged, so a kill can lose it.
            is_lost = record["pid"] != self.processor.pid and key not in texts
            if record["fault"] in ("crashes", "stalls for ever") and not is_lost:
                assert texts[key].islower()
        if self._has_recovered:
            self.counts["second pass recoveries"] += 1
            last_words = [word["word"] for _, word in list_words(acts[-3:])]
            assert any(map(str.isupper, last_words)), "the second pass did not recover"


def run_fault_scenario(seed, directory):
    """Check that the subscriber gets every act once and in order. Return counts of the faults."""
    received = []

    async def consume_acts(url):
        async with asyncio.timeout(2 * _TIMEOUT_S):
            async for act in streamer.subscribe(url, "standup", patience_s=_TIMEOUT_S):
                received.append(json.loads(encode_json(act)))

    with ExitStack() as stack:
        if seed % _TRANSCRIPT_SEED_INTERVAL == 0:
            scenario = TranscriptScenario(directory, seed, stack)
        else:
            scenario = (FileScenario, PipeScenario)[seed % 2](directory, seed, stack)
        worker = stack.enter_context(closing(WorkerThread("subscriber")))
        consumer = worker.submit(asyncio.run, consume_acts(scenario.downlink.url))
        deadline = time.monotonic() + _TIMEOUT_S
        while not received and not consumer.done():
            assert time.monotonic() < deadline, "no act arrived"
            scenario.check_exit_code()
            scenario.advance_time(0.1)
        first_fault = "subscriber disconnected" if seed == 0 else scenario.rng.choice(FAULTS)
        other_faults = [fault for fault in FAULTS if fault != "subscriber disconnected"]
        for fault in (first_fault, *scenario.rng.choices(other_faults, k=2)):
            scenario.advance_time(scenario.rng.uniform(0, 0.3))
            scenario.inject_fault(fault)
        scenario.finish_meeting()
        if not wait([consumer], 0.2).done:  # It was disconnected when the processor exited.
            scenario.fork_command("publish", scenario.log, "--mqtt", scenario.broker.url, "--stay")
        consumer.result()
    acts = read_log(scenario.log, "act")
    assert [act["seq"] for act in acts] == list(range(1, len(acts) + 1)), "the log is out of order"
    assert received == acts, "the subscriber's acts differ from the log's"
    scenario.check_words(acts)
    return scenario.counts + Counter(acts=len(acts))
