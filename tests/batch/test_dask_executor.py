"""`archive --scheduler`, against a Dask scheduler and workers on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import warnings
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from streamer.evaluation.benchmark import write_wav
from tests import fixtures
from tests.batch.test_archive import (
    FAST_OPTIONS,
    PLUGIN_SOURCE,
    check_plugin_is_fingerprinted,
    is_running,
)
from tests.conftest import require, require_programs
from tests.fixtures import read_log, run_streamer, start_streamer, wait_until

pytestmark = pytest.mark.slow

LONG_TURN_COUNT = 600
"""Enough turns that the test can interrupt the replay."""
START_ATTEMPTS = 2
"""Dask's start-up is not under test, so a failure gives a warning and is retried."""


def has_started(process, log, ready_text):
    with suppress(AssertionError):
        wait_until(lambda: ready_text in log.read_text() or process.poll() is not None, 90)
    return ready_text in log.read_text()


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in (process, *process.children(True)):
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Cluster:
    def __init__(self, directory):
        self.directory, self.processes, self.port = directory, [], fixtures.reserve_port()

    def _start_process(self, ready_text, *arguments, prefix=(), **variables):
        argv = [*prefix, sys.executable, "-m", "dask", *map(str, arguments)]
        argv += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        env = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self.directory)} | variables
        for _ in range(START_ATTEMPTS):
            log = self.directory / f"dask-{len(self.processes)}.log"
            with log.open("w") as stderr:
                process = psutil.Popen(argv, cwd=self.directory, env=env, stderr=stderr)
            self.processes.append(process)
            if has_started(process, log, ready_text):
                return process
            kill_tree(process)
            warnings.warn(f"Dask's {arguments[0]} did not start:\n{log.read_text()}", stacklevel=1)
        pytest.fail(f"Dask's {arguments[0]} did not start; the warnings have its logs")

    def start(self, protocol="tcp", **variables):
        self.address = f"{protocol}://127.0.0.1:{self.port}"
        options = ("--port", self.port, "--protocol", protocol)
        self.scheduler = self._start_process("Scheduler at", "scheduler", *options, **variables)
        return self

    def add_worker(self, *options, threads=1, **settings):
        arguments = ("worker", self.address, "--nthreads", threads, *options)
        return self._start_process("Registered to", *arguments, **settings)

    def list_job_processes(self):
        processes = []
        for child in (c for p in self.processes if is_running(p) for c in p.children(True)):
            with suppress(psutil.Error):
                processes += [child] if "serve_job" in " ".join(child.cmdline()) else []
        return processes

    def close(self):
        for process in filter(is_running, self.processes):
            kill_tree(process)


@pytest.fixture
def cluster(tmp_path):
    require(find_spec("distributed"), "The cluster extra")
    for name in ("in", "elsewhere"):
        (tmp_path / name).mkdir()
    yield (instance := Cluster(tmp_path / "elsewhere"))
    instance.close()


@pytest.fixture
def make_command(cluster, tmp_path, monkeypatch):
    """Its paths are relative, and the workers have a different working directory."""
    monkeypatch.chdir(tmp_path)
    return lambda: (
        "archive",
        "in",
        "--output",
        "out",
        *FAST_OPTIONS,
        "--scheduler",
        cluster.address,
    )


@contextmanager
def start_command(*arguments):
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with start_streamer(*arguments, preexec_fn=restore_sigint) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_exit(process, status):
    stderr_text = process.communicate(timeout=180)[1]
    assert "Traceback" not in stderr_text and process.returncode == status, stderr_text
    return stderr_text


def list_attempt_logs(tmp_path):
    return [log for log in tmp_path.glob("out/.streamer/*/*/log.jsonl") if log.stat().st_size]


def assert_matches_local_run(tmp_path, *options):
    def read_acts(directory):
        logs = sorted(directory.glob("*.jsonl"))
        assert all(len(read_log(log, "start")) == len(read_log(log, "end")) == 1 for log in logs)
        return {log.name: [act | {"run": ""} for act in read_log(log, "act")] for log in logs}

    run_streamer("archive", "in", "--output", "local", *FAST_OPTIONS, *options)
    assert all((local := read_acts(tmp_path / "local")).values())
    assert read_acts(tmp_path / "out") == local
    assert not (tmp_path / "out/superseded").exists()


