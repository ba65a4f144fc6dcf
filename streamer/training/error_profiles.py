"""Measures recognizers' word errors and punctuation on AMI excerpts, for error simulation."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from streamer.core.text import ROOM_CHANNEL, Punctuation, get_trailing_punctuation, normalize_word
from streamer.core.types import Samples, Word
from streamer.corpora import ami
from streamer.corpora.base import LabeledAct, LabeledMeeting
from streamer.corpora.excerpts import Excerpt
from streamer.corpora.simulated_asr import (
    ErrorProfile,
    LexicalModel,
    PunctuationProfile,
    measure_profile,
)
from streamer.evaluation.asr_cache import AsrSystem, DecoderConfig, recognize_audio
from streamer.evaluation.metrics import NO_ACT
from streamer.evaluation.trials import assign_reference_acts, collect_words
from streamer.training.prosody import fit_logistic
from streamer.utils.resources import compute_stat_fingerprint

type Hypotheses = Sequence[tuple[Excerpt, Mapping[str, Sequence[Word]]]]
"""Each excerpt with its recognized words, by speaker."""
type RecognizeChannels = Callable[[int, Iterable[Samples]], Sequence[Sequence[tuple[Word, float]]]]
"""Takes a channel count and audio chunks. Returns each channel's (word, emission time) pairs."""

_COMMON_WORD_COUNT = 150
_MIN_BIGRAM_COUNT = 40
_PRIOR_STRENGTH = 20
_RIDGE = 0.3


def fit_lexical_cues(sentences: Iterable[Sequence[Word]]) -> LexicalModel:
    """Learn which words predict punctuation, from reference sentences in each speaker's order."""
    punctuated: list[tuple[str, Punctuation]] = []
    bigram_counts, question_counts = Counter[str](), Counter[str]()
    for words in sentences:
        tokens = [normalize_word(word.word) for word in words]
        punctuated += zip(tokens, (get_trailing_punctuation(w.word) for w in words), strict=True)
        bigram_counts.update(bigrams := [" ".join(pair) for pair in pairwise(tokens)])
        if punctuated[-1][1] is Punctuation.QUESTION:
            question_counts.update(bigrams)
    return LexicalModel(
        _compute_logit_offsets(punctuated),
        _compute_logit_offsets(
            [(token, before) for (_, before), (token, _) in pairwise(punctuated)]
        ),
        frozenset(
            bigram
            for bigram, count in bigram_counts.items()
            if _MIN_BIGRAM_COUNT <= count < 2 * question_counts[bigram]
        ),
    )


def _compute_logit_offsets(
    punctuated: Sequence[tuple[str, Punctuation]],
) -> dict[str, tuple[float, float]]:
    """Return each common token's effect on the logits of a comma and of a sentence end."""
    counts: dict[str, Counter[Punctuation]] = defaultdict(Counter)
    for token, punctuation in punctuated:
        counts[token][min(punctuation, Punctuation.PERIOD)] += 1
    totals = sum(counts.values(), Counter[Punctuation]())

    def compute_offset(token: str, punctuation: Punctuation) -> float:
        positive, negative = (
            counts[token][each] * totals.total() / totals[each] + _PRIOR_STRENGTH
            for each in (punctuation, Punctuation.NONE)
        )
        return round(math.log(positive / negative), 1)

    return {
        token: (compute_offset(token, Punctuation.COMMA), compute_offset(token, Punctuation.PERIOD))
        for token in sorted(counts, key=lambda token: -counts[token].total())[:_COMMON_WORD_COUNT]
    }


def fit_punctuation_profile(
    sequences: Iterable[tuple[Sequence[Word], Sequence[LabeledAct]]], lexical_cues: LexicalModel
) -> PunctuationProfile:
    """Each sequence is one speaker's recognized words, and the reference act of each word."""
    sequences = [sequence for sequence in sequences if sequence[0]]
    inputs = np.array(
        [row for words, acts in sequences for row in lexical_cues.generate_features(words, acts)]
    )
    targets = np.array([get_trailing_punctuation(w.word) for words, _ in sequences for w in words])
    # An ordinal model: each regression predicts whether the punctuation exceeds one level.
    slopes = (
        fit_logistic(inputs[targets >= level], (targets[targets >= level] > level) * 1.0, _RIDGE)
        for level in (Punctuation.NONE, Punctuation.COMMA, Punctuation.PERIOD)
    )
    return PunctuationProfile(
        len(targets), tuple(tuple(s.round(2).tolist()) for s in slopes), lexical_cues
    )


