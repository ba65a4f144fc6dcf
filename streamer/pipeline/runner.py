"""Executes one run: a task group with every stage and every sink.

source -> VAD -> first pass -> processor -> session log -> an event queue per sink
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from streamer.core.errors import StreamerError
from streamer.core.events import Event
from streamer.pipeline.builder import PipelineComponents
from streamer.pipeline.event_queue import EventQueue
from streamer.pipeline.event_recorder import EventRecorder
from streamer.pipeline.processor import PendingUpdate, UpdateProcessor
from streamer.pipeline.speaker_names import SpeakerNames
from streamer.pipeline.stages import Stage, create_stages
from streamer.session_log.reader import LogRecord, PauseRecord, SpeakerNameRecord
from streamer.sinks.base import Sink
from streamer.sources.base import BATCH_UPDATES
from streamer.utils.concurrency import BatchQueue, WorkerThread

SINK_TIMEOUT_S = 10.0
"""How long the sinks may take to finish after the caller has failed."""
_READ_AHEAD_UPDATES = 2000
"""How far an unpaced replay submits phrases ahead of the decoder: about a minute of speech."""
_SKIP_REPORTED_S = 10.0

type BuildComponents = Callable[[ExitStack], PipelineComponents]
"""May block. It registers the components' cleanup on the stack."""


class RunState(Enum):
    """Transitions only go down this list. The last two are final."""

    RUNNING = auto()
    """The end of the input ends the meeting."""
    DRAINING = auto()
    """After an error or a hang-up: queued input is still decoded, but no `End` follows."""
    ABORTING = auto()
    """Queued input is dropped and open acts stay open, so the log is a prefix of a full run's."""
    INTERRUPTED = auto()
    """Decoding stopped without an `End` event. The log can be resumed."""
    ENDED = auto()
    """Decoding stopped after the `End` event."""


class RunStatus(NamedTuple):
    """A snapshot for display."""

    position_s: float
    levels: tuple[float, ...]
    is_skipping_second_pass: bool
    is_log_failing: bool
    is_recording: bool
    sink_states: Sequence[str]