def test_workers_use_command_options_and_ignore_their_environment(
    cluster, make_command, tmp_path, vosk, whisper, demo_tracks, monkeypatch
):
    cluster.start().add_worker(threads=2, STREAMER_RECOGNISER="vosk", STREAMER_VOICES="nonsense")
    write_wav(tmp_path / "in/room.wav", demo_tracks[:, : 8 * 16_000].sum(0, keepdims=True))
    fixtures.write_ctm(tmp_path / "in/a.ctm", 10)
    (tmp_path / "terms.txt").write_text("Streamer\n")
    monkeypatch.setenv("STREAMER_VOSK_MODEL", os.path.relpath(vosk))
    options = ("--glossary", "terms.txt")
    assert "2 meetings were replayed" in run_streamer(*make_command(), *options).stderr
    assert read_log(tmp_path / "out/room.wav.jsonl", "start")[0]["recogniser"] == "both"
    assert_matches_local_run(tmp_path, *options)
    (tmp_path / "in/a.ctm").touch()
    assert "2 were done before" in run_streamer(*make_command(), *options).stderr
    assert "2 were done before" in run_streamer(*make_command()[:-2], *options).stderr


@pytest.mark.parametrize("first_attempt", ["dies", "continues"])
def test_job_is_retried_after_worker_is_killed(cluster, make_command, tmp_path, first_attempt):
    worker = cluster.start().add_worker("--no-nanny")
    for seed, turns in enumerate((LONG_TURN_COUNT, 10, 20)):
        fixtures.write_ctm(tmp_path / f"in/{seed}.ctm", turns, seed=seed)
    with start_command(*make_command()) as process:
        wait_until(lambda: list_attempt_logs(tmp_path), 120)
        (replay,) = cluster.list_job_processes()
        # While its pipe is open, a job does not detect that its worker has died.
        pipe_descriptors = [
            os.open(path, os.O_WRONLY)
            for path in os.scandir(f"/proc/{replay.pid}/fd")
            if first_attempt == "continues" and os.readlink(path).startswith("pipe:")
        ]
        replay.suspend()
        worker.kill()
        assert "has no workers; waiting" in process.stderr.readline()
        assert not (tmp_path / "out/0.ctm.jsonl").exists()
        cluster.add_worker()
        wait_until(lambda: len(list_attempt_logs(tmp_path)) > 1, 120)
        replay.resume()
        assert "3 meetings were replayed" in wait_for_exit(process, 0)
    for descriptor in pipe_descriptors:
        os.close(descriptor)
    wait_until(lambda: not is_running(replay))
    assert_matches_local_run(tmp_path)


@pytest.mark.parametrize("killed_process", ["replay", "worker"])
def test_meeting_that_always_crashes_is_the_only_failure(
    cluster, make_command, tmp_path, killed_process
):
    """The test simulates the crash by a kill whenever that meeting's job has started.

    The valid meeting is queued on the same worker, so Dask fails that too.
    """
    nanny = cluster.start(DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES="0").add_worker()
    fixtures.write_ctm(tmp_path / "in/crashing.ctm", 8000, meeting="crashing")
    fixtures.write_ctm(tmp_path / "in/good.ctm", 10)

    def kill_and_poll():
        for replay in cluster.list_job_processes():
            with suppress(psutil.Error, OSError):
                for file in replay.open_files():
                    if (
                        file.path.endswith("log.jsonl")
                        and b"crashing" in Path(file.path).read_bytes()
                    ):
                        target = replay if killed_process == "replay" else replay.parent()
                        if target in nanny.children(True):  # An orphan's parent is not ours.
                            target.kill()
        return process.poll() is not None

    with start_command(*make_command()) as process:
        wait_until(kill_and_poll, 180)
        stderr_text = wait_for_exit(process, 1)
    assert (
        f"crashing.ctm: Its {'replay crashed' if killed_process == 'replay' else 'workers died'}"
        in stderr_text
    )
    assert [log.name for log in tmp_path.glob("out/*.jsonl")] == ["good.ctm.jsonl"]


