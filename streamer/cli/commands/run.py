"""The `demo`, `replay` and `live` commands.

The pipeline is imported inside the handlers, so that `live` opens the microphones first.
"""

import math
import os
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from streamer.cli.argument_types import uses_terminal_ui
from streamer.core.errors import StreamerError, check_name
from streamer.model_store import speaker_models
from streamer.utils.files import create_private_file, get_embeddings_path

DEMO_DIRECTORY = Path(__file__).parents[2] / "demo"


def run_demo(arguments: Namespace) -> None:
    arguments.speed = arguments.speed or (1.0 if uses_terminal_ui(arguments) else math.inf)
    arguments.meeting = arguments.meeting or "synthetic-demo"
    arguments.inputs, arguments.one_meeting = [DEMO_DIRECTORY], True
    run_replay(arguments)


def run_replay(arguments: Namespace) -> None:
    from streamer.api import create_replay_source_factory
    from streamer.cli.controller import run_meeting
    from streamer.sources.discovery import STANDARD_INPUT

    open_source = create_replay_source_factory(arguments.inputs, arguments.speed)
    run_meeting(open_source, arguments, reads_stdin=STANDARD_INPUT in arguments.inputs)


def run_live(arguments: Namespace) -> None:
    from streamer.cli.commands.setup import resolve_speaker_inputs
    from streamer.sources.microphone import MicrophoneSource

    _check_live_options(arguments)
    speaker_inputs = resolve_speaker_inputs(arguments.room, arguments.speaker)
    if arguments.room and (embeddings_path := get_embeddings_path(arguments.room)).exists():
        arguments.enrolled = embeddings_path
    with closing(MicrophoneSource(speaker_inputs, arguments.call)) as source:
        from streamer.cli.controller import run_meeting  # Audio is captured during this import.

        run_meeting(lambda _: source, arguments)


def _check_live_options(arguments: Namespace) -> None:
    """Reject the invalid options that are cheap to detect, before any microphone is opened.

    No audio is captured yet, so this reads no file, and imports nothing slow for an option that is
    not set. The pipeline detects the remaining errors.
    """
    if arguments.mqtt:
        from streamer.sinks.mqtt.protocol import EMBEDDED, parse_broker_url

        if arguments.mqtt != EMBEDDED:
            parse_broker_url(arguments.mqtt)
    if arguments.meeting:
        check_name(arguments.meeting, "meeting")
    if arguments.log and os.path.lexists(arguments.log):
        create_private_file(arguments.log)  # Raises the error for an existing log.
    files = [(f"--{name}", getattr(arguments, name)) for name in ("resume", "model", "glossary")]
    if arguments.speaker_model and arguments.speaker_model != speaker_models.DEFAULT_MODEL:
        files.append(("--speaker-model", Path(arguments.speaker_model).expanduser()))
    if arguments.voices or arguments.enrol:
        from streamer.pipeline.config import Options, parse_enrol_options, resolve_options

        options = resolve_options(Options(voices=arguments.voices, enrol=arguments.enrol))
        files += [("--enrol", sample) for _, sample in parse_enrol_options(options)]
    for option, path in files:
        if path and not path.exists():
            raise StreamerError(f"There is no file {path}; check {option}.")
