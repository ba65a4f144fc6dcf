"""A rolling summary of a meeting on a broker: the most important acts, with their answers.

python examples/summariser.py mqtt://localhost:1883 standup
"""

import asyncio
import sys

import streamer

MAX_THREADS = 5
PRINT_INTERVAL_S = 30

Thread = list[streamer.Act]
"""An act, followed by its first reply if it is a question."""


def is_question(act: streamer.Act) -> bool:
    return act.label == "question" or act.label.startswith("elicit_")


def add_act(threads: dict[int | None, Thread], act: streamer.Act) -> None:
    thread = threads.get(act.replies_to, [])
    if len(thread) == 1 and is_question(thread[0]) and act.label != "backchannel":
        thread.append(act)
    elif act.importance:
        threads[act.seq] = [act]
        if len(threads) > MAX_THREADS:
            del threads[min(threads, key=lambda seq: threads[seq][0].importance)]


def print_summary(threads: dict[int | None, Thread], until_s: float) -> None:
    print(f"Summary up to {until_s:.0f} s:")
    for act, *replies in threads.values():
        print(f"  {act.speaker!r} ({act.label}): {act.text!r}", flush=True)
        for reply in replies:
            print(f"    {reply.speaker!r} replies: {reply.text!r}", flush=True)


async def summarize_meeting(url: str, meeting: str) -> None:
    threads: dict[int | None, Thread] = {}
    position_s = printed_at_s = 0.0
    async for act in streamer.subscribe(url, meeting):
        position_s = act.committed_at
        add_act(threads, act)
        if position_s - printed_at_s >= PRINT_INTERVAL_S:
            print_summary(threads, printed_at_s := position_s)
    print_summary(threads, position_s)


if __name__ == "__main__":
    asyncio.run(summarize_meeting(*sys.argv[1:]))
