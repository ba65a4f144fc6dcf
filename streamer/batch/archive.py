"""Finds the meetings in a directory, runs a job for each outdated one, and commits the logs."""

import mimetypes
import os
import pickle
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from streamer.asr.registry import VOSK, WHISPER, RecognizerSpec
from streamer.batch.job import (
    Failed,
    Job,
    JobResult,
    ReplayConfig,
    Replayed,
    UpToDate,
    WorkerMisconfigured,
    parse_job_result,
)
from streamer.batch.launcher import launch_job
from streamer.batch.manifest import (
    ArchiveConfig,
    ArchivedMeeting,
    ArchiveManifest,
    hash_file,
    list_files,
    list_scorer_files,
)
from streamer.core.errors import StreamerError
from streamer.model_store import speaker_models
from streamer.model_store.cache import ModelUnavailableError, get_cache_directory
from streamer.model_store.loading import load_model
from streamer.pipeline.config import (
    OFF,
    Options,
    PathLike,
    parse_enrol_options,
    resolve_asr_config,
    resolve_options,
)
from streamer.sources.discovery import (
    find_meeting_files,
    is_audio,
    is_listed_transcript,
    list_visible_entries,
)
from streamer.utils.resources import get_default_job_count

if TYPE_CHECKING:
    from streamer.batch.dask_executor import DaskExecutor

type ShowProgress = Callable[[str], AbstractContextManager[Callable[[float, float | None], None]]]
"""Takes a title, and provides a callback of (completed, total)."""

_DOWNLOAD_TITLE = "Fetching a model"


class ArchiveSummary(NamedTuple):
    replayed_count: int
    up_to_date_count: int
    failed_count: int


class LocalExecutor:
    """Runs up to `process_count` jobs at a time on this machine."""

    def __init__(self, process_count: int) -> None:
        self._pool, self._cancelled = ThreadPoolExecutor(process_count), threading.Event()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._cancelled.set()
        self._pool.shutdown()

    def run_jobs(self, jobs: Sequence[Job]) -> Generator[JobResult]:
        """Yield the results in order of completion."""
        futures = {
            self._pool.submit(launch_job, pickle.dumps(job), self._cancelled.is_set): job
            for job in jobs
        }
        try:
            for future in as_completed(futures):
                yield parse_job_result(futures[future], future.result())
        finally:
            self.close()  # No job may outlive its staging directory.


