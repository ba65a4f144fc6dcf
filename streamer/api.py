"""The Python API: `replay`, `live` and `stream`, and the sessions that they return."""

import logging
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from numpy.typing import ArrayLike

from streamer.core.errors import StreamerError
from streamer.core.events import Event, Start
from streamer.core.types import Word
from streamer.pipeline.builder import PipelineBuilder, SourceFactory
from streamer.pipeline.config import Options, PathLike
from streamer.pipeline.runner import PipelineRunner
from streamer.sources.base import Source
from streamer.sources.discovery import open_replay
from streamer.sources.push import AudioPushSource, PushSource, WordPushSource
from streamer.utils.concurrency import LoopThread


class Session:
    """One run of a meeting. Use it with `async with` and `async for`, or with `with` and `for`.

    Leaving the block stops it, waits for delivery, and raises `StreamerError` if the input failed
    or any act did not reach the log or the broker.
    """

    def __init__(self, runner: PipelineRunner) -> None:
        self._unopened_runner: PipelineRunner | None = runner
        self._open_runner: PipelineRunner | None = None
        self._events: deque[Event] = deque()
        self._has_exited = False

    @property
    def start(self) -> Start:
        return self._runner.start

    @property
    def is_paused(self) -> bool:
        return self._runner.source.pause_state.is_paused

    def stop(self) -> None:
        """Stop reading. Live input ends; a file is left unfinished, and can be resumed.

        The remaining events can still be iterated over.
        """
        self._runner.stop()

    def pause(self) -> None:
        """Pause at once. Until `unpause`, nothing is recognized, recorded or logged but a `gap`."""
        self._runner.set_paused(True)

    def unpause(self) -> None:
        self._runner.set_paused(False)

    @property
    def names(self) -> dict[str, str]:
        """The display name of each `speaker` that has one."""
        return dict(self._runner.speaker_names.names)

    def name(self, speaker: str, name: str) -> None:
        """Name a speaker in the log and the MQTT status. One name for two merges them."""
        if self._has_exited:
            raise StreamerError("This session is over; name its speakers with `export --name`.")
        self._runner.set_speaker_name(speaker, name)

    @property
    def _runner(self) -> PipelineRunner:
        if self._open_runner is None:
            raise StreamerError("This session is not open; use it in `async with` or `with`.")
        return self._open_runner

    async def __aenter__(self) -> Self:
        runner, self._unopened_runner = self._unopened_runner, None
        if runner is None:
            raise StreamerError("A session runs once; make a new one.")
        self._open_runner = await runner.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        self._has_exited = True
        await self._runner.__aexit__(*exc_info)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._events and not self._has_exited:
            await self._fetch_events()
        if not self._events:
            raise StopAsyncIteration
        return self._events.popleft()

    async def _fetch_events(self) -> None:
        self._events += await self._runner.caller_queue.get_batch()

    # The synchronous API runs the same coroutines on an event loop in another thread.

    def __enter__(self) -> Self:
        self._loop = LoopThread()
        try:
            return self._loop.run(self.__aenter__())
        except BaseException:
            self._loop.close()
            raise

    def __exit__(self, *exc_info: Any) -> None:
        try:
            self._loop.run(self.__aexit__(*exc_info))
        finally:
            self._loop.close()

    def __iter__(self) -> Self:
        if not hasattr(self, "_loop"):
            raise StreamerError("`for` needs a session that `with` opened; use `async for` here.")
        return self

    def __next__(self) -> Event:
        if not self._events and not self._has_exited:
            self._loop.run(self._fetch_events())
        if not self._events:
            raise StopIteration
        return self._events.popleft()


class PushSession(Session):
    """A session whose input the caller pushes. A rejected or cancelled push has no effect."""

    async def push_audio(self, block: ArrayLike | bytes) -> None:
        """Push `block`, shaped [sample, speaker]. Waits while the pipeline or its reader lags."""
        source = self._get_source()
        if not isinstance(source, AudioPushSource):
            raise StreamerError("This stream takes words; give `sample_rate` to push audio.")
        await source.push(block)

    async def push_words(
        self, speaker: str, words: Iterable[Word], *, until: float | None = None
    ) -> None:
        """Push `speaker`'s next words.

        `until` (seconds) declares that no speaker has other words before then, so that a pause can
        end an act without waiting for the next word.
        """
        source = self._get_source()
        if not isinstance(source, WordPushSource):
            raise StreamerError("This stream takes audio; leave `sample_rate` out to push words.")
        await source.push(speaker, words, until)

    async def end_input(self) -> None:
        """End the meeting after what has been pushed."""
        source = self._runner.source
        assert isinstance(source, PushSource)
        await source.end()

    def __enter__(self) -> Self:
        raise StreamerError("Pushing is asynchronous; open a stream with `async with`.")

    def _get_source(self) -> object:
        if errors := self._runner.errors:
            raise StreamerError(f"This session has failed: {errors[0]}") from errors[0]
        return self._runner.source


logger = logging.getLogger("streamer")


def replay(
    *inputs: PathLike,
    options: Options = Options(),
    speed: float = math.inf,
    vosk_model: PathLike | None = None,
) -> Session:
    """Run recordings, transcripts, a session log, a pipe or a URL, as `streamer replay` does."""
    return Session(_create_runner(create_replay_source_factory(inputs, speed), options, vosk_model))


def create_replay_source_factory(inputs: Sequence[PathLike], speed: float) -> SourceFactory:
    def open_source(options: Options) -> Source:
        # The inputs of a resumed log were accepted when it began.
        one_meeting = bool(options.one_meeting or options.resume)
        return open_replay(inputs, speed, options.meeting, options.tracks, one_meeting)

    return open_source


def live(
    speakers: Mapping[str, str] | None = None,
    *,
    call: bool = False,
    options: Options = Options(),
    vosk_model: PathLike | None = None,
) -> Session:
    """Capture audio, as `streamer live` does. `speakers` maps each name to `DEVICE[:CHANNEL]`."""

    def open_microphones(options: Options) -> Source:
        from streamer.audio.capture.devices import list_input_devices
        from streamer.audio.capture.room_config import parse_speaker_options
        from streamer.sources.microphone import MicrophoneSource

        speaker_options = [f"{name}={device}" for name, device in (speakers or {}).items()]
        return MicrophoneSource(parse_speaker_options(speaker_options, list_input_devices()), call)

    return Session(_create_runner(open_microphones, options, vosk_model))


def stream(
    speakers: Sequence[str],
    sample_rate: int | None = None,
    *,
    options: Options = Options(),
    vosk_model: PathLike | None = None,
) -> PushSession:
    """Process pushed audio, one channel per speaker, or pushed words if `sample_rate` is None."""
    source = (
        WordPushSource(speakers) if sample_rate is None else AudioPushSource(speakers, sample_rate)
    )
    return PushSession(_create_runner(lambda _: source, options, vosk_model))


def _create_runner(
    open_source: SourceFactory, options: Options, vosk_model: PathLike | None
) -> PipelineRunner:
    options = replace(options, vosk_model=vosk_model or options.vosk_model)
    builder = PipelineBuilder(open_source, options, logger.warning)
    return PipelineRunner(builder.build, logger.warning, caller_drafts=options.drafts)
