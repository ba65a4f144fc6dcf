"""Gates each channel by the VAD, so that recognizers receive only its own speaker's speech."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamer.audio.aec import EchoCanceller
from streamer.audio.frames import Frame
from streamer.audio.vad import FRAME_SAMPLES, MultichannelVad
from streamer.core.types import CHUNK_SAMPLES, SAMPLE_RATE, AudioGap, ClockUpdate, Samples

_PRE_ROLL_CHUNKS = 2
_MIN_ONSET_FRAMES, _HANGOVER_FRAMES, _SPEECH_PADDING_FRAMES = 3, 15, 3
_CROSSTALK_GAIN = 0.03


class SpeechChunk(NamedTuple):
    """Consecutive samples of one channel, up to the end of the newest input chunk."""

    channel: int
    first_sample: int
    samples: Samples
    onset_sample: int | None
    """The start of speech, if the gate has just opened."""
    is_last: bool
    """Whether the gate closes after this chunk."""
    loudest_other_channel: SpeechChunk | None = None
    """Among the open channels. This chunk may be only its crosstalk."""


class Discontinuity(NamedTuple):
    """A channel's audio stops at `at` seconds, which ends any utterance on it."""

    channel: int
    at: float


SpeechItem = SpeechChunk | Discontinuity
VadOutput = SpeechItem | AudioGap | ClockUpdate


class Gate:
    """Cancels echo, and opens each channel while its own speaker talks."""

    def __init__(self, channel_count: int) -> None:
        self._echo_canceller = EchoCanceller(channel_count)
        self._vad = MultichannelVad(channel_count)
        self._history: deque[tuple[Samples, NDArray[np.bool_], NDArray[np.bool_]]] = deque(
            maxlen=_PRE_ROLL_CHUNKS + 1
        )
        """Recent chunks, each with its speech and crosstalk masks."""
        self._silent_frames: dict[int, int] = {}
        """For each open channel, the number of frames since its last speech frame."""
        self._next_indices = [0] * channel_count
        self._previous_counts = np.zeros(channel_count, int)

    def process_chunk(self, chunk_index: int, samples: Samples) -> list[SpeechChunk]:
        """Return the audio of the open channels. `samples` is [channel, sample]."""
        samples, residual_echo = self._echo_canceller.process_chunk(samples, self._silent_frames)
        is_speech, is_crosstalk = self._vad.classify_frames(samples, residual_echo)
        self._history.append((samples, is_speech, is_crosstalk))
        speech_counts = is_speech.sum(1)
        onsets = np.flatnonzero(speech_counts + self._previous_counts >= _MIN_ONSET_FRAMES).tolist()
        self._previous_counts = speech_counts
        open_channels = sorted({*self._silent_frames, *onsets})
        chunks = [self._emit_chunk(channel, chunk_index) for channel in open_channels]
        if len(chunks) < 2:
            return chunks
        *_, second, loudest = sorted(chunks, key=lambda c: samples[c.channel] @ samples[c.channel])
        return [
            c._replace(loudest_other_channel=second if c is loudest else loudest) for c in chunks
        ]

    def close_channel(self, channel: int, chunk_index: int) -> None:
        """Close a channel whose audio is discontinuous before `chunk_index`."""
        self._silent_frames.pop(channel, None)
        self._next_indices[channel], self._previous_counts[channel] = chunk_index, 0

    def _emit_chunk(self, channel: int, chunk_index: int) -> SpeechChunk:
        pending = list(self._history)[self._next_indices[channel] - chunk_index - 1 :]
        self._next_indices[channel] = chunk_index + 1
        first_sample = (chunk_index + 1 - len(pending)) * CHUNK_SAMPLES
        samples, is_speech, is_crosstalk = (
            np.concatenate([array[channel] for array in arrays])
            for arrays in zip(*pending, strict=True)
        )
        onset_sample = None
        if channel not in self._silent_frames:
            onset_sample = first_sample + FRAME_SAMPLES * int(is_speech.argmax())
        silent_frames = self._silent_frames.get(channel, _SPEECH_PADDING_FRAMES)
        for frame, has_speech in enumerate(is_speech.tolist()):
            silent_frames = 0 if has_speech else silent_frames + 1
            # In the speaker's pauses, the recognizer would transcribe the other speakers.
            if (
                silent_frames > _SPEECH_PADDING_FRAMES
                and is_crosstalk[frame]
                and not is_speech[frame : frame + _SPEECH_PADDING_FRAMES].any()
            ):
                samples[frame * FRAME_SAMPLES : (frame + 1) * FRAME_SAMPLES] *= _CROSSTALK_GAIN
        self._silent_frames[channel] = silent_frames
        if is_last := silent_frames >= _HANGOVER_FRAMES:
            del self._silent_frames[channel]
        return SpeechChunk(channel, first_sample, samples, onset_sample, is_last)


class VadSegmenter:
    """Turns frames into speech chunks, gaps and clock updates, in time order."""

    def __init__(self, speakers: Sequence[str]) -> None:
        self._speakers, self._gate, self._position_s = speakers, Gate(len(speakers)), 0.0

    def process_frames(self, frames: Iterable[Frame]) -> list[VadOutput]:
        return [item for frame in frames for item in self._process_frame(frame)]

    def finish(self) -> list[VadOutput]:
        return [Discontinuity(channel, self._position_s) for channel in range(len(self._speakers))]

    def _process_frame(self, frame: Frame) -> Iterator[VadOutput]:
        for channel, speaker in enumerate(self._speakers if frame.gaps else ()):
            if any(gap.speaker in (None, speaker) for gap in frame.gaps):
                self._gate.close_channel(channel, frame.chunk_index)
                yield Discontinuity(channel, self._position_s)
        yield from frame.gaps
        yield from self._gate.process_chunk(frame.chunk_index, frame.samples)
        self._position_s = (frame.chunk_index + 1) * CHUNK_SAMPLES / SAMPLE_RATE
        yield ClockUpdate(self._position_s, tuple(np.abs(frame.samples).max(1).tolist()))
