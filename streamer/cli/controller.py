"""Runs a meeting in a terminal or a pipe: its display, keys, signals and exit status."""

import asyncio
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Self

from streamer.cli.argument_types import uses_terminal_ui
from streamer.cli.console import (
    handle_stop_signals,
    run_async,
    show_download_progress,
    show_progress,
)
from streamer.cli.main import RunInterruptedError, print_message
from streamer.pipeline.builder import PipelineBuilder, SourceFactory
from streamer.pipeline.config import Options
from streamer.pipeline.runner import SINK_TIMEOUT_S, PipelineRunner, RunStatus
from streamer.sinks.jsonl import JsonLinesSink
from streamer.sinks.terminal.keyboard import NamePrompt, get_key_command, read_keys
from streamer.sources.base import Source
from streamer.utils.concurrency import WorkerThread
from streamer.utils.formatting import format_timestamp

if TYPE_CHECKING:
    from streamer.sinks.terminal.render import Indicators
    from streamer.sinks.terminal.sink import TerminalSink

_PAUSE_KEYS = ("p", " ")
_PAUSE_MESSAGES = {True: "Off the record; press p to continue.", False: "Back on the record."}
_PROGRESS_INTERVAL_S = 0.5
_BROKER_MESSAGE_DELAY_S = 2.0


def create_options(arguments: Namespace) -> Options:
    names = {field.name for field in fields(Options)}
    return Options(**{name: value for name, value in vars(arguments).items() if name in names})


def run_meeting(
    open_source: SourceFactory, arguments: Namespace, reads_stdin: bool = False
) -> None:
    """`reads_stdin` means that the source reads standard input, so keys cannot come from it."""
    run_async(_MeetingController(arguments, reads_stdin).run_meeting(open_source))


