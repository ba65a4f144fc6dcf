"""Trains the annotator's network. `decoder/annotator.py` runs the same layers in NumPy."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from streamer.corpora.ami import SummarizedMeeting
from streamer.decoder.annotator import OUTPUT_NAMES, UNKNOWN_TOKEN_ID
from streamer.evaluation.minutes_dataset import (
    Examples,
    WordCondition,
    build_examples,
    build_vocabulary,
    decode_meeting,
    simulate_decoding,
    simulate_recognition,
)
from streamer.model_store.loading import get_bundled_model_path, load_model
from streamer.training.neural_trainer import load_pretrained_pieces

logger = logging.getLogger(__name__)

_DECODED_CONDITIONS: tuple[WordCondition, ...] = (
    "reference",
    "second-pass",
    "first-pass",
    "reference",
    "second-pass",
)
_SIMULATION_SEEDS: dict[WordCondition, int] = {
    "second-pass": 1,
    "first-pass": 2,
    "one-lane": 4,
    "reference": 0,
}
_TAG_SETS = ("mrda", "ami", "mrda", "ami", "own")
_EMBEDDING_SCALE = 0.3
"""Lowers the embeddings' effective learning rate, as they would overfit before the other layers."""
_COMMON_WORD_COUNT = 2500
_WINDOW_ACTS, _BATCH_SIZE = 64, 16


@dataclass(frozen=True)
class AnnotatorRecipe:
    epochs: int = 8
    members: int = 3
    embedding_size: int = 8
    hidden_size: int = 32
    learning_rate: float = 0.01
    weight_decay: float = 0.1
    dropout: float = 0.2
    word_dropout: float = 0.15
    loss_weights: tuple[float, ...] = (2, 6, 1, 0.5, 0.5, 0.5)
    """One per output. Action items are rare, and would otherwise be underfitted."""


class _EnsembleMember(nn.Module):
    """`arrays_of` maps the layers' names to the keys of the model file."""

    def __init__(self, pretrained: Tensor, example: Examples, recipe: AnnotatorRecipe) -> None:
        super().__init__()
        input_size, size = (
            recipe.embedding_size + example.dense_features.shape[1],
            recipe.hidden_size,
        )
        self.recipe, self.pretrained = recipe, pretrained
        self.projection = nn.Linear(pretrained.shape[1], recipe.embedding_size, bias=False)
        self.term_offsets = nn.Parameter(torch.zeros(len(pretrained), recipe.embedding_size))
        self.act = nn.Linear(input_size, size)
        self.gru = nn.GRU(size, size, batch_first=True)
        self.key, self.query = nn.Linear(2 * size, size), nn.Linear(2 * size, size)
        self.relation = nn.Linear(example.relations.shape[2], size)
        self.match = nn.Linear(size, 1)
        self.outputs = nn.Linear(input_size + 3 * size, len(OUTPUT_NAMES))
        nn.init.constant_(self.outputs.bias, -2.0)

    def compute_embeddings(self) -> Tensor:
        """Return one per term. A word that AMI lacks gets its projected pretrained vector."""
        projected: Tensor = self.projection(self.pretrained * _EMBEDDING_SCALE)
        return projected + self.term_offsets * _EMBEDDING_SCALE

    def _apply_dropout(self, values: Tensor) -> Tensor:
        return functional.dropout(values, self.recipe.dropout, self.training)

    def forward(self, batch: Sequence[Examples]) -> tuple[Tensor, Tensor]:
        """Return the output logits, and the log probability of each candidate reply target."""
        term_ids = _concatenate(each.token_ids for each in batch)
        dense_features = _concatenate(each.dense_features for each in batch).float()
        distances = _concatenate(each.candidate_distances for each in batch).long()
        relations = _concatenate(each.relations for each in batch).float()
        lengths = _concatenate(np.diff(each.offsets) for each in batch)
        if self.training:
            is_dropped = torch.rand(len(term_ids)) < self.recipe.word_dropout
            term_ids = term_ids.masked_fill(is_dropped, UNKNOWN_TOKEN_ID)
        starts = (lengths.cumsum(0) - lengths).int()
        text = functional.embedding_bag(term_ids, self.compute_embeddings(), starts, mode="sum")
        inputs = torch.cat([self._apply_dropout(text / lengths[:, None].sqrt()), dense_features], 1)
        act = self.act(inputs).relu()
        state = self.gru(act.unflatten(0, (len(batch), -1)))[0].flatten(0, 1)
        context = self._apply_dropout(torch.cat([act, state], 1))
        is_valid = _is_in_window(distances, len(batch))
        candidate_indices = torch.arange(len(act))[:, None] - distances * is_valid
        keys = functional.embedding(candidate_indices, self.key(context))
        pairs = (keys + self.query(context)[:, None] + self.relation(relations)).relu()
        log_attention = self.match(pairs)[..., 0].masked_fill(~is_valid, -1e4).log_softmax(1)
        attended = ((log_attention.exp() * is_valid)[:, None] @ pairs)[:, 0]
        return self.outputs(torch.cat([inputs, context, attended], 1)), log_attention

    def compute_loss(self, batch: Sequence[Examples]) -> Tensor:
        logits, log_attention = self(batch)
        targets = _concatenate(each.targets for each in batch).float()
        output_loss = functional.binary_cross_entropy_with_logits(
            logits, targets, torch.tensor(self.recipe.loss_weights), reduction="sum"
        )
        # If a reference act was split, each of its parts is a correct reply target.
        is_valid = _is_in_window(
            _concatenate(each.candidate_distances for each in batch), len(batch)
        )
        is_target = _concatenate(each.is_source for each in batch) & is_valid
        log_likelihoods = log_attention.masked_fill(~is_target, -1e4).logsumexp(1)[is_target.any(1)]
        return (output_loss - log_likelihoods.sum()) / len(logits)


