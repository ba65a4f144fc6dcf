"""Writes the session log, and serves its events to the sinks."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from streamer.core.errors import MAX_LINE_BYTES, StreamerError
from streamer.core.events import Draft, Event, encode_json
from streamer.core.types import RecognitionUpdate, SecondPassResult
from streamer.session_log.reader import RECOGNITION_UPDATE_PREFIX, LogRecord, decode_record
from streamer.sinks.base import LogEntry
from streamer.utils.files import READ_WRITE_FLAGS, create_private_file

_MAX_WORD_BACKLOG_BYTES = 32 << 20
_MAX_BACKLOG_BYTES = 256 << 20
"""Past the first limit, recognition records are dropped. Past the second, `append` raises."""


class SessionLogWriter:
    """An append-only file. Data that cannot be written is buffered in memory, and is readable."""

    def __init__(
        self,
        path: Path,
        mode: Literal["create", "resume", "read"],
        on_warning: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.path, self._mode, self._on_warning = path, mode, on_warning
        if mode == "read":
            self._file = path.open("rb", buffering=0)
        else:
            descriptor = (
                create_private_file(path, os.O_APPEND)
                if mode == "create"
                else os.open(path, READ_WRITE_FLAGS | os.O_APPEND)
            )
            self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self._lock_file()
        self._lock = threading.Lock()
        self._backlog = bytearray()
        self._partial_line = b""
        """The written prefix of the line whose remainder is in `_backlog`."""
        self._written_bytes = self._synced_bytes = self._file.seek(0, os.SEEK_END)
        self.write_error: str | None = None

    def _lock_file(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                lock_type = fcntl.LOCK_SH if self._mode == "read" else fcntl.LOCK_EX
                fcntl.flock(self._file, lock_type | fcntl.LOCK_NB)
            except BlockingIOError as error:
                self._file.close()
                raise StreamerError(
                    f"{self.path} is in use by another run; stop that run first."
                ) from error

    def truncate_partial_line(self, valid_bytes: int) -> None:
        """Truncate the file to `valid_bytes`, and make it end in a newline."""
        self._file.truncate(valid_bytes)
        self._written_bytes = self._synced_bytes = valid_bytes
        self._file.seek(valid_bytes - 1)
        if self._file.read(1) != b"\n":
            self._backlog += b"\n"
            self._write_backlog()

    @property
    def size(self) -> int:
        with self._lock:
            return self._written_bytes + len(self._backlog)

    def append(self, record: LogRecord) -> None:
        with self._lock:
            if len(self._backlog) > _MAX_BACKLOG_BYTES:
                raise StreamerError(
                    f"{self.write_error}, and the memory buffer is full; free disk space."
                )
            if (
                not isinstance(record, RecognitionUpdate | SecondPassResult)
                or len(self._backlog) < _MAX_WORD_BACKLOG_BYTES
            ):
                self._backlog += encode_json(record) + b"\n"
            self._write_backlog()

    def _write_backlog(self) -> None:
        try:
            while self._backlog:
                byte_count = self._file.write(self._backlog)
                self._written_bytes += byte_count
                self._partial_line = (self._partial_line + self._backlog[:byte_count]).rpartition(
                    b"\n"
                )[2]
                del self._backlog[:byte_count]
            self.write_error = None
        except OSError as error:
            self._record_error(error)

    def _record_error(self, error: OSError) -> None:
        previous_error = self.write_error
        self.write_error = f"Could not write {self.path} ({error.strerror})"
        if not previous_error:
            self._on_warning(
                f"{self.write_error}; the meeting continues, and the log is buffered in memory."
            )

    def sync(self) -> None:
        """Block until all written data is on disk. One `fsync` can cover many acts."""
        if (written_bytes := self._written_bytes) > self._synced_bytes:
            try:
                os.fsync(self._file.fileno())
                self._synced_bytes = written_bytes
            except OSError as error:
                self._record_error(error)

    def read_entries(self, offset: int) -> Iterator[LogEntry]:
        while lines := self._read_lines(offset):
            for line in lines:
                offset += len(line)
                if line.strip() and not line.startswith(RECOGNITION_UPDATE_PREFIX):
                    record = decode_record(line)
                    if isinstance(record, Event) and not isinstance(record, Draft):
                        yield LogEntry(record, line.strip(), offset)

    def _read_lines(self, offset: int, size: int = 1 << 16) -> list[bytes]:
        """Return about `size` bytes of complete lines, and at least one line if there is one."""
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(max(min(size, self._written_bytes - offset), 0))
            backlog_offset = max(offset - self._written_bytes, 0)
            data += self._backlog[backlog_offset : backlog_offset + size - len(data)]
        if b"\n" not in data and len(data) == size < MAX_LINE_BYTES:
            return self._read_lines(offset, MAX_LINE_BYTES)
        return [line + b"\n" for line in data.split(b"\n")[:-1]]

    def close(self) -> None:
        """Raise `StreamerError` if part of the log never reached the file."""
        with self._lock:
            if self._backlog:
                self._write_backlog()
        self.sync()
        self._file.close()
        if self._backlog:
            missing_count = (self._partial_line + self._backlog).count(b'{"type":"act"')
            raise StreamerError(
                f"{self.write_error}: its last {missing_count} acts are missing; free disk space."
            )
        if self._mode == "create" and not self._written_bytes:  # The meeting never began.
            self.path.unlink()
