"""Converts timed words to updates: a speech onset at a word's start, and the word at its end."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count

from streamer.core.types import RecognitionUpdate, Word

SPEAKER_CHANGE = ">>"
"""The text of a marker among a speaker's words. It ends the open act, and is never published."""


class WordClock:
    """Schedules words given in order of start. A late word is emitted late; `now` is monotonic."""

    def __init__(self) -> None:
        self.now = 0.0
        self._pending: dict[str, deque[Word]] = defaultdict(deque)
        self._latest_ends: dict[str, float] = defaultdict(float)
        self._end_heap: list[tuple[float, int, str]] = []
        self._tiebreaker = count()

    def add_word(self, speaker: str, word: Word) -> Iterator[RecognitionUpdate]:
        yield from self.advance_to(word.start)
        if not self._pending[speaker]:
            self.now = max(self.now, word.start)
            yield RecognitionUpdate(speaker, self.now, pending_speech_start=word.start)
        self._pending[speaker].append(word)
        # A word nested in a longer one is emitted after it, which preserves the speaker's order.
        end = self._latest_ends[speaker] = max(self._latest_ends[speaker], word.end)
        heapq.heappush(self._end_heap, (end, next(self._tiebreaker), speaker))

    def advance_to(self, time_s: float) -> Iterator[RecognitionUpdate]:
        while self._end_heap and self._end_heap[0][0] < time_s:
            end, _, speaker = heapq.heappop(self._end_heap)
            pending, self.now = self._pending[speaker], max(self.now, end)
            word = pending.popleft()
            is_marker = word.word == SPEAKER_CHANGE
            yield RecognitionUpdate(
                speaker,
                self.now,
                () if is_marker else (word,),
                pending_speech_start=pending[0].start if pending else None,
                ends_act=is_marker,
            )


def generate_word_updates(words: Iterable[tuple[str, Word]]) -> Iterator[RecognitionUpdate]:
    """Yield the updates for (speaker, word) pairs that are sorted by start."""
    clock = WordClock()
    for speaker, word in words:
        yield from clock.add_word(speaker, word)
    yield from clock.advance_to(math.inf)


def generate_speaker_updates(
    speaker_words: Mapping[str, Sequence[Word]],
) -> Iterator[RecognitionUpdate]:
    """Yield the updates for each speaker's words, which are sorted by start."""
    pairs = [(speaker, word) for speaker, words in speaker_words.items() for word in words]
    return generate_word_updates(sorted(pairs, key=lambda pair: pair[1].start))
