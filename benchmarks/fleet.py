"""Fifty concurrent meetings through one Mosquitto, each with its own subscriber.

python -m benchmarks.fleet
"""

import asyncio
import subprocess
import tempfile
from pathlib import Path

import streamer
from tests import fixtures

MEETING_COUNT = 50


async def collect_sequence_numbers(url, meeting):
    return [act.seq async for act in streamer.subscribe(url, meeting, patience_s=60)]


async def main(broker, directory):
    names = [f"room-{number}" for number in range(MEETING_COUNT)]
    clients = asyncio.gather(*(collect_sequence_numbers(broker.url, name) for name in names))
    await asyncio.sleep(1)
    runs = []
    for seed, name in enumerate(names):
        ctm = fixtures.write_ctm(directory / f"{name}.ctm", turns=80, meeting=name, seed=seed)
        options = ["--speed", 1.5, "--mqtt", broker.url, "--log", directory / f"{name}.jsonl"]
        runs.append(fixtures.start_streamer("replay", ctm, *options, stdout=subprocess.DEVNULL))
        await asyncio.sleep(0.8)
    concurrent_count = sum(run.poll() is None for run in runs)
    for name, run, received in zip(names, runs, await clients, strict=True):
        assert run.wait() == 0, run.stderr.read()
        assert received == [
            act["seq"] for act in fixtures.read_log(directory / f"{name}.jsonl", "act")
        ]
    acts = sum(map(len, clients.result()))
    print(f"{concurrent_count} meetings ran at once; all {acts} acts arrived once and in order.")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        fixtures.Mosquitto(Path(temp_directory)) as mosquitto,
    ):
        asyncio.run(main(mosquitto, Path(temp_directory)))
