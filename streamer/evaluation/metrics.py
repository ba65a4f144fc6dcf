"""Dialogue act error metrics and the word diarization error rate, as additive counts.

The act metrics are those of Zimmermann et al. (2005) and Dielmann and Renals (2007). DER is the
dialogue act error rate, and DSER is the dialogue act segmentation error rate.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from streamer.core.text import normalize_word
from streamer.core.types import Word
from streamer.corpora.base import LabeledMeeting

NO_ACT = -1
MISSED = "(missed)"
"""The column of the confusion matrix for deleted acts."""

_PUBLISHED_METRICS = {
    "nist_su": ("boundary_errors", "acts"),
    "dser": ("segmentation_error_acts", "acts"),
    "strict_segmentation": ("segmentation_error_words", "words"),
    "boundary": ("boundary_errors", "words"),
    "nist_su_recognition": ("labeled_boundary_errors", "acts"),
    "der": ("recognition_error_acts", "acts"),
    "strict": ("recognition_error_words", "words"),
    "lenient": ("mislabeled_words", "words"),
}
METRICS = {
    **_PUBLISHED_METRICS,
    "word_errors": ("word_edits", "reference_words"),
    "wrong_person": ("misattributed_nonoverlap_words", "nonoverlap_words"),
    "wrong_person_with_overlap": ("misattributed_words", "attributed_words"),
    # These three sum to DER.
    "unheard": ("deleted_acts", "acts"),
    "miscut": ("missegmented_acts", "acts"),
    "mislabelled": ("mislabeled_acts", "acts"),
}
"""Maps each key of `errors` in `evaluate --json` to its numerator and denominator in `counts`."""

_COLLAR_S = 0.1
_MAX_ENROLLMENT_PAUSE_S = 0.5

type Span = tuple[float, float]


@dataclass
class ErrorCounts:
    counts: Counter[str] = field(default_factory=Counter)
    reference: Counter[str] = field(default_factory=Counter)
    """Acts by label, as are `predicted` and `correct`."""
    predicted: Counter[str] = field(default_factory=Counter)
    correct: Counter[str] = field(default_factory=Counter)
    confusion: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Reference acts by (reference label, predicted label of most of their words)."""

    def add(self, other: ErrorCounts) -> None:
        for name, counter in vars(self).items():
            counter.update(getattr(other, name))

    def compute_rate(self, metric: str) -> float:
        """Return one of `METRICS`, in percent."""
        numerator, denominator = METRICS[metric]
        return 100 * self.counts[numerator] / max(self.counts[denominator], 1)

    def count_deleted_act(self, label: str, word_count: int) -> None:
        """Count a reference act without any recognized word as an error in every metric."""
        for numerator, unit in set(_PUBLISHED_METRICS.values()) - {METRICS["boundary"]}:
            self.counts[numerator] += word_count if unit == "words" else 1
        self.counts.update(acts=1, deleted_acts=1, words=word_count)
        self.reference[label] += 1
        self.confusion[label, MISSED] += 1


def _group_words_by_act(act_indices: Sequence[int]) -> dict[int, list[int]]:
    word_indices = defaultdict(list)
    for word_index, act_index in enumerate(act_indices):
        word_indices[act_index].append(word_index)
    return word_indices


def score_words(
    reference: Sequence[int],
    reference_labels: Sequence[str],
    predicted: Sequence[int],
    predicted_labels: Sequence[str],
) -> tuple[ErrorCounts, set[int]]:
    """Score one speaker, given the `reference` and `predicted` act index of each word.

    Return the counts, and the indices of the predicted acts that are correct.
    """
    errors, correct_indices = ErrorCounts(), set[int]()
    reference_acts, predicted_acts = _group_words_by_act(reference), _group_words_by_act(predicted)
    counts, unassigned_count = errors.counts, len(reference_acts.pop(NO_ACT, ()))
    for name in ("segmentation_error_words", "recognition_error_words", "mislabeled_words"):
        counts[name] += unassigned_count
    for act_index, words in reference_acts.items():
        label, candidate = reference_labels[act_index], predicted[words[0]]
        word_labels = Counter(predicted_labels[predicted[index]] for index in words)
        errors.reference[label] += 1
        errors.confusion[label, max(word_labels, key=word_labels.__getitem__)] += 1
        counts["mislabeled_words"] += len(words) - word_labels[label]
        if predicted_acts[candidate] != words:
            counts.update(
                segmentation_error_acts=1, missegmented_acts=1, segmentation_error_words=len(words)
            )
        elif predicted_labels[candidate] != label:
            counts.update(mislabeled_acts=1)
        else:
            errors.correct[label] += 1
            correct_indices.add(candidate)
            continue
        counts.update(recognition_error_acts=1, recognition_error_words=len(words))
    reference_ends = {words[-1]: reference_labels[act] for act, words in reference_acts.items()}
    predicted_ends = {words[-1]: predicted_labels[act] for act, words in predicted_acts.items()}
    unmatched_count = len(reference_ends.keys() ^ predicted_ends.keys())
    mislabeled_count = sum(predicted_ends.get(i, tag) != tag for i, tag in reference_ends.items())
    counts.update(
        acts=len(reference_acts),
        words=len(reference),
        inserted_acts=sum(all(reference[i] == NO_ACT for i in w) for w in predicted_acts.values()),
        boundary_errors=unmatched_count,
        labeled_boundary_errors=unmatched_count + mislabeled_count,
    )
    errors.predicted.update(predicted_ends.values())
    return errors, correct_indices


