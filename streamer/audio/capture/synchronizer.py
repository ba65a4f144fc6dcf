"""Combines several devices into one stream of frames, and reports all lost audio as gaps."""

import math
import threading
import time
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from streamer.audio.capture.device_stream import DeviceStream
from streamer.audio.capture.devices import Device
from streamer.audio.frames import Frame, GapTracker
from streamer.core.errors import StreamerError, check_speakers
from streamer.core.types import CHUNK_S, CHUNK_SAMPLES, SAMPLE_RATE, AudioGap

MAX_STARTUP_BACKLOG_S = 300
"""The audio that is buffered while the models load: 19 MB per channel."""
_MIN_CATCH_UP_RATE = 0.1
"""In seconds per second. At a lower rate, the backlog would last for most of a meeting."""
_DEVICE_TIMEOUT_S = 0.6
"""How long a frame waits for a late device."""
_MAX_BACKLOG_S = 4.0


class SpeakerInput(NamedTuple):
    name: str
    device: Device
    channel: int = 1
    """Counted from 1."""


class StartupBacklog:
    """Distinguishes the backlog from loading the models from that of an overload."""

    def __init__(self, backlog_s: float) -> None:
        self._backlog_s, self._start_s = min(backlog_s, MAX_STARTUP_BACKLOG_S), time.monotonic()

    @property
    def allowed_backlog_s(self) -> float:
        """The backlog that does not count as overload at this time."""
        return max(self._backlog_s - _MIN_CATCH_UP_RATE * (time.monotonic() - self._start_s), 0)


class DeviceSynchronizer:
    """Captures `inputs`. The last `backlog_s` of audio before the first read is buffered."""

    def __init__(self, inputs: Sequence[SpeakerInput], backlog_s: int = 0) -> None:
        self.speakers = check_speakers([item.name for item in inputs])
        self.startup_backlog = StartupBacklog(0)
        self._inputs, self._condition = inputs, threading.Condition()
        self._gap_tracker = GapTracker("device")
        self._streams: dict[Device, DeviceStream] = {}
        for device in dict.fromkeys(item.device for item in inputs):
            last_channel = max(item.channel for item in inputs if item.device == device)
            # Sound servers downmix a stereo device that is opened with one channel.
            channel_count = max(last_channel, min(device.channels, 2))
            self._streams[device] = DeviceStream(device, channel_count, self._condition, backlog_s)

    def get_open_errors(self) -> list[StreamerError]:
        """Wait until each device has opened or failed to, and return the failures."""
        return [error for stream in self._streams.values() if (error := stream.get_open_error())]

    @property
    def opened_s(self) -> float:
        """The monotonic time from which every device has audio."""
        return max(stream.first_sample for stream in self._streams.values()) / SAMPLE_RATE

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()

    def read_frames(
        self, stop: threading.Event, first_chunk_index: int = 0, since_s: float | None = None
    ) -> Generator[Frame]:
        """Yield the frames from the monotonic time `since_s` (default: now) until `stop` is set."""
        since_s = since_s or time.monotonic()
        self.startup_backlog = StartupBacklog(time.monotonic() - since_s)
        origin = round(since_s * SAMPLE_RATE) - first_chunk_index * CHUNK_SAMPLES
        index, stop_s = first_chunk_index, math.inf
        while (start_s := (origin + index * CHUNK_SAMPLES) / SAMPLE_RATE) < stop_s:
            if stop.is_set():
                stop_s = min(stop_s, time.monotonic())
            gaps = []
            if (backlog_s := time.monotonic() - start_s) < _DEVICE_TIMEOUT_S:
                self.startup_backlog = StartupBacklog(0)
            if (overload_s := backlog_s - self.startup_backlog.allowed_backlog_s) > _MAX_BACKLOG_S:
                if index == first_chunk_index:  # A recording is timed from its first frame.
                    silence = np.zeros((len(self._inputs), CHUNK_SAMPLES), np.float32)
                    yield Frame(index, silence, (), start_s)
                next_index = index + int((overload_s - _DEVICE_TIMEOUT_S) / CHUNK_S)
                gaps.append(AudioGap(None, index * CHUNK_S, next_index * CHUNK_S, "overload"))
                index = next_index
            start = origin + index * CHUNK_SAMPLES
            self._wait_for_sample(start + CHUNK_SAMPLES)
            chunks = {device: stream.read_chunk(start) for device, stream in self._streams.items()}
            samples = np.stack([chunks[item.device][0][item.channel - 1] for item in self._inputs])
            for name, device, _ in self._inputs:
                gaps += self._gap_tracker.track(name, not chunks[device][1], index * CHUNK_S)
            yield Frame(index, samples, tuple(gaps), start / SAMPLE_RATE)
            index += 1

    def _wait_for_sample(self, end_sample: int) -> None:
        streams, due_s = self._streams.values(), end_sample / SAMPLE_RATE
        time.sleep(max(due_s - time.monotonic(), 0))
        with self._condition:
            # If this whole process was stalled, the reader threads need time to catch up.
            self._condition.wait_for(
                lambda: all(s.end_sample >= end_sample for s in streams if s.is_capturing),
                max(due_s + _DEVICE_TIMEOUT_S - time.monotonic(), CHUNK_S / 2),
            )
        for stream in streams:
            stream.stop_if_stalled()
