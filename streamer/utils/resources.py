"""CPU and memory limits, and the in-process model cache."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, wraps
from pathlib import Path

from streamer.core.errors import StreamerError

_MAX_CACHED_MODELS = 4


def compute_stat_fingerprint(path: Path) -> tuple[tuple[str, int, int], ...]:
    """Return the path, size and modification time of a file, or of each file in a directory."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    stats = ((file.resolve(), file.stat()) for file in files if file.is_file())
    return tuple((str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats)


def cache_model[T](load: Callable[[Path], T]) -> Callable[[Path], T]:
    """Decorate `load` so that sessions share its result until the model's files change."""
    lock = threading.Lock()

    @lru_cache(_MAX_CACHED_MODELS)
    def load_version(path: Path, version: object) -> T:
        return load(path)

    @wraps(load)
    def load_cached(path: Path) -> T:
        with lock:
            return load_version(path, compute_stat_fingerprint(path))

    return load_cached


_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_BYTES_PER_JOB = 1 << 30
"""Slightly more than one meeting needs with the default models."""


def count_cores() -> int:
    return os.process_cpu_count() or 1


def _read_cgroup_limits() -> list[int]:
    """Return the container's memory limits in bytes, if it has any."""
    limits = []
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # The file is missing, or contains "max".
            limits.append(int(Path(path).read_text()))
    return limits


def get_default_job_count() -> int:
    """Return the core count, limited by memory, as each process loads its own models."""
    import psutil  # Slow to import.

    available_bytes = min([psutil.virtual_memory().available, *_read_cgroup_limits()])
    return max(min(count_cores(), available_bytes // _BYTES_PER_JOB), 1)


_MB = 1 << 20
_RESIDENT_BASE, _RESIDENT_PER_MODEL_BYTE = 150 * _MB, 2
# Every thread reserves a stack, a heap and a BLAS buffer, little of which becomes resident.
_RESERVED_BASE, _RESERVED_PER_MODEL, _RESERVED_PER_SPEAKER = 1100 * _MB, 500 * _MB, 110 * _MB


def require_memory(model_directories: Sequence[Path], speaker_count: int) -> None:
    """Raise `StreamerError` if the models would exceed a memory limit.

    Call it before loading them: the recognizers hang, rather than fail, when they cannot allocate
    a thread or a buffer.
    """
    size = sum(
        size
        for directory in model_directories
        for _, size, _ in compute_stat_fingerprint(directory)
    )
    resident = _RESIDENT_BASE + _RESIDENT_PER_MODEL_BYTE * size
    reserved = resident + _RESERVED_BASE + _RESERVED_PER_MODEL * len(model_directories)
    reserved += _RESERVED_PER_SPEAKER * speaker_count
    for limit_name, limit, required in _list_memory_limits(resident, reserved):
        if 0 <= limit < required:
            raise StreamerError(
                f"There is too little memory: this run needs about {required // _MB} MB, and "
                f"{limit_name} is {limit // _MB} MB; raise that, or choose smaller models."
            )


def _list_memory_limits(resident: int, reserved: int) -> Iterator[tuple[str, int, int]]:
    """Yield (name, limit, required), in bytes."""
    if sys.platform == "linux":
        import resource

        yield "`ulimit -v`", resource.getrlimit(resource.RLIMIT_AS)[0], reserved
        yield "`ulimit -d`", resource.getrlimit(resource.RLIMIT_DATA)[0], reserved // 2
        for limit in _read_cgroup_limits():
            yield "the container's limit", limit, resident