def _find_concurrent_words(meeting: LabeledMeeting, word: Word) -> list[tuple[str, Word]]:
    """Return each (speaker, reference word) that contains the midpoint of `word`, with a collar."""
    midpoint = (word.start + word.end) / 2
    return [
        (speaker, other)
        for speaker, (words, _) in meeting.words_by_speaker.items()
        for other in words
        if other.start - _COLLAR_S <= midpoint <= other.end + _COLLAR_S
    ]


def _find_reference_speaker(meeting: LabeledMeeting, word: Word) -> tuple[str, bool] | None:
    """Return the speaker of `word` and whether nobody else was speaking, or None in silence.

    In overlapped speech, a reference word with the same text wins, and then the longest overlap.
    """

    def rank_candidate(candidate: tuple[str, Word]) -> tuple[bool, float]:
        other = candidate[1]
        overlap_s = min(other.end, word.end) - max(other.start, word.start)
        return normalize_word(other.word) == normalize_word(word.word), overlap_s

    if not (candidates := _find_concurrent_words(meeting, word)):
        return None
    return max(candidates, key=rank_candidate)[0], len(dict(candidates)) == 1


def match_speakers(word_counts: Counter[tuple[str, str]]) -> dict[str, str]:
    """Map clusters one-to-one to speakers, maximizing total `word_counts[cluster, speaker]`."""
    best: dict[frozenset[str], tuple[int, dict[str, str]]] = {frozenset(): (0, {})}
    for cluster in dict.fromkeys(cluster for cluster, _ in word_counts):
        speakers = [speaker for other, speaker in word_counts if other == cluster]
        for assigned, (count, mapping) in list(best.items()):
            for speaker in (speaker for speaker in speakers if speaker not in assigned):
                new_count = count + word_counts[cluster, speaker]
                if new_count > best.get(key := assigned | {speaker}, (0, {}))[0]:
                    best[key] = new_count, mapping | {cluster: speaker}
    return max(best.values(), key=lambda entry: entry[0])[1]


def score_speakers(
    meeting: LabeledMeeting,
    words_by_cluster: Mapping[str, Sequence[Word]],
    excluded_spans: Sequence[Span] = (),
) -> tuple[dict[str, str], Counter[str]]:
    """Return each cluster's reference speaker, and the counts for the word diarization error rate.

    A word that was recognized while nobody spoke has no reference speaker, and is not counted.
    """
    attributions = [
        (cluster, *reference)
        for cluster, words in words_by_cluster.items()
        for word in words
        if not any(start <= (word.start + word.end) / 2 <= end for start, end in excluded_spans)
        and (reference := _find_reference_speaker(meeting, word))
    ]
    speaker_map = match_speakers(Counter((cluster, name) for cluster, name, _ in attributions))
    counts = Counter[str]()
    for cluster, speaker, is_nonoverlap in attributions:
        is_error = speaker_map.get(cluster) != speaker
        counts.update(
            attributed_words=1,
            misattributed_words=is_error,
            nonoverlap_words=is_nonoverlap,
            misattributed_nonoverlap_words=is_nonoverlap and is_error,
        )
    return speaker_map, counts


def select_enrollment_spans(meeting: LabeledMeeting, duration_s: float) -> dict[str, list[Span]]:
    """Select `duration_s` from each speaker's longest non-overlapped segments, if available."""
    spans_by_speaker = {}
    for speaker, (words, _) in meeting.words_by_speaker.items():
        segments: list[Span] = []
        runs = groupby(words, lambda word: len(dict(_find_concurrent_words(meeting, word))) == 1)
        for run in (run for is_nonoverlap, run in runs if is_nonoverlap):
            for index, word in enumerate(run):
                is_continuation = index and word.start - segments[-1][1] < _MAX_ENROLLMENT_PAUSE_S
                segments.append((segments.pop()[0] if is_continuation else word.start, word.end))
        spans, remaining_s = [], duration_s
        for start, end in sorted(segments, key=lambda span: span[0] - span[1]):
            if remaining_s > 0:
                spans.append((start, min(end, start + remaining_s)))
                remaining_s -= end - start
        if remaining_s <= 0:
            spans_by_speaker[speaker] = spans
    return spans_by_speaker