@dataclass(frozen=True)
class ArchiveRunner:
    options: Options
    on_warning: Callable[[str], None]
    show_progress: ShowProgress
    process_count: int | None = None
    scheduler_address: str | None = None
    """Of a Dask cluster. If it is None, jobs run on this machine."""

    def process_directory(
        self, directory: Path, output_directory: Path, one_meeting: Sequence[Path] | None
    ) -> ArchiveSummary:
        """`one_meeting` lists the entries that skip the separate-meetings check; empty is all."""
        if is_remote := self.scheduler_address is not None:
            directory, output_directory = map(_make_absolute, (directory, output_directory))
        paths = self._find_meeting_paths(directory, output_directory)
        unchecked_names = {p.name for p in (paths if one_meeting == [] else one_meeting or ())}
        if unknown := sorted(unchecked_names - {path.name for path in paths}):
            raise StreamerError(f"The archive has no {' or '.join(unknown)}; check --one-meeting.")
        with closing(self._create_executor()) as executor:
            meetings = list(self._list_meetings(paths))
            config = self._resolve_config(any(meeting.is_audio for meeting in meetings))
            config, replay_config = (
                self._make_portable(config)
                if is_remote
                else (config, ReplayConfig(config.replay_options))
            )
            manifest = ArchiveManifest(output_directory, config)
            with manifest.acquire_lock() as staging_directory:
                pending = [meeting for meeting in meetings if not manifest.is_unmodified(meeting)]
                # Longest first, as a long job that started last would leave the other cores idle.
                pending.sort(key=lambda m: (m.is_audio, m.size_bytes), reverse=True)
                if any(meeting.is_audio for meeting in pending):
                    _ = (
                        config.model_digests,
                        config.plugin_ids,
                    )  # Cached, and pickled with each job.
                jobs = [
                    Job(
                        m,
                        m.path.name in unchecked_names,
                        replay_config,
                        manifest,
                        staging_directory,
                    )
                    for m in pending
                ]
                counts = self._commit_results(executor.run_jobs(jobs), len(jobs))
        replayed, up_to_date = counts[Replayed], counts[UpToDate] + len(meetings) - len(pending)
        return ArchiveSummary(replayed, up_to_date, len(paths) - replayed - up_to_date)

    def _find_meeting_paths(self, directory: Path, output_directory: Path) -> list[Path]:
        if not directory.is_dir():
            raise StreamerError(f"{directory} is not a directory; give the meetings' directory.")
        output_paths, paths = ArchiveManifest.list_output_paths(output_directory), []
        for path in (p for p in list_visible_entries(directory) if p.resolve() not in output_paths):
            if (
                path.is_dir()
                or is_listed_transcript(path)
                or _has_media_type(path)
                or is_audio(path)
            ):
                paths.append(path)
            else:
                self.on_warning(f"Skipped {path}: it has no audio, and is not a transcript.")
        if not paths:
            raise StreamerError(f"{directory} contains no meetings; give the meetings' directory.")
        return paths

    def _list_meetings(self, paths: Sequence[Path]) -> Iterator[ArchivedMeeting]:
        """Warn about unused subdirectories. The replay itself warns about unused files."""
        for path in paths:
            try:
                files = find_meeting_files(path)
                for entry in list_visible_entries(path):
                    if entry.is_dir() and all(file.parent != entry for file in files):
                        self.on_warning(
                            f"Skipped {entry}: it is not among that meeting's recordings or "
                            "transcripts."
                        )
                yield ArchivedMeeting(path, files)
            except (StreamerError, OSError) as error:
                self.on_warning(f"{path.name}: {error}")

    def _create_executor(self) -> LocalExecutor | DaskExecutor:
        if self.scheduler_address is None:
            return LocalExecutor(self.process_count or get_default_job_count())
        try:
            from streamer.batch.dask_executor import DaskExecutor
        except ImportError as error:
            raise StreamerError(
                f"--scheduler needs Dask ({error}); in Streamer's source directory, run "
                '`pip install ".[cluster]"`.'
            ) from error
        return DaskExecutor(self.scheduler_address, self.on_warning)

    def _resolve_config(self, has_audio: bool) -> ArchiveConfig:
        options = resolve_options(self.options)
        if options.model:
            load_model(Path(options.model))  # An invalid model fails once, not in every job.
        if not has_audio:
            # Diarization variables do not affect transcripts, so they stay out of the fingerprint.
            voices, speaker_model = self.options.voices, self.options.speaker_model
            return ArchiveConfig(replace(options, voices=voices, speaker_model=speaker_model), None)
        with self.show_progress(_DOWNLOAD_TITLE) as on_download:
            return ArchiveConfig(options, resolve_asr_config(options, on_download, self.on_warning))

    def _make_portable(self, config: ArchiveConfig) -> tuple[ArchiveConfig, ReplayConfig]:
        """Remove every dependence on this machine's working directory and environment.

        The returned `ArchiveConfig` gives the same fingerprints as `config`.
        """
        options, asr = config.options, config.asr
        samples = [(name, _make_absolute(file)) for name, file in parse_enrol_options(options)]
        paths: dict[str, Any] = {
            name: _make_absolute(value)
            for name in ("model", "glossary", "speaker_model")
            if (value := getattr(options, name))
            and (name, value) != ("speaker_model", speaker_models.DEFAULT_MODEL)
        }
        enrol = [f"{name}={file}" for name, file in samples]
        options = replace(options, **paths, enrol=enrol)
        required = [*paths.values(), *(file for _, file in samples), *list_scorer_files(options)]
        asr = asr and asr._replace(
            first_pass=_make_spec_absolute(asr.first_pass),
            second_pass=asr.second_pass and _make_spec_absolute(asr.second_pass),
            language_model_path=asr.language_model_path and _make_absolute(asr.language_model_path),
        )
        config = ArchiveConfig(options, asr)
        options = config.replay_options
        if asr:
            speaker_model = self._locate_speaker_model(options)
            is_default = speaker_model == _make_absolute(speaker_models.get_cache_path())
            models = {spec.name: spec.model for spec in asr.specs}
            options = replace(
                options,
                vosk_model=models.get(VOSK),
                whisper_model=models.get(WHISPER),
                language_model=asr.language_model_path,
                voices=options.voices if speaker_model else OFF,
                speaker_model=None if is_default else speaker_model,
            )
            model_paths = (speaker_model, asr.language_model_path, *models.values())
            required += config.model_directories + [p for p in model_paths if isinstance(p, Path)]
        files = sorted({file for path in required for file in list_files(path)})
        # No other variable is sent, as the environment may contain passwords.
        environment = {"STREAMER_CACHE": str(_make_absolute(get_cache_directory()))}
        digests = {file: hash_file(file) for file in files}
        import_paths = [os.getcwd()] if config.plugin_ids else []
        return config, ReplayConfig(options, environment, digests, import_paths)

    def _locate_speaker_model(self, options: Options) -> Path | None:
        """Download the model here, as an offline worker would silently skip diarization."""
        if options.voices == OFF:
            return None
        try:
            with self.show_progress(_DOWNLOAD_TITLE) as on_download:
                return _make_absolute(
                    speaker_models.locate_model(options.speaker_model, on_download)
                )
        except ModelUnavailableError as error:
            if options.enrol:
                raise
            self.on_warning(f"{error} Continuing without diarization.")
            return None

    def _commit_results(self, results: Generator[JobResult], job_count: int) -> Counter[type]:
        """Return the number of results of each outcome type."""
        counts = Counter[type]()
        with self.show_progress("Replaying") as on_progress, closing(results):
            for job, outcome, warnings, worker in results:
                name = job.meeting.path.name
                for warning in warnings:
                    self.on_warning(f"{name}: {warning}")
                if isinstance(outcome, WorkerMisconfigured):
                    raise StreamerError(f"The worker {worker} {outcome.reason}.")
                try:
                    self._commit_outcome(job, outcome)
                    counts[type(outcome)] += 1
                except (StreamerError, OSError) as error:
                    self.on_warning(f"{name}: {error}")
                    counts[Failed] += 1
                on_progress(counts.total(), job_count)
        return counts

    def _commit_outcome(self, job: Job, outcome: Replayed | UpToDate | Failed) -> None:
        if isinstance(outcome, Failed):
            raise StreamerError(outcome.reason)
        meeting, manifest = job.meeting, job.manifest
        fingerprint = manifest.verify_fingerprint(meeting, outcome.fingerprint)
        if isinstance(outcome, UpToDate):
            manifest.write_fingerprint(meeting, fingerprint)
        elif hash_file(log_path := job.get_log_path(outcome.attempt)) != outcome.log_digest:
            raise StreamerError(f"Its log is incomplete; check the disk of {manifest.directory}.")
        elif superseded_path := manifest.commit_log(meeting, fingerprint, log_path):
            self.on_warning(
                f"{meeting.path.name}: its previous log did not match these files and options, "
                f"and is now {superseded_path}."
            )


def _has_media_type(path: Path) -> bool:
    """By its extension, so that a corrupt recording fails instead of being skipped."""
    media_type = mimetypes.guess_type(path.name)[0] or ""
    return media_type.startswith(("audio/", "video/")) and "mpegurl" not in media_type


def _make_absolute(path: PathLike) -> Path:
    """An absolute path is not resolved, as its symlinks may differ on another machine."""
    return Path(path) if os.path.isabs(path) else Path(path).resolve()


def _make_spec_absolute(spec: RecognizerSpec) -> RecognizerSpec:
    return spec._replace(path=spec.path and _make_absolute(spec.path))
