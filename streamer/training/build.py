"""Builds a scorer's model files: fits on the training split, and tunes on the development split."""

import io
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamer.core.errors import StreamerError
from streamer.core.labels import TagSet
from streamer.core.text import encode_file_name, normalize_word
from streamer.corpora import ami
from streamer.corpora.base import Corpus, LabeledMeeting
from streamer.corpora.excerpts import Excerpt, read_manifest
from streamer.decoder.scorers.backoff import Arrays
from streamer.decoder.scorers.model import (
    FIRST_PASS_TUNING,
    REFERENCE_TUNING,
    SECOND_PASS_TUNING,
    Model,
    PitchEnergyTerm,
    Settings,
    Tuning,
    build_model,
)
from streamer.evaluation.trials import create_reference_trial, create_simulated_trial
from streamer.training import recipes
from streamer.training.dbn import fit_dbn, get_paper_weights
from streamer.training.ngram import Sentence, fit_ngram, iterate_sentences
from streamer.training.second_pass_tuning import tune_second_pass
from streamer.training.tuning import create_default_tuning, search_tunings
from streamer.utils.files import read_numbered_lines, write_output

logger = logging.getLogger(__name__)

_SIMULATED_ERROR_RATE = 0.4


class TrainingSet(NamedTuple):
    """The splits of a corpus that training may use."""

    tags: TagSet
    train: Sequence[LabeledMeeting]
    dev: Sequence[LabeledMeeting]

    def format_summary(self) -> str:
        audio_word_count = sum(len(meeting.acoustics) for meeting in self.train)
        return (
            f"{self.tags.name}: {len(self.train)} meetings, {_count_words(self.train)} words, "
            f"{audio_word_count} with audio"
        )


def load_training_set(corpus: Corpus, audio_directory: Path | None) -> TrainingSet:
    """Read the corpus, with pitch and energy for each meeting in `audio_directory`."""

    def add_acoustics(meeting: LabeledMeeting) -> LabeledMeeting:
        files = corpus.find_audio_files(meeting.name, audio_directory) if audio_directory else {}
        return Excerpt(meeting.name, 0, math.inf, files).add_acoustics(meeting)

    train, dev = (
        [add_acoustics(m) for m in corpus.read_meetings(split)] for split in ("train", "dev")
    )
    return TrainingSet(corpus.tags, train, dev)


def find_ami_directory(corpora: Sequence[Path]) -> Path:
    if directory := next((path for path in corpora if (path / "words").is_dir()), None):
        return directory
    raise StreamerError("--excerpts needs AMI's transcripts; add its directory to the corpora.")


def read_tuning_excerpts(manifest: Path) -> list[Excerpt]:
    """Return the AMI excerpts that are not in the test split."""
    test_prefixes = tuple(ami.TEST_PREFIXES.split())
    excerpts = [e for e in read_manifest(manifest) if not e.meeting.startswith(test_prefixes)]
    # If an interval has both headset tracks and a room track, the headsets are used.
    return list({e[:3]: e for e in sorted(excerpts, key=lambda e: len(e.files))}.values())


def get_model_paths(output_directory: Path, scorer: str, tags: str) -> tuple[Path, Path]:
    """Return the paths of a model's settings and arrays. All tag sets share one neural network."""
    directory, name = output_directory / scorer, encode_file_name(tags)
    arrays_name = "network" if scorer == "neural" else name
    return directory / f"{name}.json", directory / f"{arrays_name}.npz"


def encode_arrays(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """Return the content of an `.npz` file."""
    np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **arrays)
    return buffer.getvalue()


def encode_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