class _StartupController:
    """Announces capture that starts before the models have loaded, and handles pause and quit."""

    def __init__(self, on_message: Callable[[str], object], reads_stdin: bool) -> None:
        self._on_message, self._reads_stdin = on_message, reads_stdin
        self._loop, self._keyboard = asyncio.get_running_loop(), ExitStack()
        self._is_capturing = self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        self._is_closed = True
        self._keyboard.close()
        if self._is_capturing and isinstance(error, asyncio.CancelledError):
            self._on_message("Stopped while the models were loading; nothing was saved.")

    def on_capture_start(self, source: Source) -> None:
        """May be called from any thread."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._announce_capture, source)

    def _announce_capture(self, source: Source) -> None:
        if not self._is_closed:
            self._is_capturing = True
            self._keyboard.enter_context(
                read_keys(partial(self._on_key, source), self._reads_stdin)
            )
            if source.start_message:
                self._on_message(source.start_message)

    def _on_key(self, source: Source, key: str) -> None:
        if (command := get_key_command(key)) == "q":
            signal.raise_signal(signal.SIGINT)
        elif command in _PAUSE_KEYS:
            source.pause_state.set_paused(is_paused := not source.pause_state.is_paused)
            self._on_message(_PAUSE_MESSAGES[is_paused])


class _MeetingController:
    """Never writes to the terminal on the event loop: keys must work while output is blocked."""

    _runner: PipelineRunner

    def __init__(self, arguments: Namespace, reads_stdin: bool) -> None:
        self._arguments, self._reads_stdin = arguments, reads_stdin
        self._stderr_worker = WorkerThread("stderr")
        self._terminal: TerminalSink | None = None
        self._name_prompt: NamePrompt | None = None
        self._stop_signal: int = signal.SIGINT
        self._start_time_s = time.monotonic()
        if uses_terminal_ui(arguments):
            from streamer.sinks.terminal import sink  # Rich is slow to import.

            self._terminal = sink.TerminalSink(self._get_indicators)

    async def run_meeting(self, open_source: SourceFactory) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._stderr_worker.finish)
            # Entered first, as a recording has its final path only after the runner has exited.
            after_exit = stack.enter_context(ExitStack())
            runner = self._runner = await self._start_runner(open_source, stack)
            self._start_time_s = time.monotonic()
            after_exit.callback(self._show_output_paths)
            stack.enter_context(handle_stop_signals(self._on_signal))
            if self._terminal or runner.source.is_live:
                stack.enter_context(read_keys(self._on_key, self._reads_stdin))
            await self._wait_for_runner()
        if not runner.is_complete:
            remedy = f"; continue it with `--resume {runner.log_path}`" if runner.log_path else ""
            raise RunInterruptedError(f"The meeting was interrupted{remedy}.", self._stop_signal)

    async def _start_runner(
        self, open_source: SourceFactory, stack: AsyncExitStack
    ) -> PipelineRunner:
        on_message = partial(self._stderr_worker.submit, print_message)
        with (
            _StartupController(on_message, self._reads_stdin) as startup,
            show_download_progress() as on_download,
        ):
            builder = PipelineBuilder(
                open_source,
                create_options(self._arguments),
                self._show_message,
                [self._terminal or JsonLinesSink(self._arguments.drafts)],
                on_download,
                startup.on_capture_start,
            )
            return await stack.enter_async_context(
                PipelineRunner(builder.build, self._show_message)
            )

    async def _wait_for_runner(self) -> None:
        runner, source = self._runner, self._runner.source
        is_one_microphone = source.is_live and len(source.speakers) == 1
        if is_one_microphone and not (self._terminal or runner.start.voices):
            self._show_message("One microphone: diarization is off.")
        has_bar = bool(source.duration_s) and not self._terminal and not sys.stdout.isatty()
        bar_stack, pending_update = ExitStack(), None
        on_progress = bar_stack.enter_context(show_progress("Replaying", has_bar))
        while runner.is_decoding and not await runner.wait(_PROGRESS_INTERVAL_S):
            if has_bar and (pending_update is None or pending_update.done()):
                pending_update = self._stderr_worker.submit(
                    on_progress, runner.get_status().position_s, source.duration_s
                )
        self._stderr_worker.submit(bar_stack.close)
        if not await runner.wait(_BROKER_MESSAGE_DELAY_S) and self._arguments.mqtt:
            self._show_message("Waiting up to a minute for the broker; press Ctrl-C to cancel.")
        await runner.wait()

    def _show_message(self, message: str) -> None:
        if self._terminal:
            self._terminal.notices.append(message)
        if not (self._terminal and self._terminal.is_shown):
            self._stderr_worker.submit(print_message, message)

    def _show_output_paths(self) -> None:
        runner, arguments = self._runner, self._arguments
        if runner.log_path and (self._terminal or not (arguments.log or arguments.resume)):
            self._show_message(f"The session log is {runner.log_path}")
        if runner.audio_directory:
            self._show_message(f"The audio is in {runner.audio_directory}")

    def _on_signal(self, number: int) -> None:
        runner, self._stop_signal = self._runner, number
        # A closed terminal does not mean that the meeting has ended, so the log stays resumable.
        is_hang_up = number == getattr(signal, "SIGHUP", None)
        if not runner.is_decoding and not is_hang_up:
            runner.cancel()
        runner.stop(is_end=not is_hang_up)
        if not runner.source.is_live:  # The reader of standard output may be blocked.
            asyncio.get_running_loop().call_later(SINK_TIMEOUT_S, runner.cancel)

    def _on_key(self, key: str) -> None:
        runner, command = self._runner, get_key_command(key)
        if prompt := self._name_prompt:
            prompt.process_key(key)
            if prompt.is_finished:
                self._name_prompt = None
            if prompt.is_accepted:
                runner.set_speaker_name(prompt.speaker, prompt.text)
        elif command == "n" and self._terminal and (speakers := runner.speaker_names.speakers):
            selected_speaker = runner.speaker_names.last_speaker or speakers[0]
            self._name_prompt = NamePrompt(speakers, selected_speaker)
        elif command == "q":
            runner.stop()
        elif command in _PAUSE_KEYS and runner.source.is_live:
            runner.set_paused(is_paused := not runner.source.pause_state.is_paused)
            if not self._terminal:
                self._show_message(_PAUSE_MESSAGES[is_paused])
        elif self._terminal:
            self._terminal.keys.append(command)

    def _get_indicators(self) -> Indicators:
        from streamer.sinks.terminal.render import VIEW_KEYS, Indicators

        runner, status = self._runner, self._runner.get_status()
        footer = "p pause  " * runner.source.is_live + "n name  " + VIEW_KEYS
        if self._name_prompt:
            footer = self._name_prompt.format_line(runner.speaker_names.names)
        return Indicators(list(self._list_states(status)), status.levels, status.position_s, footer)

    def _list_states(self, status: RunStatus) -> Iterator[str]:
        source, elapsed_s = self._runner.source, time.monotonic() - self._start_time_s
        if source.pause_state.is_paused:
            yield "OFF THE RECORD"
        yield from source.status_labels
        if status.is_skipping_second_pass:
            yield "SECOND PASS SKIPPED"
        if source.duration_s and status.position_s:
            fraction = min(status.position_s / source.duration_s, 1)
            yield f"{fraction:.0%}, {format_timestamp(elapsed_s / fraction - elapsed_s)} left"
        if status.is_log_failing:
            yield "LOG FAILING"
        yield from status.sink_states or ["no broker"]
        if source.is_live or self._runner.audio_directory:
            yield "RECORDING" if status.is_recording else "not recording"
