"""Predicts each act's `importance` and `replies_to` as it is committed, with a GRU ensemble."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from streamer.core.events import Act
from streamer.core.labels import is_backchannel
from streamer.decoder.annotator_features import (
    MAX_REPLY_CANDIDATES,
    ActFeatures,
    ActHistory,
    extract_ngrams,
    is_task_statement,
)

type Floats = NDArray[np.float32]

OUTPUT_NAMES = ("importance", "action", "decision", "proposal", "reply", "question")
UNKNOWN_TOKEN_ID = 0
"""The token ID of out-of-vocabulary words. Out-of-vocabulary bigrams are omitted."""


def lookup_token_ids(tokens: list[str], vocabulary: Mapping[str, int]) -> list[int]:
    token_ids = [vocabulary.get(term, UNKNOWN_TOKEN_ID) for term in extract_ngrams(tokens)]
    return [*token_ids[: len(tokens)], *filter(None, token_ids[len(tokens) :])] or [
        UNKNOWN_TOKEN_ID
    ]


class _NetworkOutput(NamedTuple):
    state: Floats
    key: Floats
    """The attention key with which later acts select this one as their reply target."""
    outputs: Floats
    """The probability of each of `OUTPUTS`."""
    target_probabilities: Floats
    """The probability of each candidate, given that the act is a reply."""


class AnnotatorNetwork:
    """Runs the ensemble's members as one batch, and averages their outputs.

    Weights are indexed [member, output, input], and activations [member, unit, 1].
    """

    def __init__(self, arrays: Mapping[str, NDArray[np.generic]]) -> None:
        terms = arrays["vocabulary"].tobytes().decode().split("\n")
        self._vocabulary = {
            term: token_id for token_id, term in enumerate(terms, UNKNOWN_TOKEN_ID + 1)
        }
        self._arrays = {
            name: arrays[name].astype(np.float32) for name in arrays if name != "vocabulary"
        }
        self.initial_state = np.zeros_like(self._arrays["memory.weight_hh_l0"][:, 0, :, None])

    def _apply_linear(self, name: str, inputs: Floats, suffix: str = "") -> Floats:
        weights, bias = (self._arrays[f"{name}.{part}{suffix}"] for part in ("weight", "bias"))
        return weights @ inputs + bias[..., None]

    def run_step(self, features: ActFeatures, state: Floats, keys: list[Floats]) -> _NetworkOutput:
        token_ids = lookup_token_ids(features.tokens, self._vocabulary)
        embedding = self._arrays["wording.weight"][:, token_ids].sum(1) / len(token_ids) ** 0.5
        dense_features = np.tile(np.array(features.dense_features, np.float32), (len(embedding), 1))
        inputs = np.hstack([embedding, dense_features])[..., None]
        encoded = np.maximum(self._apply_linear("act", inputs), 0)
        state = self._apply_gru(encoded, state)
        context = np.hstack([encoded, state])
        attended = np.zeros_like(self._arrays["key.bias"][..., None])
        target_probabilities = np.zeros(0, np.float32)
        if keys:
            relations = self._apply_linear(
                "relation", np.array(features.pair_features, np.float32).T
            )
            pairs = np.maximum(
                np.concatenate(keys, 2) + self._apply_linear("query", context) + relations, 0
            )
            scores = self._apply_linear("match", pairs)
            attention = np.exp(scores - scores.max(2, keepdims=True))
            attention /= attention.sum(2, keepdims=True)
            attended, target_probabilities = (
                (pairs * attention).sum(2, keepdims=True),
                attention.mean((0, 1)),
            )
        logits = self._apply_linear("outputs", np.hstack([inputs, context, attended])).mean((0, 2))
        return _NetworkOutput(
            state,
            self._apply_linear("key", context),
            _compute_sigmoid(logits),
            target_probabilities,
        )

    def _apply_gru(self, inputs: Floats, state: Floats) -> Floats:
        input_terms, state_terms = (
            self._apply_linear("memory", inputs, "_ih_l0"),
            self._apply_linear("memory", state, "_hh_l0"),
        )
        hidden_size = state.shape[1]
        gates = _compute_sigmoid(
            input_terms[:, : 2 * hidden_size] + state_terms[:, : 2 * hidden_size]
        )
        candidate = np.tanh(
            input_terms[:, 2 * hidden_size :]
            + gates[:, :hidden_size] * state_terms[:, 2 * hidden_size :]
        )
        return (candidate + gates[:, hidden_size:] * (state - candidate)).astype(
            np.float32, copy=False
        )


def _compute_sigmoid(logits: Floats) -> Floats:
    return (0.5 + 0.5 * np.tanh(logits / 2)).astype(np.float32, copy=False)


_MIN_LINK_PROBABILITY = 0.04
"""It is low because AMI links only some of the acts that respond to another."""
STATED_TASK_PROBABILITY = 0.15
"""The minimum `action` probability of an act that matches the task pattern. Nearly all of AMI's
tasks are assigned at the end of a meeting, so the network misses "I'll send it" elsewhere."""


class ActPrediction(NamedTuple):
    """The probabilities of `OUTPUTS`, then the most likely reply target and its probability."""

    importance: float
    action: float
    decision: float
    proposal: float
    reply: float
    question: float
    target_seq: int | None
    target_probability: float

    @property
    def link_probability(self) -> float:
        """The probability that AMI's annotators would link the act to `source`."""
        return self.reply * self.target_probability

    @property
    def replies_to(self) -> int | None:
        return self.target_seq if self.link_probability >= _MIN_LINK_PROBABILITY else None


assert ActPrediction._fields[: len(OUTPUT_NAMES)] == OUTPUT_NAMES


class Annotator:
    """Annotates one meeting. It must receive every act once, in order of `seq`.

    Its state depends only on the acts' speakers, labels, times and text, so replaying a log's acts
    restores it.
    """

    def __init__(self, network: AnnotatorNetwork) -> None:
        self._network, self._history = network, ActHistory()
        self._state = network.initial_state
        self._keys: deque[Floats] = deque(maxlen=MAX_REPLY_CANDIDATES)

    def annotate(self, act: Act) -> Act:
        assessment = self.predict(act)
        return replace(
            act, importance=round(assessment.importance, 3), replies_to=assessment.replies_to
        )

    def predict(self, act: Act) -> ActPrediction:
        """Like `annotate`, but return all outputs of the network. Call only one of them per act."""
        features = self._history.extract_features(act)
        self._state, key, outputs, target_probabilities = self._network.run_step(
            features, self._state, [*self._keys]
        )
        if not is_backchannel(act.label):
            self._keys.appendleft(key)
        probability, source = max(
            zip(target_probabilities.tolist(), features.candidates, strict=True), default=(0, None)
        )
        assessment = ActPrediction._make([*outputs.tolist(), source, probability])
        if is_task_statement(features.tokens):
            return assessment._replace(
                action=1 - (1 - assessment.action) * (1 - STATED_TASK_PROBABILITY)
            )
        return assessment
