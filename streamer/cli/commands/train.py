"""The `train` and `evaluate-minutes` commands."""

import gc
import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from streamer.asr.registry import TWO_PASSES
from streamer.cli.commands.evaluate import print_table, resolve_asr_systems
from streamer.core.errors import StreamerError
from streamer.core.labels import MRDA
from streamer.corpora.ami import LeakOptions, read_sentences, read_summarized_split
from streamer.corpora.custom import open_corpus
from streamer.corpora.simulated_asr import FIRST_PASS_PROFILE, SECOND_PASS_PROFILE
from streamer.decoder.scorers.model import FIRST_PASS_TUNING
from streamer.evaluation.asr_cache import DecoderConfig
from streamer.evaluation.minutes import (
    ENTRY_CATEGORIES,
    assess_acts,
    compute_annotator_metrics,
    evaluate_sections,
)
from streamer.evaluation.minutes_dataset import decode_meeting
from streamer.evaluation.tables import Table
from streamer.model_store.cache import get_cache_directory
from streamer.model_store.loading import (
    ANNOTATOR_NETWORK_PATH,
    get_bundled_model_path,
    load_annotator_network,
    load_bundled_annotator_network,
    load_model,
)
from streamer.training.build import (
    ModelBuilder,
    encode_arrays,
    encode_json,
    find_ami_directory,
    get_model_paths,
    load_training_set,
    read_tuning_excerpts,
)
from streamer.training.error_profiles import profile_first_pass, profile_second_pass
from streamer.training.prosody import fit_pitch_energy
from streamer.utils.files import check_outputs, write_output
from streamer.utils.resources import compute_stat_fingerprint

_METRIC_TITLES = {
    "importance": "Importance AP",
    "length_alone": "Length AP",
    "top_tenth": "Top tenth",
    "actions": "Actions AP",
    "decisions": "Decisions AP",
    "replies": "Replies right",
    "last_substantive": "Last substantive",
    "replies_given": "Given",
    "replies_confirmed": "Confirmed",
}


def run_train(arguments: Namespace) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("streamer").setLevel(logging.INFO)
    trainers = {"minutes": _train_annotator, "errors": _fit_error_profiles}
    trainers.get(arguments.what, _train_scorer)(arguments)


def _train_scorer(arguments: Namespace) -> None:
    scorer, output_directory = arguments.what, arguments.output
    ami_options = LeakOptions(**dict.fromkeys(arguments.ami_leak, True))
    corpora = [open_corpus(directory, ami_options) for directory in arguments.corpora]
    if len(names := {corpus.tags.name for corpus in corpora}) < len(corpora):
        raise StreamerError("Two of these corpora have the same name; rename a directory.")
    paths = {path for name in names for path in get_model_paths(output_directory, scorer, name)}
    check_outputs(sorted(paths), arguments.force)
    datasets = [load_training_set(corpus, arguments.audio) for corpus in corpora]
    audio_meetings = [meeting for each in datasets for meeting in each.train if meeting.acoustics]
    if arguments.audio and not audio_meetings:
        raise StreamerError(
            f"{arguments.audio} has no training meeting's audio; check the file names."
        )
    if arguments.excerpts:
        directory = find_ami_directory(arguments.corpora)
        audio_meetings += [
            excerpt.add_acoustics(excerpt.crop_meeting(read_sentences(directory, excerpt.meeting)))
            for excerpt in read_tuning_excerpts(arguments.excerpts)
        ]
    gc.freeze()  # The corpora live until exit, and every collection would traverse them.
    pitch_energy = None if scorer == "ngram" else fit_pitch_energy(audio_meetings)
    builder = ModelBuilder(
        scorer, datasets, output_directory, pitch_energy, arguments.tuning_words, arguments.force
    )
    if scorer == "ngram":
        builder.build_ngram_models()
    elif scorer == "dbn":
        builder.build_dbn_models(arguments.text)
    else:
        with _require_train_extra():
            from streamer.training.neural_trainer import NeuralRecipe, train_ensemble
        recipe = NeuralRecipe(**_get_recipe_options(arguments), clean_only=arguments.clean)
        checkpoint_directory = arguments.checkpoints or get_cache_directory() / "checkpoints"
        builder.build_neural_models(train_ensemble(datasets, recipe, checkpoint_directory))


