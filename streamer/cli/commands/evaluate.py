"""The `evaluate` and `bench` commands."""

import json
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from itertools import count, product
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from streamer.asr.registry import NO_RECOGNIZER, TWO_PASSES, WHISPER
from streamer.cli.commands.run import DEMO_DIRECTORY
from streamer.cli.console import show_download_progress, show_progress
from streamer.cli.main import print_message
from streamer.core.errors import StreamerError
from streamer.core.labels import AMI, MRDA, TagSet
from streamer.core.text import escape_control_characters
from streamer.corpora.ami import LeakOptions
from streamer.corpora.custom import open_corpus
from streamer.evaluation.asr_cache import AsrSystem, DiarizationCondition
from streamer.evaluation.benchmark import BenchmarkConfig, run_benchmark
from streamer.evaluation.conditions import parse_conditions
from streamer.evaluation.experiment import DecoderSystem, run_experiment
from streamer.evaluation.results import get_published_rows
from streamer.evaluation.tables import (
    Table,
    build_class_table,
    build_confusion_table,
    build_summary_tables,
)
from streamer.evaluation.trials import Prediction
from streamer.model_store import speaker_models
from streamer.model_store.loading import get_bundled_model_path
from streamer.model_store.vosk_models import locate_model
from streamer.pipeline.config import (
    AUTO,
    OFF,
    Options,
    resolve_asr_config,
    resolve_options,
)
from streamer.sinks.jsonl import escape_controls
from streamer.utils.files import check_outputs, write_output
from streamer.utils.formatting import format_csv
from streamer.utils.resources import get_default_job_count

_PIPE_WIDTH = 200


