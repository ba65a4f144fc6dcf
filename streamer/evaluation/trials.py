"""A trial is one meeting's decoder input, with the reference act of each of its words."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from streamer.core.events import Act
from streamer.core.text import ROOM_CHANNEL
from streamer.core.types import RecognitionUpdate, SecondPassResult, Update, Word
from streamer.corpora.alignment import MAX_ALIGNMENT_GAP_S, align_words, count_word_errors
from streamer.corpora.base import LabeledAct, LabeledMeeting, SpeakerWords
from streamer.corpora.simulated_asr import load_bundled_profile, simulate_errors
from streamer.evaluation.metrics import NO_ACT, Span, score_speakers
from streamer.utils.formatting import join_spelled_letters

_NO_WORDS = SpeakerWords([], [])

type WordUpdate = RecognitionUpdate | SecondPassResult


@dataclass(frozen=True)
class Trial:
    name: str
    updates: Sequence[WordUpdate]
    reference: Sequence[LabeledAct]
    reference_act_indices: Mapping[str, Sequence[int]]
    """For each speaker's words, in order: an index into `reference`, or `NO_ACT`."""
    source: Literal["audio", "transcript"] = "transcript"
    word_counts: Mapping[str, int] = field(default_factory=dict)
    """The counts behind the word error rate and the word diarization error rate."""
    compute_delays_s: Sequence[float] = ()
    """For audio, the wall time from each update's `at` until it was ready."""
    has_single_recognizer: bool = False
    """If so, any `SecondPassResult` in `updates` only carries diarization."""

    @property
    def has_two_passes(self) -> bool:
        has_results = any(isinstance(update, SecondPassResult) for update in self.updates)
        return has_results and not self.has_single_recognizer

    @property
    def mixed_channels(self) -> tuple[str, ...]:
        return tuple(
            {u.speaker for u in self.updates if isinstance(u, SecondPassResult) and u.speaker_id}
        )

    @property
    def first_pass_updates(self) -> list[RecognitionUpdate]:
        return [update for update in self.updates if isinstance(update, RecognitionUpdate)]


def create_reference_trial(meeting: LabeledMeeting) -> Trial:
    act_indices = {
        speaker: words.act_indices for speaker, words in meeting.words_by_speaker.items()
    }
    return Trial(meeting.name, list(meeting.generate_updates()), meeting.acts, act_indices)


def create_simulated_trial(meeting: LabeledMeeting, word_error_rate: float) -> Trial:
    """Simulate errors, then align the result like a recognizer's, ignoring how it was made."""
    corrupted = simulate_errors(meeting, load_bundled_profile(), word_error_rate)
    return create_recognized_trial(meeting, list(corrupted.generate_updates()), "transcript")


def create_recognized_trial(
    meeting: LabeledMeeting,
    updates: Sequence[WordUpdate],
    source: Literal["audio", "transcript"],
    enrollment_spans: Sequence[Span] = (),
) -> Trial:
    """Align recognized `updates` with the reference `meeting`.

    On a shared microphone, each speaker cluster is aligned with its best-matching reference
    speaker, and word errors are counted regardless of speaker.
    """
    hypotheses = channel_hypotheses = collect_words(updates)
    speaker_map, counts, channels = {name: name for name in hypotheses}, Counter[str](), meeting
    if any(update.speaker == ROOM_CHANNEL for update in updates):
        speaker_map, counts = score_speakers(meeting, hypotheses, enrollment_spans)
        channels = meeting.merge_speakers()
        channel_hypotheses = {
            ROOM_CHANNEL: [w for u in select_final_updates(updates) for w in u.words]
        }
        if ROOM_CHANNEL in hypotheses:
            meeting, speaker_map = channels, {ROOM_CHANNEL: ROOM_CHANNEL}
    references = {
        k: meeting.words_by_speaker.get(speaker, _NO_WORDS) for k, speaker in speaker_map.items()
    }
    act_indices = {
        name: assign_reference_acts(words, references.get(name, _NO_WORDS), meeting.acts)
        for name, words in hypotheses.items()
    }
    for channel in channel_hypotheses.keys() | channels.words_by_speaker.keys():
        edit_count, word_count = count_word_errors(
            channels.words_by_speaker.get(channel, _NO_WORDS).words,
            channel_hypotheses.get(channel, []),
        )
        counts.update(word_edits=edit_count, reference_words=word_count)
    return Trial(meeting.name, updates, meeting.acts, act_indices, source, counts)


