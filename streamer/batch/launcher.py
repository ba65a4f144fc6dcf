"""Runs one job in a subprocess that never outlives its parent.

This module is sent to a cluster by value, so that the scheduler needs no Streamer and a worker can
report that it lacks it. It must therefore import nothing from Streamer.
"""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile

ProcessResult = tuple[int, bytes, str]
"""Exit status, stdout and stderr. A `type` alias would be pickled by reference to this module."""

_POLL_INTERVAL_S = 0.1


def launch_job(pickled_job: bytes, is_cancelled: Callable[[], bool]) -> ProcessResult:
    """Run the job in its own process, so that a crash in a codec fails only that job.

    `multiprocessing` cannot be used: it forbids children of a daemon such as a Dask worker.
    """
    command = [sys.executable, "-P", "-c", "from streamer.batch.job import serve_job; serve_job()"]
    env = {"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        TemporaryFile() as stdout,
        TemporaryFile() as stderr,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, env=env
        ) as process,
    ):
        assert process.stdin
        try:
            process.stdin.write(pickled_job)
            process.stdin.flush()  # It stays open: EOF tells the job that this process has died.
        except OSError:
            with suppress(
                OSError
            ):  # The job exited before reading, and its status gives the cause.
                process.stdin.close()
        while process.returncode is None and not is_cancelled():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_INTERVAL_S)
        process.kill()
        status = process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return status, stdout.read(), stderr.read().decode(errors="replace")


def describe_installation() -> str:
    """Return the installed version, with a digest that distinguishes checkouts of one version."""
    digest = hashlib.sha256()
    for package in ("streamer", "streamer_models"):
        if not ((spec := find_spec(package)) and spec.submodule_search_locations):
            return "no Streamer"
        for file in sorted(Path(next(iter(spec.submodule_search_locations))).rglob("*")):
            if file.suffix in (".py", ".json", ".npz"):
                digest.update(file.read_bytes())
    with suppress(metadata.PackageNotFoundError):
        return f"Streamer {metadata.version('streamer')} (build {digest.hexdigest()[:8]})"
    return "no Streamer"


def create_dask_task(
    expected_installation: str,
) -> Callable[[bytes], tuple[str, ProcessResult | str]]:
    """Return a closure, as Dask pickles that by value and a module-level function by name."""

    def launch_on_worker(pickled_job: bytes) -> tuple[str, ProcessResult | str]:
        """Return the worker's address, and the job's result or the mismatched installation."""
        from distributed import get_worker

        worker = get_worker()
        if (installation := describe_installation()) != expected_installation:
            return worker.address, installation
        # Dask cannot stop a running task. It only marks one whose client has disconnected.
        task = worker.state.tasks[worker.get_current_task()]
        return worker.address, launch_job(pickled_job, lambda: task.state == "cancelled")

    return launch_on_worker
