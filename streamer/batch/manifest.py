"""An archive's output directory: its logs, and a fingerprint of the inputs that produced each."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
from filelock import FileLock, Timeout

from streamer.asr.registry import NO_RECOGNIZER, VOSK, WHISPER, AsrConfig, RecognizerSpec
from streamer.core.errors import StreamerError
from streamer.model_store import speaker_models
from streamer.pipeline.config import AUTO, Options, parse_enrol_options
from streamer.session_log.reader import ResourcePaths, SessionLogReader
from streamer.transcripts.transcript import is_transcript
from streamer.utils.files import write_output

_LOGGED_OPTIONS = ("tags", "scorer", "commit")
"""The only options that may be set if a log without a fingerprint is to be adopted."""
_RECOGNIZER_OPTIONS = ("first_pass", "second_pass", "vosk_model", "whisper_model", "language_model")
"""Not fingerprinted: a recognizer is identified by its files, wherever they are stored."""
_SUPERSEDED_DIRECTORY = "superseded"

type IdentifyFile = Callable[[Path], object]


class InputChangedError(StreamerError):
    def __init__(self) -> None:
        super().__init__(
            "Its files changed during the run, or differ on the worker; check them, and run this "
            "again."
        )


class ArchivedMeeting(NamedTuple):
    """One meeting: a file, or a directory with a file per speaker."""

    path: Path
    files: list[Path]

    @property
    def is_audio(self) -> bool:
        return not is_transcript(self.files[0])

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)


class InputFingerprint(msgspec.Struct):
    """Two digests of a meeting's files, options and recognizers, stored in `receipts/`."""

    stat_digest: str = msgspec.field(default="", name="stamps")
    """Uses file sizes and timestamps. While it matches, the files need not be read."""
    content_digest: str = msgspec.field(default="", name="contents")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stat_file(path: Path) -> object:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def list_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the files below it."""
    return [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]


def list_scorer_files(options: Options) -> list[Path]:
    """Return the settings file and the arrays file of `options.model`, if it is set."""
    if not options.model:
        return []
    path = Path(options.model)
    return [path, path.with_name(msgspec.json.decode(path.read_bytes())["arrays"])]


def identify_plugin(spec: RecognizerSpec) -> list[str]:
    """Return a loaded plug-in's name, and the digests of its class's and its factory's modules."""
    factory_file = getattr(sys.modules.get(str(spec.choice).partition(":")[0]), "__file__", None)
    return [spec.name, *(hash_file(Path(file)) for file in (spec.path, factory_file) if file)]