@dataclass(frozen=True)
class ModelBuilder:
    """Builds one model for each of `datasets`."""

    scorer: Literal["ngram", "dbn", "neural"]
    datasets: Sequence[TrainingSet]
    output_directory: Path
    pitch_energy: PitchEnergyTerm | None
    tuning_word_count: int | None = None
    """Overrides the recipe's `word_count`."""
    force: bool = False

    def build_ngram_models(self) -> None:
        for dataset in self.datasets:
            arrays = fit_ngram(dataset.train, dataset.tags)
            model = self._create_model(dataset, arrays, [dataset], recipes.NGRAM)
            self._write_models(arrays, [(model, self._tune_model(model, dataset, recipes.NGRAM))])

    def build_dbn_models(self, text_paths: Sequence[Path]) -> None:
        text = [
            Sentence(tokens)
            for path in text_paths
            for _, line in read_numbered_lines(path)
            if (tokens := [*filter(None, map(normalize_word, line.split()))])
        ]
        for dataset in self.datasets:
            others = (each for each in self.datasets if each is not dataset)
            other = [s for each in others for s in iterate_sentences(each.train, each.tags)]
            unlabeled = {name: s for name, s in (("other", other), ("text", text)) if s}
            paper_weights = get_paper_weights(["own", *unlabeled])
            recipe = recipes.create_dbn_recipe(paper_weights)
            arrays = fit_dbn(dataset.train, dataset.tags, unlabeled)
            model = self._create_model(dataset, arrays, self.datasets, recipe)
            tunings = self._tune_model(model, dataset, recipe)
            # The paper's configurations are saved untuned, with no act penalty, for comparison.
            paper_weights["iflm2_extended"] = {**paper_weights["iflm2"], "extended": 1.0}
            tunings |= {
                name: msgspec.structs.replace(tunings[REFERENCE_TUNING], weights=w, act_penalty=0.0)
                for name, w in paper_weights.items()
            }
            self._write_models(arrays, [(model, tunings)])

    def build_neural_models(self, arrays: Arrays) -> None:
        """Tune the trained network in `arrays` for each tag set."""
        tuned_models, search = [], recipes.SECOND_PASS
        for dataset in self.datasets:
            model = self._create_model(dataset, arrays, self.datasets, recipes.NEURAL)
            tunings = self._tune_model(model, dataset, recipes.NEURAL)
            tunings[SECOND_PASS_TUNING] = tune_second_pass(
                replace(model, tuning=tunings[FIRST_PASS_TUNING]),
                self._sample_meetings(dataset.dev, search.word_count),
                search,
            )
            tuned_models.append((model, tunings))
        self._write_models(arrays, tuned_models)

    def _create_model(
        self,
        dataset: TrainingSet,
        arrays: Arrays,
        trained_on: Sequence[TrainingSet],
        recipe: recipes.TuningRecipe,
    ) -> Model:
        logger.info("Tuning %s for %s", self.scorer, dataset.tags.name)
        settings = Settings(
            scorer=self.scorer,
            tags=dataset.tags,
            arrays=get_model_paths(self.output_directory, self.scorer, dataset.tags.name)[1].name,
            trained_on="; ".join(each.format_summary() for each in trained_on),
            beam=recipe.pruning.beam,
            max_states=int(recipe.pruning.max_states),
            pitch_energy=self.pitch_energy,
            tunings={REFERENCE_TUNING: create_default_tuning({}, len(dataset.tags.labels))},
        )
        return build_model(settings, arrays)

    def _tune_model(
        self, model: Model, dataset: TrainingSet, recipe: recipes.TuningRecipe
    ) -> dict[str, Tuning]:
        meetings = self._sample_meetings(dataset.dev, recipe.word_count)
        simulated = [create_simulated_trial(meeting, _SIMULATED_ERROR_RATE) for meeting in meetings]
        return {
            **search_tunings(
                model, [create_reference_trial(m) for m in meetings], recipe.on_reference
            ),
            **search_tunings(model, simulated, recipe.on_simulated_errors),
        }

    def _sample_meetings(
        self, meetings: Sequence[LabeledMeeting], default_word_count: int
    ) -> list[LabeledMeeting]:
        """Return the same central fraction of each meeting, totaling about the tuning words."""
        fraction = min((self.tuning_word_count or default_word_count) / _count_words(meetings), 1.0)
        margins = [int(len(meeting.acts) * (1 - fraction) / 2) for meeting in meetings]
        return [
            replace(meeting, acts=meeting.acts[margin : len(meeting.acts) - margin])
            for meeting, margin in zip(meetings, margins, strict=True)
        ]

    def _write_models(
        self, arrays: Arrays, tuned_models: Sequence[tuple[Model, dict[str, Tuning]]]
    ) -> None:
        """Models that share `arrays` are written together, so an interruption mixes no versions."""
        encoded_arrays, files = encode_arrays(arrays), {}
        for model, tunings in tuned_models:
            path, arrays_path = get_model_paths(self.output_directory, self.scorer, model.tags.name)
            files[arrays_path] = encoded_arrays
            files[path] = encode_json(msgspec.structs.replace(model.settings, tunings=tunings))
        for path, content in files.items():
            write_output(path, content, self.force)
            logger.info("Wrote %s", path)


def _count_words(meetings: Sequence[LabeledMeeting]) -> int:
    return sum(len(act.words) for meeting in meetings for act in meeting.acts)
