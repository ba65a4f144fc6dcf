"""The arguments of `evaluate`, `evaluate-minutes`, `train` and `bench`."""

from pathlib import Path

from streamer.cli.argument_types import (
    COMMIT_PRESETS,
    SCORERS,
    AddCommand,
    Parser,
    add_force_option,
    add_jobs_option,
    add_speaker_model_option,
    add_vosk_model_option,
    parse_positive_integer,
    parse_positive_number,
)

_TAGS = ("mrda", "ami")
_RECOGNIZER_METAVAR = "NAME|MODULE:ATTRIBUTE"
_PASS_OPTIONS = {
    "--first-pass": "a built-in recognizer or a plug-in",
    "--second-pass": "a built-in phrase recognizer, a plug-in, or none",
}


def _add_meeting_selection(command: Parser) -> None:
    command.add_argument("--split", choices=("dev", "test"), default="test")
    command.add_argument(
        "--meetings", nargs="+", default=[], metavar="PREFIX", help="filter the split by name"
    )


def add_evaluate_minutes(add_command: AddCommand) -> None:
    command = add_command(
        "evaluate-minutes",
        "train",
        "Measure importance, replies and the minutes against AMI's summaries.",
        "ami/ --tags mrda --words reference second-pass",
    )
    command.add_argument("corpus", type=Path, help="AMI's directory, with its summaries")
    _add_meeting_selection(command)
    command.add_argument("--tags", nargs="+", choices=_TAGS, default=_TAGS, help="default: both")
    command.add_argument(
        "--words",
        nargs="+",
        choices=("reference", "second-pass", "first-pass", "one-lane"),
        default=["reference"],
        help="the reference (default), or the simulated errors of a pass; one-lane is the second "
        "pass with all speakers merged",
    )
    command.add_argument(
        "--model", type=Path, metavar="FILE", help="the .npz file that `train minutes` wrote"
    )


