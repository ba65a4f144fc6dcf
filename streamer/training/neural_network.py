"""The neural scorer's network, and its export to ONNX as an encoder and output heads.

An LSTM encodes one speaker's words. At each word, and at each checkpoint of the following silence,
an output head rescores the most recent words: given the length of the open act, does the act end
there, and with which label? Conditioning on that length makes the product over words a
distribution over segmentations, which the decoder searches.
"""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional

from streamer.core.text import Punctuation
from streamer.decoder.scorers.neural_inputs import (
    COMMON_WORD_COUNT,
    NEURAL_ACT_LENGTHS,
    PIECES_PER_WORD,
    REVISED_WORD_COUNT,
    SILENCE_FEATURE_INDEX,
    TIMING_FEATURE_COUNT,
    TOKEN_INPUT_COUNT,
)

HIDDEN_SIZE, LAYER_COUNT, HEAD_SIZE = 256, 2, 160
_WORD_SIZE, _OTHER_WORD_SIZE, _TIMING_SIZE = 96, 12, 48
_DROPOUT = 0.2


class NetworkShape(NamedTuple):
    vocabulary_size: int
    label_counts: Sequence[int]
    """One per corpus. The corpora share all but the output layers."""
    detailed_label_count: int


def _apply_locked_dropout(values: Tensor, is_training: bool) -> Tensor:
    """Use one mask for all time steps, which suits an LSTM and is much cheaper."""
    if not is_training:
        return values
    return values * functional.dropout(torch.ones_like(values[:1]), _DROPOUT)


def _expand_timing(features: Tensor) -> Tensor:
    """Represent each duration on three scales, from hundredths of a second to many seconds."""
    log_scale = torch.log(features + 0.03) * 0.6 + 0.5
    return torch.cat([log_scale, torch.tanh(features * 4), torch.tanh(features)], -1)