def print_table(table: Table) -> None:
    title = Text(escape_control_characters(table.title), "bold")
    rich_table = RichTable(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for index, heading in enumerate(table.header):
        is_text = index < table.text_column_count
        rich_table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        style = "dim" if row[0].startswith("Paper") else None
        rich_table.add_row(*(Text(escape_control_characters(cell)) for cell in row), style=style)
    Console(width=None if Console().is_terminal else _PIPE_WIDTH).print(rich_table)


def resolve_asr_systems(
    presets: Sequence[str | None],
    vosk_model: str | None,
    whisper_models: Sequence[str | None],
    first_passes: Sequence[str | None] = (None,),
    second_passes: Sequence[str | None] = (None,),
) -> list[AsrSystem]:
    """Resolve each distinct combination of the options, where None is an option's default.

    Unlike a meeting, a measurement fails if the model of one of its recognizers is unavailable.
    """
    systems = {}
    for preset, first, second, model in product(
        presets, first_passes, second_passes, whisper_models
    ):
        options = Options(
            recogniser=preset or (None if first else TWO_PASSES),
            first_pass=first,
            second_pass=second,
            vosk_model=vosk_model,
            whisper_model=model,
        )
        warnings: list[str] = []
        with show_download_progress() as on_download:
            config = resolve_asr_config(resolve_options(options), on_download, warnings.append)
        if config.unavailable:
            raise StreamerError(
                f"The {config.unavailable[0]} model is unavailable; run `streamer model fetch`, or "
                f"give --second-pass {NO_RECOGNIZER}."
            )
        for warning in warnings:
            print_message(warning)
        # Only a built-in engine has a `model`. A plug-in keeps the spelling of its name.
        name = " and ".join(s.name.capitalize() if s.model else s.name for s in config.specs)
        if model and any(spec.choice == WHISPER for spec in config.specs):
            name += f" {Path(model).name}"
        systems[tuple(config.specs)] = AsrSystem(name, config)
    return list(systems.values())


def _resolve_diarizations(arguments: Namespace) -> list[DiarizationCondition | None]:
    conditions: list[DiarizationCondition | None] = []
    for value in arguments.voices:
        options = resolve_options(Options(voices=value, speaker_model=arguments.speaker_model))
        if options.voices == OFF:
            conditions.append(None)
            continue
        with show_download_progress() as on_download:
            model_path = speaker_models.locate_model(options.speaker_model, on_download)
        speaker_count = None if options.voices == AUTO else int(str(options.voices))
        conditions += [
            DiarizationCondition(model_path, speaker_count, offline == "on", enrollment_s)
            for offline, enrollment_s in product(arguments.hindsight, arguments.enrol_seconds)
        ]
    return conditions


def _list_decoder_systems(arguments: Namespace, tags: TagSet) -> Iterator[DecoderSystem]:
    bundled = next((known for known in (MRDA, AMI) if {*tags.labels} <= {*known.labels}), tags)
    scorers = arguments.scorer or ([] if arguments.model else ["neural"])
    paths = {scorer: get_bundled_model_path(bundled.name, scorer) for scorer in scorers}
    paths |= {str(path): path for path in arguments.model}
    for (name, path), tuning, pitch in product(paths.items(), arguments.tuning, arguments.pitch):
        suffix = f" ({tuning})" * bool(tuning) + ", no pitch" * (pitch == "off")
        yield DecoderSystem(name + suffix, path, tuning, pitch == "on")


def run_evaluate(arguments: Namespace) -> None:
    if arguments.html and not find_spec("matplotlib"):
        raise StreamerError("--html needs Matplotlib; install Streamer with the `report` extra.")
    check_outputs([arguments.json, arguments.html, arguments.predictions], arguments.force)
    corpus = open_corpus(arguments.corpus, LeakOptions(**dict.fromkeys(arguments.ami_leak, True)))
    tags, split = corpus.tags.name, arguments.split
    available = [*corpus.splits[split], *(corpus.unlabeled_names if split == "dev" else ())]
    names = [name for name in available if name.startswith(tuple(arguments.meetings or [""]))]
    if unmatched := [p for p in arguments.meetings if not any(n.startswith(p) for n in names)]:
        raise StreamerError(
            f"{arguments.corpus} has no {split} meeting that starts with "
            f"{' or '.join(unmatched)}; check --split and --meetings."
        )
    if not names:
        raise StreamerError(f"{arguments.corpus} has no {split} meetings; check --split.")
    systems, trials = list(_list_decoder_systems(arguments, corpus.tags)), []
    get_asr_systems = cache(
        lambda: resolve_asr_systems(
            arguments.recogniser,
            arguments.vosk_model,
            arguments.whisper_model,
            arguments.first_pass,
            arguments.second_pass,
        )
    )
    for text in arguments.words:
        for condition in parse_conditions(
            text, get_asr_systems, partial(_resolve_diarizations, arguments)
        ):
            if not (factories := condition.list_trials(corpus, names)):
                raise StreamerError(f"--words {text} has none of these meetings; check --split.")
            if condition.has_two_passes and set(arguments.commit) == {"offline"}:
                raise StreamerError("Two passes cannot run offline; add another --commit rule.")
            trials.append((condition, factories))

    rows = []
    predictions: list[tuple[object, ...]] = [("system", "commit", "words", *Prediction._fields)]
    with show_progress("Evaluating") as update_progress:
        done_count, trial_count = count(), sum(len(factories) for _, factories in trials)
        update_progress(next(done_count), trial_count)
        for row, runs in run_experiment(
            corpus.tags,
            trials,
            systems,
            arguments.commit,
            arguments.jobs or get_default_job_count(),
            lambda: update_progress(next(done_count), trial_count),
        ):
            for run in runs if arguments.predictions else ():
                predictions += [(row.system, row.commit, row.words, *p) for p in run.predictions]
            row.words += f", leaking {' and '.join(arguments.ami_leak)}" * bool(arguments.ami_leak)
            rows.append(row)
    try:  # A closed pipe must not lose the files, and a full disk must not lose the tables.
        if arguments.json:
            published = [
                {"system": system, "words": words, "errors": errors}
                for (system, words), errors in get_published_rows(tags).items()
            ]
            document = {"tags": tags, "split": split, "rows": rows, "published": published}
            content = msgspec.json.format(msgspec.json.encode(document)) + b"\n"
            write_output(arguments.json, escape_controls(content), arguments.force)
        if arguments.predictions:
            write_output(arguments.predictions, format_csv(predictions).encode(), arguments.force)
        if arguments.html:
            from streamer.evaluation.html_report import render_report

            report = render_report(f"Streamer on {tags}, {split} set", tags, rows)
            write_output(arguments.html, report.encode(), arguments.force)
    finally:
        details = build_class_table(rows[0]), build_confusion_table(rows[0])
        for table in (*build_summary_tables(tags, rows), *details):
            print_table(table)


def _resolve_benchmark_config(arguments: Namespace) -> BenchmarkConfig:
    options = resolve_options(Options(vosk_model=arguments.vosk_model))
    with show_download_progress() as on_download:
        vosk_model = str(locate_model(options.vosk_model, on_download))
        if not (arguments.first_pass or arguments.second_pass):
            has_second_pass = resolve_asr_config(options, on_download, print_message).second_pass
            asr_options = ["--recogniser", TWO_PASSES] if has_second_pass else []
            return BenchmarkConfig(vosk_model, asr_options, None)
    ((name, config),) = resolve_asr_systems(
        [None], vosk_model, [None], [arguments.first_pass], [arguments.second_pass]
    )
    second_pass = config.second_pass.choice if config.second_pass else NO_RECOGNIZER
    asr_options = [f"--first-pass={config.first_pass.choice}", f"--second-pass={second_pass}"]
    return BenchmarkConfig(vosk_model, asr_options, name)


def run_bench(arguments: Namespace) -> None:
    check_outputs([arguments.json], arguments.force)
    config, inputs = _resolve_benchmark_config(arguments), arguments.inputs or [DEMO_DIRECTORY]
    live_s, replay_s = 60 * arguments.minutes, 60 * (arguments.replay_minutes or arguments.minutes)
    print_message(
        f"Running all systems concurrently for {arguments.minutes:g} minutes, then one at a time."
    )
    with tempfile.TemporaryDirectory() as directory:
        measurements = list(run_benchmark(inputs, live_s, replay_s, config, Path(directory)))
    rows = [
        [name, f"{value:.3g}", *([f"{base:.3g}", f"{value / base:.2f}"] if base else ["", ""])]
        for name, value, base in measurements
    ]
    try:  # A closed pipe must not lose the file, and a full disk must not lose the table.
        if arguments.json:
            content = json.dumps([m._asdict() for m in measurements], indent=2) + "\n"
            write_output(arguments.json, content.encode(), arguments.force)
    finally:
        print_table(Table("Speed", ["Measure", "Value", "Compared with", "Ratio"], rows, 1))
