"""Captures one device on the meeting's clock, and reopens it whenever it is lost."""

import json
import math
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from typing import IO

import numpy as np

from streamer.audio.capture.devices import Device
from streamer.audio.capture.process import BLOCK_HEADER, BLOCKS_PER_SECOND
from streamer.audio.frames import Resampler
from streamer.core.errors import StreamerError, check_sample_rate
from streamer.core.types import CHUNK_SAMPLES, SAMPLE_RATE, Samples

_OFFSET_WINDOW_S, _CORRECTION_TIME_S = 1.0, 10
_TOLERANCE_SAMPLES, _DISCONTINUITY_SAMPLES = SAMPLE_RATE // 250, SAMPLE_RATE // 8
_QUEUE_S = 10
_OPEN_TIMEOUT_S, _STALL_TIMEOUT_S, _REOPEN_DELAY_S = 8.0, 2.0, 1.0

# Enumerating devices opens each briefly, so a concurrent enumeration would find it busy.
_enumeration_lock = threading.Lock()


class DeviceClock:
    """Aligns a device's samples with the monotonic clock, correcting its offset and drift.

    A block can arrive late but never early, so the minimum latency in a window is the clock offset.
    A small offset is corrected by single samples, which is inaudible. The rate is proportional to
    the offset, so that the delay of an echo between devices changes smoothly.
    """

    def __init__(self) -> None:
        self._position: int | None = None
        self._is_first_window = True
        self._min_latency = self._window_end_s = math.inf
        self._drift_samples = self._correction_rate = 0.0

    def align_block(self, block: Samples, arrival_s: float) -> tuple[int, Samples]:
        """Return the index of the block's first sample, and the corrected block."""
        latest_start = round(arrival_s * SAMPLE_RATE) - block.shape[1]
        position = latest_start if self._position is None else self._position
        if position - latest_start > _DISCONTINUITY_SAMPLES:
            # The device started with a backlog, or delivers audio that was reported as lost.
            return position, block[:, :0]
        if self._is_first_window and position - latest_start > _TOLERANCE_SAMPLES:
            # The first block was late. A slow correction would disturb echo cancellation for long.
            block, latest_start = block[:, position - latest_start :], position
        self._min_latency = min(self._min_latency, latest_start - position)
        self._window_end_s = min(self._window_end_s, arrival_s + _OFFSET_WINDOW_S)
        if arrival_s >= self._window_end_s:
            self._is_first_window, offset = False, round(self._min_latency)
            self._min_latency = self._window_end_s = math.inf
            excess = math.copysign(max(abs(offset) - _TOLERANCE_SAMPLES, 0), offset)
            is_drift = abs(offset) <= _DISCONTINUITY_SAMPLES
            self._correction_rate = excess / (_CORRECTION_TIME_S * SAMPLE_RATE) * is_drift
            if offset > _DISCONTINUITY_SAMPLES:  # Samples were lost, which is reported as a gap.
                position += offset
        self._drift_samples += min(max(self._correction_rate * block.shape[1], -1), 1)
        if abs(self._drift_samples) >= 1 and block.shape[1]:
            step = 1 if self._drift_samples > 0 else -1
            block = np.concatenate([block, block[:, -1:]], 1) if step > 0 else block[:, :-1]
            self._drift_samples -= step
        self._position = position + block.shape[1]
        return position, block


