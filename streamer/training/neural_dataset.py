"""Builds the neural scorer's training arrays with the feature code that inference uses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamer.core.text import get_trailing_punctuation
from streamer.corpora.base import LabeledMeeting
from streamer.decoder.scorers.neural_inputs import (
    NEURAL_ACT_LENGTHS,
    TIMING_FEATURE_COUNT,
    InputEncoder,
    compute_timing_features,
)
from streamer.decoder.timeline import (
    SILENCE_CHECKPOINTS_S,
    SilenceObservation,
    WordObservation,
    generate_steps,
)


class WordExamples(NamedTuple):
    """One row for each word of one speaker."""

    tokens: NDArray[Any]
    timing_features: NDArray[Any]
    punctuation: NDArray[Any]
    silence_features: NDArray[Any]
    """Timing features at each checkpoint after the word; zeros if the pause was shorter."""
    corpus_index: NDArray[Any]
    act_length: NDArray[Any]
    """The number of earlier words in the act."""
    is_last: NDArray[Any]
    label: NDArray[Any]
    detailed_label: NDArray[Any]
    """The corpus's fine-grained tag, or -1."""

    def select_rows(self, index: Any) -> WordExamples:
        return WordExamples(*(column[index] for column in self))


def concatenate_examples(parts: Sequence[WordExamples]) -> WordExamples:
    return WordExamples(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))


def extract_examples(
    meeting: LabeledMeeting,
    encoder: InputEncoder,
    corpus_index: int,
    label_ids: Mapping[str, int],
    detailed_label_ids: Mapping[str, int],
) -> Iterator[WordExamples]:
    """Yield the examples of each speaker of `meeting`."""
    observations = defaultdict(list)
    for step in generate_steps(meeting.generate_updates()):
        observations[step.speaker].append(step.observation)
    for speaker, speaker_observations in observations.items():
        words, act_indices = meeting.words_by_speaker[speaker]
        silences = np.zeros(
            (len(words), len(SILENCE_CHECKPOINTS_S), TIMING_FEATURE_COUNT), np.float16
        )
        tokens, timing_features = [], []
        for observation in speaker_observations:
            if isinstance(observation, WordObservation):
                tokens.append(encoder.encode_tokens(observation))
                timing_features.append(compute_timing_features(observation))
            elif isinstance(observation, SilenceObservation):
                checkpoint = SILENCE_CHECKPOINTS_S.index(observation.seconds)
                silences[len(tokens) - 1, checkpoint] = compute_timing_features(observation)
        positions, is_first = np.arange(len(words)), np.diff(act_indices, prepend=-1) != 0
        act_lengths = positions - np.maximum.accumulate(positions * is_first)
        acts = [meeting.acts[index] for index in act_indices]
        yield WordExamples(
            np.array(tokens, np.int32),
            np.array(timing_features, np.float32),
            np.array([get_trailing_punctuation(word.word) for word in words], np.int8),
            silences,
            np.full(len(words), corpus_index, np.int8),
            np.minimum(act_lengths, NEURAL_ACT_LENGTHS - 1).astype(np.int8),
            np.roll(is_first, -1),
            np.array([label_ids[act.label] for act in acts], np.int16),
            np.array([detailed_label_ids.get(act.detail, -1) for act in acts], np.int16),
        )
