"""Detects which input channel a person is speaking into."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import compress
from typing import NamedTuple

import numpy as np

from streamer.audio.capture.synchronizer import DeviceSynchronizer, SpeakerInput
from streamer.audio.frames import Frame

_MAX_CHUNKS, _MIN_SPEECH_CHUNKS, _END_SILENCE_CHUNKS = 120, 12, 5
_MIN_SPEECH_SNR_DB, _MIN_SCORE_MARGIN_DB = 12, 4
_QUIET_DBFS, _MUTED_DBFS = -45, -85


class ChannelDetection(NamedTuple):
    speaker_inputs: list[SpeakerInput]
    """The inputs with the strongest speech: none, one, or several if the result is ambiguous."""
    is_clipping: bool = False
    is_quiet: bool = False
    muted: Sequence[SpeakerInput] = ()


def detect_live_channel(
    synchronizer: DeviceSynchronizer, inputs: Sequence[SpeakerInput]
) -> ChannelDetection:
    with closing(synchronizer.read_frames(threading.Event())) as frames:
        return detect_channel(frames, inputs)


def detect_channel(frames: Iterable[Frame], inputs: Sequence[SpeakerInput]) -> ChannelDetection:
    """Read `frames` until the end of a sentence, or for 12 s. Each of `inputs` is a channel."""
    levels_db, peaks = np.empty((0, len(inputs))), np.zeros(len(inputs))
    for frame in frames:
        levels_db = np.vstack([levels_db, 10 * np.log10(frame.samples.var(1) + 1e-10)])
        peaks = np.maximum(peaks, np.abs(frame.samples).max(1))
        noise_db = np.maximum(np.percentile(levels_db, 10, 0), -70)
        is_speech = (levels_db - noise_db).max(1) > _MIN_SPEECH_SNR_DB
        # Waiting for silence excludes the end of the sentence from the next person's detection.
        if len(levels_db) == _MAX_CHUNKS or (
            is_speech.sum() >= _MIN_SPEECH_CHUNKS and not is_speech[-_END_SILENCE_CHUNKS:].any()
        ):
            break
    if not len(levels_db) or is_speech.sum() < _MIN_SPEECH_CHUNKS:
        is_muted = levels_db.max(0, initial=-100) < _MUTED_DBFS
        return ChannelDetection([], muted=list(compress(inputs, is_muted)))
    speech_db = np.percentile(levels_db[is_speech], 75, 0)
    # Halfway between level and SNR, so that a high gain alone does not win.
    scores = speech_db - noise_db / 2
    best = int(scores.argmax())
    candidates = list(compress(inputs, scores > scores[best] - _MIN_SCORE_MARGIN_DB))
    # A mono headset often appears as two equal channels. Only the first is returned.
    by_device = {candidate.device: candidate for candidate in reversed(candidates)}
    return ChannelDetection(
        list(by_device.values()), bool(peaks[best] >= 0.99), bool(speech_db[best] < _QUIET_DBFS)
    )
