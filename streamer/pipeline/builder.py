"""Builds the components of a run from its source and options."""

import math
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs
from msgspec.structs import replace

from streamer.asr.first_pass import FirstPassRecognizer
from streamer.asr.registry import TWO_PASSES, VOSK, AsrConfig
from streamer.core.errors import StreamerError, check_name
from streamer.core.events import Start
from streamer.core.text import encode_file_name
from streamer.core.types import CHUNK_S
from streamer.decoder.commit_policy import CommitRule
from streamer.decoder.scorers.model import FIRST_PASS_TUNING, REFERENCE_TUNING, Model
from streamer.diarization.diarizer import Diarizer
from streamer.model_store.cache import ProgressCallback, ignore_progress
from streamer.model_store.loading import get_bundled_model_path, load_model
from streamer.pipeline.config import (
    GLOSSARY,
    SCORER,
    Options,
    PathLike,
    resolve_asr_config,
    resolve_options,
)
from streamer.pipeline.diarization_setup import DiarizationSetup, set_up_diarization
from streamer.session_log.reader import ResourcePaths
from streamer.session_log.recorded_audio import (
    RecordedSegment,
    create_segment_directory,
    find_segments,
)
from streamer.session_log.resume import ResumeState
from streamer.session_log.writer import SessionLogWriter
from streamer.sinks.base import Sink
from streamer.sources.base import AudioSource, Source
from streamer.utils.concurrency import WorkerThread
from streamer.utils.files import get_embeddings_path
from streamer.utils.resources import require_memory

if TYPE_CHECKING:
    from streamer.audio.writer import AudioRecorder  # A transcript needs no PyAV.
    from streamer.diarization.storage import EmbeddingCheckpoint
    from streamer.pipeline.second_pass_executor import SecondPassExecutor

_FIXED_WHEN_LIVE = ("labels", "source", "recogniser")
"""The fields of `Start` that must not change when live input resumes."""
_NEVER_FIXED = ("version", "unavailable")

type SourceFactory = Callable[[Options], Source]
"""Receives the resolved options."""


@dataclass(frozen=True)
class PipelineComponents:
    source: Source
    start: Start
    resource_paths: ResourcePaths
    model: Model
    rule: CommitRule
    first_pass: FirstPassRecognizer | None
    second_pass: SecondPassExecutor | None
    diarizer: Diarizer | None
    checkpoint: EmbeddingCheckpoint | None
    log: SessionLogWriter | None
    resume_state: ResumeState | None
    recorder: AudioRecorder | None
    sinks: Sequence[Sink]


