"""Pushes a file at full speed, for `benchmarks.scaling`, and prints the acts.

python -m benchmarks.pushing_input WAV BLOCK_SECONDS
python -m benchmarks.pushing_input CTM
"""

import asyncio
import json
import sys
from pathlib import Path

import streamer
from benchmarks.pushing import SAMPLE_RATE, iterate_acts, push_blocks, read_blocks


async def main(path, block_s=None):
    if block_s:
        session = streamer.stream(["ana"], SAMPLE_RATE, options=streamer.Options(recogniser="vosk"))
        producer = push_blocks(session, read_blocks(path, float(block_s)))
    else:
        rows = [line.split()[1:] for line in Path(path).read_text().splitlines()]
        session = streamer.stream(sorted({row[0] for row in rows}))
        producer = push_words(session, sorted(rows, key=lambda row: float(row[1])))
    async with session:
        async for act in iterate_acts(session, producer):
            print(json.dumps(act.to_dict()))


async def push_words(session, rows):
    for speaker, start, duration, text in rows:
        word = streamer.Word(text, float(start), float(start) + float(duration))
        await session.push_words(speaker, [word])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
