"""Runs audio through the pipeline's VAD, recognizers and diarizer, with a disk cache."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from streamer.asr.first_pass import run_first_pass
from streamer.asr.registry import AsrConfig
from streamer.audio.frames import Frame
from streamer.core.events import Start
from streamer.core.text import ROOM_CHANNEL
from streamer.core.types import (
    CHUNK_SAMPLES,
    SAMPLE_RATE,
    ClockUpdate,
    RecognitionUpdate,
    Samples,
    SecondPassResult,
)
from streamer.decoder.commit_policy import CommitRule
from streamer.decoder.scorers.model import Model
from streamer.diarization.diarizer import Diarizer
from streamer.diarization.embedding import load_speaker_model
from streamer.diarization.offline_clustering import cluster_recording, enrol_speaker
from streamer.diarization.online_clustering import OnlineSpeakerClustering, SpeakerCluster
from streamer.evaluation.metrics import Span
from streamer.model_store.cache import get_cache_directory
from streamer.pipeline.processor import UpdateProcessor
from streamer.pipeline.second_pass_executor import SecondPassExecutor
from streamer.utils.resources import compute_stat_fingerprint

type FrameReader = Callable[[], Iterable[Frame]]


class DiarizationCondition(NamedTuple):
    model_path: Path
    speaker_count: int | None
    is_offline: bool
    enrollment_s: float
    """The duration of each speaker's speech that is enrolled."""

    def __str__(self) -> str:
        count = f"{self.speaker_count} " if self.speaker_count else ""
        enrollment = f", enrolled from {self.enrollment_s:g} s" * bool(self.enrollment_s)
        return f"{count}voices {'in hindsight' if self.is_offline else 'live'}{enrollment}"

    def create_diarizer(
        self, read_frames: FrameReader, enrollment: Mapping[str, Sequence[Span]]
    ) -> Diarizer | None:
        """Enroll each speaker from their spans. Return None if clustering finds one speaker."""
        model, enrolled = load_speaker_model(self.model_path), list[SpeakerCluster]()
        for name, spans in enrollment.items():
            track = np.concatenate([frame.samples for frame in read_frames()], 1)
            parts = [track[:, round(a * SAMPLE_RATE) : round(b * SAMPLE_RATE)] for a, b in spans]
            frames = split_into_frames(np.concatenate(parts, 1))
            enrolled += filter(None, [enrol_speaker(name, frames, model)])
        clustering = (
            cluster_recording(read_frames(), 0, model, enrolled, self.speaker_count)
            if self.is_offline
            else OnlineSpeakerClustering(enrolled, self.speaker_count)
        )
        return Diarizer(model, [ROOM_CHANNEL], {ROOM_CHANNEL: clustering}) if clustering else None


class AsrSystem(NamedTuple):
    """The recognizers under test, and their name in the tables."""

    name: str
    config: AsrConfig


class DecoderConfig(NamedTuple):
    """The decoder that segments the first pass into phrases."""

    model: Model
    rule: CommitRule
    cache_key: str


class AsrOutput(msgspec.Struct):
    updates: list[RecognitionUpdate | SecondPassResult]
    """What a session log would record."""
    compute_delays_s: list[float]
    """For each update, the wall time from its `at` until it is ready, on real-time input."""


def split_into_frames(tracks: Samples) -> Iterator[Frame]:
    chunks = np.split(tracks, range(CHUNK_SAMPLES, tracks.shape[1] + 1, CHUNK_SAMPLES), 1)[:-1]
    return (Frame(index, chunk) for index, chunk in enumerate(chunks))


@cache
def _compute_software_fingerprint() -> str:
    """Cover all source files and library versions, as a selective list would go stale."""
    files = sorted(Path(str(resources.files("streamer"))).rglob("*.py"))
    versions = sorted(f"{package.name} {package.version}" for package in metadata.distributions())
    return repr((hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest(), versions))


def load_cached(key: object, compute: Callable[[], bytes]) -> bytes:
    """Return the content that is cached under `repr(key)`. On a miss, `compute` and store it."""
    path = get_cache_directory() / "recognised" / hashlib.sha256(repr(key).encode()).hexdigest()
    if not path.exists():
        content = compute()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(content)
        path.with_suffix(".part").replace(path)
    return path.read_bytes()


def recognize_audio(
    audio_key: str,
    speakers: Sequence[str],
    read_frames: FrameReader,
    asr: AsrSystem,
    decoder: DecoderConfig | None,
    diarization: DiarizationCondition | None = None,
    enrollment: Mapping[str, Sequence[Span]] = {},
) -> AsrOutput:
    """Recognize the audio that `audio_key` identifies. It is read only on a cache miss."""

    def compute_output() -> bytes:
        diarizer = diarization.create_diarizer(read_frames, enrollment) if diarization else None
        return msgspec.json.encode(_run_asr(speakers, read_frames(), asr.config, decoder, diarizer))

    # A plug-in's output may depend on any file, setting or service, so no key can identify it.
    if any(spec.model is None for spec in asr.config.specs):
        return msgspec.json.decode(compute_output(), type=AsrOutput)
    paths = [*asr.config.model_paths, *([diarization.model_path] if diarization else ())]
    key = (
        (audio_key, speakers, decoder and decoder.cache_key, diarization, enrollment),
        [compute_stat_fingerprint(path) for path in paths],
        _compute_software_fingerprint(),
    )
    return msgspec.json.decode(load_cached(key, compute_output), type=AsrOutput)


def _run_asr(
    speakers: Sequence[str],
    frames: Iterable[Frame],
    config: AsrConfig,
    decoder: DecoderConfig | None,
    diarizer: Diarizer | None,
) -> AsrOutput:
    first_pass, output = config.first_pass.name, AsrOutput([], [])
    items: Iterable[object] = run_first_pass(speakers, config.load_first_pass(), frames)
    with ExitStack() as stack:
        if decoder and (config.second_pass or diarizer):
            start = Start(
                meeting="",
                source="audio",
                recogniser=first_pass,
                first_pass=first_pass if config.second_pass else None,
                mixed=(ROOM_CHANNEL,) if diarizer else (),
            )
            recognizer = config.load_second_pass(speakers)
            executor = (
                stack.enter_context(closing(SecondPassExecutor(recognizer))) if recognizer else None
            )
            items = UpdateProcessor(
                start, decoder.model, decoder.rule, second_pass=executor, diarizer=diarizer
            ).process(items)  # type: ignore[arg-type]
        # Simulate a single-server queue on real-time input: a step starts when its audio has
        # arrived and the previous step has finished. So a slow phrase also delays later updates.
        ready_at, step_start = 0.0, time.perf_counter()
        for item in items:
            if isinstance(item, RecognitionUpdate | SecondPassResult | ClockUpdate):
                ready_at = max(ready_at, item.at) + time.perf_counter() - step_start
                step_start = time.perf_counter()
                if not isinstance(item, ClockUpdate):
                    output.updates.append(item)
                    output.compute_delays_s.append(round(ready_at - item.at, 4))
    return output
