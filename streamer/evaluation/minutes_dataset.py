"""Builds the annotator's training and evaluation data from AMI's summarized meetings.

The annotator's input is committed acts, so the reference is either decoded or, because decoding is
slow, resegmented and relabeled at random with about the decoder's error rates.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamer.core.events import Act, Start
from streamer.core.labels import is_backchannel, is_proposal, is_question
from streamer.core.types import Word
from streamer.corpora.ami import SummarizedMeeting
from streamer.corpora.base import LabeledMeeting, SpeakerWords
from streamer.corpora.simulated_asr import (
    FIRST_PASS_PROFILE,
    SECOND_PASS_PROFILE,
    load_bundled_profile,
    simulate_errors,
    simulate_single_microphone,
)
from streamer.decoder.annotator import UNKNOWN_TOKEN_ID, lookup_token_ids
from streamer.decoder.annotator_features import (
    MAX_REPLY_CANDIDATES,
    ActHistory,
    extract_ngrams,
    tokenize_words,
)
from streamer.decoder.scorers.model import FIRST_PASS_TUNING, Model
from streamer.pipeline.processor import UpdateProcessor

WordCondition = Literal["reference", "first-pass", "second-pass", "one-lane"]

_PAUSE_THRESHOLDS_S = (0.1, 0.6, 1.0)
_FALSE_BOUNDARY_PROBABILITIES = (0.035, 0.25, 0.42, 0.7)
_TRUE_BOUNDARY_PROBABILITIES = (0.63, 0.82, 0.9, 1.0)
"""Both are indexed by the number of `_PAUSE_THRESHOLDS_S` that the pause reaches."""
_MISLABEL_PROBABILITY = 0.3
_LAG_RANGE_S = (0.3, 1.2)
_MRDA_LABELS = {"fragment": "disruption", "stall": "floor_grabber"}
_MAX_BIGRAMS = 2000


class AlignedMeeting(NamedTuple):
    reference: SummarizedMeeting
    acts: Sequence[Act]
    """In order of `seq`, which starts at 1."""
    reference_indices: Sequence[int]
    """For each act, the reference act that contains most of its words."""


class Examples(NamedTuple):
    """The network's inputs and targets for all acts of a meeting."""

    token_ids: NDArray[np.int32]
    """The token IDs of all acts, concatenated. `offsets` delimits the acts."""
    offsets: NDArray[np.int64]
    dense_features: NDArray[np.float16]
    candidate_distances: NDArray[np.int16]
    """[act, candidate]: how many acts earlier the candidate is, or 0 for padding."""
    relations: NDArray[np.float16]
    is_source: NDArray[np.bool_]
    targets: NDArray[np.float16]
    """[act, output]: 0 or 1."""


def simulate_recognition(
    meeting: LabeledMeeting, condition: WordCondition, seed: int = 0
) -> LabeledMeeting:
    """Simulate a pass's errors at their measured rate. `one-lane` uses the second pass's."""
    if condition == "reference":
        return meeting
    profile = load_bundled_profile(
        FIRST_PASS_PROFILE if condition == "first-pass" else SECOND_PASS_PROFILE
    )
    meeting = simulate_single_microphone(meeting) if condition == "one-lane" else meeting
    return simulate_errors(meeting, profile, profile.word_error_rate, seed)


def _find_most_common(indices: Iterable[int]) -> int:
    return Counter(indices).most_common(1)[0][0]


def decode_meeting(
    reference: SummarizedMeeting, condition: WordCondition, model: Model
) -> AlignedMeeting:
    meeting = simulate_recognition(reference.meeting, condition)
    if condition != "reference":
        model = model.select_tuning(FIRST_PASS_TUNING)
        model = model if condition == "first-pass" else model.for_second_pass()
    start, rule = Start(meeting=meeting.name), model.get_commit_rule("balanced")
    items = UpdateProcessor(start, model, rule).process(meeting.generate_updates())
    acts = [item for item in items if isinstance(item, Act)]
    remaining = {
        speaker: iter([int(meeting.acts[index].detail) for index in words.act_indices])
        for speaker, words in meeting.words_by_speaker.items()
    }
    indices = [_find_most_common(islice(remaining[act.speaker], len(act.words))) for act in acts]
    return AlignedMeeting(reference, acts, indices)


def _sample_segmentation(words: SpeakerWords, rng: random.Random) -> list[list[tuple[Word, int]]]:
    pairs = list(zip(words.words, words.act_indices, strict=True))
    segments = [pairs[:1]]
    for (previous, previous_index), (word, index) in pairwise(pairs):
        pause_bin = sum(word.start - previous.end >= pause_s for pause_s in _PAUSE_THRESHOLDS_S)
        is_boundary = index != previous_index
        probabilities = (
            _TRUE_BOUNDARY_PROBABILITIES if is_boundary else _FALSE_BOUNDARY_PROBABILITIES
        )
        if rng.random() < probabilities[pause_bin]:
            segments.append([])
        segments[-1].append((word, index))
    return segments