def profile_first_pass(
    excerpts: Sequence[Excerpt], ami_directory: Path, recognize_channels: RecognizeChannels
) -> ErrorProfile:
    hypotheses = []
    for excerpt in excerpts:
        chunks = (frame.samples for frame in excerpt.open_recording().read_frames())
        channels = zip(excerpt.files, recognize_channels(len(excerpt.files), chunks), strict=True)
        hypotheses.append((excerpt, {name: [w for w, _ in pairs] for name, pairs in channels}))
    return _profile_word_errors(hypotheses, ami_directory, removes_disfluencies=False)


def profile_second_pass(
    excerpts: Sequence[Excerpt], ami_directory: Path, system: AsrSystem, decoder: DecoderConfig
) -> ErrorProfile:
    """Profile a recognizer that removes disfluencies and adds punctuation."""
    hypotheses = []
    for excerpt in excerpts:
        cache_key = repr([compute_stat_fingerprint(path) for path in excerpt.files.values()])
        read_frames = excerpt.open_recording().read_frames
        result = recognize_audio(cache_key, [*excerpt.files], read_frames, system, decoder)
        hypotheses.append((excerpt, collect_words(result.updates)))
    profile = _profile_word_errors(hypotheses, ami_directory, removes_disfluencies=True)
    return msgspec.structs.replace(
        profile, punctuation=_profile_punctuation(hypotheses, ami_directory)
    )


def _profile_word_errors(
    hypotheses: Hypotheses, ami_directory: Path, removes_disfluencies: bool
) -> ErrorProfile:
    pairs = []
    for excerpt, recognized in hypotheses:
        reference = _crop_reference(
            excerpt, ami.read_sentences(ami_directory, excerpt.meeting)
        ).words_by_speaker
        pairs += [
            (reference[speaker].words if speaker in reference else [], recognized[speaker])
            for speaker in excerpt.files
        ]
    return measure_profile(pairs, removes_disfluencies)


def _profile_punctuation(hypotheses: Hypotheses, ami_directory: Path) -> PunctuationProfile | None:
    """Return None if no excerpt has reference acts."""
    corpus = ami.open_ami(ami_directory)
    meetings = (ami.read_sentences(ami_directory, name) for name in corpus.splits["train"])
    lexical_cues = fit_lexical_cues(
        act.words for meeting in meetings for act in sorted(meeting.acts, key=lambda a: a.speaker)
    )
    sequences = [
        sequence
        for excerpt, words in hypotheses
        if excerpt.meeting in corpus.splits["dev"]
        for sequence in _align_to_acts(
            _crop_reference(excerpt, corpus.read_meeting(excerpt.meeting)), words
        )
    ]
    has_words = any(words for words, _ in sequences)
    return fit_punctuation_profile(sequences, lexical_cues) if has_words else None


def _crop_reference(excerpt: Excerpt, meeting: LabeledMeeting) -> LabeledMeeting:
    """Crop `meeting` to `excerpt`, and merge its speakers if that is a room recording."""
    meeting = excerpt.crop_meeting(meeting)
    return meeting.merge_speakers() if ROOM_CHANNEL in excerpt.files else meeting


def _align_to_acts(
    meeting: LabeledMeeting, recognized: Mapping[str, Sequence[Word]]
) -> Iterator[tuple[list[Word], list[LabeledAct]]]:
    """Yield each speaker's recognized words that align to a reference act, and those acts."""
    for speaker, reference in meeting.words_by_speaker.items():
        act_indices = assign_reference_acts(recognized[speaker], reference, meeting.acts)
        aligned = [
            (w, i) for w, i in zip(recognized[speaker], act_indices, strict=True) if i != NO_ACT
        ]
        yield [word for word, _ in aligned], [meeting.acts[index] for _, index in aligned]
