"""Subscribers, logs and leak checks that the MQTT tests share."""

import asyncio
import gc
from contextlib import contextmanager

import streamer
from streamer.core.events import Act, End, Start, encode_json
from streamer.core.types import Word
from tests.fixtures import start_streamer

FAST_SCORER = ("--scorer", "ngram")


def collect_acts(url, meeting="standup", **options):
    async def main():
        async with asyncio.timeout(60):
            return [act async for act in streamer.subscribe(url, meeting, **options)]

    return asyncio.run(main())


def find_leaks(run_scenario):
    """Return the tasks and unhandled exceptions that a coroutine function leaves on its loop."""

    async def main():
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
        await run_scenario()
        await asyncio.sleep(0)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        gc.collect()
        return [*tasks, *errors]

    return asyncio.run(main())


def create_act(seq, meeting="standup", word="word", word_count=20):
    words = (Word(word, 1.0, 2.0),) * word_count
    times = {"start": 1.0, "end": 2.0, "committed_at": 3.0}
    fields = {"speaker": "ana", "label": "statement", "confidence": 0.5, **times}
    text = " ".join([word] * word_count)
    return Act(meeting=meeting, run="r", seq=seq, text=text, words=words, **fields)


def write_log(directory, events, meeting="standup"):
    """Write the log of an ended run with the id "r". Return its path and its `Start`."""
    path, last_seq = directory / "served.jsonl", sum(isinstance(event, Act) for event in events)
    start = Start(meeting=meeting, run="r", speakers=("ana",), labels=("statement",))
    end = End(meeting=meeting, run="r", at=3.0, last_seq=last_seq)
    path.write_bytes(b"".join(encode_json(event) + b"\n" for event in [start, *events, end]))
    return path, start


@contextmanager
def serve_history(url, directory, events, meeting="standup"):
    """Run `publish --stay` on a log of `events`, and yield the log's path."""
    log, _ = write_log(directory, events, meeting)
    with start_streamer("publish", log, "--mqtt", url, "--stay") as server:
        try:
            assert "Answering requests" in server.stderr.readline()
            yield log
        finally:
            server.terminate()
        assert server.stderr.read() == ""