class PipelineRunner:
    """If `caller_drafts` is not None, the owner must consume `caller_queue`."""

    caller_queue: EventQueue

    def __init__(
        self,
        build: BuildComponents,
        on_warning: Callable[[str], None],
        caller_drafts: bool | None = None,
    ) -> None:
        self._build, self._on_warning, self._caller_drafts = build, on_warning, caller_drafts
        self._stage_tasks: list[asyncio.Task[None]] = []
        self._state = RunState.RUNNING
        self.errors: list[BaseException] = []

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            # One thread opens and closes, so a cancellation cannot close the log during a call.
            worker = WorkerThread("startup")
            stack.callback(worker.close)
            self._components = components = await self._build_components(worker, stack)
            self.source, self.start = components.source, components.start
            self._pending = BatchQueue[PendingUpdate](
                _READ_AHEAD_UPDATES if self.source.is_unpaced else 1
            )
            self.speaker_names = await worker.run(_load_speaker_names, components)
            await self._open_sinks(stack)
            await worker.run(self._create_processor)
            await self._publish(worker, self._event_recorder.begin)
            if not components.resume_state:
                self._append(*(SpeakerNameRecord(*p) for p in self.speaker_names.names.items()))
            if self.source.pause_state.is_paused:
                self._append(PauseRecord(True))
            self._exit_stack = stack.pop_all()
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda _: self._stop_decoding())
        return self

    async def __aexit__(self, _: object, error: BaseException | None, *__: object) -> None:
        """Raise the run's first error, unless the caller's own exception is propagating."""
        has_failed = error is not None and not isinstance(error, KeyboardInterrupt)
        self._stop(is_end=not has_failed)
        if self._caller_drafts is not None:
            self.caller_queue.close()
        try:
            await self.wait(SINK_TIMEOUT_S if has_failed else None)
        except asyncio.CancelledError as cancellation:
            error = cancellation
            raise
        finally:
            self._task.cancel()
            await self.wait()
            await self._guard(self._exit_stack.aclose)
            for other_error in self.errors[0 if error else 1 :]:
                self._on_warning(str(other_error))
        if self.errors and not error:
            raise self.errors[0]

    @property
    def is_decoding(self) -> bool:
        return self._state not in (RunState.INTERRUPTED, RunState.ENDED)

    @property
    def is_complete(self) -> bool:
        """Whether the meeting ended, and the sinks were not cancelled."""
        return self._state is RunState.ENDED and not self._task.cancelled()

    @property
    def log_path(self) -> Path | None:
        return log.path if (log := self._components.log) else None

    @property
    def audio_directory(self) -> Path | None:
        """Where `--record` writes. It is final only after the runner has exited."""
        return recorder.directory if (recorder := self._components.recorder) else None

    async def wait(self, timeout_s: float | None = None) -> bool:
        """Wait for all stages and sinks, and return whether they finished within `timeout_s`."""
        await asyncio.wait([self._task], timeout=timeout_s)
        return self._task.done()

    # The public methods below may be called from any thread, and from a signal handler.

    def get_status(self) -> RunStatus:
        components, position_s = self._components, self._event_recorder.position_s
        executor, log, recorder = components.second_pass, components.log, components.recorder
        return RunStatus(
            position_s,
            self._event_recorder.levels,
            bool(executor and position_s < executor.last_skipped_at + _SKIP_REPORTED_S),
            bool(log and log.write_error),
            bool(recorder and recorder.is_recording),
            [sink.state for sink in components.sinks if sink.state],
        )

    def stop(self, is_end: bool = True) -> None:
        """Stop reading. For live input that ends the meeting, unless `is_end` is false."""
        self._call_soon(self._stop, is_end)

    def cancel(self) -> None:
        """Stop at once, without waiting for delivery."""
        self._call_soon(self._task.cancel)

    def set_paused(self, is_paused: bool) -> None:
        if not self.source.is_live:
            raise StreamerError("Only live input can go off the record; stop a replay instead.")
        if is_paused != self.source.pause_state.is_paused:
            self.source.pause_state.set_paused(is_paused)
            # Logged now, as the `Gap` event follows only after the audio has passed every stage.
            if self.is_decoding:
                self._append(PauseRecord(is_paused))

    def set_speaker_name(self, speaker: str, name: str) -> None:
        self._append(*self.speaker_names.set_name(speaker, name))
        for sink in self._components.sinks:
            self._call_soon(sink.set_speaker_names, self.speaker_names.names)

    def _append(self, *records: LogRecord) -> None:
        if log := self._components.log:
            for record in records:
                log.append(record)

    def _call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has closed, so the run is over.
            self._loop.call_soon_threadsafe(function, *arguments)

    def _advance_state(self, state: RunState) -> None:
        if self.is_decoding and state.value > self._state.value:
            self._state = state

    def _stop(self, is_end: bool) -> None:
        if not is_end:
            self._advance_state(RunState.DRAINING)
        self.source.stop()
        if not self.source.is_live:
            self._abort_input()

    def _abort_input(self) -> None:
        self._advance_state(RunState.ABORTING)
        self._stop_input()
        self._pending.close()
        while self._stage_tasks:
            self._stage_tasks.pop(0).cancel()

    def _stop_decoding(self) -> None:
        self._advance_state(RunState.INTERRUPTED)
        self._stop_input()
        for queue in self._queues:
            queue.close()

    def _stop_input(self) -> None:
        self.source.stop()
        if self._components.second_pass:
            self._components.second_pass.shorten_timeout()

    async def _build_components(
        self, worker: WorkerThread, stack: AsyncExitStack
    ) -> PipelineComponents:
        cleanup = ExitStack()
        try:
            components = await worker.run(self._build, cleanup)
        except asyncio.CancelledError:
            worker.submit(cleanup.close)  # Not awaited: opening a FIFO may block for ever.
            raise
        except BaseException:
            await worker.run(cleanup.close)
            raise
        stack.push_async_callback(worker.run, cleanup.close)
        return components

    async def _open_sinks(self, stack: AsyncExitStack) -> None:
        sinks, log = self._components.sinks, self._components.log
        for sink in sinks:
            sink.set_speaker_names(self.speaker_names.names)
            await sink.open(self.start, log)
            stack.push_async_callback(self._guard, sink.close)
        self._queues = [EventQueue(sink.accepts_drafts, log, spills_to_log=True) for sink in sinks]
        if self._caller_drafts is not None:
            spills_to_log = not self.source.supports_backpressure
            self.caller_queue = EventQueue(self._caller_drafts, log, spills_to_log)
            self._queues.append(self.caller_queue)

    def _create_processor(self) -> None:
        components = self._components
        self._processor = UpdateProcessor(
            components.start,
            components.model,
            components.rule,
            drafts=any(queue.accepts_drafts for queue in self._queues),
            second_pass=components.second_pass,
            diarizer=components.diarizer,
        )
        self._event_recorder = EventRecorder(components, self._processor, self._on_warning)

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self._state is not RunState.ABORTING:
                read, *stages = create_stages(self._components, self._processor, self._pending)
                # Input before a read error is valid. After an error in a later stage, it is not.
                guarded = [self._guard(read), *(self._guard(s, self._abort_input) for s in stages)]
                self._stage_tasks = [tasks.create_task(stage) for stage in guarded]
            tasks.create_task(self._guard(self._decode, self._abort_input))
            for sink, queue in zip(self._components.sinks, self._queues, strict=False):
                run_sink = partial(_run_sink, sink, queue)
                tasks.create_task(self._guard(run_sink, partial(self._stop, False)))

    async def _decode(self) -> None:
        recorder, worker = self._event_recorder, WorkerThread("decoder")
        try:
            while batch := await self._pending.get_batch(BATCH_UPDATES):
                if self._state is RunState.ABORTING:
                    break
                await self._publish(worker, recorder.record, batch)
            if self._state is not RunState.ABORTING:
                has_ended = self._state is RunState.RUNNING
                await self._publish(worker, recorder.finish, has_ended)
                if has_ended:
                    self._advance_state(RunState.ENDED)
                    recorder.require_english()
        finally:
            self._stop_decoding()
            await worker.finish()

    async def _publish(
        self, worker: WorkerThread, record: Callable[..., list[Event]], *arguments: Any
    ) -> None:
        """Call `record` on `worker`, and put the events that it returns on every queue."""
        log = self._components.log
        first_offset = log.size if log else 0
        events = await worker.run(record, *arguments)
        self.speaker_names.process_events(events)
        log_offsets = range(first_offset, log.size if log else 0)
        for queue in self._queues if events else ():
            await queue.put(events, log_offsets)

    async def _guard(self, stage: Stage, on_failure: Callable[[], None] = lambda: None) -> None:
        """Defer an exception of `stage` to `__aexit__`, so that the other tasks can finish."""
        try:
            await stage()
        except Exception as error:
            self.errors.append(error)
            self._advance_state(RunState.DRAINING)
            on_failure()


def _load_speaker_names(components: PipelineComponents) -> SpeakerNames:
    start = components.start
    speakers = [speaker for speaker in start.speakers if speaker not in start.mixed]
    if state := components.resume_state:
        return SpeakerNames([*speakers, *state.speaker_channels], state.log.read_names())
    return SpeakerNames(speakers, components.source.names)


async def _run_sink(sink: Sink, queue: EventQueue) -> None:
    with closing(queue):
        await sink.run(queue.iterate_batches())