def add_research_commands(add_command: AddCommand) -> None:
    evaluate = add_command(
        "evaluate",
        "evaluate",
        "Measure accuracy and lag on a labelled corpus.",
        "mrda/ --scorer ngram neural --commit offline balanced --html report.html",
        "ami/ --words excerpts=audio/manifest.tsv --recogniser vosk both",
    )
    evaluate.add_argument(
        "corpus",
        type=Path,
        help="the directory of MRDA, AMI or your own meetings, or one corrected export",
    )
    _add_meeting_selection(evaluate)
    evaluate.add_argument(
        "--scorer", nargs="+", choices=SCORERS, default=[], help="default: neural"
    )
    evaluate.add_argument(
        "--model", nargs="+", type=Path, default=[], metavar="FILE", help="models' .json files"
    )
    evaluate.add_argument(
        "--tuning",
        nargs="+",
        default=[None],
        metavar="NAME",
        help="default: depends on --words",
    )
    evaluate.add_argument(
        "--commit", nargs="+", choices=(*COMMIT_PRESETS, "offline"), default=["balanced", "offline"]
    )
    evaluate.add_argument(
        "--words",
        nargs="+",
        default=["reference"],
        metavar="CONDITION",
        help="reference, simulated=RATE, ctm=FILE, audio=DIRECTORY, "
        "excerpts=MANIFEST, bleed=MANIFEST, room=MANIFEST, synthetic[=MINUTES]",
    )
    evaluate.add_argument(
        "--recogniser",
        nargs="+",
        default=[None],
        metavar="PRESET",
        help="for audio, as in `replay`; each gets its own rows (default: two passes)",
    )
    for option, description in _PASS_OPTIONS.items():
        evaluate.add_argument(
            option,
            nargs="+",
            default=[None],
            metavar=_RECOGNIZER_METAVAR,
            help=f"{description}; overrides --recogniser, and each gets its own rows",
        )
    evaluate.add_argument(
        "--whisper-model",
        nargs="+",
        default=[None],
        metavar="MODEL",
        help="names or directories; each gets its own rows",
    )
    evaluate.add_argument(
        "--voices",
        nargs="+",
        default=[None],
        metavar="auto|off|N",
        help="for room=MANIFEST; each gets its own rows (default: auto)",
    )
    evaluate.add_argument(
        "--hindsight",
        nargs="+",
        choices=("on", "off"),
        default=["on"],
        help="on: offline speaker clustering, as in `replay`; off: online, as in `live`",
    )
    evaluate.add_argument(
        "--enrol-seconds",
        nargs="+",
        type=lambda text: 0.0 if text == "0" else parse_positive_number(text),
        default=[0.0],
        metavar="SECONDS",
        help="speech enrolled per speaker; it is excluded from the word diarization error rate",
    )
    add_speaker_model_option(evaluate)
    evaluate.add_argument(
        "--pitch",
        nargs="+",
        choices=("on", "off"),
        default=["on"],
        help="the pitch and energy term",
    )
    evaluate.add_argument("--json", type=Path, metavar="FILE")
    evaluate.add_argument("--html", type=Path, metavar="FILE")
    evaluate.add_argument(
        "--predictions", type=Path, metavar="FILE", help="a CSV of each reference act's outcome"
    )
    add_jobs_option(evaluate)

    train = add_command(
        "train",
        "train",
        "Build a model from labelled meetings.",
        "ngram mrda/ --output models/ --force",
        "neural my-meetings/ ami/ --output mine/",
    )
    train.add_argument(
        "what",
        choices=(*SCORERS, "errors", "minutes"),
        help="a scorer, the annotator for the minutes (from AMI), "
        "or the profiles for simulated recognition errors",
    )
    train.add_argument(
        "corpora",
        nargs="+",
        type=Path,
        metavar="CORPUS",
        help="each gets a model; dbn and neural also train on the others",
    )
    train.add_argument("--output", type=Path, required=True, metavar="DIRECTORY")
    train.add_argument(
        "--audio", type=Path, metavar="DIRECTORY", help="each speaker's audio, for pitch and energy"
    )
    train.add_argument(
        "--excerpts", type=Path, metavar="MANIFEST", help="AMI excerpts, for pitch and energy"
    )
    train.add_argument(
        "--text",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="dbn: additional text, one sentence per line",
    )
    train.add_argument(
        "--tuning-words",
        type=parse_positive_integer,
        metavar="N",
        help="development words decoded for each candidate setting",
    )
    train.add_argument(
        "--epochs", type=parse_positive_integer, help="neural, minutes: training epochs"
    )
    train.add_argument(
        "--members", type=parse_positive_integer, help="neural, minutes: networks in the ensemble"
    )
    train.add_argument(
        "--clean", action="store_true", help="neural: no simulated errors, for comparison"
    )
    train.add_argument(
        "--checkpoints",
        type=Path,
        metavar="DIRECTORY",
        help="neural: default is in the user's cache",
    )
    train.add_argument("--whisper-model", metavar="MODEL", help="errors: a name or a directory")

    bench = add_command(
        "bench",
        "evaluate",
        "Compare CPU, memory and speed with plain Vosk.",
        "",
        "meeting-1/ meeting-2/ --minutes 10",
    )
    bench.add_argument(
        "inputs",
        nargs="*",
        type=Path,
        metavar="INPUT",
        help="meetings with a clean track for each speaker (default: the demo)",
    )
    bench.add_argument(
        "--minutes",
        type=parse_positive_number,
        default=2.0,
        help="the audio is repeated to this length (default: 2)",
    )
    bench.add_argument(
        "--replay-minutes",
        type=parse_positive_number,
        metavar="MINUTES",
        help="the length of the full-speed replay (default: --minutes)",
    )
    for option, description in _PASS_OPTIONS.items():
        bench.add_argument(
            option, metavar=_RECOGNIZER_METAVAR, help=f"{description}; measures its CPU and lag"
        )
    bench.add_argument("--json", type=Path, metavar="FILE")

    for parser in (evaluate, train):
        parser.add_argument(
            "--ami-leak",
            nargs="+",
            default=[],
            choices=("stretched_times", "punctuation", "one_sequence"),
            help="read AMI in a way that leaks act boundaries, to measure the effect",
        )
    for parser in (evaluate, train, bench):
        add_force_option(parser)
        add_vosk_model_option(parser)
