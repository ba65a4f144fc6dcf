"""Trains the neural scorer's ensemble: vocabulary, data augmentation, loss and training loop."""

import hashlib
import logging
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from streamer.core.errors import StreamerError
from streamer.core.text import normalize_word
from streamer.corpora.base import LabeledMeeting
from streamer.corpora.simulated_asr import (
    FIRST_PASS_PROFILE,
    SECOND_PASS_PROFILE,
    load_bundled_profile,
    simulate_errors,
    simulate_punctuation,
    simulate_single_microphone,
)
from streamer.decoder.scorers.neural_inputs import (
    FRAGMENT_FEATURE_INDEX,
    REVISED_WORD_COUNT,
    REVISED_WORD_COUNT_IN_SILENCE,
    InputEncoder,
)
from streamer.model_store.cache import fetch_hub_file
from streamer.training.build import TrainingSet
from streamer.training.neural_dataset import WordExamples, concatenate_examples, extract_examples
from streamer.training.neural_network import (
    HEAD_SIZE,
    HIDDEN_SIZE,
    LAYER_COUNT,
    NetworkShape,
    ScorerNetwork,
    export_graphs,
)

logger = logging.getLogger(__name__)

_PRETRAINED_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_PIECE_VECTOR_SIZE = 96
_MIN_WORD_COUNT, _MIN_DETAILED_LABEL_COUNT = 8, 100
_BATCH_SIZE, _WINDOW_WORDS, _SHUFFLE_SEGMENT_WORDS = 32, 48, 400
_LEARNING_RATE, _WEIGHT_DECAY = 4e-3, 0.08
_WORD_DROPOUT = 0.04
_LOOKAHEAD_WEIGHTS = torch.tensor([0.3, 0.7, 0.7, 0.7])
_SILENCE_WEIGHT, _AUXILIARY_WEIGHT = 0.5, 0.15
_ERROR_RATE_RANGES = {FIRST_PASS_PROFILE: (0.25, 0.5), SECOND_PASS_PROFILE: (0.12, 0.4)}
_TRANSCRIPT_PROBABILITY = 0.2
"""Of a punctuated or room condition keeping the reference words, as a transcript would."""


class _Condition(NamedTuple):
    """A data augmentation. Its `repr` seeds the simulation, so renaming changes the results."""

    profile: str | None = None
    is_room: bool = False
    draw: int = 0


_CLEAN = _Condition()
# Each meeting cycles through these, one per epoch.
_CONDITIONS = (
    *(_CLEAN, _Condition(FIRST_PASS_PROFILE), _Condition(SECOND_PASS_PROFILE)),
    *(_CLEAN, _Condition(FIRST_PASS_PROFILE, is_room=True)),
    *(_CLEAN, _Condition(SECOND_PASS_PROFILE, draw=1), _Condition(FIRST_PASS_PROFILE, draw=1)),
    *(_CLEAN, _Condition(SECOND_PASS_PROFILE, is_room=True)),
)


class NeuralRecipe(NamedTuple):
    epochs: int = 20
    members: int = 2
    clean_only: bool = False