def _convert_label(ami_label: str, tags: str) -> str:
    if tags == "mrda" and not is_backchannel(ami_label):
        return "question" if is_question(ami_label) else _MRDA_LABELS.get(ami_label, "statement")
    return ami_label if tags in ("ami", "mrda") else "unknown"


def simulate_decoding(
    reference: SummarizedMeeting, meeting: LabeledMeeting, tags: str, seed: int
) -> AlignedMeeting:
    """Resegment and relabel `meeting`. `tags` other than `ami` or `mrda` gives one label."""
    rng, labels_by_length = random.Random(f"{meeting.name}/{seed}"), defaultdict(list)
    for act in meeting.acts:
        labels_by_length[len(act.words).bit_length()].append(act.label)
    segments = []
    for speaker, speaker_words in meeting.words_by_speaker.items():
        committed_at = 0.0
        for segment in _sample_segmentation(speaker_words, rng):
            words = tuple(word for word, _ in segment)
            _, label, _, detail = meeting.acts[_find_most_common(index for _, index in segment)]
            if rng.random() < _MISLABEL_PROBABILITY:
                label = rng.choice(labels_by_length.get(len(words).bit_length(), [label]))
            committed_at = max(committed_at + 0.01, words[-1].end + rng.uniform(*_LAG_RANGE_S))
            segments.append(
                (committed_at, speaker, _convert_label(label, tags), words, int(detail))
            )
    segments.sort(key=lambda segment: segment[0])
    acts = [
        Act(
            meeting=meeting.name,
            seq=seq,
            speaker=speaker,
            label=label,
            confidence=1.0,
            start=words[0].start,
            end=words[-1].end,
            committed_at=committed_at,
            text=" ".join(word.word for word in words),
            words=words,
        )
        for seq, (committed_at, speaker, label, words, _) in enumerate(segments, 1)
    ]
    return AlignedMeeting(reference, acts, [segment[-1] for segment in segments])


def build_vocabulary(
    meetings: Sequence[SummarizedMeeting], common_words: Sequence[str]
) -> dict[str, int]:
    """Map n-grams to token IDs, followed by `common_words`.

    N-grams are ranked by how many teams use them, as one team's jargon does not generalize.
    """
    ngrams_by_team: dict[str, set[str]] = defaultdict(set)
    for summarized in meetings:
        for act in summarized.meeting.acts:
            ngrams = extract_ngrams(tokenize_words([word.word for word in act.words]))
            ngrams_by_team[summarized.meeting.name[:-1]].update(ngrams)
    team_counts = Counter(ngram for ngrams in ngrams_by_team.values() for ngram in ngrams)
    ranked = sorted(team_counts, key=lambda ngram: (-team_counts[ngram], ngram))
    unigrams = [ngram for ngram in ranked if " " not in ngram and team_counts[ngram] > 1]
    bigrams = [ngram for ngram in ranked if " " in ngram][:_MAX_BIGRAMS]
    tokens = dict.fromkeys([*unigrams, *bigrams, *common_words])
    return {token: token_id for token_id, token in enumerate(tokens, UNKNOWN_TOKEN_ID + 1)}


def get_reply_sources(reference: SummarizedMeeting) -> dict[int, set[int]]:
    """Map the index of each reply to the indices of the acts that it replies to."""
    sources: dict[int, set[int]] = {}
    for pair in reference.pairs:
        sources.setdefault(pair.target, set()).add(pair.source)
    return sources


def build_targets(meeting: AlignedMeeting) -> NDArray[np.float16]:
    """Return [act, output], with the outputs in the order of the annotator's `OUTPUTS`."""
    reference, sources = meeting.reference, get_reply_sources(meeting.reference)
    return np.array(
        [
            (
                index in reference.summary_acts,
                index in reference.actions,
                index in reference.decisions,
                is_proposal(reference.meeting.acts[index].label),
                index in sources,
                is_question(reference.meeting.acts[index].label),
            )
            for index in meeting.reference_indices
        ],
        np.float16,
    )


def build_examples(meeting: AlignedMeeting, vocabulary: Mapping[str, int]) -> Examples:
    history, sources = ActHistory(), get_reply_sources(meeting.reference)
    features = [history.extract_features(act) for act in meeting.acts]
    token_ids = [lookup_token_ids(act.tokens, vocabulary) for act in features]
    distances = np.zeros((len(features), MAX_REPLY_CANDIDATES), np.int16)
    is_source, indices = np.zeros(distances.shape, bool), meeting.reference_indices
    for row, (act, index) in enumerate(zip(features, indices, strict=True)):
        distances[row, : len(act.candidates)] = [row + 1 - seq for seq in act.candidates]
        is_source[row, : len(act.candidates)] = [
            indices[seq - 1] in sources.get(index, ()) for seq in act.candidates
        ]
    unpadded = np.array(
        [relation for act in features for relation in act.pair_features], np.float32
    )
    relations = np.zeros((*distances.shape, unpadded.shape[1]), np.float16)
    relations[distances > 0] = unpadded
    return Examples(
        np.concatenate(token_ids).astype(np.int32),
        np.cumsum([0, *map(len, token_ids)]),
        np.array([act.dense_features for act in features], np.float16),
        distances,
        relations,
        is_source,
        build_targets(meeting),
    )