def select_final_updates(updates: Iterable[Update]) -> Sequence[WordUpdate]:
    """Return the updates whose words are published: the second pass's, if there is one."""
    word_updates = [u for u in updates if isinstance(u, RecognitionUpdate | SecondPassResult)]
    return [u for u in word_updates if isinstance(u, SecondPassResult)] or word_updates


def get_speaker(update: WordUpdate) -> str:
    return (isinstance(update, SecondPassResult) and update.speaker_id) or update.speaker


def collect_words(updates: Iterable[Update]) -> dict[str, list[Word]]:
    """Return each speaker's published words."""
    words: dict[str, list[Word]] = defaultdict(list)
    for update in select_final_updates(updates):
        words[get_speaker(update)] += update.words
    return words


def assign_reference_acts(
    words: Sequence[Word], reference: SpeakerWords, acts: Sequence[LabeledAct]
) -> list[int]:
    """Return the index in `acts` for each of the recognized `words`, or `NO_ACT`.

    An aligned word gets its reference word's act. An inserted word gets the act of the previous or
    next aligned word, whichever act is nearer, if it is within `MAX_ALIGNMENT_GAP_S`.
    """
    alignment = align_words(reference.words, words)
    assigned = [NO_ACT if index is None else reference.act_indices[index] for index in alignment]
    next_acts, previous_act = [*assigned, NO_ACT], NO_ACT
    for index in reversed(range(len(words))):
        if next_acts[index] == NO_ACT:
            next_acts[index] = next_acts[index + 1]
    for index, word in enumerate(words):
        if assigned[index] != NO_ACT:
            previous_act = assigned[index]
            continue
        gaps = [
            (max(acts[act].words[0].start - word.end, word.start - acts[act].words[-1].end), act)
            for act in (previous_act, next_acts[index])
            if act != NO_ACT
        ]
        if gaps and min(gaps)[0] <= MAX_ALIGNMENT_GAP_S:
            assigned[index] = min(gaps)[1]
    return assigned


class Prediction(NamedTuple):
    """A row of `--predictions`: a reference act, and the committed acts that contain its words."""

    meeting: str
    speaker: str
    start: float
    end: float
    label: str
    text: str
    predicted_label: str
    predicted_text: str
    outcome: str


def list_predictions(trial: Trial, acts: Sequence[Act]) -> list[Prediction]:
    """Return the rows in order of start time, or none if the meeting has no reference labels."""
    is_labeled = all(act.label for act in trial.reference)
    return sorted(_generate_predictions(trial, acts), key=lambda p: p.start) if is_labeled else []


def _generate_predictions(trial: Trial, acts: Sequence[Act]) -> Iterator[Prediction]:
    remaining = {speaker: iter(indices) for speaker, indices in trial.reference_act_indices.items()}
    word_counts = Counter(
        index for indices in trial.reference_act_indices.values() for index in indices
    )
    overlapping = defaultdict(list)
    for act in acts:
        indices = {next(remaining[act.speaker]) for _ in act.words} - {NO_ACT}
        for index in indices:
            overlapping[index].append(act)
        if not indices:
            location = (trial.name, act.speaker, act.start, act.end)
            yield Prediction(*location, "", "", *_format_acts([act]), "invented")
    for index, (speaker, label, words, _) in enumerate(trial.reference):
        location = (trial.name, speaker, words[0].start, words[-1].end)
        text = join_spelled_letters(" ".join(word.word for word in words))
        outcome = _classify_outcome(label, overlapping[index], word_counts[index])
        yield Prediction(*location, label, text, *_format_acts(overlapping[index]), outcome)


def _classify_outcome(label: str, acts: Sequence[Act], recognized_word_count: int) -> str:
    if not acts:
        return "not heard"
    if len(acts) > 1 or len(acts[0].words) != recognized_word_count:
        return "cut wrongly"
    return "right" if acts[0].label == label else "labelled wrongly"


def _format_acts(acts: Sequence[Act]) -> tuple[str, str]:
    texts = (join_spelled_letters(act.text) for act in acts)
    return " | ".join(act.label for act in acts), " | ".join(texts)
