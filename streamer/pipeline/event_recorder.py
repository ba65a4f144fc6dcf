"""Annotates the processor's acts, appends its output to the session log, and resumes a log."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from streamer.core.errors import StreamerError
from streamer.core.events import NOT_ENGLISH, Act, Draft, Event, Gap
from streamer.core.types import AudioGap, ClockUpdate, RecognitionUpdate, SecondPassResult, Update
from streamer.model_store.loading import create_annotator
from streamer.pipeline.builder import PipelineComponents
from streamer.pipeline.processor import PendingUpdate, UpdateProcessor
from streamer.session_log.reader import LogRecord
from streamer.session_log.resume import ReplayVerifier, ResumeState
from streamer.sources.base import AudioSource
from streamer.utils.files import get_embeddings_path
from streamer.utils.formatting import describe_gap

_MIN_ENGLISH_ACT_S = 1.2
"""A shorter act may have escaped language identification, so it is no evidence of English."""


class EventRecorder:
    """Each method returns the events that are new, after logging them. Use it from one thread."""

    def __init__(
        self,
        components: PipelineComponents,
        processor: UpdateProcessor,
        on_warning: Callable[[str], None],
    ) -> None:
        self._components, self._processor, self._on_warning = components, processor, on_warning
        self._start, self._log = components.start, components.log
        self._verifier: ReplayVerifier | None = None
        self._annotator = create_annotator()
        self._has_english = self._has_other_language = False
        self.position_s = 0.0
        self.levels: tuple[float, ...] = ()

    def begin(self) -> list[Event]:
        """Start the log, or resume it.

        Live input continues after the log's end. A replay restarts from the beginning, and emits
        only what the log lacks.
        """
        state, source = self._components.resume_state, self._components.source
        for event in state.log.read_events() if state else ():
            self._track_language(event)
            if isinstance(event, Act):
                self._annotator.annotate(event)  # Restores the annotator's history.
        if state and not source.is_live:
            self._verifier = ReplayVerifier(state)
            return []
        events = self._record_events([self._start])
        if self._components.resource_paths.paths:
            self._append(self._components.resource_paths)
        return events + self._resume_live(state) if state else events

    def record(self, pending: Iterable[PendingUpdate]) -> list[Event]:
        """Wait for the second pass of `pending`, and decode it."""
        events: list[Event] = []
        for item in self._processor.collect(pending):
            if isinstance(item, Event):
                events += self._record_events([item])
            else:
                events += self._restart_if_diverged()
                self._record_update(item)
        return events

    def finish(self, has_ended: bool) -> list[Event]:
        """Commit the remaining words. Only with `has_ended` is there an `End` event."""
        events = self._restart_if_diverged() + self._record_events(self._processor.finish())
        if has_ended:
            events += self._record_events([self._processor.decoder.create_end_event()])
        if self._verifier and self._verifier.must_restart_decoder:
            return events + self.finish(has_ended)
        if has_ended and self._log:
            get_embeddings_path(self._log.path).unlink(missing_ok=True)
        elif checkpoint := self._components.checkpoint:
            checkpoint.write()
        return events

    def require_english(self) -> None:
        """Raise `StreamerError` if the meeting had speech in another language, and no English."""
        if self._has_other_language and not self._has_english:
            raise StreamerError(
                "The speech in this input is not English; Streamer transcribes only English."
            )

    def _resume_live(self, state: ResumeState) -> list[Event]:
        # The log has no audio, so words pending a second pass fall back to the first-pass result.
        for result in list(state.create_fallback_results()):
            self._append(result)
            state.apply_record(result)
        start, processor = self._start, self._processor
        events = self._restart_decoder(state, start.at)
        has_phrases = start.first_pass or start.mixed or state.diarized_channels
        if has_phrases and isinstance(self._components.source, AudioSource):
            events += self._record_events(processor.finish())
            processor.restart_decoder(start, processor.decoder.last_seq)
        return events + self.record([PendingUpdate(AudioGap(None, state.at, start.at, "restart"))])

    def _restart_if_diverged(self) -> list[Event]:
        """At the end of a resumed log whose acts differ from this run's, continue from its acts."""
        if not (self._log and self._verifier and self._verifier.must_restart_decoder):
            return []
        self._on_warning("The log's acts came from another version or model; they are unchanged.")
        self._verifier, state = None, ResumeState(self._log)
        return self._restart_decoder(state, state.at)

    def _restart_decoder(self, state: ResumeState, time_s: float) -> list[Event]:
        """Start a decoder that holds the logged words which are in no act yet."""
        start = replace(
            self._start, at=time_s, mixed=(*self._start.mixed, *state.diarized_channels)
        )
        self._processor.restart_decoder(start, state.last_seq)
        decode, updates = self._processor.decoder.process_update, state.get_uncommitted_updates()
        return self._record_events(event for update in updates for event in decode(update))

    def _record_update(self, update: Update) -> None:
        if isinstance(update, ClockUpdate):
            self.position_s, self.levels = update
        elif isinstance(update, RecognitionUpdate):
            self.position_s = update.at
            if self._log and self._is_new(logged := replace(update, unstable_words=())):
                self._append(logged)
        elif isinstance(update, SecondPassResult):
            # The checkpoint comes first, so that every speaker ID in the log has an embedding.
            if checkpoint := self._components.checkpoint:
                checkpoint.update(self._processor.clusters, self.position_s)
            if self._is_new(update):
                self._append(update)

    def _record_events(self, events: Iterable[Event]) -> list[Event]:
        new_events: list[Event] = []
        for event in events:
            if isinstance(event, Draft):
                new_events.append(event)
            elif self._is_new(event):
                annotated = self._annotator.annotate(event) if isinstance(event, Act) else event
                new_events.append(annotated)
                self._append(annotated)
                self._track_language(event)
                if isinstance(event, Gap) and event.cause == NOT_ENGLISH and event.ongoing:
                    self._on_warning(f"{describe_gap(event)}.")
        return new_events

    def _track_language(self, event: Event) -> None:
        self._has_english |= (
            isinstance(event, Act) and event.end - event.start >= _MIN_ENGLISH_ACT_S
        )
        self._has_other_language |= isinstance(event, Gap) and event.cause == NOT_ENGLISH

    def _is_new(self, record: LogRecord) -> bool:
        return not self._verifier or self._verifier.is_new(record)

    def _append(self, record: LogRecord) -> None:
        if self._log:
            self._log.append(record)