def test_interrupted_run_stops_its_jobs_and_can_be_continued(cluster, make_command, tmp_path):
    cluster.start().add_worker(threads=2)
    fixtures.write_ctm(tmp_path / "in/long.ctm", 100_000)
    fixtures.write_ctm(tmp_path / "in/short.ctm", 10)
    for stop, status in [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL), (None, 1)]:
        with start_command(*make_command()) as process:
            wait_until(
                lambda: (
                    (tmp_path / "out/short.ctm.jsonl").exists() and cluster.list_job_processes()
                ),
                120,
            )
            (replay,) = cluster.list_job_processes()
            replay.suspend()  # So that it cannot finish.
            process.send_signal(stop) if stop else cluster.scheduler.kill()
            stderr_text = wait_for_exit(process, status)
        if not stop:
            with suppress(psutil.NoSuchProcess):
                replay.resume()  # Its worker has exited, so it must exit by itself.
        wait_until(lambda: not is_running(replay), 60)  # noqa: B023
    assert "Lost the Dask scheduler" in stderr_text
    assert not (tmp_path / "out/long.ctm.jsonl").exists()
    fixtures.write_ctm(tmp_path / "in/long.ctm", 10)
    assert (
        "1 meetings were replayed, and 1 were done before"
        in run_streamer(*make_command()[:-2]).stderr
    )


@pytest.mark.real_data
def test_diarization_matches_local_run(
    cluster, make_command, tmp_path, vosk, voices, speech, demo_tracks
):
    cluster.start().add_worker(STREAMER_VOICES="off", STREAMER_SPEAKER_MODEL="missing")
    write_wav(tmp_path / "in/room.wav", demo_tracks[:, : 12 * 16_000].sum(0, keepdims=True))
    run_streamer(*make_command(), "--enrol", "Ana=ana.wav")
    assert "Ana" in {act["speaker"] for act in read_log(tmp_path / "out/room.wav.jsonl", "act")}
    assert_matches_local_run(tmp_path, "--enrol", "Ana=ana.wav")


def test_changed_plugin_invalidates_log(cluster, make_command, tmp_path, demo_tracks):
    cluster.start().add_worker()
    check_plugin_is_fingerprinted(tmp_path, demo_tracks, *make_command())


def test_worker_with_different_plugin_is_rejected(cluster, make_command, tmp_path, demo_tracks):
    (tmp_path / "constant.py").write_text(PLUGIN_SOURCE.format(text="hello"))
    (cluster.directory / "constant.py").write_text(PLUGIN_SOURCE.format(text="goodbye"))
    cluster.start().add_worker()
    write_wav(tmp_path / "in/ana.wav", demo_tracks[:1, : 4 * 16_000])
    options = ("--first-pass", "constant:Recognizer", "--voices", "off")
    result = run_streamer(*make_command(), *options, status=1, cwd=tmp_path)
    assert "different version of the recognizer" in result.stderr


def test_worker_without_shared_storage_is_rejected(cluster, make_command, tmp_path):
    require_programs("unshare")
    private = ("unshare", "--user", "--map-root-user", "--mount")
    require(not subprocess.run([*private, "true"]).returncode, "A mount namespace")
    for name in ("own", "copy/in", "copy/out", "out"):
        (tmp_path / name).mkdir(parents=True)
    mount = 'mount --bind "$0/copy" "$0/own" && exec "$@"'
    cluster.start().add_worker(prefix=(*private, "sh", "-c", mount, tmp_path))
    for name in ("in", "own/in", "own/unseen"):
        (tmp_path / name).mkdir(exist_ok=True)
        fixtures.write_ctm(tmp_path / name / "a.ctm", 10)
    fixtures.write_ctm(tmp_path / "copy/in/a.ctm", 11)
    for name in ("own/missing.txt", "own/terms.txt", "copy/terms.txt"):
        (tmp_path / name).write_text(name)
    for arguments, expected_message in [
        (("own/unseen", "--output", "out"), "cannot see the meetings"),
        (("own/in", "--output", "out"), "differ on the worker"),
        (("in", "--output", "own/out"), "cannot write to"),
        (("in", "--output", "out", "--glossary", "own/missing.txt"), "cannot read"),
        (("in", "--output", "out", "--glossary", "own/terms.txt"), "has a different"),
    ]:
        assert (
            expected_message
            in run_streamer("archive", *arguments, *make_command()[4:], status=1).stderr
        )
    assert not list(tmp_path.rglob("*.jsonl"))