def _concatenate(arrays: Iterable[NDArray[Any]]) -> Tensor:
    return torch.from_numpy(np.concatenate(list(arrays)))


def _is_in_window(distances: Tensor, window_count: int) -> Tensor:
    """Whether each candidate, `distances` acts back, exists and lies in its act's window."""
    position = torch.arange(len(distances) // window_count).repeat(window_count)[:, None]
    return (distances > 0) & (distances <= position)


def _slice_window(meeting: Examples, start: int) -> Examples:
    offsets = meeting.offsets[start : start + _WINDOW_ACTS + 1]
    act_arrays = (array[start : start + _WINDOW_ACTS] for array in meeting[2:])
    return Examples._make([meeting.token_ids[offsets[0] : offsets[-1]], offsets, *act_arrays])


def _create_batches(meetings: Sequence[Examples], rng: np.random.Generator) -> list[list[Examples]]:
    # The first and last windows are always included, as that is where tasks are assigned.
    windows = [
        _slice_window(meeting, int(np.clip(start, 0, last_start)))
        for meeting in meetings
        if (last_start := len(meeting.dense_features) - _WINDOW_ACTS) >= 0
        for start in range(
            -int(rng.integers(_WINDOW_ACTS)), last_start + _WINDOW_ACTS, _WINDOW_ACTS
        )
    ]
    batches = np.array_split(rng.permutation(len(windows)), max(len(windows) // _BATCH_SIZE, 1))
    return [[windows[index] for index in batch] for batch in batches]


def fit_member(
    variants: Sequence[Sequence[Examples]], pretrained: Tensor, recipe: AnnotatorRecipe, seed: int
) -> _EnsembleMember:
    """`variants` has the augmented variants of each meeting. An epoch uses one per meeting."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    member = _EnsembleMember(pretrained, variants[0][0], recipe)
    average = AveragedModel(member, multi_avg_fn=get_ema_multi_avg_fn(0.995))
    optimizer = torch.optim.AdamW(
        member.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    for epoch in range(recipe.epochs):
        meetings = [each[(index + epoch + seed) % len(each)] for index, each in enumerate(variants)]
        for batch in _create_batches(meetings, rng):
            optimizer.zero_grad()
            member.compute_loss(batch).backward()
            optimizer.step()
            average.update_parameters(member)
        logger.info("Member %d: epoch %d of %d", seed + 1, epoch + 1, recipe.epochs)
    return cast(_EnsembleMember, average.module.eval())


def _create_variants(
    reference: SummarizedMeeting, index: int, vocabulary: Mapping[str, int]
) -> list[Examples]:
    """Alternate real and simulated decoding. The meeting's `index` selects conditions and tags."""
    cycle, position = divmod(index, len(_DECODED_CONDITIONS))
    model = load_model(get_bundled_model_path("mrda" if cycle % 2 else "ami", "neural"))
    decoded = build_examples(
        decode_meeting(reference, _DECODED_CONDITIONS[position], model), vocabulary
    )
    variants = []
    for condition, seed in _SIMULATION_SEEDS.items():
        recognized = simulate_recognition(reference.meeting, condition, seed)
        tags = _TAG_SETS[(index + seed) % len(_TAG_SETS)]
        variants += [
            decoded,
            build_examples(simulate_decoding(reference, recognized, tags, seed), vocabulary),
        ]
    logger.info("Prepared %s", reference.meeting.name)
    return variants


def export_arrays(
    members: Sequence[_EnsembleMember], vocabulary: Mapping[str, int]
) -> dict[str, NDArray[np.generic]]:
    """Return the arrays of the model file, with the members stacked on the first axis."""
    states = [
        {key.replace("gru.", "memory."): value for key, value in member.state_dict().items()}
        | {"wording.weight": member.compute_embeddings()}
        for member in members
    ]
    arrays = {
        key: torch.stack([state[key] for state in states]).detach().half().numpy()
        for key in sorted(states[0].keys() - {"term_offsets", "projection.weight"})
    }
    return {**arrays, "vocabulary": np.frombuffer("\n".join(vocabulary).encode(), np.uint8)}


def train_annotator(
    meetings: Sequence[SummarizedMeeting], recipe: AnnotatorRecipe
) -> dict[str, NDArray[np.generic]]:
    torch.set_num_threads(1)  # The layers are too small to parallelize.
    pieces, piece_vectors = load_pretrained_pieces()
    # MiniLM lists its whole words in order of decreasing frequency.
    vocabulary = build_vocabulary(meetings, [p for p in pieces if p.isalpha()][:_COMMON_WORD_COUNT])
    piece_ids = {piece: index for index, piece in enumerate(pieces, 1)}
    stems = (term if " " in term else term.partition("'")[0] for term in vocabulary)
    pretrained = piece_vectors[[0, *(piece_ids.get(stem, 0) for stem in stems)]]
    variants = [_create_variants(each, index, vocabulary) for index, each in enumerate(meetings)]
    members = [fit_member(variants, pretrained, recipe, seed) for seed in range(recipe.members)]
    return export_arrays(members, vocabulary)
