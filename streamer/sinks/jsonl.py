"""Writes events to standard output as JSON Lines."""

import os
import re
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import closing

from streamer.core.events import Event, encode_json
from streamer.sinks.base import Sink
from streamer.utils.concurrency import WorkerThread

_UNESCAPED_CONTROL = re.compile(r"[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u206f]")
"""The control, separator and bidirectional characters that JSON allows unescaped in a string."""


def escape_controls(document: bytes) -> bytes:
    """Return equivalent JSON that is safe to write to a terminal."""
    return _UNESCAPED_CONTROL.sub(
        lambda match: f"\\u{ord(match[0]):04x}", document.decode()
    ).encode()


def write_events(events: Iterable[Event]) -> None:
    # Bypasses `sys.stdout`, whose lock a blocked write would hold, so that Python could not exit.
    unwritten = memoryview(
        escape_controls(b"".join(encode_json(event) + b"\n" for event in events))
    )
    while unwritten:
        unwritten = unwritten[os.write(sys.stdout.fileno(), unwritten) :]


class JsonLinesSink(Sink):
    def __init__(self, drafts: bool) -> None:
        self.accepts_drafts = drafts

    async def run(self, batches: AsyncIterator[list[Event]]) -> None:
        with closing(WorkerThread("stdout")) as writer:
            async for events in batches:
                await writer.run(write_events, events)
