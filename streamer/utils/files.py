"""Size-limited text input, and private, atomic output that does not overwrite by accident."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TextIO

import msgspec

from streamer.core.errors import MAX_LINE_BYTES, MAX_WHOLE_FILE_BYTES, StreamerError

READ_WRITE_FLAGS = os.O_RDWR | getattr(os, "O_BINARY", 0)
_LOG_DETECTION_LINES = 20

type NumberedLines = Iterator[tuple[int, str]]


def _create_encoding_error(path: Path) -> StreamerError:
    return StreamerError(f"{path} is not UTF-8 text; save it as UTF-8.")


@contextmanager
def open_text(path: Path, encoding: str = "utf-8-sig") -> Iterator[TextIO]:
    with path.open(encoding=encoding) as file:
        try:
            yield file
        except UnicodeDecodeError as error:
            raise _create_encoding_error(path) from error


def read_numbered_lines(path: Path) -> NumberedLines:
    with open_text(path) as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise StreamerError(
                    f"{path}, line {line_number}, is over {MAX_LINE_BYTES} characters, the limit; "
                    "check that it is the right file."
                )
            if "\0" in line:
                raise _create_encoding_error(path)
            yield line_number, line


def read_whole_text(path: Path, encoding: str = "utf-8-sig") -> str:
    if path.stat().st_size > MAX_WHOLE_FILE_BYTES:
        raise StreamerError(f"{path} is over {MAX_WHOLE_FILE_BYTES >> 20} MB, the limit; split it.")
    with open_text(path, encoding) as file:
        return file.read()


def get_embeddings_path(path: Path) -> Path:
    """Return the path of the speaker embeddings that belong to a session log or room file."""
    return path.with_name(f"{path.name}.voices")


def create_private_file(path: Path, flags: int = 0) -> int:
    """Create a file with mode 0600, and return its descriptor. `path` must not exist."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        return os.open(path, flags | READ_WRITE_FLAGS | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError as error:
        raise StreamerError(
            f"{path} exists and is never overwritten; name a new file, or continue with --resume."
        ) from error


def check_outputs(paths: Iterable[Path | None], force: bool) -> None:
    """Raise the errors of `write_output` in advance, before a long computation."""
    targets = set[Path]()
    for path in filter(None, paths):
        with _translate_write_errors(path):
            if target := _resolve_output_file(path, None, force):
                if target in targets:
                    raise StreamerError(f"{path} is named twice; give each output its own file.")
                targets.add(target)
                target.parent.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=target.parent).close()


def write_output(path: Path, content: bytes, force: bool) -> None:
    """Write `content` atomically with mode 0600, following symlinks, or else to a stream.

    A file with different content is replaced only with `force`, and a session log never.
    """
    with _translate_write_errors(path):
        if target := _resolve_output_file(path, content, force):
            _write_atomically(target, content)
            return
        sys.stdout.flush()  # `path` may be stdout.
        descriptor = _get_file_descriptor(path)
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            stream.write(content)


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StreamerError(
            f"Could not write {path} ({error.strerror}); check the path and the disk."
        ) from error


def _resolve_output_file(path: Path, content: bytes | None, force: bool) -> Path | None:
    """Return the file to write, or None for a stream. Unknown `content` counts as different."""
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        return Path(os.path.realpath(path))
    if path.is_file() and _is_session_log(path):
        raise StreamerError(f"{path} is a session log, which is never replaced; name another file.")
    if path.is_fifo() or path.is_char_device() or _get_file_descriptor(path) is not None:
        return None
    if not path.is_file():
        raise StreamerError(f"{path} is a directory or a device; name a file.")
    is_unchanged = content is not None and size == len(content) and path.read_bytes() == content
    if size and not is_unchanged and not force:
        raise StreamerError(f"{path} exists; name a new file, or replace it with --force.")
    return path.resolve()


def _get_file_descriptor(path: Path) -> int | None:
    """Return the descriptor that a path such as /dev/stdout names, even if it is redirected."""
    if path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name) if path.name.isdecimal() else None
    return _get_file_descriptor(path.parent / path.readlink()) if path.is_symlink() else None


class _LogLine(msgspec.Struct):
    """Much looser than the log reader, so that damaged and newer logs are protected too."""

    type: str
    meeting: str


def _is_session_log(path: Path) -> bool:
    with path.open("rb") as file:
        for line in islice(iter(lambda: file.readline(MAX_LINE_BYTES), b""), _LOG_DETECTION_LINES):
            with suppress(ValueError, RecursionError):
                msgspec.json.decode(line.decode("utf-8-sig"), type=_LogLine)
                return True
    return False


def _write_atomically(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary_path = tempfile.mkstemp(".part", ".streamer-", target.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, target)
    finally:
        Path(temporary_path).unlink(missing_ok=True)