class ScorerNetwork(nn.Module):
    """Tensors are (time, batch, ...). Checkpoints are loaded in the order of these layers."""

    piece_vectors: Tensor

    def __init__(self, shape: NetworkShape, piece_vectors: Tensor) -> None:
        super().__init__()
        self.shape, label_count = shape, sum(shape.label_counts)
        self.register_buffer("piece_vectors", piece_vectors, persistent=False)
        self.word = nn.Embedding(shape.vocabulary_size + 1, _WORD_SIZE)
        self.other_word = nn.Embedding(COMMON_WORD_COUNT, _OTHER_WORD_SIZE)
        self.corpus = nn.Embedding(len(shape.label_counts), _TIMING_SIZE)
        self.punctuation = nn.Embedding(len(Punctuation), _TIMING_SIZE)
        self.timing = nn.Linear(3 * TIMING_FEATURE_COUNT, _TIMING_SIZE)
        input_size = _WORD_SIZE + piece_vectors.shape[1] + 2 * _OTHER_WORD_SIZE + _TIMING_SIZE
        self.lstms = nn.ModuleList(nn.LSTM(n, HIDDEN_SIZE) for n in (input_size, HIDDEN_SIZE))
        self.word_projection = nn.Linear(HIDDEN_SIZE, HEAD_SIZE)
        self.lookahead_projection = nn.Linear(
            HIDDEN_SIZE + _TIMING_SIZE, REVISED_WORD_COUNT * HEAD_SIZE
        )
        self.silence = nn.Sequential(
            nn.Linear(3 * TIMING_FEATURE_COUNT, 64),
            nn.ReLU(),
            nn.Linear(64, REVISED_WORD_COUNT * HEAD_SIZE),
        )
        self.act_length = nn.Embedding(NEURAL_ACT_LENGTHS, HEAD_SIZE)
        self.head_hidden = nn.Linear(HEAD_SIZE, 96)
        self.boundary = nn.Linear(96, len(shape.label_counts))
        self.label = nn.Linear(96, label_count)
        # Training only: predicts the label of an open act, and the corpus's fine-grained tag.
        self.auxiliary = nn.Linear(HIDDEN_SIZE, label_count + shape.detailed_label_count)
        for layer in (self.word, self.other_word, self.corpus, self.punctuation, self.act_length):
            nn.init.normal_(layer.weight, std=0.2)

    def encode_words(
        self,
        tokens: Tensor,
        timing_features: Tensor,
        punctuation: Tensor,
        corpus_index: Tensor,
        lstm_state: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each word's encoding, its lookahead term for each recent word, and the state."""
        piece_ids = tokens[..., 1 : 1 + PIECES_PER_WORD]
        piece_count = (piece_ids > 0).float().sum(-1, keepdim=True).clamp(min=1)
        pieces = functional.embedding(piece_ids, self.piece_vectors).float().sum(-2)
        text = [
            self.word(tokens[..., 0]),
            pieces / piece_count.sqrt(),
            self.other_word(tokens[..., -2:]).flatten(-2),
        ]
        timing = torch.relu(
            self.timing(_expand_timing(timing_features))
            + self.punctuation(punctuation)
            + self.corpus(corpus_index)
        )
        values = torch.cat([_apply_locked_dropout(torch.cat(text, -1), self.training), timing], -1)
        new_state, outputs = [], []
        for index, lstm in enumerate(self.lstms):
            hidden, cell = (lstm_state[row : row + 1] for row in (2 * index, 2 * index + 1))
            values, layer_state = lstm(values, (hidden, cell))
            outputs.append(values := _apply_locked_dropout(values, self.training))
            new_state += layer_state
        encoded = outputs[0] + outputs[1]
        lookahead = self.lookahead_projection(torch.cat([encoded, timing], -1))
        return (
            encoded,
            lookahead.unflatten(-1, (REVISED_WORD_COUNT, HEAD_SIZE)),
            torch.cat(new_state),
        )

    def encode_silence(self, timing_features: Tensor) -> Tensor:
        """Return the term that a silence adds to the head input of each recent word."""
        term: Tensor = self.silence(_expand_timing(timing_features))
        return torch.unflatten(term, -1, (REVISED_WORD_COUNT, HEAD_SIZE))

    def apply_head(self, head_input: Tensor) -> Tensor:
        """Return the input of the `boundary` and `label` layers."""
        return torch.relu(self.head_hidden(torch.relu(head_input)))


class _EncoderGraph(nn.Module):
    def __init__(self, members: Sequence[ScorerNetwork]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Encode one word. Return each member's head input, LSTM state and encoder cache."""
        *word_inputs, lstm_state, encoder_cache = inputs
        outputs = []
        for index, member in enumerate(self.members):
            assert isinstance(member, ScorerNetwork)
            arguments = [*(each[None] for each in word_inputs), lstm_state[index]]
            encoded, lookahead, new_state = member.encode_words(*arguments)
            newest_first = torch.cat([member.word_projection(encoded[0]), encoder_cache[index]])
            outputs.append((newest_first + lookahead[0, 0], new_state, newest_first[:-1]))
        return tuple(torch.stack(parts) for parts in zip(*outputs, strict=True))


class _OutputHeadGraph(nn.Module):
    def __init__(self, members: Sequence[ScorerNetwork], corpus_index: int) -> None:
        super().__init__()
        self.members, counts = nn.ModuleList(members), members[0].shape.label_counts
        self.boundary_slice = slice(corpus_index, corpus_index + 1)
        self.label_slice = slice(sum(counts[:corpus_index]), sum(counts[: corpus_index + 1]))

    def forward(self, head_inputs: Tensor, timing_features: Tensor) -> Tensor:
        """Return costs as [words back, act length, stay or close, label], from the mean logits."""
        is_silence = timing_features[:, SILENCE_FEATURE_INDEX].sign()
        boundaries, labels = [], []
        for index, member in enumerate(self.members):
            assert isinstance(member, ScorerNetwork)
            head_input = head_inputs[index] + is_silence * member.encode_silence(timing_features)[0]
            hidden = member.apply_head(head_input[:, None] + member.act_length.weight)
            boundaries.append(member.boundary(hidden)[..., self.boundary_slice])
            labels.append(member.label(hidden)[..., self.label_slice])
        boundary, label = torch.stack(boundaries).mean(0), torch.stack(labels).mean(0)
        close_costs = functional.softplus(-boundary) - label.log_softmax(-1)
        return torch.stack([functional.softplus(boundary).expand_as(close_costs), close_costs], -2)


def _export_graph(module: nn.Module, inputs: dict[str, Tensor]) -> NDArray[np.uint8]:
    buffer = io.BytesIO()
    # The tracing exporter is deprecated, but only it exports the LSTM as one operator.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(inputs),
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    # Half precision halves the file. ONNX Runtime folds the casts when it loads the graph.
    for tensor in model.graph.initializer:
        values, name = numpy_helper.to_array(tensor), tensor.name
        half = values.astype(np.float16)
        if values.dtype == np.float32 and values.size > 1000 and (half == values).all():
            tensor.CopyFrom(numpy_helper.from_array(half, f"{name}.half"))
            cast = helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
    return np.frombuffer(model.SerializeToString(), np.uint8)


def export_graphs(members: Sequence[ScorerNetwork]) -> dict[str, NDArray[Any]]:
    """Round the weights to half precision, in place, and return the graphs.

    The array keys and input names are part of the model file format.
    """
    piece_vectors = members[0].piece_vectors.half()
    for member in members:
        member.half().float()
        member.piece_vectors = piece_vectors
    timing_features, label_counts = (
        torch.zeros(1, TIMING_FEATURE_COUNT),
        members[0].shape.label_counts,
    )
    encoder_inputs = {
        "tokens": torch.zeros(1, TOKEN_INPUT_COUNT, dtype=torch.long),
        "numbers": timing_features,
        "mark": torch.zeros(1, dtype=torch.long),
        "corpus": torch.zeros(1, dtype=torch.long),
        "memory": torch.zeros(len(members), 2 * LAYER_COUNT, 1, HIDDEN_SIZE),
        "judged": torch.zeros(len(members), REVISED_WORD_COUNT - 1, HEAD_SIZE),
    }
    head_inputs = {
        "evidence": torch.zeros(len(members), REVISED_WORD_COUNT, HEAD_SIZE),
        "numbers": timing_features,
    }
    return {
        "label_counts": np.array(label_counts),
        "read": _export_graph(_EncoderGraph(members), encoder_inputs),
        **{
            f"judge.{index}": _export_graph(_OutputHeadGraph(members, index), head_inputs)
            for index in range(len(label_counts))
        },
    }
