"""Runs Streamer for the live benchmarks, in a process of its own.

    python -m benchmarks.pushing sequential|concurrent TAGS WAV...

Each file is a meeting, pushed as one mixed microphone in real time. It prints a line of
JSON. Loading, and a first short meeting that warms the models up, are excluded from `cpu_s`.
"""

import asyncio
import json
import os
import sys
import time
import wave
from contextlib import AsyncExitStack

import streamer

SAMPLE_RATE = 16_000
BLOCK_S = 0.1
WARM_UP_S = 5


def read_blocks(path, block_s=BLOCK_S):
    with wave.open(str(path)) as file:
        while block := file.readframes(round(block_s * SAMPLE_RATE)):
            yield block


def get_cpu_time_s():
    return sum(os.times()[:4])


async def iterate_acts(session, producer):
    """Yield the acts while the coroutine `producer` pushes the input."""

    async def push_then_end():
        try:
            await producer
        finally:
            await session.end_input()

    push_task = asyncio.create_task(push_then_end())
    async for event in session:
        if isinstance(event, streamer.Act):
            yield event
    await push_task


async def push_blocks(session, blocks):
    for block in blocks:
        await session.push_audio(block)


async def run_meeting(session, path, delay_s=0):
    await asyncio.sleep(delay_s)
    origin_s, backlogs_s = time.monotonic(), []

    async def push_in_real_time():
        for count, block in enumerate(read_blocks(path), 1):
            await asyncio.sleep(origin_s + count * BLOCK_S - time.monotonic())
            # Microphone input compares this with its limit before each second pass.
            backlogs_s.append(
                time.monotonic() - origin_s - session._runner._event_recorder.position_s
            )
            await session.push_audio(block)

    acts = [
        (act.to_dict(), time.monotonic() - origin_s)
        async for act in iterate_acts(session, push_in_real_time())
    ]
    return {"acts": acts, "backlog_s": backlogs_s}


async def main(mode, tags, *paths):
    def create_session():
        return streamer.stream(["room"], SAMPLE_RATE, options=streamer.Options(tags=tags))

    async with create_session() as session:
        warm_up_blocks = list(read_blocks(paths[0]))[: round(WARM_UP_S / BLOCK_S)]
        async for _ in iterate_acts(session, push_blocks(session, warm_up_blocks)):
            pass
    meetings, cpu_s = [], 0
    for group in [paths] if mode == "concurrent" else [[path] for path in paths]:
        async with AsyncExitStack() as stack:
            sessions = [await stack.enter_async_context(create_session()) for _ in group]
            cpu_s -= get_cpu_time_s()
            # Real meetings are not synchronized.
            delays = [BLOCK_S * number / len(group) for number in range(len(group))]
            meetings += await asyncio.gather(
                *map(run_meeting, sessions, group, delays, strict=True)
            )
            cpu_s += get_cpu_time_s()
    print(json.dumps({"cpu_s": cpu_s, "meetings": meetings}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
