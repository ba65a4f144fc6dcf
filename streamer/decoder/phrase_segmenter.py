"""Groups first-pass words into phrases, for diarization and the second pass.

A phrase is what the first-pass dialogue act decoder commits in one step, or a VAD segment in which
the first pass recognized no word.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from streamer.core.events import Start
from streamer.core.labels import is_backchannel
from streamer.core.types import AudioGap, Phrase, RecognitionUpdate, Update, Word, WordBoundaryScore
from streamer.decoder.commit_policy import CommitRule
from streamer.decoder.scorers.model import Model
from streamer.decoder.speaker_decoder import CommittedAct, SpeakerDecoders
from streamer.decoder.timeline import Timeline, TimelineStep


class _ChannelSegmenter:
    """Holds one channel's words and wordless VAD segments until they are part of a phrase."""

    def __init__(self, channel: str, start_s: float) -> None:
        self._channel, self._previous_end = channel, start_s
        self._words: deque[Word] = deque()
        self._lookahead_word: Word | None = None
        self._wordless_segments: deque[tuple[float, float]] = deque()
        self._speech_start: float | None = None
        self._segment_has_words = False

    def process_update(self, update: RecognitionUpdate) -> None:
        self._words += update.words
        self._lookahead_word = update.lookahead_word
        self._segment_has_words |= bool(update.words)
        if update.pending_speech_start is None:
            if self._speech_start is not None and not self._segment_has_words:
                self._wordless_segments.append((self._speech_start, update.at))
            self._speech_start, self._segment_has_words = None, False
        elif self._speech_start is None:
            self._speech_start = update.pending_speech_start

    def pop_phrases(self, scores: Sequence[WordBoundaryScore], now: float) -> Iterator[Phrase]:
        """Yield the complete phrases in time order. `scores` has one entry per committed word."""
        segments = self._wordless_segments
        if words := tuple(self._words.popleft() for _ in scores):
            end = max(word.end for word in words)
            while segments and segments[0][0] < end:
                segments.popleft()
            phrase = self._create_phrase(words[0].start, end, words, now)
            yield phrase._replace(boundary_scores=scores)
        while segments and not (self._words and self._words[0].start < segments[0][0]):
            start, end = segments.popleft()
            if (start := max(start, self._previous_end)) < end:
                yield self._create_phrase(start, end, (), now)

    def _create_phrase(
        self, start: float, end: float, words: tuple[Word, ...], now: float
    ) -> Phrase:
        next_word = self._words[0] if self._words else self._lookahead_word
        starts = [next_word.start if next_word else now, *(at for at, _ in self._wordless_segments)]
        previous_end, self._previous_end = min(self._previous_end, start), end
        return Phrase(self._channel, start, end, words, previous_end, max(min(starts), end), now)


class PhraseSegmenter:
    """Segments each channel whose acts come from `SecondPassDecoder`."""

    def __init__(self, start: Start, model: Model, rule: CommitRule) -> None:
        self._start, self._labels = start, model.tags.labels
        create_scorer, early_rule = model.create_scorer_factory(), rule.for_first_pass()
        # A diarized channel keeps the slower rule, as the extra audio also improves diarization.
        self._decoders = SpeakerDecoders(
            lambda channel: model.create_decoder(
                create_scorer(), rule if channel in start.mixed else early_rule
            )
        )
        self._timeline = Timeline(start.at)
        self._channels: dict[str, _ChannelSegmenter] = {}
        self._changed_channels: set[str] = set()

    def process_update(self, update: Update) -> list[Phrase]:
        """Return the phrases that `update` completes."""
        if isinstance(update, AudioGap):
            phrases = self._decode(self._timeline.advance(update.start))
            channels = [*self._decoders] if update.speaker is None else [update.speaker]
            return phrases + self._close(channels)
        if not isinstance(update, RecognitionUpdate):
            return self._decode(self._timeline.advance(update.at))
        if self._start.uses_phrases(channel := update.speaker):
            if channel not in self._channels:
                self._channels[channel] = _ChannelSegmenter(channel, self._start.at)
            self._channels[channel].process_update(update)
            self._changed_channels.add(channel)
        return self._decode(self._timeline.process_update(update))

    def finish(self) -> list[Phrase]:
        """Return the remaining phrases, as if silence followed the last update."""
        phrases = []
        while (checkpoint := self._timeline.get_next_checkpoint()) < math.inf:
            phrases += self._decode(self._timeline.advance(checkpoint))
        return phrases + self._close([*self._decoders])

    def pop_partial_results(self) -> Iterator[tuple[str, float, float, int | None]]:
        """Yield (channel, start, end, label index) of the open phrase of each changed channel."""
        now = self._timeline.now
        while self._changed_channels:
            channel = self._changed_channels.pop()
            words, label = self._decoders[channel].get_partial_result()
            yield channel, words[0].start if words else now, now, label if words else None

    def _decode(self, steps: Iterator[TimelineStep]) -> list[Phrase]:
        selected = [step for step in steps if step.speaker in self._channels]
        self._changed_channels.update(step.speaker for step in selected)
        return self._pop_phrases(self._decoders.decode(selected))

    def _close(self, channels: Sequence[str]) -> list[Phrase]:
        return self._pop_phrases(self._decoders.close(channels, self._timeline.now))

    def _pop_phrases(self, committed: Sequence[CommittedAct]) -> list[Phrase]:
        phrases: list[Phrase] = []
        for channel, segmenter in self._channels.items():
            scores = tuple(
                WordBoundaryScore(logit, is_backchannel(self._labels[act.label]))
                for speaker, act, _ in committed
                if speaker == channel
                for logit in act.boundary_logits
            )
            phrases += segmenter.pop_phrases(scores, self._timeline.now)
        # Without a second pass, nothing could find words in a wordless segment.
        return [phrase for phrase in phrases if phrase.words or self._start.first_pass]
