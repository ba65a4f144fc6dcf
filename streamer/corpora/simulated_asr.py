"""Simulates recognition errors and punctuation, at rates measured for each pass on real meetings.

A recognizer's punctuation depends on the words as much as on the acts. Punctuation sampled from
the acts alone would be independent evidence, and a scorer trained on it would overweight the
punctuation of a real recognizer.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import resources
from itertools import chain
from statistics import NormalDist, correlation, fmean, median

import msgspec
import numpy as np

from streamer.core.labels import is_question, is_unfinished
from streamer.core.text import FILLERS, ROOM_CHANNEL, Punctuation, is_word_fragment, normalize_word
from streamer.core.types import Word
from streamer.corpora.alignment import align_words, count_word_errors
from streamer.corpora.base import LabeledAct, LabeledMeeting, SpeakerWords
from streamer.decoder.prosody import PAUSE_CAP_S

FIRST_PASS_PROFILE, SECOND_PASS_PROFILE = "first-pass-errors.json", "second-pass-errors.json"
"""The file names of the bundled error profiles."""

_HESITATIONS = ("uh", "um", "eh")
_FRAME_S = 0.03
_NORMAL = NormalDist()
_PUNCTUATION_TEXT = {
    Punctuation.NONE: "",
    Punctuation.COMMA: ",",
    Punctuation.PERIOD: ".",
    Punctuation.QUESTION: "?",
}
_ACT_FEATURES = slice(1, 4)
"""The punctuation features that depend on the reference acts."""
_ACT_WEIGHT_RANGE, _BIAS_RANGE = (0.7, 1.3), (-0.3, 1.0)
"""Recognizers differ from the measured one in the accuracy and the amount of punctuation."""
_UNPUNCTUATED_PROBABILITY, _UNPUNCTUATED_RUN_ACTS = 0.1, 3


class LexicalModel(msgspec.Struct, frozen=True):
    """Lexical evidence for punctuation."""

    after: dict[str, tuple[float, float]]
    """Each word's contribution to the logits of a comma and of a sentence end after it."""
    before: dict[str, tuple[float, float]]
    question_bigrams: frozenset[str] = msgspec.field(name="asking")
    """Bigrams that occur mostly in questions."""

    def generate_features(
        self, words: Sequence[Word], acts: Sequence[LabeledAct]
    ) -> Iterator[tuple[float, ...]]:
        """Yield the punctuation features of one speaker's `words`; `acts` has each word's act."""
        tokens = ["", *(normalize_word(word.word) for word in words), ""]
        next_starts = chain((word.start for word in words[1:]), [math.inf])
        has_question_bigram = False
        for index, (word, act, next_start) in enumerate(zip(words, acts, next_starts, strict=True)):
            previous, token, following = tokens[index : index + 3]
            is_last = index + 1 == len(acts) or acts[index + 1] is not act
            has_question_bigram |= f"{previous} {token}" in self.question_bigrams
            after, before = self.after.get(token, (0, 0)), self.before.get(following, (0, 0))
            yield (
                1.0,
                is_last,
                is_last and is_unfinished(act.label),
                is_last and is_question(act.label),
                math.log(min(max(next_start - word.end, 0), PAUSE_CAP_S) + 0.05),
                after[0] + before[0],
                after[1] + before[1],
                has_question_bigram,
            )
            has_question_bigram &= not is_last


class PunctuationProfile(msgspec.Struct, frozen=True):
    training_word_count: int = msgspec.field(name="words_fitted")
    weights: tuple[tuple[float, ...], ...] = msgspec.field(name="slopes")
    """A cascade of three logistic regressions: any punctuation, sentence end, question mark."""
    lexical_model: LexicalModel = msgspec.field(name="wording")


class ErrorProfile(msgspec.Struct, frozen=True, omit_defaults=True):
    reference_words: int
    word_error_rate: float
    deleted: dict[str, float]
    """The rate for each word class: filler, short or long. Likewise `substituted`."""
    substituted: dict[str, float]
    inserted: float
    burstiness: float
    """The correlation between errors on consecutive words."""
    merge_rate: float = msgspec.field(name="absorbed")
    """The fraction of deleted words whose duration is merged into a neighbor, leaving no pause."""
    jitter_s: float
    filler_substitutes: dict[str, int]
    omission_rates: dict[str, float] = msgspec.field(name="tidied", default={})
    """The fraction of each disfluency type that is omitted, before any other error."""
    punctuation: PunctuationProfile | None = msgspec.field(name="marks", default=None)


@cache
def load_bundled_profile(file_name: str = FIRST_PASS_PROFILE) -> ErrorProfile:
    content = (resources.files("streamer_models") / file_name).read_bytes()
    return msgspec.json.decode(content, type=ErrorProfile)


def _classify_word(word: Word) -> str:
    token = normalize_word(word.word)
    if token in FILLERS or is_word_fragment(word.word):
        return "filler"
    return "short" if len(token) <= 3 else "long"


