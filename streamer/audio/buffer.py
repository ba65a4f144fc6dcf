"""Bounded buffer of one speaker's gated audio."""

import copy
from collections import deque

import numpy as np

from streamer.audio.vad_segmenter import SpeechChunk
from streamer.core.types import CHUNK_S, SAMPLE_RATE, Samples

MAX_BUFFERED_S = 300
"""Exceeds the longest act. On overflow, the oldest chunk is discarded."""


class AudioBuffer:
    """Speech chunks from `start` to `end`, in seconds on the meeting clock."""

    def __init__(self) -> None:
        self._chunks: deque[SpeechChunk] = deque()
        self.start = 0.0
        """Earlier audio has been discarded."""
        self.end = 0.0

    def append_chunk(self, chunk: SpeechChunk) -> None:
        self._chunks.append(chunk)
        self.end = _get_end_s(chunk)
        if len(self._chunks) > MAX_BUFFERED_S / CHUNK_S:
            self.discard_before(_get_end_s(self._chunks[0]))

    def copy(self) -> AudioBuffer:
        """Return a snapshot that shares the samples."""
        snapshot = copy.copy(self)
        snapshot._chunks = self._chunks.copy()
        return snapshot

    def discard_before(self, time_s: float) -> None:
        while self._chunks and (end_s := _get_end_s(self._chunks[0])) <= time_s:
            self._chunks.popleft()
            self.start = end_s

    def get_samples(self, start_s: float, end_s: float) -> Samples:
        """Return the samples of the interval, with zeros where the gate was closed."""
        first_sample = round(start_s * SAMPLE_RATE)
        samples = np.zeros(max(round(end_s * SAMPLE_RATE) - first_sample, 0), np.float32)
        for chunk in self._chunks:
            offset = chunk.first_sample - first_sample
            if -len(chunk.samples) < offset < len(samples):
                overlap = chunk.samples[max(-offset, 0) : len(samples) - offset]
                samples[max(offset, 0) :][: len(overlap)] = overlap
        return samples


def _get_end_s(chunk: SpeechChunk) -> float:
    return (chunk.first_sample + len(chunk.samples)) / SAMPLE_RATE
