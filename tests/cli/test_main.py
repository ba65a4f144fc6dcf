"""Behavior that all commands share."""

import resource
import subprocess
import sys
from pkgutil import resolve_name

import pytest

from streamer.cli.arguments import build_parser
from tests import fixtures


@pytest.mark.slow
def test_transcript_and_help_import_no_unneeded_library(ctm):
    def list_imports(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "streamer", *arguments]
        lines = subprocess.run(
            command, capture_output=True, text=True, check=True
        ).stderr.splitlines()
        return {line.split("|")[-1].strip() for line in lines}

    assert not list_imports("replay", ctm) & {"vosk", "sounddevice", "av", "torch"}
    assert not list_imports("--help") & {"numpy", "rich"}


@pytest.mark.parametrize(
    "arguments", [("replay", "nowhere.wav"), ("replay", "x", "--speed", "0"), ("nonsense",)]
)
def test_errors_are_one_line(arguments):
    result = subprocess.run([*fixtures.STREAMER, *arguments], capture_output=True, text=True)
    assert result.returncode
    assert (result.stdout, len(result.stderr.splitlines())) == ("", 1)


@pytest.mark.parametrize("megabytes", [70, 130, 350, 700, 1100])
@pytest.mark.slow
def test_memory_exhaustion_is_reported_without_traceback(vosk, megabytes):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20,) * 2)

    stderr_text = fixtures.run_streamer(
        "demo", status=1, timeout=60, preexec_fn=limit_memory
    ).stderr
    assert "memory" in stderr_text.splitlines()[-1].lower()


def test_every_command_has_a_handler():
    (commands,) = build_parser()._subparsers._group_actions
    assert all(resolve_name(parser.get_default("handler")) for parser in commands.choices.values())