def _classify_disfluencies(words: Sequence[Word]) -> list[str | None]:
    """Return each word's disfluency type, or None. In a repetition, the first copy is disfluent."""
    tokens = [normalize_word(word.word) for word in words]
    types: list[str | None] = [None] * len(words)
    for index, word in enumerate(words):
        for length in (1, 2):
            if tokens[index : index + length] == tokens[index + length : index + 2 * length]:
                types[index : index + length] = ["repeat"] * length
        if is_word_fragment(word.word) or tokens[index] in _HESITATIONS:
            types[index] = "hesitation"
    return types


def measure_profile(
    pairs: Iterable[tuple[Sequence[Word], Sequence[Word]]], omits_disfluencies: bool = False
) -> ErrorProfile:
    """Estimate error rates from (reference, hypothesis) word sequences.

    With `omits_disfluencies`, omitted disfluencies are counted separately from deletions.
    """
    omissions: dict[str, list[bool]] = defaultdict(list)
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    substitutes: Counter[str] = Counter()
    is_error, is_merged, shifts_s = [], [], []
    edit_count = word_count = insertion_count = 0
    for reference, hypothesis in pairs:
        alignment = align_words(reference, hypothesis)
        aligned_words = dict(zip(alignment, hypothesis, strict=True))
        insertion_count += alignment.count(None)
        pair_edits, pair_words = count_word_errors(reference, hypothesis)
        edit_count, word_count = edit_count + pair_edits, word_count + pair_words
        disfluencies = _classify_disfluencies(reference)
        for index, word in enumerate(reference):
            aligned, midpoint = aligned_words.get(index), (word.start + word.end) / 2
            if disfluency := disfluencies[index] if omits_disfluencies else None:
                omissions[disfluency].append(aligned is None)
            if aligned is None:
                outcome = "deleted"
                is_merged.append(any(other.start < midpoint < other.end for other in hypothesis))
                if disfluency:
                    continue
            elif normalize_word(aligned.word) == normalize_word(word.word):
                outcome = "correct"
                shifts_s.append(abs(aligned.start - word.start))
            else:
                outcome = "substituted"
                substitutes[normalize_word(aligned.word)] += _classify_word(word) == "filler"
            outcomes[_classify_word(word)][outcome] += 1
            is_error.append(outcome != "correct")
    deleted, substituted = (
        {name: round(counts[outcome] / counts.total(), 3) for name, counts in outcomes.items()}
        for outcome in ("deleted", "substituted")
    )
    return ErrorProfile(
        word_count,
        round(edit_count / word_count, 3),
        deleted,
        substituted,
        round(insertion_count / word_count, 3),
        round(correlation(is_error[:-1], is_error[1:]), 3),
        round(sum(is_merged) / len(is_merged), 3),
        round(median(shifts_s) / _NORMAL.inv_cdf(0.75), 3),
        {word: count for word, count in substitutes.most_common() if count >= 2},
        {name: round(fmean(flags), 3) for name, flags in sorted(omissions.items())},
    )