@dataclass(frozen=True)
class PipelineBuilder:
    open_source: SourceFactory
    options: Options
    on_warning: Callable[[str], None]
    extra_sinks: Sequence[Sink] = ()
    on_download: ProgressCallback = ignore_progress
    on_capture_start: Callable[[Source], None] = lambda _: None
    """Called on any thread once live input is captured, which may be before the models load."""

    def build(self, stack: ExitStack) -> PipelineComponents:
        """Open the source, the models and the log, and register their cleanup on `stack`."""
        log = state = None
        if self.options.resume:
            if self.options.log:
                raise StreamerError("A resumed meeting keeps its log; drop --log.")
            log = SessionLogWriter(Path(self.options.resume), "resume", self.on_warning)
            state = ResumeState(stack.enter_context(closing(log)))
        options = resolve_options(self.options, state)
        source = self._open_source(options, stack)
        sinks = [*self._create_sinks(options, source), *self.extra_sinks]
        source_ready = _run_in_background(self._wait_for_source, source, state)

        asr = first_pass = second_pass = None
        if isinstance(source, AudioSource):
            asr = resolve_asr_config(options, self.on_download, self.on_warning)
            require_memory([p for p in asr.model_paths if p.is_dir()], len(source.speakers))
            # The engines load without the GIL, so the rest of start-up runs concurrently.
            first_pass = _run_in_background(asr.load_first_pass)
            second_pass = _run_in_background(asr.load_second_pass, source.speakers)
        model, tuning, scorer_resource = _load_scorer(options, source)
        rule = model.get_commit_rule(str(options.commit))
        diarization = (
            set_up_diarization(options, source, state, self.on_download, self.on_warning)
            if asr
            else DiarizationSetup()
        )
        resources = {**_list_asr_resources(asr, options), SCORER: scorer_resource}
        resources |= diarization.resources
        recognizer, executor = first_pass.result() if first_pass else None, None
        if second_pass and (second_recognizer := second_pass.result()):
            from streamer.pipeline.second_pass_executor import SecondPassExecutor

            executor = SecondPassExecutor(second_recognizer, source, self.on_warning)
            stack.callback(executor.close)
        source_ready.result()

        start = _create_start(options, source, asr, diarization, model, tuning, resources)
        needs_log = not source.supports_backpressure or any(sink.needs_log for sink in sinks)
        if state:
            start = self._resume_start(start, state, source)
        elif options.log or options.record or needs_log:
            path = Path(options.log or _get_default_log_path(start))
            log = stack.enter_context(closing(SessionLogWriter(path, "create", self.on_warning)))
        paths = {key: str(value) for key, value in resources.items() if isinstance(value, Path)}
        return PipelineComponents(
            source=source,
            start=start,
            resource_paths=ResourcePaths({**paths, **diarization.sample_paths}),
            model=model,
            rule=rule,
            first_pass=recognizer,
            second_pass=executor,
            diarizer=diarization.diarizer,
            checkpoint=self._create_checkpoint(diarization, log)
            if log and source.is_live
            else None,
            log=log,
            resume_state=state,
            recorder=self._create_recorder(options, source, start, log, stack) if log else None,
            sinks=sinks,
        )

    def _open_source(self, options: Options, stack: ExitStack) -> Source:
        source = stack.enter_context(closing(self.open_source(options)))
        source.on_warning = self.on_warning
        for warning in source.warnings:
            self.on_warning(warning)
        if options.record and not isinstance(source, AudioSource):
            raise StreamerError("This input has no audio to record; drop --record.")
        return source

    def _wait_for_source(self, source: Source, state: ResumeState | None) -> None:
        source.wait_until_ready()
        if source.opened_s is not None and not (state and (state.is_paused or state.has_ended)):
            self.on_capture_start(source)

    def _create_sinks(self, options: Options, source: Source) -> Iterator[Sink]:
        """Each sink is imported only if it is requested."""
        if options.mqtt:
            from streamer.sinks.mqtt.sink import MqttSink

            yield MqttSink(options.mqtt, self.on_warning, may_be_down=source.is_live)

    def _resume_start(self, start: Start, state: ResumeState, source: Source) -> Start:
        """A replay must repeat the logged settings. Live input may change most of them."""
        logged = state.start
        if logged.source == "audio" and not logged.version and start.recogniser not in (None, VOSK):
            raise StreamerError("That log was made with Vosk alone; drop --recogniser.")
        start = replace(start, meeting=logged.meeting, run=logged.run, started=logged.started)
        for field in _FIXED_WHEN_LIVE if source.is_live else Start.__struct_fields__:
            value = getattr(logged, field)
            is_fixed = (value or field == "mixed") and field not in _NEVER_FIXED
            if is_fixed and value != getattr(start, field):
                raise StreamerError(
                    f"{state.log.path} was made from other input or settings ({field}: "
                    f"{value!r:.80}); give the same, or start a new log."
                )
        if not source.is_live:
            return logged
        index = state.get_next_chunk_index(by_wall_clock=isinstance(source, AudioSource))
        if source.opened_s is not None:  # Audio has been captured since then.
            opened_at = round(index * CHUNK_S, 3) - _get_capture_duration_s(source)
            index = math.ceil(max(opened_at, state.at) / CHUNK_S)
        source.first_chunk_index = index
        if state.is_paused:
            source.pause_state.restore_pause(state.pause_gap)
            self.on_warning("The meeting is still off the record.")
        return replace(start, at=round(index * CHUNK_S, 3))

    def _create_checkpoint(
        self, diarization: DiarizationSetup, log: SessionLogWriter
    ) -> EmbeddingCheckpoint | None:
        if not (diarization.diarizer and diarization.model):
            return None
        from streamer.diarization.storage import EmbeddingCheckpoint

        return EmbeddingCheckpoint(
            get_embeddings_path(log.path), diarization.model, self.on_warning
        )

    def _create_recorder(
        self,
        options: Options,
        source: Source,
        start: Start,
        log: SessionLogWriter,
        stack: ExitStack,
    ) -> AudioRecorder | None:
        is_resumed_replay = (
            options.resume and isinstance(source, AudioSource) and not source.is_live
        )
        if is_resumed_replay and (segments := find_segments(log.path, start.run)):
            return self._rewrite_recording(start, log, segments[0], stack)
        if not options.record:
            return None
        from streamer.audio.writer import AudioRecorder

        directory = create_segment_directory(log.path, start.at)
        recorder = AudioRecorder(directory, start.speakers, self.on_warning, start.run)
        return stack.enter_context(closing(recorder))

    def _rewrite_recording(
        self, start: Start, log: SessionLogWriter, partial: RecordedSegment, stack: ExitStack
    ) -> AudioRecorder:
        """Replace `partial` only if the log grows, which shows that the input matched it."""
        from streamer.audio.writer import AudioRecorder

        initial_size = log.size
        staging_directory = log.path.with_name(f".{encode_file_name(start.run)}-audio.part")
        shutil.rmtree(staging_directory, ignore_errors=True)  # Left by a killed process.
        stack.callback(shutil.rmtree, staging_directory, ignore_errors=True)
        recorder = AudioRecorder(
            partial.directory, start.speakers, self.on_warning, start.run, staging_directory
        )

        def commit_files() -> None:
            recorder.close()
            if log.size > initial_size and recorder.is_recording:
                if not partial.run:  # Files without a run ID are never overwritten.
                    recorder.directory = create_segment_directory(log.path, start.at)
                for file in staging_directory.iterdir():
                    file.replace(recorder.directory / file.name)

        stack.callback(commit_files)
        return recorder


