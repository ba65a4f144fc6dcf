"""Runs an archive's jobs on a Dask cluster. It is imported only for `--scheduler`."""

import logging
import pickle
import re
import secrets
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
import dask
from distributed import Client, Future, KilledWorker
from distributed.comm.addressing import get_address_host_port

from streamer.batch import launcher
from streamer.batch.job import Failed, Job, JobResult, WorkerMisconfigured, parse_job_result
from streamer.core.errors import StreamerError

_CONNECT_TIMEOUT = "5s"
_POLL_INTERVAL_S = 1


class _SelfClosingClient(Client):
    def start(self, **options: Any) -> None:
        try:
            super().start(**options)
        except BaseException:
            # A half-open client would delay the exit and then print a traceback.
            with suppress(OSError):
                self.close()
            raise


class DaskExecutor:
    """A connection to the scheduler at `address`."""

    def __init__(self, address: str, on_warning: Callable[[str], None]) -> None:
        # Dask logs a traceback for each error that is reported here in one line.
        logging.disable(logging.ERROR)
        dask.config.update_defaults(
            {"distributed": {"comm": {"timeouts": {"connect": _CONNECT_TIMEOUT}}}}
        )
        cloudpickle.register_pickle_by_value(launcher)
        self._address, self._on_warning, self._had_workers = address, on_warning, True
        self._installation = launcher.describe_installation()
        try:
            if not get_address_host_port(address)[0]:
                raise ValueError("the address has no host")
            self._client = _SelfClosingClient(address, set_as_default=False)
        except Exception as error:  # Each Dask transport has its own exception types.
            cause = re.sub("^in <.*?>: ", "", str(error.__cause__ or error))
            raise StreamerError(
                f"Could not reach a Dask scheduler at {address!r} ({cause}); check "
                "that it runs at tcp://HOST:PORT, or at tls://HOST:PORT with Dask's TLS settings."
            ) from error

    def close(self) -> None:
        with suppress(OSError):  # The scheduler may have exited.
            self._client.close()

    def run_jobs(self, jobs: Sequence[Job]) -> Generator[JobResult]:
        """Yield the results in order of completion."""
        try:
            self._check_python_versions()
            killed_jobs = yield from self._run_concurrently(jobs)
            for job in killed_jobs:
                # Dask fails every task of a dead worker, so several such jobs are retried singly.
                if len(killed_jobs) == 1 or (yield from self._run_concurrently([job])):
                    yield JobResult(job, Failed("Its workers died repeatedly; check their memory."))
        except (OSError, CancelledError) as error:
            raise StreamerError(
                f"Lost the Dask scheduler at {self._address}; run this again to continue."
            ) from error

    def _check_python_versions(self) -> None:
        """The launcher is sent as bytecode, which could crash another Python version."""
        versions: Any = self._client.get_versions()
        machines = {"scheduler": versions["scheduler"]}
        machines |= {f"worker {address}": each for address, each in versions["workers"].items()}
        expected = _get_python_version(versions["client"])
        for name, machine in machines.items():
            if (version := _get_python_version(machine)) != expected:
                raise StreamerError(
                    f"The {name} has Python {version}, and this is {expected}; use the same "
                    "version on every machine."
                )

    def _run_concurrently(self, jobs: Sequence[Job]) -> Generator[JobResult, None, list[Job]]:
        """Yield results, and return the jobs that Dask abandoned because their workers died."""
        completed, pending = SimpleQueue["Future[Any]"](), dict[object, Job]()
        task, killed_jobs = launcher.create_dask_task(self._installation), []
        for index, job in enumerate(jobs):
            key = f"streamer-{secrets.token_hex(16)}"
            future = self._client.submit(task, pickle.dumps(job), key=key, priority=-index)
            pending[key] = job
            future.add_done_callback(completed.put)
        while pending:
            try:
                future = completed.get(timeout=_POLL_INTERVAL_S)
            except Empty:
                self._check_cluster()
                continue
            job = pending.pop(future.key)
            try:
                yield self._get_result(job, future)
            except KilledWorker:
                killed_jobs.append(job)
        return killed_jobs

    def _get_result(self, job: Job, future: Future[Any]) -> JobResult:
        try:
            worker, result = future.result()
        except KilledWorker:
            raise
        except Exception as error:
            if future.status != "error":
                raise CancelledError from error
            raise StreamerError(
                f"The cluster could not run {job.meeting.path.name} ({error!r}); see its logs."
            ) from error
        future.release()  # Otherwise Dask would rerun the job if that worker died later.
        if isinstance(result, str):
            reason = f"has {result}; install {self._installation} there, from the same source"
            return JobResult(job, WorkerMisconfigured(reason), worker=worker)
        return parse_job_result(job, result)._replace(worker=worker)

    def _check_cluster(self) -> None:
        if self._client.status != "running":
            raise CancelledError
        has_workers = bool(self._client.nthreads())
        if self._had_workers and not has_workers:
            # Not an error: an autoscaling cluster starts workers only once there are tasks.
            self._on_warning(
                f"The scheduler at {self._address} has no workers; waiting until one joins."
            )
        self._had_workers = has_workers


def _get_python_version(machine: dict[str, dict[str, str]]) -> str:
    return ".".join(machine["packages"]["python"].split(".")[:2])