@dataclass(frozen=True)
class ArchiveConfig:
    """Everything that determines a log, except the meeting's own files."""

    options: Options
    """Already resolved."""
    asr: AsrConfig | None
    """None if the archive has no audio."""

    @property
    def replay_options(self) -> Options:
        """`options` with the recognizers fixed, so that no job falls back to another."""
        if not self.asr:
            return self.options
        second_pass = str(self.asr.second_pass.choice) if self.asr.second_pass else NO_RECOGNIZER
        return replace(self.options, first_pass=self.asr.first_pass.choice, second_pass=second_pass)

    @property
    def specs(self) -> list[RecognizerSpec]:
        return self.asr.specs if self.asr else []

    @property
    def model_directories(self) -> list[Path]:
        """Of the built-in engines. A plug-in has no `model`."""
        return [spec.path for spec in self.specs if spec.model and spec.path]

    @cached_property
    def model_digests(self) -> Mapping[Path, str]:
        return {file: hash_file(file) for d in self.model_directories for file in list_files(d)}

    @cached_property
    def plugin_ids(self) -> Mapping[str, list[str]]:
        """`identify_plugin` of each plug-in, by the option value that selects it."""
        return {str(spec.choice): identify_plugin(spec) for spec in self.specs if not spec.model}

    def _describe_options(self) -> dict[str, object]:
        """Return the options that are set, with each path replaced by a content digest."""
        implicit = (("voices", AUTO), ("speaker_model", speaker_models.DEFAULT_MODEL))
        values = {
            name: value
            for name, value in vars(self.options).items()
            if value and name not in _RECOGNIZER_OPTIONS and (name, value) not in implicit
        }
        if files := list_scorer_files(self.options):
            values["model"] = [hash_file(file) for file in files]
        for name in values.keys() & {"glossary", "speaker_model"}:
            values[name] = hash_file(Path(values[name]))
        if samples := parse_enrol_options(self.options):
            values["enrol"] = [(speaker, hash_file(file)) for speaker, file in samples]
        return values

    def compute_digest(
        self, meeting: ArchivedMeeting, identify_input: IdentifyFile, identify_model: IdentifyFile
    ) -> str:
        """The hashed structure is a stored format: changing it invalidates every archive."""
        files = {file.name: identify_input(file) for file in meeting.files}
        models = (list(map(identify_model, list_files(d))) for d in self.model_directories)
        recognizers = [*models, *self.plugin_ids.items()] if meeting.is_audio else []
        description = json.dumps([files, self._describe_options(), recognizers], sort_keys=True)
        return hashlib.sha256(description.encode()).hexdigest()

    def has_same_models(self, log: SessionLogReader) -> bool:
        """Compare the model names in `log`, and the path and age of the user's own models."""
        records = islice(log.read_records(), 3)
        paths = next((r.paths for r in records if isinstance(r, ResourcePaths)), {})
        for spec in self.specs:
            if spec.name not in log.start.models:
                continue  # Version 0.1.0 did not record it.
            if not isinstance(spec.model, Path):
                if spec.name in paths or log.start.models[spec.name] != spec.model:
                    return False
            elif paths.get(spec.name) != str(spec.model) or any(
                file.stat().st_ctime > log.path.stat().st_mtime
                for file in list_files(spec.path or spec.model)
            ):
                return False
        return True

    def matches_log(self, log: SessionLogReader) -> bool:
        """Whether `log` shows these options. It cannot show a plug-in's version."""
        start = log.start
        if start.source == "audio":
            second_pass = [start.second_pass or WHISPER] if start.first_pass else []
            names = [start.first_pass_name or VOSK, *second_pass]
            is_explicit = self.options.first_pass or self.options.second_pass
            if not {VOSK, WHISPER}.issuperset(names) or (
                is_explicit and names != [spec.choice for spec in self.specs]
            ):
                return False
        logged_options = {name: getattr(start, name) for name in _LOGGED_OPTIONS}
        return self.has_same_models(log) and self._describe_options() == logged_options


