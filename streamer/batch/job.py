"""The job that replays one meeting, in a subprocess of this machine or of a cluster worker.

A job writes only to a new directory of its own, and only the parent command renames logs. An
attempt that was presumed lost can therefore keep writing without corrupting the archive.
"""

import json
import os
import pickle
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import msgspec

from streamer.api import replay
from streamer.asr.registry import find_recognizer
from streamer.batch.launcher import ProcessResult
from streamer.batch.manifest import (
    ArchivedMeeting,
    ArchiveManifest,
    InputChangedError,
    InputFingerprint,
    hash_file,
    identify_plugin,
)
from streamer.core.errors import StreamerError
from streamer.pipeline.config import Options
from streamer.sources.discovery import find_meeting_files, list_visible_entries
from streamer.sources.meeting_check import find_archive_conflict, make_separate_meetings_error


class Replayed(msgspec.Struct, tag=True):
    fingerprint: InputFingerprint
    attempt: str
    """The name of the attempt's directory."""
    log_digest: str


class UpToDate(msgspec.Struct, tag=True):
    fingerprint: InputFingerprint


class Failed(msgspec.Struct, tag=True):
    reason: str


class WorkerMisconfigured(msgspec.Struct, tag=True):
    """Every other meeting would fail on that worker too."""

    reason: str


JobOutcome = Replayed | UpToDate | Failed | WorkerMisconfigured


@dataclass(frozen=True)
class ReplayConfig:
    options: Options
    environment: Mapping[str, str] | None = None
    """Replaces the worker's own `STREAMER_` variables."""
    required_files: Mapping[Path, str] = field(default_factory=dict)
    """The content digest of each file that the worker must have."""
    import_paths: Sequence[str] = ()
    """Appended to `sys.path`, to find plug-ins."""


@dataclass(frozen=True)
class Job:
    meeting: ArchivedMeeting
    skip_meeting_check: bool
    config: ReplayConfig
    manifest: ArchiveManifest
    staging_directory: Path

    def get_log_path(self, attempt: str) -> Path:
        return self.staging_directory / attempt / "log.jsonl"


class JobResult(NamedTuple):
    job: Job
    outcome: JobOutcome
    warnings: Sequence[str] = ()
    worker: str = "on this machine"


def parse_job_result(job: Job, process_result: ProcessResult) -> JobResult:
    status, stdout, stderr_text = process_result
    outcome = (
        Failed(f"Its replay crashed (status {status}); check the file and the available memory.")
        if status
        else msgspec.convert(json.loads(stdout), JobOutcome)
    )
    return JobResult(job, outcome, stderr_text.splitlines())


def run_job(job: Job) -> JobOutcome:
    meeting, manifest = job.meeting, job.manifest
    if reason := _find_worker_error(job):
        return WorkerMisconfigured(reason)
    try:
        if find_meeting_files(meeting.path) != meeting.files:
            raise InputChangedError
        fingerprint = manifest.compute_fingerprint(meeting)
        is_done = manifest.is_done(meeting, fingerprint)
        needs_check = not (is_done or job.skip_meeting_check)
        if needs_check and (reason := find_archive_conflict(meeting.files, meeting.is_audio)):
            option = f"--one-meeting {meeting.path.name}"
            raise make_separate_meetings_error(
                "Its files", reason, "archive that directory itself", option
            )
        if is_done or manifest.can_adopt_log(meeting):
            return UpToDate(fingerprint)
        attempt = Path(mkdtemp(dir=job.staging_directory)).name
        log_path = job.get_log_path(attempt)
        options = replace(job.config.options, log=log_path, one_meeting=True)  # Checked above.
        with replay(meeting.path, options=options) as session:
            for _ in session:
                pass
        return Replayed(fingerprint, attempt, hash_file(log_path))
    except (StreamerError, OSError) as error:
        return Failed(str(error))


def _find_worker_error(job: Job) -> str | None:
    """Return why this machine cannot run `job`, as a predicate of "The worker"."""
    if not list_visible_entries(directory := job.meeting.path.parent):
        return f"cannot see the meetings in {directory}; mount them there"
    # The name is unique to this run, so a same-named output directory on another disk lacks it.
    if not os.access(job.staging_directory, os.W_OK):
        return (
            f"cannot write to {job.manifest.directory}; mount it there, and run the worker as "
            "your user"
        )
    for path, digest in job.config.required_files.items():
        try:
            if hash_file(path) != digest:
                return f"has a different {path}; copy the same file there"
        except OSError:
            return f"cannot read {path}; mount it or copy it there"
    for choice, expected_id in job.manifest.config.plugin_ids.items():
        try:
            if job.meeting.is_audio and identify_plugin(find_recognizer(choice)) != expected_id:
                return f"has a different version of the recognizer {choice}; install the same one"
        except StreamerError as error:
            return f"cannot load the recognizer {choice} ({error.__cause__}); install it there"
    return None


def serve_job() -> None:
    """The entry point of the subprocess: read a `Job` from stdin, and write its `JobOutcome`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent command handles Ctrl-C.
    job: Job = pickle.load(sys.stdin.buffer)
    # No library may read from the parent's pipe, or print into the outcome.
    parent_fd, outcome_fd = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=_exit_on_eof, args=(parent_fd,), daemon=True).start()
    sys.path += job.config.import_paths
    if job.config.environment is not None:
        for name in [name for name in os.environ if name.startswith("STREAMER_")]:
            del os.environ[name]
        os.environ.update(job.config.environment)
    # Unlike msgspec, `json` can encode a file name that is not UTF-8.
    with open(outcome_fd, "w") as stream:
        json.dump(msgspec.to_builtins(run_job(job)), stream)


def _exit_on_eof(descriptor: int) -> None:
    os.read(descriptor, 1)
    os._exit(1)
