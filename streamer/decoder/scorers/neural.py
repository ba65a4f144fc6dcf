"""The neural scorer, on ONNX Runtime: one LSTM step per word."""

from collections.abc import Callable, Mapping

import numpy as np

from streamer.core.onnx import create_onnx_session
from streamer.core.text import get_trailing_punctuation
from streamer.decoder.grammar import Grammar, Scorer, Scores
from streamer.decoder.scorers.backoff import Arrays
from streamer.decoder.scorers.neural_inputs import (
    NEURAL_ACT_LENGTHS,
    REVISED_WORD_COUNT,
    REVISED_WORD_COUNT_IN_SILENCE,
    InputEncoder,
    compute_timing_features,
)
from streamer.decoder.timeline import LookaheadObservation, Observation, WordObservation


class NeuralEngine:
    """One encoder can serve several tag sets, each with its own output head."""

    def __init__(self, arrays: Arrays, tag_set_name: str) -> None:
        self.tag_set_index = np.array([arrays["tag_sets"].tolist().index(tag_set_name)])
        self.input_encoder = InputEncoder(arrays["words"].tolist(), arrays["pieces"].tolist())
        self.encoder_session = create_onnx_session(arrays["read"].tobytes())
        self.output_head = create_onnx_session(arrays[f"judge.{self.tag_set_index[0]}"].tobytes())
        self.has_punctuation_input = any(
            entry.name == "mark" for entry in self.encoder_session.get_inputs()
        )
        self._label_count = int(arrays["label_counts"][self.tag_set_index[0]])

    def build_grammar(self, weights: Mapping[str, float]) -> Grammar:
        return Grammar(self._label_count, NEURAL_ACT_LENGTHS)

    def create_scorer_factory(self, weights: Mapping[str, float]) -> Callable[[], Scorer]:
        return lambda: _NeuralScorer(self)


class _NeuralScorer:
    def __init__(self, engine: NeuralEngine) -> None:
        self._engine = engine
        self._state = {
            entry.name: np.zeros(entry.shape, np.float32)
            for entry in engine.encoder_session.get_inputs()
            if entry.name in ("memory", "judged")
        }
        self._encoding = None
        self._word_count = 0

    def step(self, observation: Observation) -> Scores:
        current = (
            observation.observation
            if isinstance(observation, LookaheadObservation)
            else observation
        )
        engine, timing_features = (
            self._engine,
            np.array([compute_timing_features(current)], np.float32),
        )
        encoding, word_count, revised_count = (
            self._encoding,
            self._word_count,
            REVISED_WORD_COUNT_IN_SILENCE,
        )
        if isinstance(current, WordObservation):
            tokens = np.array([engine.input_encoder.encode_tokens(current)])
            inputs = {
                "tokens": tokens,
                "numbers": timing_features,
                "corpus": engine.tag_set_index,
                **self._state,
            }
            if engine.has_punctuation_input:
                inputs["mark"] = np.array([get_trailing_punctuation(current.word.word)], np.int64)
            encoding, lstm_state, encoder_cache = engine.encoder_session.run(None, inputs)
            word_count, revised_count = word_count + 1, REVISED_WORD_COUNT
            if current is observation:  # A lookahead word must not change the state.
                self._encoding, self._word_count = encoding, word_count
                self._state = {"memory": lstm_state, "judged": encoder_cache}
        (costs,) = engine.output_head.run(None, {"evidence": encoding, "numbers": timing_features})
        revised_count = min(revised_count, word_count)
        return Scores(
            word_count - revised_count, list(costs[revised_count - 1 :: -1].astype(np.float64))
        )
