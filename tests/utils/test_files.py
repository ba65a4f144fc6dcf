"""Output files, tested through `streamer export`."""

import os
import resource
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest

from tests import fixtures
from tests.fixtures import STREAMER, run_streamer

LOG = fixtures.ROOT / "tests/session_log/log-v1.jsonl"


def run_export(path, *options, **run_options):
    return run_streamer("export", LOG, "--to", "md", "--output", path, *options, **run_options)


@pytest.fixture(scope="module")
def minutes():
    return run_streamer("export", LOG, "--to", "md").stdout


def test_different_content_is_replaced_only_with_force(tmp_path, minutes):
    (path := tmp_path / "minutes.md").write_text("edited")
    assert "--force" in run_export(path, status=1).stderr
    assert path.read_text() == "edited"
    run_export(path, "--force")
    assert path.read_text() == minutes


@pytest.mark.parametrize("is_empty", [True, False])
def test_empty_or_identical_file_is_replaced_with_private_mode(tmp_path, minutes, is_empty):
    (path := tmp_path / "minutes.md").write_text("" if is_empty else minutes)
    path.chmod(0o644)
    run_export(path)
    assert (path.read_text(), path.stat().st_mode & 0o777) == (minutes, 0o600)


@pytest.mark.parametrize(
    ("old", "new"), [("", ""), ('"v":1', '"v":2'), ('{"type":"start"', "damage")]
)
def test_session_log_is_not_replaced_even_with_force(tmp_path, old, new):
    (path := tmp_path / "other").write_text(original := LOG.read_text().replace(old, new))
    (tmp_path / "link").symlink_to(path)
    for options in [(), ("--force",)]:
        assert "session log" in run_export(tmp_path / "link", *options, status=1).stderr
    assert path.read_text() == original


@pytest.mark.slow
def test_failed_write_preserves_existing_file(tmp_path, minutes):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))

    (path := tmp_path / "minutes.md").write_text(minutes)
    for target in (path, tmp_path / "new.md"):
        run_export(target, status=1, preexec_fn=limit_file_size)
    assert (path.read_text(), list(tmp_path.iterdir())) == (minutes, [path])


def test_symlink_is_preserved_and_its_target_is_protected(tmp_path, minutes):
    (link := tmp_path / "link.md").symlink_to("real.md")
    run_export(link)
    link.write_text("edited")
    run_export(link, status=1)
    run_export(link, "--force")
    assert (link.is_symlink(), (tmp_path / "real.md").read_text()) == (True, minutes)


@pytest.mark.slow
def test_stdout_and_fifo_are_written_as_streams(tmp_path, minutes):
    assert run_export("/dev/stdout", in_process=False).stdout == minutes
    os.mkfifo(fifo := tmp_path / "fifo")
    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_export, fifo)
        assert subprocess.check_output(["cat", fifo], text=True, timeout=120) == minutes
    future.result()
    assert fifo.is_fifo()


def test_stdout_redirected_to_file_is_appended(tmp_path, minutes):
    (path := tmp_path / "all.md").write_text("earlier\n")
    with path.open("a") as file:
        command = [*STREAMER, "export", LOG, "--to", "md", "--output", "/dev/stdout"]
        subprocess.run(command, stdout=file, check=True)
    assert path.read_text() == f"earlier\n{minutes}"


def test_invalid_outputs_are_rejected_before_reading_input(tmp_path):
    shutil.copy(LOG, log := tmp_path / "log")
    for options, cause in [
        (("--json", tmp_path), "is a directory"),
        (("--json", log / "a"), "Could not write"),
        (("--json", log, "--force"), "session log"),
        (("--json", tmp_path / "a", "--html", tmp_path / "a"), "named twice"),
    ]:
        assert (
            cause in run_streamer("evaluate", tmp_path / "not-read-yet", *options, status=1).stderr
        )


def test_version_option_prints_version():
    assert run_streamer("--version").stdout == f"streamer {version('streamer')}\n"
