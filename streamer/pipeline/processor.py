"""The stages from first-pass words to events. Live runs, evaluation and training all use them.

    submit:   phrase segmenter -> diarizer -> start of the second pass
    collect:  second-pass result -> speaker numbering -> meeting decoder

No stage depends on a later one. So `submit` may run ahead on another thread, which lets second
passes overlap, and the output does not depend on how far ahead it is.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

from streamer.asr.first_pass import FirstPassOutput
from streamer.audio.vad_segmenter import SpeechChunk
from streamer.core.events import Event, Start
from streamer.core.types import (
    AudioGap,
    NotEnglish,
    Phrase,
    PhraseTranscript,
    SecondPassResult,
    Update,
)
from streamer.decoder.commit_policy import CommitRule
from streamer.decoder.meeting_decoder import MeetingDecoder
from streamer.decoder.phrase_segmenter import PhraseSegmenter
from streamer.decoder.scorers.model import Model
from streamer.decoder.second_pass import DraftHint
from streamer.diarization.diarizer import ChannelClusters, Diarizer, SpeakerNumbering

type PendingTranscript = Callable[[], PhraseTranscript]
"""Blocks until the second pass has finished the phrase."""


class SecondPassStage(Protocol):
    name: str

    def accept_audio(self, chunk: SpeechChunk) -> None: ...

    def submit(self, phrase: Phrase) -> PendingTranscript:
        """Start on `phrase`. The results are requested in the order of submission."""


class PendingUpdate(NamedTuple):
    """An update (None at the end of the input), with the phrases that it completed."""

    update: Update | None
    phrases: Sequence[tuple[Phrase, PendingTranscript]] = ()
    hints: Mapping[str, DraftHint] = {}
    clusters: ChannelClusters = {}  # noqa: RUF012


class UpdateProcessor:
    """Without `second_pass` or `diarizer`, any `SecondPassResult` must be part of the input."""

    def __init__(
        self,
        start: Start,
        model: Model,
        rule: CommitRule,
        *,
        drafts: bool = False,
        second_pass: SecondPassStage | None = None,
        diarizer: Diarizer | None = None,
    ) -> None:
        self._start, self._model, self._rule, self._emits_drafts = start, model, rule, drafts
        self._second_pass, self._diarizer = second_pass, diarizer
        self._creates_results = bool(second_pass or diarizer)
        # For a log, the segmenter only supplies the labels of drafts.
        needs_segmenter = self._creates_results or (drafts and (start.first_pass or start.mixed))
        self._segmenter = PhraseSegmenter(start, model, rule) if needs_segmenter else None
        self._numbering = SpeakerNumbering(diarizer.reserved_ids if diarizer else ())
        self.decoder = MeetingDecoder(start, model, rule)
        self.clusters: ChannelClusters = {}
        """The speaker clusters as of the last collected phrase, under their published IDs."""

    def process(self, items: Iterable[FirstPassOutput]) -> Iterator[Update | Event]:
        """Run all stages on this thread, through to the `End` event."""
        for item in items:
            yield from self.collect(self.submit([item]))
        yield from self.collect(self.submit_end())
        yield from self.finish()
        yield self.decoder.create_end_event()

    def submit(self, items: Iterable[FirstPassOutput]) -> list[PendingUpdate]:
        """Find the phrases in `items` and start their second pass, without waiting for it."""
        pending = []
        for item in items:
            if isinstance(item, SpeechChunk):
                if self._second_pass:
                    self._second_pass.accept_audio(item)
                if self._diarizer:
                    self._diarizer.accept_audio(item)
            elif self._segmenter:
                pending.append(self._submit_phrases(item, self._segmenter.process_update(item)))
            else:
                pending.append(PendingUpdate(item))
        return pending

    def submit_end(self) -> list[PendingUpdate]:
        """Submit the phrases that are still open at the end of the input."""
        return [self._submit_phrases(None, self._segmenter.finish())] if self._segmenter else []

    def collect(self, pending: Iterable[PendingUpdate]) -> Iterator[Update | Event]:
        """Yield each update and second-pass result, followed by the events that it causes."""
        for update, phrases, hints, clusters in pending:
            results = (self._collect_result(*phrase, clusters) for phrase in phrases)
            # A gap ends the open acts, so the phrases that it completed must precede it.
            parts = (results, [update]) if isinstance(update, AudioGap) else ([update], results)
            for item in filter(None, chain[Update | None](*parts)):
                yield item
                yield from self.decoder.process_update(item)
            if self._emits_drafts:
                yield from self.decoder.pop_drafts(
                    {channel: self._number_hint(channel, hint) for channel, hint in hints.items()}
                )

    def finish(self) -> list[Event]:
        """Commit the remaining words. The `End` event is not included."""
        return [
            *self.decoder.finish(),
            *(self.decoder.pop_drafts({}) if self._emits_drafts else ()),
        ]

    def restart_decoder(self, start: Start, last_seq: int) -> None:
        """Replace the decoder with an empty one, whose first act is `last_seq + 1`."""
        self.decoder = MeetingDecoder(start, self._model, self._rule, last_seq)

    def _submit_phrases(self, update: Update | None, phrases: list[Phrase]) -> PendingUpdate:
        second_pass, diarizer = self._second_pass, self._diarizer
        if diarizer:
            phrases = [part for phrase in phrases for part in diarizer.split_phrase(phrase)]
        submitted = [
            (phrase, second_pass.submit(phrase) if second_pass else lambda: None)
            for phrase in phrases
            if self._creates_results
        ]
        hints = {}
        if self._segmenter and self._emits_drafts:
            for channel, start, end, label in self._segmenter.pop_partial_results():
                speaker_id = diarizer.predict_speaker(channel, start, end) if diarizer else None
                hints[channel] = DraftHint(label, speaker_id)
        clusters = diarizer.copy_clusters() if diarizer and phrases else {}
        return PendingUpdate(update, submitted, hints, clusters)

    def _collect_result(
        self, phrase: Phrase, wait_for_transcript: PendingTranscript, clusters: ChannelClusters
    ) -> SecondPassResult:
        transcript, recognizer = wait_for_transcript(), self._start.first_pass_name
        if transcript is None:
            transcript = phrase.words
        elif self._second_pass:
            recognizer = self._second_pass.name
        words = () if isinstance(transcript, NotEnglish) else tuple(transcript)
        speaker_id = None
        if phrase.speaker in self._start.mixed:
            speaker_id = self._numbering.number_phrase(phrase, has_words=bool(words))
            self.clusters = self._numbering.rename_clusters(clusters)
        return SecondPassResult(
            speaker=phrase.speaker,
            at=phrase.completed_at,
            replaced_word_count=len(phrase.words),
            words=words,
            recognizer=recognizer,
            speaker_id=speaker_id,
            speaker_change_follows=phrase.speaker_change_follows,
            not_english=(phrase.start, phrase.end) if isinstance(transcript, NotEnglish) else None,
        )

    def _number_hint(self, channel: str, hint: DraftHint) -> DraftHint:
        if not (self._diarizer and channel in self._start.mixed):
            return hint
        return hint._replace(speaker_id=self._numbering.get_id(channel, hint.speaker_id))
