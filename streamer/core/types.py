"""Words, updates and phrases: the values that pass between pipeline stages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

if TYPE_CHECKING:  # MQTT subscribers do not import NumPy.
    import numpy as np
    from numpy.typing import NDArray

MAX_SECONDS = 1e7

GapReason = Literal["device", "overload", "damaged", "paused", "restart"]

Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
ZScore = Annotated[float, Meta(ge=-100, le=100)]


class Word(Struct, frozen=True, gc=False):
    """A recognized word, with its times in seconds on the meeting's audio clock."""

    word: str
    start: Seconds
    end: Seconds


class Acoustics(Struct, frozen=True, array_like=True, gc=False):
    """A word's pitch and energy, as z-scores for its speaker. None means missing."""

    f0_mean: ZScore | None = None
    f0_variance: ZScore | None = None
    f0_slope: ZScore | None = None
    energy: ZScore | None = None


NO_ACOUSTICS = Acoustics()


class RecognitionUpdate(
    Struct,
    frozen=True,
    omit_defaults=True,
    tag="heard",
    rename={
        "pending_speech_start": "busy_from",
        "unstable_words": "tentative",
        "lookahead_word": "glimpse",
    },
    tag_field="type",
    gc=False,
):
    """A recognizer's or transcript's output for one channel, after `at` seconds of input."""

    speaker: str
    at: Seconds
    words: tuple[Word, ...] = ()
    """Stable words, which are never revised."""
    acoustics: tuple[Acoustics, ...] = ()
    """One entry per word, or empty if there is no audio."""
    pending_speech_start: Seconds | None = None
    """The earliest start time of a word that is not yet stable. None if the channel is silent."""
    unstable_words: tuple[str, ...] = ()
    """The partial hypothesis after the stable words, for drafts only."""
    lookahead_word: Word | None = None
    """The next word's current hypothesis. It informs boundary decisions, but is part of no act."""
    ends_act: bool = False
    """The transcript marks a speaker change here, which ends the open act."""
    not_english: tuple[Seconds, Seconds] | None = None
    """The start and end time of non-English speech, which has no words."""

    def __post_init__(self) -> None:
        if self.acoustics and len(self.acoustics) != len(self.words):
            raise ValueError("`acoustics` must have one entry for each word")


class SecondPassResult(
    Struct,
    frozen=True,
    omit_defaults=True,
    tag="refined",
    rename={
        "replaced_word_count": "replaces",
        "recognizer": "recogniser",
        "speaker_id": "voice",
        "speaker_change_follows": "yields",
    },
    tag_field="type",
    gc=False,
):
    """The final words and speaker of a phrase, after `at` seconds of input."""

    speaker: str
    at: Seconds
    replaced_word_count: Annotated[int, Meta(ge=0)]
    """How many of the channel's oldest pending first-pass words `words` replaces."""
    words: tuple[Word, ...]
    recognizer: str
    """The recognizer of `words`: the first pass if the result is a fallback."""
    speaker_id: str | None = None
    """The speaker, if the channel is diarized."""
    speaker_change_follows: bool = False
    """The diarizer attributes the next speech on the channel to another speaker."""
    not_english: tuple[Seconds, Seconds] | None = None
    """The start and end time of the phrase, if it is not English and so has no words."""


type Samples = NDArray[np.float32]

SAMPLE_RATE = 16_000
CHUNK_S = 0.1
"""Audio is processed in chunks of this duration, whatever the source's block size."""
CHUNK_SAMPLES = 1600


class ClockUpdate(NamedTuple):
    """`at` seconds of input have been consumed. `levels` are the channels' peaks, from 0 to 1."""

    at: float
    levels: tuple[float, ...] = ()


class AudioGap(NamedTuple):
    """Audio is missing on one channel or (None) on all."""

    speaker: str | None
    start: float
    end: float
    reason: GapReason
    ongoing: bool = False
    cause: str | None = None


Update = RecognitionUpdate | SecondPassResult | ClockUpdate | AudioGap


class Phrase(NamedTuple):
    """A complete segment of one channel's speech: one act, or a few."""

    speaker: str
    start: float
    end: float
    words: tuple[Word, ...]
    """The first-pass words. Empty for a VAD segment in which no word was recognized."""
    previous_end: float
    """The end time of the channel's previous phrase."""
    next_start: float
    """The start time of the channel's next word, or else the end of the consumed audio."""
    completed_at: float = 0.0
    """The audio time at which the phrase was known to be complete."""
    boundary_scores: Sequence[WordBoundaryScore] = ()
    """One per word, for the diarizer."""
    speaker_id: str | None = None
    """The diarizer's provisional ID."""
    speaker_change_follows: bool = False
    candidate_ids: Sequence[str] = ()
    """For a phrase without words: the provisional IDs of its possible speakers, best first."""


@dataclass(frozen=True)
class NotEnglish:
    """The result for a non-English phrase. No recognizer's words may be published for it."""


type PhraseTranscript = Sequence[Word] | NotEnglish | None
"""A phrase's words. Empty means noise, and None means a fallback to the first-pass words."""


class WordBoundaryScore(NamedTuple):
    """The first-pass decoder's output for one word."""

    boundary_logit: float
    """The log odds that the word ends an act."""
    is_backchannel: bool