class _ErrorSimulator:
    def __init__(self, meeting: LabeledMeeting, profile: ErrorProfile, rate: float, seed: int):
        self._profile, self._rng = profile, random.Random(f"{meeting.name}/{seed}")
        self._rate_scale = rate / profile.word_error_rate
        # Errors come in bursts, because they follow a latent difficulty that is an AR(1) process.
        self._difficulty, self._autocorrelation = 0.0, math.sin(math.pi / 2 * profile.burstiness)
        self._words_by_class = defaultdict(list)
        for word in chain.from_iterable(act.words for act in meeting.acts):
            self._words_by_class[_classify_word(word)].append(normalize_word(word.word))
        self._words_by_class["filler"] = list(Counter(profile.filler_substitutes).elements())

    def corrupt_words(self, reference: SpeakerWords) -> Iterator[tuple[Word, int]]:
        """Return the simulated words, each with the index of its reference act."""
        rng, profile, omission_rates = self._rng, self._profile, self._profile.omission_rates
        output: list[tuple[Word, int]] = []
        disfluencies = _classify_disfluencies(reference.words)
        for word, act_index, disfluency in zip(
            reference.words, reference.act_indices, disfluencies, strict=True
        ):
            is_omitted = disfluency in omission_rates and rng.random() < omission_rates[disfluency]
            text = None if is_omitted else self._corrupt_text(word)
            if text is None:
                is_adjacent = output and word.start - output[-1][0].end < _FRAME_S
                if is_adjacent and rng.random() < profile.merge_rate:
                    previous, previous_index = output.pop()
                    output.append((Word(previous.word, previous.start, word.end), previous_index))
            elif rng.random() < profile.inserted * self._rate_scale:
                boundary = word.start + (word.end - word.start) * 0.7
                output.append((Word(text, word.start, boundary), act_index))
                output.append((Word(self._sample_word("short"), boundary, word.end), act_index))
            else:
                output.append((Word(text, word.start, word.end), act_index))
        return self._jitter_times(output)

    def _sample_word(self, word_class: str) -> str:
        return self._rng.choice(self._words_by_class[word_class] or ["the"])

    def _corrupt_text(self, word: Word) -> str | None:
        """Return the recognized text of `word`, or None for a deletion."""
        word_class = _classify_word(word)
        deletion_rate = self._profile.deleted[word_class]
        error_rate = deletion_rate + self._profile.substituted[word_class]
        innovation = math.sqrt(1 - self._autocorrelation**2) * self._rng.gauss()
        self._difficulty = self._autocorrelation * self._difficulty + innovation
        # A recognizer loses fillers regardless of its accuracy on other words.
        scale = 1.0 if word_class == "filler" else self._rate_scale
        if _NORMAL.cdf(self._difficulty) >= error_rate * scale and not is_word_fragment(word.word):
            return normalize_word(word.word)
        is_deleted = self._rng.random() * error_rate < deletion_rate
        return None if is_deleted else self._sample_word(word_class)

    def _jitter_times(self, words: list[tuple[Word, int]]) -> Iterator[tuple[Word, int]]:
        """Perturb the times and quantize them to frames. Adjacent words remain adjacent."""

        def sample_frame(time_s: float) -> int:
            return round(self._rng.gauss(time_s, self._profile.jitter_s) / _FRAME_S)

        previous_end_s, end = -1.0, 0
        for word, act_index in words:
            is_adjacent = word.start - previous_end_s < 2 * _FRAME_S
            start = end if is_adjacent else max(end, sample_frame(word.start))
            previous_end_s, end = word.end, max(start + 1, sample_frame(word.end))
            yield Word(word.word, round(start * _FRAME_S, 2), round(end * _FRAME_S, 2)), act_index


def simulate_errors(
    meeting: LabeledMeeting, profile: ErrorProfile, rate: float, seed: int = 0
) -> LabeledMeeting:
    """Corrupt `meeting` to a word error rate of about `rate`. Emptied acts are dropped."""
    simulator, words_by_act = _ErrorSimulator(meeting, profile, rate, seed), defaultdict(list)
    for reference in meeting.words_by_speaker.values():
        for word, act_index in simulator.corrupt_words(reference):
            words_by_act[act_index].append(word)
    acts = (meeting.acts[i]._replace(words=tuple(w)) for i, w in sorted(words_by_act.items()))
    corrupted = LabeledMeeting(meeting.name, tuple(acts))
    return (
        simulate_punctuation(corrupted, profile.punctuation, seed)
        if profile.punctuation
        else corrupted
    )


def simulate_punctuation(
    meeting: LabeledMeeting, profile: PunctuationProfile, seed: int
) -> LabeledMeeting:
    """Punctuate `meeting`, except for runs of acts that simulate a fallback to the first pass."""
    rng = np.random.default_rng(random.Random(f"{meeting.name}/{seed}").getrandbits(32))
    weights = np.array(profile.weights)
    weights[:, _ACT_FEATURES] *= rng.uniform(*_ACT_WEIGHT_RANGE)
    weights[0, 0] += rng.uniform(*_BIAS_RANGE)
    is_fallback = np.repeat(
        rng.random(len(meeting.acts)) < _UNPUNCTUATED_PROBABILITY, _UNPUNCTUATED_RUN_ACTS
    )
    words_by_act: list[list[Word]] = [[] for _ in meeting.acts]
    for words, act_indices in meeting.words_by_speaker.values():
        word_acts = [meeting.acts[index] for index in act_indices]
        features = np.array([*profile.lexical_model.generate_features(words, word_acts)])
        decisions = features @ weights.T > rng.logistic(size=(len(words), len(weights)))
        for word, index, level in zip(words, act_indices, decisions.cumprod(1).sum(1), strict=True):
            suffix = "" if is_fallback[index] else _PUNCTUATION_TEXT[Punctuation(level)]
            words_by_act[index].append(Word(word.word + suffix, word.start, word.end))
    acts = (act._replace(words=tuple(w)) for act, w in zip(meeting.acts, words_by_act, strict=True))
    return LabeledMeeting(meeting.name, tuple(acts))


def simulate_single_microphone(meeting: LabeledMeeting) -> LabeledMeeting:
    """Merge all speakers into one. In overlapped speech, only the earlier act's words remain."""
    acts, previous_end = list[LabeledAct](), 0.0
    for act in meeting.acts:
        if words := tuple(word for word in act.words if word.start >= previous_end):
            acts.append(LabeledAct(ROOM_CHANNEL, act.label, words, act.detail))
            previous_end = max(word.end for word in words)
    return LabeledMeeting(meeting.name, tuple(acts))
