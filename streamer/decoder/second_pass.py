"""Decodes second-pass words into acts, using the first pass's floor, prosody and lookahead.

There is one decoder per speaker: a single-speaker channel, or a speaker ID on a diarized channel.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from streamer.core.text import format_speaker_id
from streamer.core.types import NO_ACOUSTICS, Acoustics, RecognitionUpdate, SecondPassResult, Word
from streamer.decoder.commit_policy import CommitRule
from streamer.decoder.prosody import AcousticsNormalizer
from streamer.decoder.scorers.model import Model
from streamer.decoder.speaker_decoder import CommittedAct, SpeakerDecoders
from streamer.decoder.timeline import (
    FloorState,
    FloorTracker,
    LookaheadObservation,
    Timeline,
    TimelineStep,
    WordObservation,
)

_END_TOLERANCE_S = 0.15
"""Words of the two passes correspond if their end times differ by less than this."""
_MAX_INTERJECTION_WORDS = 2
"""After a speaker change, the previous speaker's pause starts once more words than this follow."""
_SPEAKER_CHANGE_JOIN_COST = -1.5
"""Favors an open act: a boundary at a speaker change is no evidence that the speaker finished."""


class DraftHint(NamedTuple):
    """Estimates for the words of a channel that are not yet part of a phrase."""

    label: int | None = None
    speaker_id: str | None = None


class PartialAct(NamedTuple):
    """A speaker's uncommitted words, and the most likely label index of the first act in them."""

    words: list[str]
    label: int | None


def _find_nearest_end(observations: Iterable[WordObservation], time_s: float) -> WordObservation:
    return min(observations, key=lambda observation: abs(observation.word.end - time_s))


def _match_acoustics(word: Word, first_pass: Sequence[WordObservation]) -> Acoustics:
    """Match by end time, because the features predict the boundary after a word."""
    if not first_pass:
        return NO_ACOUSTICS
    nearest = _find_nearest_end(first_pass, word.end)
    return (
        nearest.acoustics if abs(nearest.word.end - word.end) < _END_TOLERANCE_S else NO_ACOUSTICS
    )


class _DelayedFloorTracker(FloorTracker):
    """Second-pass words arrive a phrase late, so other channels' state is the first pass's."""

    def __init__(
        self,
        first_pass: FloorTracker,
        pending_words: Mapping[str, Sequence[WordObservation]],
        channels: Mapping[str, str],
    ) -> None:
        super().__init__()
        self._first_pass, self._pending_words, self._channels = first_pass, pending_words, channels

    def set_pending_speech(self, speaker: str, start_s: float | None) -> None:
        # Pending speech on a diarized channel may belong to any of its speakers.
        super().set_pending_speech(speaker, None if speaker in self._channels else start_s)

    def get_state(self, speaker: str, time_s: float) -> FloorState:
        channel = self._channels.get(speaker, speaker)
        own, pending = super().get_state(speaker, time_s), self._pending_words[channel]
        if pending and pending[0].word.start < time_s < pending[-1].word.end + _END_TOLERANCE_S:
            recorded = _find_nearest_end(pending, time_s).floor
        else:
            recorded = self._first_pass.get_state(channel, time_s)
        if channel != speaker and own.since_holder_stopped_s < recorded.since_holder_stopped_s:
            return own
        return recorded._replace(own_spurt_s=own.own_spurt_s, own_recent_s=own.own_recent_s)


