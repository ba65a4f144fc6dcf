"""The first pass: VAD output in, `RecognitionUpdate`s out. Channels may run concurrently."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Protocol

import numpy as np

from streamer.asr.base import (
    PositionedStream,
    Recognizer,
    StreamingRecognizer,
    StreamResult,
    create_result_error,
    parse_time,
    parse_words,
    split_text,
    wrap_plugin_errors,
)
from streamer.audio.frames import Frame
from streamer.audio.prosody import ProsodyExtractor
from streamer.audio.vad_segmenter import (
    Discontinuity,
    SpeechChunk,
    SpeechItem,
    VadOutput,
    VadSegmenter,
)
from streamer.core.errors import MAX_ACT_WORDS
from streamer.core.types import SAMPLE_RATE, RecognitionUpdate, Samples, Update, Word

if TYPE_CHECKING:
    from streamer.asr.language import LanguageModel

FirstPassOutput = Update | SpeechChunk
"""The decoder's input, and the audio that the second pass buffers."""
type StreamUpdates = list[RecognitionUpdate | None]
"""One entry per `SpeechItem` of a channel."""

_MAX_PENDING_S = 20.0
"""A stream that reports no progress for this long is flushed. Vosk has the same limit itself."""
_BUFFERED_CHUNKS = 250
"""The audio for prosody features; more than `_MAX_PENDING_S`."""


class ChannelRecognizer(Protocol):
    """Recognizes one channel. Each method returns None if nothing changed."""

    def accept_audio(self, chunk: SpeechChunk) -> RecognitionUpdate | None: ...

    def finish(self, now: float) -> RecognitionUpdate | None:
        """End the current speech segment, if there is one."""


class StreamingChannel:
    """Runs a `RecognizerStream`: validates its words, maps their times, and adds prosody."""

    def __init__(self, speaker: str, recognizer: StreamingRecognizer) -> None:
        self._speaker, self._recognizer, self._name = speaker, recognizer, recognizer.name
        with wrap_plugin_errors(recognizer):
            self._stream = stream = recognizer.create_stream()
        if not all(callable(getattr(stream, name, None)) for name in ("accept_audio", "flush")):
            raise create_result_error(self._name, stream, "a stream with accept_audio and flush")
        self._positioned_stream = stream if isinstance(stream, PositionedStream) else None
        self._prosody = ProsodyExtractor()
        self._chunks: deque[SpeechChunk] = deque(maxlen=_BUFFERED_CHUNKS)
        self._accepted_samples = 0
        self._offset_s = 0.0
        """Meeting time minus stream time. It is constant between flushes, as audio has no gaps."""
        self._earliest_start = 0.0
        self._pending_speech_start: float | None = None
        self._reported_state: tuple[float | None, tuple[str, ...]] = (None, ())

    def accept_audio(self, chunk: SpeechChunk) -> RecognitionUpdate | None:
        if self._positioned_stream:
            self._positioned_stream.set_position(chunk.first_sample, chunk.is_last)
        elif not self._chunks:
            self._offset_s = (chunk.first_sample - self._accepted_samples) / SAMPLE_RATE
            self._earliest_start = chunk.first_sample / SAMPLE_RATE
        if chunk.onset_sample is not None:
            self._pending_speech_start = chunk.onset_sample / SAMPLE_RATE
        self._chunks.append(chunk)
        self._accepted_samples += len(chunk.samples)
        now = (chunk.first_sample + len(chunk.samples)) / SAMPLE_RATE
        with wrap_plugin_errors(self._recognizer):
            result = self._parse_result(self._stream.accept_audio(chunk.samples.copy()), now)
        if chunk.is_last:
            return self._flush(now, result.words)
        if (next_start := result.pending_speech_start) is None:
            next_start = self._earliest_start
            if now - next_start > _MAX_PENDING_S:
                return self._flush(now, result.words, pending_speech_start=now)
        self._pending_speech_start = max(self._pending_speech_start or 0.0, next_start)
        return self._create_update(now, result)

    def finish(self, now: float) -> RecognitionUpdate | None:
        return self._flush(now, ())

    def _flush(
        self, now: float, words: Sequence[Word], pending_speech_start: float | None = None
    ) -> RecognitionUpdate | None:
        if self._chunks:
            with wrap_plugin_errors(self._recognizer):
                words = [*words, *self._parse_result(self._stream.flush(), now).words]
        self._pending_speech_start = pending_speech_start
        update = self._create_update(now, StreamResult(words))
        self._chunks.clear()
        return update

    def _parse_result(self, result: StreamResult | Sequence[Word], now: float) -> StreamResult:
        """Return `result` on the meeting's clock, with its words in order and none after `now`."""
        if not isinstance(result, StreamResult):
            result = StreamResult(result)
        if not isinstance(result.unstable_text, str):
            raise create_result_error(self._name, result.unstable_text, "`unstable_text: str`")
        words = []
        for word in parse_words(result.words, self._name):
            words.append(self._map_word(word, self._earliest_start, now))
            self._earliest_start = words[-1].end
        if len(words) > MAX_ACT_WORDS:
            raise create_result_error(self._name, words, f"at most {MAX_ACT_WORDS} words per call")
        lookahead = parse_words([result.lookahead_word or ""], self._name)
        next_start = parse_time(result.pending_speech_start, self._name)
        return StreamResult(
            words,
            result.unstable_text,
            self._map_word(lookahead[0], 0.0, now) if lookahead else None,
            None if math.isnan(next_start) else self._map_time(next_start, 0.0, now),
        )

    def _map_word(self, word: Word, earliest: float, now: float) -> Word:
        if math.isnan(word.start + word.end):
            raise create_result_error(self._name, word, "a Word with a finite start and end")
        start = self._map_time(word.start, earliest, now)
        return Word(word.word, start, self._map_time(word.end, start, now))

    def _map_time(self, time: float, earliest: float, now: float) -> float:
        if not self._positioned_stream:
            time = round(time + self._offset_s, 3)
        return min(max(time, earliest), now)

    def _create_update(self, now: float, result: StreamResult) -> RecognitionUpdate | None:
        unstable_words = tuple(split_text(result.unstable_text)[:MAX_ACT_WORDS])
        state = (self._pending_speech_start, unstable_words)
        if not result.words and state == self._reported_state:
            return None
        self._reported_state, words = state, tuple(result.words)
        acoustics = tuple(self._prosody.extract_features(self._get_samples(w)) for w in words)
        return RecognitionUpdate(
            self._speaker, now, words, acoustics, *state, result.lookahead_word
        )

    def _get_samples(self, word: Word) -> Samples:
        start, end = round(word.start * SAMPLE_RATE), round(word.end * SAMPLE_RATE)
        parts = []
        for _, first_sample, samples, *_ in reversed(self._chunks):
            if first_sample < end:
                parts.append(samples[max(start - first_sample, 0) : end - first_sample])
            if first_sample <= start:
                break
        return np.concatenate(parts[::-1]) if parts else np.empty(0, np.float32)


