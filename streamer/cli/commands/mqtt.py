"""The `watch`, `publish` and `schema` commands."""

import asyncio
import json
from argparse import Namespace
from collections.abc import Callable
from contextlib import aclosing, closing, nullcontext

from streamer.cli.argument_types import uses_terminal_ui
from streamer.cli.console import handle_stop_signals, run_async
from streamer.cli.main import print_message
from streamer.core.errors import check_name
from streamer.core.events import Event, build_event_schema
from streamer.session_log.reader import SessionLogReader
from streamer.session_log.writer import SessionLogWriter
from streamer.sinks.jsonl import JsonLinesSink
from streamer.sinks.mqtt.connection import Broker, parse_broker
from streamer.sinks.mqtt.reorder_buffer import Hole, ReorderBuffer
from streamer.sinks.mqtt.subscriber import (
    TIMEOUT_S,
    MissingActsError,
    Subscriber,
    describe_hole,
    find_meeting,
)
from streamer.sinks.terminal.keyboard import get_key_command, read_keys
from streamer.sinks.terminal.render import VIEW_KEYS, Indicators
from streamer.sinks.terminal.sink import TerminalSink
from streamer.utils.concurrency import BatchQueue

_MAX_QUEUED_EVENTS = 1000


def run_watch(arguments: Namespace) -> None:
    broker = parse_broker(arguments.mqtt)
    if arguments.meeting is None:
        print_message(f"Looking for a live meeting on {broker}.")
    meeting = check_name(arguments.meeting or run_async(find_meeting(broker)), "meeting")
    run_async(_watch_meeting(broker, meeting, arguments))


async def _watch_meeting(broker: Broker, meeting: str, arguments: Namespace) -> None:
    def get_indicators() -> Indicators:
        state = buffer.status.state if buffer.status else "waiting for the meeting"
        connection = "broker up" if subscriber.is_connected else "BROKER DOWN"
        return Indicators([state, connection], keys=VIEW_KEYS)

    def process_key(key: str) -> None:
        if (command := get_key_command(key)) == "q":
            receive_task.cancel()
        elif view:
            view.keys.append(command)

    view = TerminalSink(get_indicators) if uses_terminal_ui(arguments) else None
    sink = view or JsonLinesSink(arguments.drafts)
    on_warning = view.notices.append if view else print_message
    buffer = ReorderBuffer(since=0, run=None, skip_ended=False)
    subscriber = Subscriber(
        broker,
        meeting,
        buffer,
        TIMEOUT_S,
        sink.accepts_drafts,
        on_warning,
        view.set_speaker_names if view else _print_names,
    )
    queue = BatchQueue[Event](_MAX_QUEUED_EVENTS)
    receive_task = asyncio.create_task(_receive_events(subscriber, queue, on_warning))
    receive_task.add_done_callback(lambda _: queue.close())
    with read_keys(process_key) if view else nullcontext():
        await sink.run(queue.iterate_batches(_MAX_QUEUED_EVENTS))
    if not receive_task.cancelled():
        receive_task.result()


async def _receive_events(
    subscriber: Subscriber, queue: BatchQueue[Event], on_warning: Callable[[str], None]
) -> None:
    """Queue events until the meeting ends. Then raise `MissingActsError` if there was a hole."""
    first_hole = None
    async with aclosing(subscriber.receive_events()) as items:
        async for item in items:
            if isinstance(item, Hole):
                on_warning(f"{describe_hole(item)}.")
                first_hole = first_hole or item
            else:
                await queue.put([item])
    if first_hole:
        raise MissingActsError(first_hole)


def _print_names(names: dict[str, str]) -> None:
    assignments = ", ".join(f"{speaker} is {name}" for speaker, name in names.items())
    print_message(f"Names: {assignments or 'none'}.")


def run_publish(arguments: Namespace) -> None:
    from streamer.sinks.mqtt.sink import MqttSink  # amqtt is slow to import.

    async def publish_log(log: SessionLogWriter) -> None:
        sink = MqttSink(arguments.mqtt, print_message, may_be_down=False)
        sink.set_speaker_names(reader.read_names())
        await sink.open(reader.start, log)
        try:
            await sink.drain()
            if arguments.stay:
                stop_requested = asyncio.Event()
                with handle_stop_signals(lambda _: stop_requested.set()):
                    print_message("Answering requests for history; press Ctrl-C to stop.")
                    await stop_requested.wait()
        finally:
            await sink.close()

    reader = SessionLogReader(arguments.log)
    for _ in reader.read_records():  # A corrupt log is rejected before any of it is sent.
        pass
    with closing(SessionLogWriter(arguments.log, "read")) as log:
        run_async(publish_log(log))


def run_schema(arguments: Namespace) -> None:
    print(json.dumps(build_event_schema(), indent=2))