class _WindowedLoss:
    """Truncated backpropagation over parallel word sequences, with state carried across windows."""

    def __init__(self, network: ScorerNetwork, examples: WordExamples) -> None:
        self._network, self._examples = network, examples
        self._batch_size = max(1, min(_BATCH_SIZE, len(examples.label) // (8 * _WINDOW_WORDS)))
        length = len(examples.label) // self._batch_size
        self._rows = np.arange(length)[:, None] + np.arange(self._batch_size) * length
        self._lstm_state = torch.zeros(2 * LAYER_COUNT, self._batch_size, HIDDEN_SIZE)
        self._encoder_cache = torch.zeros(REVISED_WORD_COUNT - 1, self._batch_size, HEAD_SIZE)
        self.window_count = math.ceil(length / _WINDOW_WORDS)

    def compute_loss(self, window_index: int) -> Tensor:
        """Return the loss per word. Windows must be requested in order."""
        network, rows = self._network, self._rows[window_index * _WINDOW_WORDS :][:_WINDOW_WORDS]
        tokens, timing, punctuation, silences, corpus_index, _, is_last, label, detailed_label = (
            torch.from_numpy(column) for column in self._examples.select_rows(rows)
        )
        if network.training:
            tokens[..., 0] *= torch.rand(rows.shape) > _WORD_DROPOUT
            # Not every transcript marks word fragments, and every meeting starts from a zero state.
            timing[..., FRAGMENT_FEATURE_INDEX] *= torch.rand(self._batch_size) > 0.2
            self._lstm_state = self._lstm_state * (torch.rand(self._batch_size, 1) > 0.05)
        encoded, lookahead, lstm_state = network.encode_words(
            tokens, timing, punctuation.long(), corpus_index.long(), self._lstm_state
        )
        projected = torch.cat([self._encoder_cache, network.word_projection(encoded)])
        self._lstm_state = lstm_state.detach()
        self._encoder_cache = projected[1 - REVISED_WORD_COUNT :].detach()

        # Index [time, batch, k] is the word k before the newest.
        offsets = np.arange(REVISED_WORD_COUNT)
        target_rows = np.maximum(rows[..., None] - offsets, 0)
        act_length = torch.from_numpy(self._examples.act_length[target_rows]).long()
        recent = torch.stack(
            [projected[REVISED_WORD_COUNT - 1 - k :][: len(rows)] for k in offsets], 2
        )
        head_input = recent + lookahead + network.act_length(act_length)
        loss = (self._compute_head_loss(head_input, target_rows) * _LOOKAHEAD_WEIGHTS).sum()

        time_index, batch_index, checkpoint = silences.any(-1).nonzero(as_tuple=True)
        silence_term = network.encode_silence(silences[time_index, batch_index, checkpoint].float())
        newest = slice(REVISED_WORD_COUNT_IN_SILENCE)
        silence_loss = self._compute_head_loss(
            head_input[time_index, batch_index, newest] + silence_term[:, newest],
            target_rows[time_index.numpy(), batch_index.numpy(), newest],
        )
        loss += _SILENCE_WEIGHT * silence_loss.sum()
        if network.training:
            loss += self._compute_auxiliary_loss(
                encoded, label.long(), detailed_label.long(), is_last
            )
        return loss / rows.size

    def _compute_head_loss(self, head_input: Tensor, target_rows: np.ndarray) -> Tensor:
        """Return each word's boundary loss, plus its label loss if it ends an act."""
        network, examples = self._network, self._examples
        corpus_index = torch.from_numpy(examples.corpus_index[target_rows]).long()
        is_last = torch.from_numpy(examples.is_last[target_rows])
        hidden = network.apply_head(head_input)
        boundary_logit = network.boundary(hidden).gather(-1, corpus_index[..., None])[..., 0]
        loss = functional.binary_cross_entropy_with_logits(
            boundary_logit, is_last.float(), reduction="none"
        )
        corpus_of_label = torch.repeat_interleave(torch.tensor(network.shape.label_counts))
        is_other_corpus = corpus_of_label != corpus_index[is_last][:, None]
        logits = network.label(hidden[is_last]).masked_fill(is_other_corpus, -1e4)
        label = torch.from_numpy(examples.label[target_rows]).long()[is_last]
        label_loss = functional.cross_entropy(logits, label, reduction="none")
        return loss + torch.zeros_like(loss).masked_scatter(is_last, label_loss)

    def _compute_auxiliary_loss(
        self, encoded: Tensor, label: Tensor, detailed_label: Tensor, is_last: Tensor
    ) -> Tensor:
        logits, label_count = (
            self._network.auxiliary(encoded),
            sum(self._network.shape.label_counts),
        )
        loss = _AUXILIARY_WEIGHT * functional.cross_entropy(
            logits[..., :label_count].flatten(0, 1), label.flatten(), reduction="sum"
        )
        if (has_target := is_last & (detailed_label >= 0)).any():
            loss += functional.cross_entropy(
                logits[has_target][:, label_count:], detailed_label[has_target], reduction="sum"
            )
        return loss


def _shuffle_segments(sequences: Sequence[WordExamples], rng: np.random.Generator) -> WordExamples:
    """Split `sequences` at random act boundaries, and concatenate the segments in random order."""
    segments = []
    for sequence in sequences:
        starts, length = np.flatnonzero(sequence.is_last) + 1, len(sequence.is_last)
        splits = rng.choice(starts, min(len(starts), length // _SHUFFLE_SEGMENT_WORDS))
        edges = np.unique([0, *splits, length])
        segments += [sequence.select_rows(slice(start, end)) for start, end in pairwise(edges)]
    return concatenate_examples([segments[index] for index in rng.permutation(len(segments))])


def _compute_dev_loss(network: ScorerNetwork, sequences: Sequence[WordExamples]) -> float:
    windows = _WindowedLoss(network.eval(), concatenate_examples(sequences))
    with torch.no_grad():
        losses = [windows.compute_loss(index).item() for index in range(windows.window_count)]
    return sum(losses) / len(losses)


def _fit_network(
    network: ScorerNetwork,
    get_epoch_sequences: Callable[[int], Sequence[WordExamples]],
    dev_sets: Sequence[Sequence[WordExamples]],
    epoch_count: int,
    seed: int,
    checkpoint_path: Path,
) -> None:
    """Train `network` in place, resuming from `checkpoint_path` if it exists."""
    optimizer = torch.optim.AdamW(
        network.parameters(), betas=(0.9, 0.98), weight_decay=_WEIGHT_DECAY, fused=True
    )
    # bfloat16 halves the time on a CPU that has instructions for it, and is slow on others.
    use_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    first_epoch = 0
    if checkpoint_path.exists():
        first_epoch, weights, optimizer_state = torch.load(checkpoint_path, weights_only=True)
        # By position, as the layers have other names in a checkpoint from version 0.2.0.
        network.load_state_dict(dict(zip(network.state_dict(), weights.values(), strict=True)))
        optimizer.load_state_dict(optimizer_state)
    for epoch in range(first_epoch, epoch_count):
        start_time_s = time.monotonic()
        torch.manual_seed(1000 * seed + epoch)
        examples = _shuffle_segments(
            get_epoch_sequences(epoch), np.random.default_rng([seed, epoch])
        )
        windows = _WindowedLoss(network.train(), examples)
        for index in range(windows.window_count):
            progress = (epoch + (index + 1) / windows.window_count) / epoch_count
            for group in optimizer.param_groups:
                group["lr"] = _LEARNING_RATE * min(progress / 0.02, 1.0, (1.01 - progress) / 0.7)
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
                loss = windows.compute_loss(index)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
        temporary_path = checkpoint_path.with_suffix(".part")
        torch.save((epoch + 1, network.state_dict(), optimizer.state_dict()), temporary_path)
        temporary_path.replace(checkpoint_path)
        losses = ", ".join(f"{_compute_dev_loss(network, each):.4f}" for each in dev_sets)
        elapsed_s = time.monotonic() - start_time_s
        logger.info(
            "Epoch %d of %d: development loss %s (%.0f s)",
            epoch + 1,
            epoch_count,
            losses,
            elapsed_s,
        )


def load_pretrained_pieces() -> tuple[list[str], Tensor]:
    """Return MiniLM's English word pieces, and their PCA-reduced vectors after a row of zeros."""
    try:
        weights_path, vocabulary_path = (
            fetch_hub_file(_PRETRAINED_MODEL, name) for name in ("model.safetensors", "vocab.txt")
        )
    except (OSError, ValueError) as error:
        raise StreamerError(
            f"Could not fetch {_PRETRAINED_MODEL} from huggingface.co; connect and try again."
        ) from error
    with safe_open(weights_path, "pt") as tensors:
        vectors = tensors.get_tensor("embeddings.word_embeddings.weight")
    piece_ids = {
        piece: index
        for index, piece in enumerate(vocabulary_path.read_text("utf-8").splitlines())
        if piece.isascii() and (piece.removeprefix("##").isalpha() or piece == "'")
    }
    vectors = vectors[list(piece_ids.values())]
    vectors = vectors - vectors.mean(0)
    vectors = vectors @ torch.linalg.eigh(vectors.T @ vectors).eigenvectors[:, -_PIECE_VECTOR_SIZE:]
    # Multiples of 1/64 are exact in half precision, and compress to under a byte each.
    vectors = (vectors / vectors.std() * 24).round().clamp(-127, 127) / 64
    return list(piece_ids), torch.cat([torch.zeros(1, _PIECE_VECTOR_SIZE), vectors])


def _augment_meeting(meeting: LabeledMeeting, condition: _Condition) -> LabeledMeeting:
    if condition.is_room:
        meeting = simulate_single_microphone(meeting)
    if condition.profile is None:
        return meeting
    rng, profile = (
        random.Random(f"{meeting.name}/{condition}"),
        load_bundled_profile(condition.profile),
    )
    seed = rng.getrandbits(32)
    if (profile.punctuation or condition.is_room) and rng.random() < _TRANSCRIPT_PROBABILITY:
        return (
            simulate_punctuation(meeting, profile.punctuation, seed)
            if profile.punctuation
            else meeting
        )
    error_rate = rng.uniform(*_ERROR_RATE_RANGES[condition.profile])
    return simulate_errors(meeting, profile, error_rate, seed)


def train_ensemble(
    datasets: Sequence[TrainingSet], recipe: NeuralRecipe, checkpoint_directory: Path
) -> dict[str, NDArray[Any]]:
    """Return the arrays of the model file."""
    torch.set_flush_denormal(True)  # Decayed weights would otherwise slow down every step.
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    acts = [act for dataset in datasets for meeting in dataset.train for act in meeting.acts]
    word_counts = Counter(normalize_word(word.word) for act in acts for word in act.words)
    words = [word for word, count in word_counts.most_common() if count >= _MIN_WORD_COUNT]
    tag_counts = Counter(act.detail for act in acts if act.detail).most_common()
    detailed_label_ids = {
        tag: index
        for index, (tag, count) in enumerate(tag_counts)
        if count >= _MIN_DETAILED_LABEL_COUNT
    }
    pieces, piece_vectors = load_pretrained_pieces()
    encoder, conditions = (
        InputEncoder(words, pieces),
        (_CLEAN,) if recipe.clean_only else _CONDITIONS,
    )
    label_counts = [len(dataset.tags.labels) for dataset in datasets]

    def extract_sequences(corpus_index: int, meeting: LabeledMeeting) -> list[WordExamples]:
        labels, first_id = datasets[corpus_index].tags.labels, sum(label_counts[:corpus_index])
        label_ids = {label: index for index, label in enumerate(labels, first_id)}
        return list(extract_examples(meeting, encoder, corpus_index, label_ids, detailed_label_ids))

    @cache
    def get_sequences(corpus_index: int, index: int, condition: _Condition) -> list[WordExamples]:
        meeting = _augment_meeting(datasets[corpus_index].train[index], condition)
        return extract_sequences(corpus_index, meeting)

    def get_epoch_sequences(epoch: int) -> list[WordExamples]:
        return [
            sequence
            for corpus_index, dataset in enumerate(datasets)
            for i in range(len(dataset.train))
            for sequence in get_sequences(
                corpus_index, i, conditions[(epoch + i) % len(conditions)]
            )
        ]

    dev_sets = [
        [sequence for meeting in dataset.dev for sequence in extract_sequences(index, meeting)]
        for index, dataset in enumerate(datasets)
    ]
    # Only a run with the same data and recipe resumes from a checkpoint.
    data_key = repr([(dataset.tags, [m.acts for m in dataset.train]) for dataset in datasets])
    digest = hashlib.sha256(f"{data_key}{recipe.epochs}{conditions}".encode()).hexdigest()[:12]
    shape, members = NetworkShape(len(words), label_counts, len(detailed_label_ids)), []
    for seed in range(recipe.members):
        logger.info("Training network %d of %d", seed + 1, recipe.members)
        torch.manual_seed(seed)
        network, path = (
            ScorerNetwork(shape, piece_vectors),
            checkpoint_directory / f"{digest}-{seed}.pt",
        )
        _fit_network(network, get_epoch_sequences, dev_sets, recipe.epochs, seed, path)
        members.append(network.eval())
    return {
        "tag_sets": np.array([dataset.tags.name for dataset in datasets]),
        "words": np.array(words),
        "pieces": np.array(pieces),
        **export_graphs(members),
    }
