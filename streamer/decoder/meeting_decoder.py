"""Decodes all speakers of a meeting: updates in, events out.

The input is exactly what a session log stores, so a log decodes to the same acts without audio.
A channel with one speaker and one recognizer is decoded directly from its `RecognitionUpdate`s.
Any other channel is decoded from `SecondPassResult`s, by `SecondPassDecoder`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import UNSET

from streamer.core.events import Act, Draft, End, Event, Gap, Start
from streamer.core.types import CHUNK_S, AudioGap, RecognitionUpdate, SecondPassResult, Update
from streamer.decoder.commit_policy import CommitRule
from streamer.decoder.language_gaps import LanguageGaps
from streamer.decoder.scorers.model import Model
from streamer.decoder.second_pass import DraftHint, PartialAct, SecondPassDecoder
from streamer.decoder.speaker_decoder import CommittedAct, DecodedAct, SpeakerDecoders
from streamer.decoder.timeline import Timeline, TimelineStep


class MeetingDecoder:
    def __init__(self, start: Start, model: Model, rule: CommitRule, last_seq: int = 0) -> None:
        self._start, self.last_seq = start, last_seq
        self._model = model.for_second_pass() if start.first_pass else model
        self._timeline = Timeline(start.at)
        create_scorer = model.create_scorer_factory()
        self._single_pass = SpeakerDecoders(lambda _: model.create_decoder(create_scorer(), rule))
        self._second_pass = SecondPassDecoder(self._model, rule, self._timeline, start.mixed)
        self._language_gaps = LanguageGaps()
        self._unstable_words: dict[str, tuple[str, ...]] = {}
        """Has an entry for each channel that has had any word."""
        self._hints: dict[str, DraftHint] = defaultdict(DraftHint)
        self._drafts: dict[str, dict[str, tuple[str, int | None]]] = defaultdict(dict)
        """The text and label index of the last draft, by channel and speaker."""
        self._changed_channels: dict[str, None] = {}
        """An ordered set of the channels whose drafts may be stale."""

    def process_update(self, update: Update) -> list[Event]:
        """Return the acts and gaps that `update` completes."""
        if isinstance(update, RecognitionUpdate):
            return self._process_words(update)
        if isinstance(update, AudioGap):
            channels = [*self._unstable_words] if update.speaker is None else [update.speaker]
            events = self._advance(update.start) + self._close(channels)
            return events + self._create_gaps([update])
        events = self._advance(update.at)
        if isinstance(update, SecondPassResult) and self._start.uses_phrases(update.speaker):
            events += self._process_result(update)
        return events

    def finish(self) -> list[Event]:
        """Commit the remaining words, as if silence followed the last update."""
        events: list[Event] = []
        while (checkpoint := self._timeline.get_next_checkpoint()) < math.inf:
            events += self._advance(checkpoint)
        events += self._close([*self._unstable_words])
        return events + self._create_gaps(self._language_gaps.close_gaps())

    def create_end_event(self) -> End:
        start, now = self._start, self._round_time(self._timeline.now)
        return End(meeting=start.meeting, run=start.run, at=now, last_seq=self.last_seq)

    def pop_drafts(self, hints: Mapping[str, DraftHint]) -> list[Draft]:
        """Return the drafts that changed since the last call. `hints` are by channel."""
        self._hints |= hints
        drafts = []
        for channel in self._changed_channels:
            previous = self._drafts[channel]
            cleared = dict.fromkeys(previous, PartialAct([], None))
            for speaker, (words, label) in (cleared | self._get_partial_acts(channel)).items():
                if (draft := (" ".join(words), label)) != previous.get(speaker, ("", None)):
                    previous[speaker] = draft
                    drafts.append(self._create_draft(speaker, *draft))
        self._changed_channels.clear()
        return drafts

    def _process_words(self, update: RecognitionUpdate) -> list[Event]:
        channel = update.speaker
        events = self._create_gaps(self._language_gaps.close_expired_gaps(update.at))
        committed = self._second_pass.advance(update.at)
        steps = list(self._timeline.process_update(update))
        if self._start.uses_phrases(channel):
            committed += self._second_pass.process_update(update, steps)
        events += self._create_acts(committed)
        if not self._start.first_pass:
            events += self._create_gaps(self._language_gaps.apply_update(update))
        events += self._decode_single_pass(steps)
        if update.words or update.unstable_words or channel in self._unstable_words:
            self._unstable_words[channel] = update.unstable_words
            self._changed_channels[channel] = None
        return events + self._close([channel]) if update.ends_act else events

    def _process_result(self, result: SecondPassResult) -> list[Event]:
        self._unstable_words.setdefault(result.speaker, ())
        self._changed_channels[result.speaker] = None
        gaps = self._language_gaps.apply_update(result) if self._start.first_pass else []
        return self._create_gaps(gaps) + self._create_acts(self._second_pass.process_result(result))

    def _advance(self, until: float) -> list[Event]:
        events = self._create_acts(self._second_pass.advance(until))
        return events + self._decode_single_pass(list(self._timeline.advance(until)))

    def _decode_single_pass(self, steps: Sequence[TimelineStep]) -> list[Event]:
        self._changed_channels |= dict.fromkeys(step.speaker for step in steps)
        selected = (step for step in steps if not self._start.uses_phrases(step.speaker))
        return self._create_acts(self._single_pass.decode(selected))

    def _close(self, channels: Sequence[str]) -> list[Event]:
        """End the open acts of `channels`."""
        self._unstable_words |= dict.fromkeys(channels, ())
        self._changed_channels |= dict.fromkeys(channels)
        events = self._create_acts(self._single_pass.close(channels, self._timeline.now))
        for channel in channels:
            # A truncated log lacks its last second-pass results.
            if result := self._second_pass.create_fallback_result(
                channel, self._start.first_pass_name
            ):
                events += self._process_result(result)
        return events + self._create_acts(self._second_pass.close(channels))

    def _get_partial_acts(self, channel: str) -> dict[str, PartialAct]:
        unstable_words = self._unstable_words.get(channel, ())
        if self._start.uses_phrases(channel):
            is_english = channel not in self._language_gaps.non_english_channels
            hint = self._hints[channel] if is_english else None
            return self._second_pass.get_partial_acts(channel, unstable_words, hint)
        words, label = self._single_pass[channel].get_partial_result()
        texts = [*(word.word for word in words), *unstable_words]
        return {channel: PartialAct(texts, label if words else None)}

    def _round_time(self, time_s: float) -> float:
        """Round up to a whole chunk for audio, which is consumed one chunk at a time."""
        if self._start.source == "audio":
            time_s = math.ceil(time_s / CHUNK_S - 1e-6) * CHUNK_S
        return round(time_s, 6)

    def _create_acts(self, committed: Iterable[CommittedAct]) -> list[Event]:
        return [self._create_act(*entry) for entry in committed]

    def _create_act(self, speaker: str, act: DecodedAct, committed_at: float) -> Act:
        channel, recognizer = self._second_pass.get_channel(speaker), self._start.recogniser
        if self._start.uses_phrases(channel):
            recognizer = self._second_pass.pop_recognizer(speaker, len(act.words))
        self._changed_channels[channel] = None
        self.last_seq += 1
        calibration = self._model.tuning.calibration
        return Act(
            meeting=self._start.meeting,
            run=self._start.run,
            seq=self.last_seq,
            speaker=speaker,
            label=self._model.tags.labels[act.label],
            confidence=round(
                calibration.predict_probability(act.label, act.confidence_features), 3
            ),
            start=act.words[0].start,
            end=(end := max(word.end for word in act.words)),
            committed_at=max(self._round_time(committed_at), end),
            text=" ".join(word.word for word in act.words),
            words=act.words,
            recogniser=recognizer or UNSET,
        )

    def _create_draft(self, speaker: str, text: str, label: int | None) -> Draft:
        return Draft(
            meeting=self._start.meeting,
            run=self._start.run,
            speaker=speaker,
            label=None if label is None else self._model.tags.labels[label],
            text=text,
            at=self._round_time(self._timeline.now),
        )

    def _create_gaps(self, gaps: Iterable[AudioGap]) -> list[Event]:
        return [
            Gap(
                meeting=self._start.meeting,
                run=self._start.run,
                speaker=gap.speaker,
                start=round(gap.start, 3),
                end=round(gap.end, 3),
                reason=gap.reason,
                ongoing=gap.ongoing,
                cause=gap.cause or UNSET,
            )
            for gap in gaps
        ]
