"""The values of `--words`: reference words, simulated errors, a transcript, or recognized audio."""

import io
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from streamer.audio.frames import Frame
from streamer.core.errors import StreamerError
from streamer.core.text import ROOM_CHANNEL
from streamer.corpora.base import Corpus, LabeledMeeting
from streamer.corpora.excerpts import Excerpt, read_manifest
from streamer.corpora.simulated_audio import TTS_VOICES, add_crosstalk, synthesize_meeting
from streamer.decoder.scorers.model import FIRST_PASS_TUNING, REFERENCE_TUNING
from streamer.evaluation.asr_cache import (
    AsrSystem,
    DecoderConfig,
    DiarizationCondition,
    FrameReader,
    load_cached,
    recognize_audio,
    split_into_frames,
)
from streamer.evaluation.metrics import select_enrollment_spans
from streamer.evaluation.trials import (
    Trial,
    create_recognized_trial,
    create_reference_trial,
    create_simulated_trial,
)
from streamer.transcripts.transcript import Transcript
from streamer.utils.resources import compute_stat_fingerprint

_MAX_SIMULATED_ERROR_RATE = 0.9


class Clip(NamedTuple):
    """Audio with its reference. It can be pickled, and the audio is read lazily."""

    cache_key: str
    speakers: list[str]
    read_frames: FrameReader
    reference: LabeledMeeting
    excerpt: Excerpt | None = None
    """None for synthetic speech."""


@dataclass(frozen=True)
class SyntheticAudio:
    minutes: float
    name: ClassVar[str] = "synthetic speech"

    def find_clips(self, corpus: Corpus, names: Sequence[str]) -> Iterator[Clip]:
        for full_meeting in corpus.read_labeled_meetings(names):
            if (meeting := full_meeting.crop_interval(0, 60 * self.minutes)).acts:
                read_frames = partial(self._read_frames, meeting)
                yield Clip(repr(meeting.acts), list(meeting.words_by_speaker), read_frames, meeting)

    def _read_frames(self, meeting: LabeledMeeting) -> Iterable[Frame]:
        """Piper is nondeterministic, so the audio is cached to give all recognizers the same."""

        def synthesize_npz() -> bytes:
            np.savez_compressed(buffer := io.BytesIO(), tracks=synthesize_meeting(meeting))
            return buffer.getvalue()

        content = load_cached((TTS_VOICES, meeting.acts), synthesize_npz)
        return split_into_frames(np.load(io.BytesIO(content))["tracks"])


@dataclass(frozen=True)
class RecordedAudio:
    """Complete meetings, with one file per speaker anywhere under the directory `path`."""

    path: Path
    name: ClassVar[str] = "real audio"

    def find_clips(self, corpus: Corpus, names: Sequence[str]) -> Iterator[Clip]:
        for excerpt in self._find_excerpts(corpus, names):
            key = repr((self.name, [*map(compute_stat_fingerprint, excerpt.files.values())]))
            reference = excerpt.crop_meeting(corpus.read_meeting(excerpt.meeting))
            read_frames = partial(self._read_frames, excerpt)
            yield Clip(key, list(excerpt.files), read_frames, reference, excerpt)

    def _find_excerpts(self, corpus: Corpus, names: Sequence[str]) -> Iterable[Excerpt]:
        excerpts = (Excerpt(n, 0, math.inf, corpus.find_audio_files(n, self.path)) for n in names)
        return (excerpt for excerpt in excerpts if excerpt.files)

    def _read_frames(self, excerpt: Excerpt) -> Iterable[Frame]:
        return excerpt.open_recording().read_frames()


class TrackExcerpts(RecordedAudio):
    """The excerpts in the manifest `path` that have one file per speaker."""

    name = "real excerpts"

    def _find_excerpts(self, corpus: Corpus, names: Sequence[str]) -> Iterable[Excerpt]:
        return (
            e
            for e in read_manifest(self.path)
            if e.meeting in names and ROOM_CHANNEL not in e.files
        )


class CrosstalkExcerpts(TrackExcerpts):
    name = "real excerpts, simulated bleed"

    def _read_frames(self, excerpt: Excerpt) -> Iterable[Frame]:
        return split_into_frames(add_crosstalk(excerpt.read_samples()))


class SingleMicrophoneExcerpts(RecordedAudio):
    name = "real excerpts, one microphone"

    def _find_excerpts(self, corpus: Corpus, names: Sequence[str]) -> Iterable[Excerpt]:
        return (
            e for e in read_manifest(self.path) if e.meeting in names and ROOM_CHANNEL in e.files
        )


type TrialFactory = Callable[[], Trial | Callable[[DecoderConfig], Trial]]
"""With two passes it returns a function, because the words depend on the phrase segmentation."""


class Condition(ABC):
    """A source of words. Its `str` is the `words` column of the results."""

    @property
    def tuning(self) -> str:
        """The name of the default decoder tuning."""
        return FIRST_PASS_TUNING

    @property
    def is_punctuated(self) -> bool:
        return False

    @property
    def has_two_passes(self) -> bool:
        return False

    @abstractmethod
    def list_trials(self, corpus: Corpus, names: Sequence[str]) -> list[TrialFactory]:
        """Return picklable factories, so that worker processes can build the trials."""


class ReferenceCondition(Condition):
    tuning = REFERENCE_TUNING

    def __str__(self) -> str:
        return "reference words"

    def list_trials(self, corpus: Corpus, names: Sequence[str]) -> list[TrialFactory]:
        return [partial(create_reference_trial, m) for m in corpus.read_labeled_meetings(names)]