def _train_annotator(arguments: Namespace) -> None:
    if len(arguments.corpora) > 1:
        raise StreamerError("`train minutes` uses AMI's summaries; give only AMI's directory.")
    check_outputs([path := arguments.output / ANNOTATOR_NETWORK_PATH], arguments.force)
    meetings = read_summarized_split(arguments.corpora[0], "train")
    with _require_train_extra():
        from streamer.training.annotator import AnnotatorRecipe, train_annotator
    arrays = train_annotator(meetings, AnnotatorRecipe(**_get_recipe_options(arguments)))
    write_output(path, encode_arrays(arrays), arguments.force)


@contextmanager
def _require_train_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise StreamerError(f"{error}; install Streamer with the `train` extra.") from error


def _get_recipe_options(arguments: Namespace) -> dict[str, Any]:
    return {name: value for name in ("epochs", "members") if (value := getattr(arguments, name))}


def _fit_error_profiles(arguments: Namespace) -> None:
    if not arguments.excerpts:
        raise StreamerError("The error profile is measured on real audio; give --excerpts.")
    paths = [arguments.output / name for name in (FIRST_PASS_PROFILE, SECOND_PASS_PROFILE)]
    check_outputs(paths, arguments.force)
    excerpts = read_tuning_excerpts(arguments.excerpts)
    directory = find_ami_directory(arguments.corpora)
    (system,) = resolve_asr_systems([TWO_PASSES], arguments.vosk_model, [arguments.whisper_model])
    model_path = get_bundled_model_path(MRDA.name, "neural")
    model = load_model(model_path).select_tuning(FIRST_PASS_TUNING)
    decoder = DecoderConfig(
        model, model.get_commit_rule("balanced"), repr(compute_stat_fingerprint(model_path))
    )
    from streamer.evaluation.benchmark_worker import load_stock_vosk, recognize_with_stock_vosk

    vosk_model = load_stock_vosk(Path(str(system.config.first_pass.path)))
    profiles = (
        profile_first_pass(excerpts, directory, partial(recognize_with_stock_vosk, vosk_model)),
        profile_second_pass(excerpts, directory, system, decoder),
    )
    for path, profile in zip(paths, profiles, strict=True):
        write_output(path, encode_json(profile), arguments.force)


def run_evaluate_minutes(arguments: Namespace) -> None:
    network = (
        load_annotator_network(arguments.model)
        if arguments.model
        else load_bundled_annotator_network()
    )
    references = read_summarized_split(arguments.corpus, arguments.split, tuple(arguments.meetings))
    metric_rows, section_rows = [], []
    for tags, condition in product(arguments.tags, arguments.words):
        model = load_model(get_bundled_model_path(tags, "neural"))
        meetings = [decode_meeting(reference, condition, model) for reference in references]
        metrics = compute_annotator_metrics(
            meetings, [assess_acts(meeting, network) for meeting in meetings]
        )
        metric_rows.append(
            [tags, condition, *(f"{getattr(metrics, name):.3f}" for name in _METRIC_TITLES)]
        )
        precisions = evaluate_sections(meetings, network)
        cells = (
            f"{fmean(precisions[c]):.2f} ({len(precisions[c])})" if precisions[c] else ""
            for c in ENTRY_CATEGORIES
        )
        section_rows.append([tags, condition, *cells])
    title = f"{len(references)} {arguments.split} meetings; all word errors are simulated"
    print_table(
        Table(f"Acts, in {title}", ["Tags", "Words", *_METRIC_TITLES.values()], metric_rows)
    )
    header = ["Tags", "Words", *map(str.capitalize, ENTRY_CATEGORIES)]
    print_table(Table("Precision of the minutes (entries)", header, section_rows))
