"""Declares the commands and their options. It imports nothing slow, so that `--help` is fast."""

import argparse
import math
from pathlib import Path
from typing import NoReturn, cast

from streamer.cli.argument_types import (
    COMMIT_PRESETS,
    SCORERS,
    AddCommand,
    Parser,
    add_force_option,
    add_jobs_option,
    add_speaker_model_option,
    add_vosk_model_option,
    parse_positive_number,
)
from streamer.cli.research_arguments import add_evaluate_minutes, add_research_commands
from streamer.core.errors import StreamerError
from streamer.exports import EXPORT_FORMATS

_BROKER_URL_HELP = "mqtt://, mqtts://, ws:// or wss://, then HOST:PORT"


class UsageError(StreamerError):
    pass


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}; see `{self.prog} --help`.")


class _VersionAction(argparse.Action):
    def __call__(self, parser: Parser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # Slow to import.

        print(f"streamer {version('streamer')}")
        parser.exit()


def _parse_speed(text: str) -> float:
    return math.inf if text == "max" else parse_positive_number(text)


def _add_output_options(parser: Parser) -> None:
    parser.add_argument(
        "--format", choices=("ui", "jsonl"), help="default: ui on a terminal, jsonl in a pipe"
    )
    parser.add_argument("--drafts", action="store_true", help="include drafts in jsonl")


def _add_tracks_option(parser: Parser) -> None:
    parser.add_argument(
        "--tracks",
        choices=("auto", "all", "mix"),
        help="which channels, streams and files are separate speakers: detect them (auto, the "
        "default), all of them, or none (mix)",
    )


def _add_decoding_options(parser: Parser) -> None:
    parser.add_argument(
        "--tags", choices=("mrda", "ami"), help="5 labels (mrda, the default) or 15"
    )
    parser.add_argument("--scorer", choices=SCORERS, help="default: neural")
    parser.add_argument(
        "--commit",
        choices=COMMIT_PRESETS,
        help="trade-off between lag and accuracy (default: balanced)",
    )
    parser.add_argument(
        "--model",
        type=Path,
        metavar="FILE",
        help="a trained model's .json file, instead of --tags and --scorer",
    )
    parser.add_argument(
        "--tuning",
        metavar="NAME",
        help="default: `recognised` for audio, `reference` for transcripts",
    )
    parser.add_argument(
        "--recogniser",
        choices=("both", "vosk", "whisper"),
        help="default: both (Vosk, then Whisper); also STREAMER_RECOGNISER",
    )
    parser.add_argument(
        "--first-pass",
        metavar="NAME|MODULE:ATTRIBUTE",
        help="vosk, whisper or a plug-in; overrides --recogniser",
    )
    parser.add_argument(
        "--second-pass",
        metavar="NAME|MODULE:ATTRIBUTE|none",
        help="whisper, a plug-in or none; overrides --recogniser",
    )
    add_vosk_model_option(parser)
    parser.add_argument(
        "--whisper-model",
        metavar="NAME|DIRECTORY",
        help="default: base.en; small.en makes fewer errors; also STREAMER_WHISPER_MODEL",
    )
    parser.add_argument(
        "--glossary", type=Path, metavar="FILE", help="names and terms to recognise, one per line"
    )
    parser.add_argument(
        "--voices",
        metavar="auto|off|N",
        help="the number of speakers in a mixed channel (default: auto); also STREAMER_VOICES",
    )
    add_speaker_model_option(parser)
    parser.add_argument(
        "--enrol",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a speech sample of one speaker, such as one sentence; repeatable",
    )


def _add_meeting_options(parser: Parser) -> None:
    _add_decoding_options(parser)
    _add_output_options(parser)
    parser.add_argument("--mqtt", metavar="URL", help=f"{_BROKER_URL_HELP}, or embedded")
    parser.add_argument("--meeting", metavar="ID", help="the meeting's id in events and topics")
    parser.add_argument(
        "--log", type=Path, metavar="FILE", help="the session log; never overwritten"
    )
    parser.add_argument("--resume", type=Path, metavar="LOG", help="continue an interrupted run")
    parser.add_argument(
        "--record", action="store_true", help="save the audio as FLAC beside the log"
    )


def _add_processing_commands(add_command: AddCommand) -> None:
    demo = add_command(
        "demo",
        "run",
        "Process a one-minute synthetic meeting.",
        "",
        "--tags ami --mqtt embedded",
    )
    demo.add_argument(
        "--speed",
        type=_parse_speed,
        metavar="max|FACTOR",
        help="default: 1 in the ui, max in a pipe",
    )
    _add_meeting_options(demo)

    add_command("devices", "setup", "List the microphones.", "")
    setup = add_command(
        "setup",
        "setup",
        "Detect each speaker's microphone, or enrol speakers on a shared one; save a room file.",
        "",
        "--room lab.toml --device 3 --device 4",
    )
    setup.add_argument(
        "--room", type=Path, default=Path("room.toml"), metavar="FILE", help="default: room.toml"
    )
    setup.add_argument("--device", action="append", default=[], help="use only these devices")
    add_speaker_model_option(setup)

    live = add_command(
        "live",
        "run",
        "Process a meeting from microphones. Ctrl-C commits the open acts and ends it.",
        "",
        "--room room.toml --mqtt mqtt://localhost:1883",
        "--speaker ana=Scarlett:1 --speaker ben=Scarlett:2",
    )
    input_group = live.add_mutually_exclusive_group()
    input_group.add_argument(
        "--speaker",
        action="append",
        default=[],
        metavar="NAME=DEVICE[:CHANNEL]",
        help="a device's number or name; channels count from 1",
    )
    input_group.add_argument(
        "--room", type=Path, metavar="FILE", help="as saved by `streamer setup`"
    )
    live.add_argument(
        "--call", action="store_true", help="also capture the system's audio output, as `call`"
    )
    _add_meeting_options(live)

    replay = add_command(
        "replay",
        "run",
        "Process recordings, a transcript or a session log.",
        "ana.m4a ben.m4a --log standup.jsonl",
        "interview.mp4 --speed 1",
        "words.ctm --tags ami",
        "rtsp://camera.local/meeting",
    )
    replay.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="recordings (also as NAME=FILE[:CHANNEL]), transcripts, a directory of either, a log, "
        "a FIFO, a URL, or - for standard input",
    )
    replay.add_argument(
        "--speed", type=_parse_speed, default=math.inf, metavar="max|FACTOR", help="default: max"
    )
    replay.add_argument(
        "--one-meeting",
        action="store_true",
        help="treat the files as simultaneous tracks, even if they seem to be separate meetings",
    )
    _add_tracks_option(replay)
    _add_meeting_options(replay)

    archive = add_command(
        "archive",
        "archive",
        "Replay every meeting in a directory. A second run skips those that are done.",
        "recordings/ --output logs/",
    )
    archive.add_argument("directory", type=Path, help="each file or subdirectory is one meeting")
    archive.add_argument(
        "--output", type=Path, required=True, metavar="DIRECTORY", help="receives the session logs"
    )
    archive.add_argument(
        "--one-meeting",
        nargs="*",
        type=Path,
        metavar="NAME",
        help="treat each of these subdirectories (or all) as one meeting, without checking",
    )
    executor_group = archive.add_mutually_exclusive_group()
    add_jobs_option(cast(Parser, executor_group))
    executor_group.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="replay on this Dask cluster, such as tcp://HOST:8786; its workers need the "
        "meetings, the output and the models at the same paths",
    )
    _add_tracks_option(archive)
    _add_decoding_options(archive)


