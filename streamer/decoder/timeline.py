"""Converts all speakers' updates into per-speaker observations, with floor features.

A speaker's observations are words, lookahead words, and one `SilenceObservation` for each
checkpoint that the pause after a word reaches, which advances the decoder during silence. Training
uses the same sequence.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from streamer.core.text import normalize_word
from streamer.core.types import NO_ACOUSTICS, Acoustics, RecognitionUpdate, Word

_SPURT_GAP_S = 0.5
_MAX_ELAPSED_S = 30.0
_HANGOVER_S = 0.15
_TALK_TIME_DECAY_S = 6.0


class FloorState(NamedTuple):
    """Turn-taking features for one speaker. A spurt is speech with no pause of `_SPURT_GAP_S`.

    The holder is the other speaker who has, or last had, the floor. The `recent` fields are
    exponentially decayed talk times.
    """

    own_spurt_s: float
    own_recent_s: float
    others_recent_s: float
    others_speaking: int
    since_holder_began_s: float
    since_holder_stopped_s: float
    holder_first_token: str
    holder_last_token: str


@dataclass(slots=True)
class _Spurt:
    start: float = -_MAX_ELAPSED_S
    end: float = -_MAX_ELAPSED_S
    first_token: str = ""
    last_token: str = ""
    recent_talk_s: float = 0.0
    pending_speech_start: float | None = None

    def get_recent_talk_s(self, time_s: float) -> float:
        return self.recent_talk_s * math.exp(min(0.0, self.end - time_s) / _TALK_TIME_DECAY_S)


class FloorTracker:
    """Tracks each speaker's latest spurt."""

    def __init__(self) -> None:
        self._spurts: dict[str, _Spurt] = defaultdict(_Spurt)

    def set_pending_speech(self, speaker: str, start_s: float | None) -> None:
        self._spurts[speaker].pending_speech_start = start_s

    def add_word(self, speaker: str, token: str, start: float, end: float) -> None:
        spurt = self._spurts[speaker]
        if start - spurt.end >= _SPURT_GAP_S:
            spurt.start, spurt.first_token = start, token
        spurt.recent_talk_s = spurt.get_recent_talk_s(end) + min(end - start, 1.0)
        spurt.end, spurt.last_token = end, token

    def get_state(self, speaker: str, time_s: float) -> FloorState:
        own_spurt = self._spurts.get(speaker) or _Spurt()
        holder, since_stopped_s, since_began_s = _Spurt(), _MAX_ELAPSED_S, _MAX_ELAPSED_S
        speaking_count, others_recent_s = 0, 0.0
        for spurt in self._spurts.values():
            if spurt is own_spurt:
                continue
            start, silence_s = spurt.start, time_s - spurt.end
            if spurt.pending_speech_start is not None and spurt.pending_speech_start <= time_s:
                silence_s = 0.0
                if spurt.pending_speech_start - spurt.end >= _SPURT_GAP_S:
                    start = spurt.pending_speech_start
            elif silence_s >= _MAX_ELAPSED_S:
                continue
            if silence_s < _HANGOVER_S:
                silence_s = 0.0
                speaking_count += 1
            others_recent_s += spurt.get_recent_talk_s(time_s)
            # In overlapping speech, the speaker who started first holds the floor.
            if silence_s < since_stopped_s or (
                silence_s == since_stopped_s and time_s - start > since_began_s
            ):
                holder, since_stopped_s, since_began_s = spurt, silence_s, time_s - start
        return FloorState(
            max(own_spurt.end - own_spurt.start, 0.0),
            own_spurt.get_recent_talk_s(time_s),
            others_recent_s,
            speaking_count,
            min(max(since_began_s, 0.0), _MAX_ELAPSED_S),
            since_stopped_s,
            holder.first_token,
            holder.last_token,
        )


SILENCE_CHECKPOINTS_S = (0.2, 0.45, 0.9, 1.5, 2.3)


class WordObservation(NamedTuple):
    word: Word
    token: str
    pause_before_s: float
    acoustics: Acoustics
    floor: FloorState


class SilenceObservation(NamedTuple):
    """The pause after the speaker's last word has lasted at least `seconds`."""

    seconds: float
    floor: FloorState


class LookaheadObservation(NamedTuple):
    """An unstable hypothesis of the next word. It must not change a scorer's state."""

    observation: WordObservation