def _run_in_background[T](function: Callable[..., T], *arguments: object) -> Future[T]:
    with closing(WorkerThread("loading")) as worker:
        return worker.submit(function, *arguments)


def _get_capture_duration_s(source: Source) -> float:
    return 0.0 if source.opened_s is None else time.monotonic() - source.opened_s


def _list_asr_resources(asr: AsrConfig | None, options: Options) -> dict[str, PathLike]:
    """Return each model and the glossary: a `Path` if it is the user's own, or else a name."""
    if not asr:
        return {}
    glossary = {GLOSSARY: Path(options.glossary).resolve()} if options.glossary else {}
    return {**glossary, **{spec.name: spec.model for spec in asr.specs if spec.model}}


def _load_scorer(options: Options, source: Source) -> tuple[Model, str, PathLike]:
    """Return the model, the name of its tuning, and its bundled name or its path."""
    tuning = options.tuning or (FIRST_PASS_TUNING if source.kind == "audio" else REFERENCE_TUNING)
    path = Path(options.model or get_bundled_model_path(str(options.tags), str(options.scorer)))
    resource = path.resolve() if options.model else f"{options.scorer}/{path.name}"
    return load_model(path).select_tuning(tuning), tuning, resource


def _create_start(
    options: Options,
    source: Source,
    asr: AsrConfig | None,
    diarization: DiarizationSetup,
    model: Model,
    tuning: str,
    resources: Mapping[str, PathLike],
) -> Start:
    # The words of a log keep the recognizers of the run that wrote it.
    start = source.logged_start or Start(meeting="")
    if asr:
        start = replace(
            start,
            recogniser=TWO_PASSES if asr.second_pass else asr.first_pass.name,
            first_pass=asr.first_pass.name if asr.second_pass else None,
            second_pass=asr.second_pass.name if asr.second_pass else None,
            unavailable=asr.unavailable,
            voices=diarization.setting,
        )
    names = {key: v.name if isinstance(v, Path) else str(v) for key, v in resources.items()}
    started = datetime.now(UTC) - timedelta(seconds=_get_capture_duration_s(source))
    return replace(
        start,
        meeting=check_name(options.meeting or source.name, "meeting"),
        run=secrets.token_hex(6),
        at=0.0,
        started=started.isoformat(timespec="milliseconds"),
        speakers=source.speakers,
        tags=model.tags.name,
        labels=model.tags.labels,
        scorer=model.settings.scorer,
        commit=options.commit,
        source=source.kind,
        times=source.times,
        tracks=options.tracks,
        mixed=diarization.channels if asr else tuple(source.mixed_channels),
        models=start.models | names,
        tuning=tuning,
        version=metadata.version("streamer"),
    )


def _get_default_log_path(start: Start) -> Path:
    directory = os.environ.get("STREAMER_DATA") or platformdirs.user_data_dir("streamer")
    return Path(directory) / f"{encode_file_name(start.meeting)}-{start.run}.jsonl"
