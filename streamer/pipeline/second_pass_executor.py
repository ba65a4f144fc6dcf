"""Runs the second pass on worker threads, with timeouts and load shedding for live input."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

from streamer.asr.second_pass import (
    CONTEXT_GAP_S,
    CONTEXT_SPAN_S,
    ScoredWords,
    SecondPassRecognizer,
)
from streamer.audio.buffer import AudioBuffer
from streamer.audio.vad_segmenter import SpeechChunk
from streamer.core.errors import StreamerError
from streamer.core.types import CHUNK_S, NotEnglish, Phrase, PhraseTranscript, Word
from streamer.pipeline.processor import PendingTranscript
from streamer.sources.base import Source
from streamer.utils.concurrency import WorkerThread

LIVE_TIMEOUT_S, REPLAY_TIMEOUT_S = 30.0, 600.0
"""Timeout per phrase; long enough that CPU contention does not trigger it."""
SHUTDOWN_TIMEOUT_S = 5.0
SKIP_BACKLOG_S, ABANDON_BACKLOG_S = 1.5, 3.0
"""Source backlog above which a phrase is not started, or no longer awaited. Audio drops at 4 s."""


class _SkippedError(Exception):
    """The phrase was not transcribed, because the pipeline is overloaded."""


class _Job(NamedTuple):
    phrase: Phrase
    worker: WorkerThread
    future: Future[ScoredWords]


class SecondPassExecutor:
    """Transcribes independent phrases concurrently.

    A phrase that closely follows another on its channel needs that one's words as context, so it is
    queued on the same worker. One thread may submit while another waits for results.
    """

    def __init__(
        self,
        recognizer: SecondPassRecognizer,
        source: Source | None = None,
        on_warning: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.name, self._recognizer, self._on_warning = recognizer.name, recognizer, on_warning
        self._source = source or Source(())
        self._workers = [WorkerThread("second-pass") for _ in range(recognizer.max_concurrency)]
        self._jobs: list[_Job] = []
        """Those that are unfinished, or recent enough to be context."""
        self._abandoned: set[Future[ScoredWords]] = set()
        self._timeout_s = LIVE_TIMEOUT_S if self._source.is_live else REPLAY_TIMEOUT_S
        self._non_english_channels: set[str] = set()
        self._has_warned = False
        self.last_skipped_at = -math.inf

    def accept_audio(self, chunk: SpeechChunk) -> None:
        self._recognizer.accept_audio(chunk)

    def submit(self, phrase: Phrase) -> PendingTranscript:
        if (audio := self._recognizer.extract_audio(phrase)) is None:
            return lambda: ()
        if self._is_stalled():
            return partial(self._skip, phrase)
        self._jobs = [
            job
            for job in self._jobs
            if not job.future.done()
            or job.phrase.speaker != phrase.speaker
            or phrase.start - job.phrase.end <= CONTEXT_SPAN_S
        ]
        context = [job for job in self._jobs if job.phrase.speaker == phrase.speaker]
        if context and phrase.start - context[-1].phrase.end <= CONTEXT_GAP_S:
            context = [job for job in context if phrase.start - job.phrase.end <= CONTEXT_SPAN_S]
            worker = context[-1].worker
        else:
            context, worker = [], min(self._workers, key=self._compute_backlog_s)
        future = worker.submit(self._transcribe, phrase, audio, context)
        self._jobs.append(job := _Job(phrase, worker, future))
        return partial(self._get_transcript, job, audio)

    def shorten_timeout(self) -> None:
        """Limit the remaining waits, because the run is stopping. Any thread may call this."""
        self._timeout_s = min(self._timeout_s, SHUTDOWN_TIMEOUT_S)

    def close(self) -> None:
        running = [job.future for job in self._jobs if not job.future.cancel()]
        for worker in self._workers:
            worker.close()
        # Python may crash if it exits while a thread is inside a model.
        wait(set(running) - self._abandoned, SHUTDOWN_TIMEOUT_S)

    def _compute_backlog_s(self, worker: WorkerThread) -> float:
        queued = (job for job in self._jobs if job.worker is worker and not job.future.done())
        return sum(job.phrase.end - job.phrase.start for job in queued)

    def _is_stalled(self) -> bool:
        return not all(future.done() for future in self._abandoned)

    def _transcribe(
        self, phrase: Phrase, audio: AudioBuffer, context: Sequence[_Job]
    ) -> ScoredWords:
        if self._source.get_backlog_s(phrase.completed_at) > SKIP_BACKLOG_S:
            raise _SkippedError
        previous_words: list[Word] = []
        for job in context:
            # This cannot deadlock: each job waits only for jobs that were submitted before it.
            try:
                words = job.future.result().words
            except Exception:
                continue
            previous_words += job.phrase.words if words is None else words
        return self._recognizer.transcribe_phrase(phrase, audio, previous_words)

    def _get_transcript(self, job: _Job, audio: AudioBuffer) -> PhraseTranscript:
        try:
            transcript = self._recognizer.filter_language(job.phrase, audio, self._wait(job))
        except Exception as error:
            if not job.future.cancel() and not job.future.done():
                # Replaced, not mutated, as the submitting thread iterates over it.
                self._abandoned = {f for f in self._abandoned if not f.done()} | {job.future}
            if not isinstance(error, _SkippedError):
                self._handle_failure(error)
            return self._skip(job.phrase)
        if isinstance(transcript, NotEnglish):
            self._non_english_channels.add(job.phrase.speaker)
        elif transcript:
            self._non_english_channels.discard(job.phrase.speaker)
        return transcript

    def _wait(self, job: _Job) -> ScoredWords:
        # Polls are counted instead of timed, so that a system suspend is not a timeout.
        waited_s = 0.0
        while not wait([job.future], CHUNK_S).done:
            backlog_s = self._source.get_backlog_s(job.phrase.completed_at)
            if backlog_s > ABANDON_BACKLOG_S or self._is_stalled():
                raise _SkippedError
            if (waited_s := waited_s + CHUNK_S) >= self._timeout_s:
                raise TimeoutError(f"a phrase took over {self._timeout_s:g} s")
        return job.future.result()

    def _skip(self, phrase: Phrase) -> PhraseTranscript:
        """Fall back to the first pass, unless the channel's last speech was not English."""
        self.last_skipped_at = phrase.completed_at
        return NotEnglish() if phrase.speaker in self._non_english_channels else None

    def _handle_failure(self, error: Exception) -> None:
        message = f"The second pass failed ({error})"
        if not self._source.is_live:  # A replay can be resumed, so it must not degrade silently.
            raise StreamerError(f"{message}; try again, or use --recogniser vosk.") from error
        if not self._has_warned:
            self._on_warning(f"{message}; falling back to the first-pass result.")
        self._has_warned = True
