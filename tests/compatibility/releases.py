"""Installs the released versions from the project's history, apart from the code under test."""

import os
import re
import subprocess
import sys
import tarfile
from contextlib import contextmanager, suppress

from tests import fixtures
from tests.conftest import require

TIMEOUT_S = 180
RELEASES = {
    # These two libraries have since removed what 0.1.0 calls.
    "0.1.0": ("3b18e4df6a828c56613126af970faab34a6d00a3", ["av<19", "tokenizers<1"]),
    "0.2.0": ("cd30789c7c75b12897b42302c4f8ef1104bc3002", ["certifi", "ijson"]),
}
"""The commit of each release, and the dependencies that the test environment does not provide."""


class Release:
    def __init__(self, version, environment):
        commit, requirements = RELEASES[version]

        def install(directory):
            archive_path, target = directory / "source.tar", directory / "release"
            subprocess.run(
                ["git", "archive", "-o", archive_path, commit], cwd=fixtures.ROOT, check=True
            )
            with tarfile.open(archive_path) as archive:
                archive.extractall(target / "source", filter="data")
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"]
            subprocess.run(
                [*pip, target / "packages", target / "source", *requirements], check=True
            )
            return target

        directory = None
        with suppress(OSError, subprocess.CalledProcessError):
            directory = fixtures.fetch_cached(
                f"release-{version}-{sys.implementation.cache_tag}", install
            )
        require(directory, f"Release {version}, which git and pip install from the history,")
        self.version, self.source = version, directory / "source"
        # Version 0.1.0 leaves ONNX Runtime's telemetry on.
        overrides = {"PYTHONPATH": str(directory / "packages"), "ORT_DISABLE_TELEMETRY": "1"}
        self._environment = {name: str(value) for name, value in environment.items()} | overrides
        assert str(directory) in self.run_python("-c", "import streamer; print(streamer.__file__)")

    def start_python(self, *arguments, env=os.environ, **options):
        env = {name: value for name, value in env.items() if not name.startswith("STREAMER_")}
        options = {"stdout": subprocess.PIPE, "encoding": "utf-8"} | options
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.Popen(command, env=env | self._environment, **options)

    def run_python(self, *arguments):
        with self.start_python(*arguments, stderr=subprocess.PIPE) as process:
            stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr
        return stdout

    def run_streamer(self, *arguments):
        return self.run_python("-m", "streamer", *arguments)

    def read_documented_python(self):
        """Return the fenced Python blocks of the release's docs, as (page name, code)."""
        return [
            (page.stem, block)
            for page in [self.source / "README.md", *sorted(self.source.glob("docs/*.md"))]
            for block in re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        ]


def build_script_arguments(code):
    """Return the interpreter arguments that run `code`, which may use top-level `await`."""
    compiled = f"compile({code!r}, 'docs', 'exec', ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)"
    script = f"import ast, asyncio; result = eval({compiled}); result and asyncio.run(result)"
    return "-X", "utf8", "-u", "-c", script


def run_current_python(*arguments, **options):
    """Run Python with the code under test, and return its standard output."""
    options |= {"stdout": subprocess.PIPE, "encoding": "utf-8", "timeout": TIMEOUT_S}
    return subprocess.run([sys.executable, *arguments], check=True, **options).stdout


@contextmanager
def kill_on_exit(process):
    with process:
        try:
            yield process
        finally:
            process.kill()