Observation = WordObservation | SilenceObservation | LookaheadObservation


class TimelineStep(NamedTuple):
    speaker: str
    at: float
    observation: Observation


@dataclass(slots=True)
class _Pause:
    start: float = -_MAX_ELAPSED_S
    checkpoint_index: int = len(SILENCE_CHECKPOINTS_S)
    pending_speech_start: float = math.inf

    def get_next_checkpoint(self) -> float:
        if self.checkpoint_index == len(SILENCE_CHECKPOINTS_S):
            return math.inf
        return self.start + SILENCE_CHECKPOINTS_S[self.checkpoint_index]


class Timeline:
    def __init__(self, now: float = 0.0, floor: FloorTracker | None = None) -> None:
        self.now = now
        self.floor = floor or FloorTracker()
        self._pauses: dict[str, _Pause] = defaultdict(_Pause)
        self._checkpoint_times: dict[str, float] = {}

    def get_next_checkpoint(self) -> float:
        """Return the time of the next silence checkpoint, assuming no further speech."""
        return min(self._checkpoint_times.values(), default=math.inf)

    def advance(self, until: float) -> Iterator[TimelineStep]:
        """Advance the clock to `until`. With `math.inf`, it stops at the last checkpoint."""
        while self._checkpoint_times:
            speaker = min(self._checkpoint_times, key=self._checkpoint_times.__getitem__)
            if self._checkpoint_times[speaker] > until:
                break
            self.now = max(self.now, self._checkpoint_times[speaker])
            yield self._emit_checkpoint(speaker)
            self._schedule_checkpoint(speaker)
        if until < math.inf:
            self.now = max(self.now, until)

    def process_update(self, update: RecognitionUpdate) -> Iterator[TimelineStep]:
        yield from self.advance(update.at)
        speaker, pause = update.speaker, self._pauses[update.speaker]
        self.floor.set_pending_speech(speaker, update.pending_speech_start)
        for index, word in enumerate(update.words):
            # A recognizer may report a pause only with the word that ends it.
            while pause.get_next_checkpoint() <= word.start:
                yield self._emit_checkpoint(speaker)
            self.floor.add_word(speaker, normalize_word(word.word), word.start, word.end)
            acoustics = update.acoustics[index] if update.acoustics else NO_ACOUSTICS
            observation = self._create_word_observation(speaker, word, acoustics)
            pause.start, pause.checkpoint_index = max(pause.start, word.end), 0
            yield TimelineStep(speaker, self.now, observation)
        pause.pending_speech_start = (
            math.inf if update.pending_speech_start is None else update.pending_speech_start
        )
        self._schedule_checkpoint(speaker)
        yield from self.advance(update.at)
        if update.lookahead_word:
            observation = self._create_word_observation(speaker, update.lookahead_word)
            yield TimelineStep(speaker, self.now, LookaheadObservation(observation))

    def _create_word_observation(
        self, speaker: str, word: Word, acoustics: Acoustics = NO_ACOUSTICS
    ) -> WordObservation:
        pause_s = min(max(word.start - self._pauses[speaker].start, 0.0), _MAX_ELAPSED_S)
        floor = self.floor.get_state(speaker, word.end)
        return WordObservation(word, normalize_word(word.word), pause_s, acoustics, floor)

    def _emit_checkpoint(self, speaker: str) -> TimelineStep:
        pause = self._pauses[speaker]
        floor = self.floor.get_state(speaker, pause.get_next_checkpoint())
        silence = SilenceObservation(SILENCE_CHECKPOINTS_S[pause.checkpoint_index], floor)
        pause.checkpoint_index += 1
        return TimelineStep(speaker, self.now, silence)

    def _schedule_checkpoint(self, speaker: str) -> None:
        pause = self._pauses[speaker]
        checkpoint_time = pause.get_next_checkpoint()
        if checkpoint_time <= pause.pending_speech_start and checkpoint_time < math.inf:
            self._checkpoint_times[speaker] = checkpoint_time
        else:
            self._checkpoint_times.pop(speaker, None)


def generate_steps(updates: Iterable[RecognitionUpdate]) -> Iterator[TimelineStep]:
    """Yield the observations of a whole meeting."""
    timeline = Timeline()
    for update in updates:
        yield from timeline.process_update(update)
    yield from timeline.advance(math.inf)
