"""The asynchronous stages between a source and the decoder.

Each stage reads one queue and writes the next, and closes its output when its input is exhausted.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, aclosing, closing
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from streamer.asr.first_pass import (
    FirstPassOutput,
    FirstPassRecognizer,
    StreamUpdates,
    group_by_channel,
    interleave_updates,
    recognize_speech,
)
from streamer.audio.frames import Frame
from streamer.audio.vad_segmenter import VadOutput, VadSegmenter
from streamer.core.types import ClockUpdate
from streamer.pipeline.builder import PipelineComponents
from streamer.pipeline.processor import PendingUpdate, UpdateProcessor
from streamer.sources.base import BATCH_CHUNKS, AudioSource, WordSource
from streamer.utils.concurrency import BatchQueue, WorkerThread

if TYPE_CHECKING:
    from streamer.audio.writer import AudioRecorder


type Stage = Callable[[], Awaitable[None]]


class _FirstPassBatch(NamedTuple):
    items: list[VadOutput]
    futures: dict[int, Future[StreamUpdates]]
    """By channel index."""


def create_stages(
    components: PipelineComponents, processor: UpdateProcessor, output: BatchQueue[PendingUpdate]
) -> list[Stage]:
    """Return the stages that fill `output`. The first one reads the source."""
    source, updates = components.source, BatchQueue[FirstPassOutput](1)
    submit = partial(_submit_updates, processor, updates, output)
    if isinstance(source, WordSource):
        return [partial(_read_source, source.read_updates(), updates), submit]
    assert isinstance(source, AudioSource) and components.first_pass
    frames = BatchQueue[Frame](min(source.read_ahead_chunks, BATCH_CHUNKS))
    speech, batches = (
        BatchQueue[VadOutput](1),
        BatchQueue[_FirstPassBatch](source.read_ahead_chunks),
    )
    return [
        partial(_read_source, source.read_frames(), frames),
        partial(_run_vad, VadSegmenter(source.speakers), components.recorder, frames, speech),
        partial(_start_first_pass, components.first_pass, source.speakers, speech, batches),
        partial(_collect_first_pass, batches, updates),
        submit,
    ]


async def _read_source[T](batches: AsyncGenerator[Sequence[T]], output: BatchQueue[T]) -> None:
    with closing(output):  # Also after a read error, so that the earlier input is processed.
        async with aclosing(batches):
            async for batch in batches:
                await output.put(batch)


async def _run_vad(
    segmenter: VadSegmenter,
    recorder: AudioRecorder | None,
    frames: BatchQueue[Frame],
    output: BatchQueue[VadOutput],
) -> None:
    def process_frames(batch: list[Frame]) -> list[VadOutput]:
        if recorder:
            recorder.write_frames(batch)
        return segmenter.process_frames(batch)

    worker = WorkerThread("vad")
    try:
        async for batch in frames.iterate_batches(BATCH_CHUNKS):
            await output.put(await worker.run(process_frames, batch))
        await output.put(segmenter.finish())
        output.close()
    finally:
        await worker.finish()


async def _start_first_pass(
    recognizer: FirstPassRecognizer,
    speakers: Sequence[str],
    speech: BatchQueue[VadOutput],
    output: BatchQueue[_FirstPassBatch],
) -> None:
    """Submit each channel's speech to that channel's thread, without waiting for the words."""
    streams = [recognizer.create_stream(speaker) for speaker in speakers]
    workers: dict[int, WorkerThread] = {}
    async with AsyncExitStack() as stack:
        async for batch in speech.iterate_batches(1):
            await output.wait_for_capacity()
            futures = {}
            for channel, items in group_by_channel(batch).items():
                if channel not in workers:
                    workers[channel] = WorkerThread("first-pass")
                    stack.push_async_callback(workers[channel].finish)
                futures[channel] = workers[channel].submit(
                    recognize_speech, streams[channel], items
                )
            chunk_count = sum(isinstance(item, ClockUpdate) for item in batch)
            output.put_nowait([_FirstPassBatch(batch, futures)], chunk_count)
        output.close()


async def _collect_first_pass(
    batches: BatchQueue[_FirstPassBatch], output: BatchQueue[FirstPassOutput]
) -> None:
    try:
        async for ((items, futures),) in batches.iterate_batches(1):
            updates = {c: await asyncio.wrap_future(future) for c, future in futures.items()}
            await output.put(list(interleave_updates(items, updates)))
        output.close()
    finally:
        for batch in batches.get_batch_nowait(float("inf")):
            for future in batch.futures.values():
                future.cancel()


async def _submit_updates(
    processor: UpdateProcessor,
    updates: BatchQueue[FirstPassOutput],
    output: BatchQueue[PendingUpdate],
) -> None:
    worker = WorkerThread("phrases")
    try:
        async for batch in updates.iterate_batches(1):
            await output.put(await worker.run(processor.submit, batch))
        await output.put(await worker.run(processor.submit_end))
        output.close()
    finally:
        await worker.finish()