class SecondPassDecoder:
    def __init__(
        self,
        model: Model,
        rule: CommitRule,
        first_pass: Timeline,
        diarized_channels: Sequence[str] = (),
    ) -> None:
        create_scorer, self._diarized_channels = model.create_scorer_factory(), diarized_channels
        self._decoders = SpeakerDecoders(lambda _: model.create_decoder(create_scorer(), rule))
        self._join_cost = math.inf if model.tuning.join_cost is None else model.tuning.join_cost
        self._pending_words: dict[str, deque[WordObservation]] = defaultdict(deque)
        """By channel: the first-pass words that no `SecondPassResult` has replaced yet."""
        self._channels: dict[str, str] = {}
        """By speaker ID, for diarized channels."""
        self._last_speakers: dict[str, str] = {}
        self._before_speaker_change: set[str] = set()
        """The speakers whose last words were followed by another speaker's."""
        self._normalizers: dict[str, AcousticsNormalizer] = defaultdict(AcousticsNormalizer)
        floor = _DelayedFloorTracker(first_pass.floor, self._pending_words, self._channels)
        self._first_pass, self._timeline = first_pass, Timeline(first_pass.now, floor)
        self._last_updates: dict[str, RecognitionUpdate] = {}
        self._word_recognizers: dict[str, deque[str]] = defaultdict(deque)

    def get_channel(self, speaker: str) -> str:
        return self._channels.get(speaker, speaker)

    def advance(self, until: float) -> list[CommittedAct]:
        return self._decode_each(self._timeline.advance(until))

    def process_update(
        self, update: RecognitionUpdate, steps: Iterable[TimelineStep]
    ) -> list[CommittedAct]:
        """Queue the words of `update`. `steps` are the first-pass timeline's output for it."""
        pending = self._pending_words[update.speaker]
        had_next_word = bool(pending)
        pending += (item for _, _, item in steps if isinstance(item, WordObservation))
        self._last_updates[update.speaker] = update
        speakers = self._list_speakers(update.speaker)
        if had_next_word:
            speakers = [speaker for speaker in speakers if self._has_lost_floor(speaker)]
        return self._update_lookahead(speakers, update.at)

    def process_result(self, result: SecondPassResult) -> list[CommittedAct]:
        """Replace the channel's oldest pending words with those of `result`, and decode them."""
        channel, speaker = result.speaker, result.speaker_id or result.speaker
        pending = self._pending_words[channel]
        replaced = list(islice(pending, result.replaced_word_count))
        acoustics = tuple(_match_acoustics(word, replaced) for word in result.words)
        if result.speaker_id:
            self._channels[speaker] = channel
            acoustics = tuple(map(self._normalizers[speaker].normalize, acoustics))
            if result.words:
                self._last_speakers[channel] = speaker
                changes = self._before_speaker_change
                (changes.add if result.speaker_change_follows else changes.discard)(speaker)
        next_start, next_word = self._get_lookahead(speaker, len(replaced))
        update = RecognitionUpdate(
            speaker, result.at, result.words, acoustics, next_start, lookahead_word=next_word
        )
        steps = list(self._timeline.process_update(update))
        for _ in replaced:
            pending.popleft()
        self._word_recognizers[speaker] += [result.recognizer] * len(result.words)
        others = [other for other in self._list_speakers(channel) if other != speaker]
        return self._update_lookahead(others, result.at) + (self._decode(steps) if steps else [])

    def create_fallback_result(self, channel: str, recognizer: str) -> SecondPassResult | None:
        """Return a result that keeps the pending first-pass words of `channel`, if it has any."""
        if not (words := tuple(item.word for item in self._pending_words[channel])):
            return None
        speaker_id = self._get_last_speaker(channel) if channel in self._diarized_channels else None
        now = self._first_pass.now
        return SecondPassResult(channel, now, len(words), words, recognizer, speaker_id)

    def close(self, channels: Iterable[str]) -> list[CommittedAct]:
        speakers = [speaker for channel in channels for speaker in self._list_speakers(channel)]
        return self._decoders.close(speakers, self._timeline.now)

    def pop_recognizer(self, speaker: str, word_count: int) -> str:
        """Return the recognizer of most words of `speaker`'s next act. Call it once per act."""
        names = self._word_recognizers[speaker]
        return Counter(names.popleft() for _ in range(word_count)).most_common(1)[0][0]

    def get_partial_acts(
        self, channel: str, unstable_words: Sequence[str], hint: DraftHint | None
    ) -> dict[str, PartialAct]:
        """Return the open words by speaker. Without `hint`, first-pass words are left out."""
        partial_acts = {}
        for speaker in self._list_speakers(channel):
            words, label = self._decoders[speaker].get_partial_result()
            partial_acts[speaker] = PartialAct([w.word for w in words], label if words else None)
        pending = [item.word.word for item in self._pending_words[channel]]
        if hint and (pending or unstable_words):
            speaker = hint.speaker_id or self._get_last_speaker(channel)
            texts, label = partial_acts.get(speaker, PartialAct([], None))
            label = label if texts else hint.label if pending else None
            partial_acts[speaker] = PartialAct([*texts, *pending, *unstable_words], label)
        return partial_acts

    def _list_speakers(self, channel: str) -> list[str]:
        speakers = [speaker for speaker, other in self._channels.items() if other == channel]
        return speakers if channel in self._diarized_channels else [*speakers, channel]

    def _get_last_speaker(self, channel: str) -> str:
        if channel not in self._diarized_channels:
            return channel
        return self._last_speakers.get(channel) or format_speaker_id(channel, 1)

    def _has_lost_floor(self, speaker: str, replaced_count: int = 0) -> bool:
        return (
            speaker in self._before_speaker_change
            and self._last_speakers.get(channel := self._channels[speaker]) == speaker
            and len(self._pending_words[channel]) - replaced_count > _MAX_INTERJECTION_WORDS
        )

    def _get_lookahead(
        self, speaker: str, replaced_count: int = 0
    ) -> tuple[float | None, Word | None]:
        """Return the earliest start of `speaker`'s next word, and that word if it is known."""
        channel = self.get_channel(speaker)
        pending = self._pending_words[channel]
        last_update = self._last_updates.get(channel, RecognitionUpdate(channel, 0))
        start, word = last_update.pending_speech_start, last_update.lookahead_word
        if replaced_count < len(pending):
            start, word = pending[replaced_count].word.start, pending[replaced_count].word
        is_last_speaker = self._last_speakers.get(channel, speaker) == speaker
        if speaker in self._before_speaker_change or not is_last_speaker:
            return None if self._has_lost_floor(speaker, replaced_count) else start, None
        return start, word

    def _update_lookahead(self, speakers: Iterable[str], now: float) -> list[CommittedAct]:
        committed = []
        for speaker in speakers:
            start, word = self._get_lookahead(speaker)
            update = RecognitionUpdate(
                speaker, now, pending_speech_start=start, lookahead_word=word
            )
            committed += self._decode_each(self._timeline.process_update(update))
        return committed

    def _decode_each(self, steps: Iterable[TimelineStep]) -> list[CommittedAct]:
        """Decide after each step, as a longer pause or the next word may end an open act."""
        return [committed for step in steps for committed in self._decode([step])]

    def _decode(self, steps: Sequence[TimelineStep]) -> list[CommittedAct]:
        speaker, now, last = steps[-1]
        decoder, acts = self._decoders[speaker], []
        for _, _, observation in steps:
            if not isinstance(observation, LookaheadObservation):
                acts += decoder.accept_observation(observation)
        is_before_change = speaker in self._before_speaker_change
        acts += decoder.commit_best_path(
            last if isinstance(last, LookaheadObservation) else None,
            _SPEAKER_CHANGE_JOIN_COST if is_before_change else self._join_cost,
        )
        return [CommittedAct(speaker, act, now) for act in acts]