@dataclass(frozen=True)
class ArchiveManifest:
    directory: Path
    config: ArchiveConfig

    @staticmethod
    def list_output_paths(directory: Path) -> set[Path]:
        """Return the paths that are not meetings, even if the input directory contains them."""
        paths = (directory, directory / _SUPERSEDED_DIRECTORY, *directory.glob("*.jsonl"))
        return {path.resolve() for path in paths}

    @contextmanager
    def acquire_lock(self) -> Iterator[Path]:
        """Exclude other runs, and yield a staging directory for this run's unfinished logs."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        (state_directory := self.directory / ".streamer").mkdir(mode=0o700, exist_ok=True)
        try:
            lock = FileLock(state_directory / "lock").acquire(timeout=0)
        except Timeout as error:
            raise StreamerError(
                f"{self.directory} is in use by another run; stop that run first."
            ) from error
        with lock:
            for stale_directory in state_directory.glob("unfinished-*"):
                rmtree(stale_directory, ignore_errors=True)
            # A cluster worker may still be writing there. The next run removes what remains.
            with TemporaryDirectory(
                "", "unfinished-", state_directory, ignore_cleanup_errors=True
            ) as staging_directory:
                yield Path(staging_directory)

    def is_unmodified(self, meeting: ArchivedMeeting) -> bool:
        """A fast check by file metadata. If it fails, the meeting may still be done."""
        stored = self._read_fingerprint(meeting)
        return bool(stored and stored.stat_digest == self._compute_stat_digest(meeting))

    def compute_fingerprint(self, meeting: ArchivedMeeting) -> InputFingerprint:
        config = self.config
        content_digest = config.compute_digest(
            meeting, hash_file, lambda f: config.model_digests[f]
        )
        return InputFingerprint(self._compute_stat_digest(meeting), content_digest)

    def verify_fingerprint(
        self, meeting: ArchivedMeeting, fingerprint: InputFingerprint
    ) -> InputFingerprint:
        """Check a worker's `fingerprint` against the local files, and return the local one."""
        if fingerprint.stat_digest == self._compute_stat_digest(meeting):
            return fingerprint
        local = self.compute_fingerprint(meeting)
        if local.content_digest != fingerprint.content_digest:
            raise InputChangedError
        return local

    def is_done(self, meeting: ArchivedMeeting, fingerprint: InputFingerprint) -> bool:
        if not (stored := self._read_fingerprint(meeting)):
            return False
        if stored.content_digest == fingerprint.content_digest:
            return True
        # Version 0.2.0 identified a model by its file sizes, so the log must confirm the model.
        with suppress(StreamerError):
            return (
                meeting.is_audio
                and self.config.has_same_models(SessionLogReader(self._get_log_path(meeting)))
                and stored.content_digest
                == self.config.compute_digest(meeting, hash_file, lambda f: f.stat().st_size)
            )
        return False

    def can_adopt_log(self, meeting: ArchivedMeeting) -> bool:
        """Whether a log without a fingerprint is complete, up to date and has these options."""
        path = self._get_log_path(meeting)
        if not path.exists() or self._read_fingerprint(meeting):
            return False
        with suppress(StreamerError):
            log = SessionLogReader(path)
            input_mtime = max(file.stat().st_mtime for file in (meeting.path, *meeting.files))
            return (
                log.has_ended()
                and input_mtime <= path.stat().st_mtime
                and self.config.matches_log(log)
            )
        return False

    def write_fingerprint(self, meeting: ArchivedMeeting, fingerprint: InputFingerprint) -> None:
        write_output(self._get_fingerprint_path(meeting), msgspec.json.encode(fingerprint), True)

    def commit_log(
        self, meeting: ArchivedMeeting, fingerprint: InputFingerprint, staged_log: Path
    ) -> Path | None:
        """Move `staged_log` to its final path, and return the new path of the log it supersedes.

        In this order, a kill at any step leaves no log with another log's fingerprint.
        """
        path, superseded_path = self._get_log_path(meeting), None
        if path.exists():
            (directory := self.directory / _SUPERSEDED_DIRECTORY).mkdir(mode=0o700, exist_ok=True)
            candidates = (directory / f"{meeting.path.name}.{number}.jsonl" for number in count(1))
            superseded_path = path.rename(next(each for each in candidates if not each.exists()))
        self.write_fingerprint(meeting, fingerprint)
        staged_log.rename(path)
        return superseded_path

    def _compute_stat_digest(self, meeting: ArchivedMeeting) -> str:
        return self.config.compute_digest(meeting, _stat_file, _stat_file)

    def _get_log_path(self, meeting: ArchivedMeeting) -> Path:
        return self.directory / f"{meeting.path.name}.jsonl"

    def _get_fingerprint_path(self, meeting: ArchivedMeeting) -> Path:
        return self.directory / ".streamer/receipts" / meeting.path.name

    def _read_fingerprint(self, meeting: ArchivedMeeting) -> InputFingerprint | None:
        if self._get_log_path(meeting).exists():
            with suppress(FileNotFoundError, msgspec.DecodeError):
                content = self._get_fingerprint_path(meeting).read_bytes()
                return msgspec.json.decode(content, type=InputFingerprint)
        return None
