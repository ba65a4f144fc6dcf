"""The protocols that a speech recognizer implements, and the validation of its results.

Audio is mono float32 at 16 kHz, and times are in seconds. docs/plugins.md is the guide.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from streamer.core.errors import MAX_WORD_LENGTH, StreamerError
from streamer.core.types import Samples, Word


@runtime_checkable
class PhraseRecognizer(Protocol):
    """Transcribes complete phrases. Calls are serialized unless it has `max_concurrency`."""

    name: str

    def transcribe(self, samples: NDArray[np.float32]) -> str | Sequence[Word]:
        """`samples` is one phrase, mono, at 16 kHz. Word times are optional, and relative to it."""


@dataclass(frozen=True, slots=True)
class StreamResult:
    """The output of one call to a stream. Times count all the audio that it has accepted."""

    words: Sequence[Word] = ()
    """The words that became stable in this call. They are never revised."""
    unstable_text: str = ""
    """The current hypothesis for what follows the stable words, for drafts only."""
    lookahead_word: Word | None = None
    """The first unstable word, if it has times. It lets an act end sooner."""
    pending_speech_start: float | None = None
    """The earliest time at which a later word can start. It reveals a pause sooner."""


class RecognizerStream(Protocol):
    """Recognizes one channel's speech segments. One thread at a time calls it."""

    def accept_audio(self, samples: NDArray[np.float32]) -> StreamResult | Sequence[Word]:
        """Consume the next 0.1 to 0.3 s of speech, and return the newly stable words."""

    def flush(self) -> StreamResult | Sequence[Word]:
        """End the segment, and return its remaining words. The clock does not restart."""


@runtime_checkable
class PositionedStream(RecognizerStream, Protocol):
    """A stream that uses the meeting's clock, which also counts the audio between segments."""

    def set_position(self, first_sample: int, is_last: bool) -> None:
        """Describe the next `accept_audio` call. If `is_last`, `flush` follows it at once."""


@runtime_checkable
class StreamingRecognizer(Protocol):
    """Creates one stream per channel. Different streams run concurrently."""

    name: str

    def create_stream(self) -> RecognizerStream: ...


type Recognizer = PhraseRecognizer | StreamingRecognizer

ATTENTION_LEAD_S = 0.1
"""A decoder attends to a word this long before it starts. Approximate times add this offset."""


class WordHypothesis(NamedTuple):
    """A phrase recognizer's word, on the meeting's clock, before alignment."""

    text: str
    start: float
    end: float
    probability: float
    is_confirmed: bool = False
    """It is a repetition that was found in the audio, so it is not a decoder loop."""
    is_aligned: bool = False
    """If false, the times are approximate, come from attention, and include a preceding pause."""


class EncodedWindow(NamedTuple):
    encoder_output: Any
    start: float
    samples: Samples


@runtime_checkable
class ScoringRecognizer(PhraseRecognizer, Protocol):
    """Optional access to an encoder-decoder model's scores. Every method must be thread-safe."""

    has_short_window: bool
    """Whether `is_full_window` changes the result of `encode_window`."""
    detects_noise: bool
    """Whether `compute_noise_probability` is reliable without a VAD."""

    def encode_window(
        self, samples: Samples, start: float, *, is_full_window: bool = False
    ) -> EncodedWindow:
        """Encode 0.1 to 28 s of audio. `is_full_window` selects a slower, more reliable mode."""

    def decode_window(
        self, window: EncodedWindow, prefix: Sequence[str] = ()
    ) -> list[WordHypothesis]:
        """Return the words that follow `prefix`, the known first words of `window`."""

    def compute_noise_probability(self, window: EncodedWindow) -> float: ...

    def compute_log_likelihood(
        self, window: EncodedWindow, words: Sequence[str], prompt: str = ""
    ) -> float:
        """Return the log likelihood of `words` for `window`, with `prompt` as preceding text."""


@contextmanager
def wrap_plugin_errors(recognizer: Recognizer) -> Iterator[None]:
    """Raise a plug-in's exception as `StreamerError`. A built-in engine's is a bug, and passes."""
    try:
        yield
    except Exception as error:
        if isinstance(error, StreamerError) or type(recognizer).__module__.startswith("streamer."):
            raise
        raise StreamerError(
            f"The recognizer {recognizer.name!r} failed ({type(error).__name__}: {error})."
        ) from error


def split_text(text: str) -> list[str]:
    """Split `text` into words that the log can store: valid Unicode, and of limited length."""
    return [word[:MAX_WORD_LENGTH] for word in text.encode(errors="replace").decode().split()]


def parse_words(result: object, recognizer_name: str) -> list[Word]:
    """Validate a recognizer's `result`, and split its items at whitespace.

    A time that is missing or not finite becomes NaN.
    """
    items = [result] if isinstance(result, str) else result
    if isinstance(items, bytes) or not isinstance(items, Sequence):
        raise create_result_error(recognizer_name, result, "a string or a sequence of Word")
    words: list[Word] = []
    for item in items:
        word = Word(item, math.nan, math.nan) if isinstance(item, str) else item
        if not isinstance(word, Word) or not isinstance(word.word, str):
            raise create_result_error(recognizer_name, item, "a Word whose `word` is a string")
        texts = split_text(word.word)
        start, end = (parse_time(time, recognizer_name) for time in (word.start, word.end))
        times = [*(start + (end - start) * i / len(texts) for i in range(len(texts))), end]
        words += (Word(text, *span) for text, span in zip(texts, pairwise(times), strict=True))
    return words


def parse_time(value: object, recognizer_name: str) -> float:
    if value is None:
        return math.nan
    if not isinstance(value, Real):
        raise create_result_error(recognizer_name, value, "a time in seconds")
    return float(value) if math.isfinite(value) else math.nan


def create_result_error(recognizer_name: str, value: object, expected: str) -> StreamerError:
    return StreamerError(
        f"The recognizer {recognizer_name!r} returned {value!a:.60}; expected {expected}."
    )