def test_worker_with_different_installation_is_rejected(cluster, make_command, tmp_path):
    """A module that fails to import simulates a missing installation, on the scheduler too."""
    (other := tmp_path / "other").mkdir()
    (other / "streamer.py").write_text("raise ImportError")
    cluster.start(PYTHONPATH=str(other)).add_worker(PYTHONPATH=str(other))
    fixtures.write_ctm(tmp_path / "in/a.ctm", 10)
    assert "has no Streamer; install" in run_streamer(*make_command(), status=1).stderr
    (other / "streamer.py").unlink()
    shutil.copytree(fixtures.ROOT / "streamer", other / "streamer")
    (other / "streamer/batch/job.py").unlink()
    assert " has Streamer " in run_streamer(*make_command(), status=1).stderr


def test_tls_uses_dask_client_settings(cluster, make_command, tmp_path):
    require_programs("openssl")
    openssl_command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=dask -keyout key -out cert"
    )
    subprocess.run(openssl_command.split(), check=True, capture_output=True)
    tls = {"DASK_DISTRIBUTED__COMM__TLS__CA_FILE": str(tmp_path / "cert")} | {
        f"DASK_DISTRIBUTED__COMM__TLS__{role}__{part.upper()}": str(tmp_path / part)
        for role in ("CLIENT", "SCHEDULER", "WORKER")
        for part in ("cert", "key")
    }
    cluster.start("tls", **tls).add_worker("--protocol", "tls", **tls)
    fixtures.write_ctm(tmp_path / "in/a.ctm", 10)
    assert "Dask's TLS settings" in run_streamer(*make_command(), status=1).stderr
    assert "1 meetings were replayed" in run_streamer(*make_command(), env=os.environ | tls).stderr


def test_no_password_is_sent(cluster, make_command, tmp_path):
    cluster.start()
    fixtures.write_ctm(tmp_path / "in/a.ctm", 10)
    from distributed import Client

    def serialize_tasks(dask_scheduler):
        import cloudpickle

        return b"".join(cloudpickle.dumps(t.run_spec) for t in dask_scheduler.tasks.values())

    env = os.environ | {"STREAMER_MQTT_PASSWORD": "open-sesame"}
    with start_streamer(*make_command(), env=env) as process, Client(cluster.address) as client:
        try:
            sent = wait_until(lambda: client.run_on_scheduler(serialize_tasks), 120)
        finally:
            process.kill()
    assert b"a.ctm" in sent and b"open-sesame" not in sent


def test_invalid_address_fails_before_any_output(cluster, make_command, tmp_path):
    fixtures.write_ctm(tmp_path / "in/a.ctm", 10)
    for address in (f"tcp://127.0.0.1:{cluster.port}", "", "127.0.0.1"):
        cluster.address = address
        assert "Could not reach a Dask scheduler" in run_streamer(*make_command(), status=1).stderr
    assert not (tmp_path / "out").exists()


def test_only_scheduler_option_needs_dask(ctm, tmp_path):
    for name in ("dask", "distributed", "cloudpickle"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('No module named {name}')")
    (tmp_path / "in").mkdir()
    shutil.copy(ctm, tmp_path / "in")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(fixtures.ROOT)])}
    arguments = ("archive", tmp_path / "in", "--output", tmp_path / "out", *FAST_OPTIONS)
    stderr_text = run_streamer(
        *arguments, "--scheduler", f"tcp://127.0.0.1:{fixtures.reserve_port()}", env=env, status=1
    ).stderr
    assert 'pip install ".[cluster]"' in stderr_text
    run_streamer(*arguments, env=env)