class FirstPassRecognizer:
    """Creates each channel's recognizer. Only a phrase recognizer uses the other arguments."""

    def __init__(
        self,
        recognizer: Recognizer,
        glossary: Sequence[str] = (),
        language_model: LanguageModel | None = None,
    ) -> None:
        self._recognizer, self._glossary = recognizer, glossary
        self._language_model = language_model

    def create_stream(self, speaker: str) -> ChannelRecognizer:
        if isinstance(self._recognizer, StreamingRecognizer):
            return StreamingChannel(speaker, self._recognizer)
        from streamer.asr.stream_adapter import StreamAdapter  # Slow to import.

        return StreamAdapter(speaker, self._recognizer, self._glossary, self._language_model)


def group_by_channel(items: Iterable[VadOutput]) -> dict[int, list[SpeechItem]]:
    speech = defaultdict(list)
    for item in items:
        if isinstance(item, SpeechItem):
            speech[item.channel].append(item)
    return speech


def recognize_speech(stream: ChannelRecognizer, speech: Iterable[SpeechItem]) -> StreamUpdates:
    return [
        stream.accept_audio(item) if isinstance(item, SpeechChunk) else stream.finish(item.at)
        for item in speech
    ]


def interleave_updates(
    items: Iterable[VadOutput], updates: Mapping[int, StreamUpdates]
) -> Iterator[FirstPassOutput]:
    """Merge `updates` into the order of `items`, so that batching and threads change no result.

    Simultaneous chunks precede all their updates, as any word may end another speaker's phrase.
    """
    iterators = {channel: iter(channel_updates) for channel, channel_updates in updates.items()}
    for _, group in groupby(items, type):
        run = list(group)
        yield from (item for item in run if not isinstance(item, Discontinuity))
        results = (next(iterators[item.channel]) for item in run if isinstance(item, SpeechItem))
        yield from filter(None, results)


def run_first_pass(
    speakers: Sequence[str], recognizer: FirstPassRecognizer, frames: Iterable[Frame]
) -> Iterator[FirstPassOutput]:
    """Run the VAD and the first pass on the calling thread."""
    segmenter, streams = VadSegmenter(speakers), [recognizer.create_stream(s) for s in speakers]

    def recognize_items(items: list[VadOutput]) -> Iterator[FirstPassOutput]:
        speech = group_by_channel(items)
        return interleave_updates(
            items,
            {channel: recognize_speech(streams[channel], speech[channel]) for channel in speech},
        )

    for frame in frames:
        yield from recognize_items(segmenter.process_frames([frame]))
    yield from recognize_items(segmenter.finish())