class DeviceStream:
    """Supervises one device's capture process, and queues its blocks.

    Sample indices are on the monotonic clock, which all devices and processes share. `condition` is
    notified of each block. The queue holds `backlog_s` plus `_QUEUE_S`, and drops its oldest block.
    """

    def __init__(
        self, device: Device, channel_count: int, condition: threading.Condition, backlog_s: int = 0
    ) -> None:
        check_sample_rate(device.rate, device.name)
        self._device, self._channel_count, self._condition = device, channel_count, condition
        self._blocks: deque[tuple[int, Samples]] = deque(
            maxlen=(backlog_s + _QUEUE_S) * BLOCKS_PER_SECOND
        )
        self._process: subprocess.Popen[bytes] | None = None
        self._source_name, self._failure_reason = "", "it sends no audio"
        self._deadline_s = math.inf
        self._open_attempted, self._closed = threading.Event(), threading.Event()
        self.is_capturing = False
        self.first_sample = self.end_sample = 0
        self._thread = threading.Thread(target=self._supervise, name="microphone", daemon=True)
        self._thread.start()

    def get_open_error(self) -> StreamerError | None:
        """Wait for the first attempt to open the device, and return its error, if any."""
        while not self._open_attempted.wait(0.1):
            # If this whole process was stalled, the reader thread needs time to catch up.
            is_late = time.monotonic() > self._deadline_s
            if is_late and not self._open_attempted.wait(_STALL_TIMEOUT_S):
                self.stop_if_stalled()
        if self.end_sample:
            return None
        return StreamerError(
            f"Could not open {self._device.name!r} ({self._failure_reason}); "
            "see `streamer devices`."
        )

    def stop_if_stalled(self) -> None:
        if time.monotonic() > self._deadline_s:
            self._kill_process()

    def close(self) -> None:
        self._closed.set()
        while self._thread.is_alive():
            self._kill_process()
            self._thread.join(0.05)
        self._open_attempted.set()

    def read_chunk(self, start: int) -> tuple[Samples, bool]:
        """Return the chunk that begins at sample `start`, and whether all of it was captured."""
        chunk, filled = np.zeros((self._channel_count, CHUNK_SAMPLES), np.float32), 0
        with self._condition:
            while self._blocks and self._blocks[0][0] < start + CHUNK_SAMPLES:
                block_start, block = self._blocks[0]
                part = block[:, max(start - block_start, 0) : start + CHUNK_SAMPLES - block_start]
                chunk[:, max(block_start - start, 0) :][:, : part.shape[1]] = part
                filled += part.shape[1]
                if block_start + block.shape[1] > start + CHUNK_SAMPLES:
                    break
                self._blocks.popleft()
        return chunk, filled >= CHUNK_SAMPLES

    def _kill_process(self) -> None:
        self.is_capturing = False
        if process := self._process:
            process.kill()

    def _supervise(self) -> None:
        while not self._closed.is_set():
            with tempfile.TemporaryFile() as stderr:
                self._run_process(stderr)
                stderr.seek(0)
                if lines := stderr.read().decode(errors="replace").strip().splitlines():
                    self._failure_reason = lines[-1]
            self._open_attempted.set()
            self._closed.wait(_REOPEN_DELAY_S)

    def _run_process(self, stderr: IO[bytes]) -> None:
        is_first_open = not self._open_attempted.is_set()
        request = json.dumps([self._device, self._channel_count, is_first_open, self._source_name])
        with _enumeration_lock:
            self._deadline_s = time.monotonic() + _OPEN_TIMEOUT_S
            # Its own session (on Windows, process group) stops Ctrl-C from ending it before the
            # last audio is read.
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "streamer.audio.capture.process", request],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            assert process.stdout
            block = self._read_block(process.stdout)
        with process:
            try:
                if block:
                    self._queue_blocks(block, process.stdout)
            finally:
                self._kill_process()

    def _read_block(self, pipe: IO[bytes]) -> tuple[Samples, float] | None:
        """Return the next block's samples and arrival time, or None at the end of `pipe`."""
        if len(header := pipe.read(BLOCK_HEADER.size)) < BLOCK_HEADER.size:
            return None
        arrival_s, name_size, data_size = BLOCK_HEADER.unpack(header)
        name = pipe.read(name_size)
        if len(data := pipe.read(data_size)) < data_size:
            return None
        self._source_name = name.decode()
        samples = np.nan_to_num(np.frombuffer(data, np.float32))
        return samples.reshape(-1, self._channel_count).T, arrival_s

    def _queue_blocks(self, block: tuple[Samples, float] | None, pipe: IO[bytes]) -> None:
        resampler, clock = Resampler(self._device.rate, self._channel_count), DeviceClock()
        self.is_capturing, source_name = True, self._source_name
        while block and self.is_capturing:
            if self._source_name != source_name:  # Playback has moved to another output.
                clock, source_name = DeviceClock(), self._source_name
            self._deadline_s = time.monotonic() + _STALL_TIMEOUT_S
            start, samples = clock.align_block(resampler.resample(block[0]), block[1])
            with self._condition:
                self._blocks.append((start, samples))
                self.first_sample = self.first_sample or start
                self.end_sample = start + samples.shape[1]
                self._condition.notify_all()
            self._open_attempted.set()
            block = self._read_block(pipe)