def _add_result_commands(add_command: AddCommand) -> None:
    watch = add_command(
        "watch",
        "mqtt",
        "Show a meeting that another machine publishes.",
        "--mqtt mqtt://broker:1883 --meeting standup",
    )
    watch.add_argument("--mqtt", required=True, metavar="URL", help=_BROKER_URL_HELP)
    watch.add_argument("--meeting", metavar="ID", help="default: the live meeting")
    _add_output_options(watch)

    export = add_command(
        "export",
        "export",
        "Convert a session log to Markdown, HTML, WebVTT, CSV or ELAN.",
        "standup.jsonl --to html --output standup.html",
        "standup.jsonl --to html --audio --name room-1=Ana --output standup.html",
        "corrected.eaf --to md",
    )
    export.add_argument("log", type=Path, help="a session log, or a corrected .csv or .eaf export")
    export.add_argument(
        "--name",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename a speaker; speakers with the same new name are merged",
    )
    export.add_argument(
        "--audio",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="audio to embed in html or link from eaf (without FILE: the output of --record)",
    )
    export.add_argument("--to", choices=EXPORT_FORMATS, required=True)
    export.add_argument("--output", type=Path, metavar="PATH", help="default: stdout")
    add_force_option(export)

    publish = add_command(
        "publish",
        "mqtt",
        "Publish a session log to an MQTT broker.",
        "standup.jsonl --mqtt mqtt://localhost:1883 --stay",
    )
    publish.add_argument("log", type=Path)
    publish.add_argument("--mqtt", required=True, metavar="URL", help=_BROKER_URL_HELP)
    publish.add_argument("--stay", action="store_true", help="answer history requests until Ctrl-C")

    add_command("schema", "mqtt", "Print the JSON Schema of the events.", "> events.schema.json")
    model = add_command(
        "model",
        "model",
        "List, download or repair the recognition and speaker models.",
        "list",
        "fetch",
        "fetch small.en",
    )
    model.add_argument("action", choices=("list", "fetch"), nargs="?", default="list")
    model.add_argument("name", nargs="?", help="default: every default model")


def build_parser() -> Parser:
    parser = _RaisingParser(
        prog="streamer",
        description="Segments a meeting's speech into labelled dialogue acts in real time.",
        epilog="Start with `streamer demo`. Each command's --help has examples.",
    )
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="show the version and exit"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, module: str, summary: str, *examples: str) -> Parser:
        """The handler of `name` is `run_NAME` in `module`, which is imported only to run it."""
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog="\n  ".join(["examples:", *(f"streamer {name} {e}".strip() for e in examples)]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(handler=f"streamer.cli.commands.{module}:run_{name.replace('-', '_')}")
        return command

    _add_processing_commands(add_command)
    _add_result_commands(add_command)
    add_research_commands(add_command)
    add_evaluate_minutes(add_command)
    return parser