@dataclass(frozen=True)
class SimulatedCondition(Condition):
    error_rate: float

    def __str__(self) -> str:
        return f"simulated errors, {self.error_rate:g}"

    def list_trials(self, corpus: Corpus, names: Sequence[str]) -> list[TrialFactory]:
        meetings = corpus.read_labeled_meetings(names)
        return [partial(create_simulated_trial, meeting, self.error_rate) for meeting in meetings]


@dataclass(frozen=True)
class TranscriptCondition(Condition):
    path: Path

    def __str__(self) -> str:
        return self.path.name

    def list_trials(self, corpus: Corpus, names: Sequence[str]) -> list[TrialFactory]:
        transcribed = Transcript.read_meeting_ids(self.path)
        return [
            partial(self._create_trial, corpus.read_meeting(n)) for n in names if n in transcribed
        ]

    def _create_trial(self, meeting: LabeledMeeting) -> Trial:
        transcript = Transcript([self.path], meeting.name)
        if unknown := set(transcript.speakers) - {ROOM_CHANNEL, *meeting.words_by_speaker}:
            raise StreamerError(
                f"{self.path} has the unknown speaker {min(unknown)!r} in {meeting.name}; use the "
                f"corpus's speakers ({', '.join(meeting.words_by_speaker)}), or "
                f"`{ROOM_CHANNEL}` for everyone."
            )
        return create_recognized_trial(meeting, list(transcript.read_updates()), "transcript")


@dataclass(frozen=True)
class AudioCondition(Condition):
    audio: RecordedAudio | SyntheticAudio
    asr: AsrSystem | None
    """None is the oracle: the reference words and speakers of the same audio."""
    diarization: DiarizationCondition | None = None

    @property
    def tuning(self) -> str:
        return FIRST_PASS_TUNING if self.asr else REFERENCE_TUNING

    @property
    def is_punctuated(self) -> bool:
        return bool(self.asr and not self.asr.config.first_pass.is_streaming)

    @property
    def has_two_passes(self) -> bool:
        return bool(self.asr and (self.asr.config.second_pass or self.diarization))

    def __str__(self) -> str:
        parts = (self.asr.name if self.asr else "True words", self.audio.name, self.diarization)
        return ", ".join(str(part) for part in parts if part)

    def list_trials(self, corpus: Corpus, names: Sequence[str]) -> list[TrialFactory]:
        return [partial(self._prepare_trial, clip) for clip in self.audio.find_clips(corpus, names)]

    def _prepare_trial(self, clip: Clip) -> Trial | Callable[[DecoderConfig], Trial]:
        meeting = clip.excerpt.drop_silent_acts(clip.reference) if clip.excerpt else clip.reference
        if (asr := self.asr) is None:
            return create_reference_trial(meeting)
        enrollment_s = self.diarization.enrollment_s if self.diarization else 0
        spans = select_enrollment_spans(meeting, enrollment_s) if enrollment_s else {}

        def create_trial(decoder: DecoderConfig | None) -> Trial:
            output = recognize_audio(
                clip.cache_key,
                clip.speakers,
                clip.read_frames,
                asr,
                decoder,
                self.diarization,
                spans,
            )
            return replace(
                create_recognized_trial(
                    meeting, output.updates, "audio", [*chain(*spans.values())]
                ),
                compute_delays_s=output.compute_delays_s,
                has_single_recognizer=not asr.config.second_pass,
            )

        return create_trial if self.has_two_passes else create_trial(None)


_AUDIO_TYPES = {
    "audio": RecordedAudio,
    "excerpts": TrackExcerpts,
    "bleed": CrosstalkExcerpts,
    "room": SingleMicrophoneExcerpts,
}


def parse_conditions(
    text: str,
    get_asr_systems: Callable[[], Sequence[AsrSystem]],
    get_diarizations: Callable[[], Sequence[DiarizationCondition | None]] = lambda: [None],
) -> list[Condition]:
    """Parse one value of `--words`. The callbacks may download models, so calls are lazy."""
    kind, _, argument = text.partition("=")

    def parse_number(maximum: float) -> float:
        with suppress(ValueError):
            if 0 < (value := float(argument or maximum)) <= maximum:
                return value
        raise StreamerError(f"--words {text} is out of range; expected 0 to {maximum}.")

    def expand_audio(audio: RecordedAudio | SyntheticAudio) -> list[Condition]:
        diarizations = get_diarizations() if isinstance(audio, SingleMicrophoneExcerpts) else [None]
        systems = product(get_asr_systems(), diarizations)
        return [*(AudioCondition(audio, *pair) for pair in systems), AudioCondition(audio, None)]

    if kind == "reference":
        return [ReferenceCondition()]
    if kind == "synthetic":
        return expand_audio(SyntheticAudio(parse_number(math.inf)))
    if argument and kind == "simulated":
        return [SimulatedCondition(parse_number(_MAX_SIMULATED_ERROR_RATE))]
    if argument and kind == "ctm":
        return [TranscriptCondition(Path(argument))]
    if argument and kind in _AUDIO_TYPES:
        return expand_audio(_AUDIO_TYPES[kind](Path(argument)))
    raise StreamerError(
        f"--words {text!r} is not a condition; use one of reference, simulated=RATE, ctm=FILE, "
        "audio=DIRECTORY, excerpts=MANIFEST, bleed=MANIFEST, room=MANIFEST, synthetic[=MINUTES]."
    )
