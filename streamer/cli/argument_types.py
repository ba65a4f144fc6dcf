"""Argument parsers and options that several commands share."""

import argparse
import math
import sys
from collections.abc import Callable
from contextlib import suppress

SCORERS = ("neural", "ngram", "dbn")
COMMIT_PRESETS = ("fast", "balanced", "accurate")

Parser = argparse.ArgumentParser
type AddCommand = Callable[..., Parser]
"""Takes a command's name, its module in `commands/`, its summary and its example arguments."""


def parse_positive_number(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero")


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer above zero")
    return int(text)


def add_vosk_model_option(parser: Parser) -> None:
    parser.add_argument("--vosk-model", metavar="NAME|DIRECTORY", help="also STREAMER_VOSK_MODEL")


def add_speaker_model_option(parser: Parser) -> None:
    parser.add_argument(
        "--speaker-model",
        metavar="FILE",
        help="an ONNX speaker embedding model; also STREAMER_SPEAKER_MODEL",
    )


def add_force_option(parser: Parser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="overwrite existing files, except a session log"
    )


def add_jobs_option(parser: Parser) -> None:
    parser.add_argument(
        "--jobs",
        type=parse_positive_integer,
        help="number of processes (default: one per core, if 1 GB is free for each)",
    )


def uses_terminal_ui(arguments: argparse.Namespace) -> bool:
    return bool(arguments.format == "ui" or (arguments.format is None and sys.stdout.isatty()))
