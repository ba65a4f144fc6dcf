"""The source for live capture from microphones and call audio."""

import math
import threading
import time
from collections.abc import AsyncGenerator, Iterator, Sequence

from streamer.audio.capture.devices import list_input_devices
from streamer.audio.capture.room_config import add_call_input
from streamer.audio.capture.synchronizer import (
    MAX_STARTUP_BACKLOG_S,
    DeviceSynchronizer,
    SpeakerInput,
)
from streamer.audio.frames import Frame
from streamer.core.text import CALL_CHANNEL, ROOM_CHANNEL
from streamer.core.types import CHUNK_S, AudioGap
from streamer.sources.base import AudioSource, read_on_thread


class MicrophoneSource(AudioSource):
    is_live, supports_backpressure = True, False
    read_ahead_chunks = 3
    """A larger buffer would hide overload from `DeviceSynchronizer`, which handles it."""
    start_message = (
        f"Listening. While the models load, up to {MAX_STARTUP_BACKLOG_S // 60} minutes of audio "
        "are buffered."
    )

    def __init__(self, inputs: Sequence[SpeakerInput], call: bool = False) -> None:
        if call:
            inputs = add_call_input(inputs, list_input_devices())
        if any(
            speaker_input.name == CALL_CHANNEL or speaker_input.device.is_monitor
            for speaker_input in inputs
        ):
            self.status_labels = ("HEARING THE CALL",)
            self.warnings = (
                "Capturing all audio that this computer plays; tell the others on the call.",
            )
        self._synchronizer = DeviceSynchronizer(inputs, MAX_STARTUP_BACKLOG_S)
        self._stop_event = threading.Event()
        self._device_names = {
            speaker_input.name: speaker_input.device.name for speaker_input in inputs
        }
        self._origin_s = math.inf
        """The monotonic time that corresponds to meeting time 0."""
        super().__init__(self._synchronizer.speakers)
        self.mixed_channels = [
            speaker for speaker in self.speakers if speaker in (ROOM_CHANNEL, CALL_CHANNEL)
        ]

    def wait_until_ready(self) -> None:
        if errors := self._synchronizer.get_open_errors():
            raise errors[0]
        self.opened_s = self._synchronizer.opened_s

    def read_frames(self) -> AsyncGenerator[Sequence[Frame]]:
        return read_on_thread(self._capture_frames(), 1)

    def get_backlog_s(self, at: float) -> float:
        allowed_s = self._synchronizer.startup_backlog.allowed_backlog_s
        return time.monotonic() - self._origin_s - at - allowed_s

    def _capture_frames(self) -> Iterator[Frame]:
        for frame in self._synchronizer.read_frames(
            self._stop_event, self.first_chunk_index, self.opened_s
        ):
            self._origin_s = frame.captured_s - frame.chunk_index * CHUNK_S
            for gap in frame.gaps:
                self._warn_of_device_gap(gap)
            yield self.pause_state.mute_frame(
                frame, self.pause_state.is_paused_at(frame.captured_s)
            )

    def _warn_of_device_gap(self, gap: AudioGap) -> None:
        if gap.reason != "device" or gap.speaker is None:
            return
        subject = f"The input of {gap.speaker!r} ({self._device_names[gap.speaker]})"
        if gap.ongoing:
            self.on_warning(f"{subject} is lost; no speech is captured until it reconnects.")
        else:
            self.on_warning(f"{subject} is back after {gap.end - gap.start:.1f} s.")

    def stop(self) -> None:
        self._stop_event.set()

    def close(self) -> None:
        self.stop()
        self._synchronizer.close()
