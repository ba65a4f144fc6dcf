"""The MQTT sink. Events are queued in the session log, so the broker never blocks the pipeline."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack

from streamer.core.errors import StreamerError
from streamer.core.events import Act, Draft, Event, Start
from streamer.sinks.base import EventLog, Sink
from streamer.sinks.mqtt.connection import RefusedError, parse_broker
from streamer.sinks.mqtt.embedded_broker import format_login_instructions, run_embedded_broker
from streamer.sinks.mqtt.outbox import Outbox
from streamer.sinks.mqtt.protocol import EMBEDDED, compute_packet_size
from streamer.sinks.mqtt.publisher import ConnectionState, DeliveryState, Publisher

DRAIN_TIMEOUT_S = 65.0
"""How long delivery may make no progress after the input has ended."""
_FIRST_ATTEMPT_TIMEOUT_S = 6.0


class MqttSink(Sink):
    """If `may_be_down`, a broker that is unreachable in `open` is a warning instead of an error."""

    accepts_drafts = needs_log = True

    def __init__(self, url: str, on_warning: Callable[[str], None], may_be_down: bool) -> None:
        self._broker = None if url == EMBEDDED else parse_broker(url)
        self._on_warning, self._may_be_down = on_warning, may_be_down
        self._names: Mapping[str, str] = {}

    def set_speaker_names(self, names: Mapping[str, str]) -> None:
        self._names = names
        if hasattr(self, "_publisher"):
            self._publisher.set_speaker_names(names)

    @property
    def state(self) -> str:
        is_up = self._publisher.connection_state is ConnectionState.UP
        return "broker up" if is_up else "BROKER DOWN"

    async def open(self, start: Start, log: EventLog | None) -> None:
        assert log
        if sys.platform == "win32" and isinstance(
            asyncio.get_running_loop(), asyncio.ProactorEventLoop
        ):
            raise StreamerError("MQTT cannot run on this loop; use asyncio.SelectorEventLoop.")
        async with AsyncExitStack() as stack:
            if (broker := self._broker) is None:
                broker = await stack.enter_async_context(run_embedded_broker())
                self._on_warning(format_login_instructions(broker))
            publisher = self._publisher = Publisher(broker, start, Outbox(log), self._on_warning)
            publisher.set_speaker_names(self._names)
            self._publisher_task = asyncio.create_task(publisher.run())
            stack.push_async_callback(self._cancel_publisher)
            timeout_s = _FIRST_ATTEMPT_TIMEOUT_S if self._may_be_down else None
            await self._wait_while(ConnectionState.STARTING, timeout_s)
            if error := publisher.error:
                if isinstance(error, RefusedError) or not self._may_be_down:
                    raise error
                self._on_warning(f"{error} Acts are queued in the log.")
            self._exit_stack = stack.pop_all()

    async def run(self, batches: AsyncIterator[list[Event]]) -> None:
        async for events in batches:
            self._publisher.notify_events([event for event in events if isinstance(event, Draft)])
        await self.drain()

    async def drain(self) -> None:
        """Wait until the whole log is delivered, or no act is delivered for `DRAIN_TIMEOUT_S`."""
        self._publisher.start_draining()
        outbox, previous_seq = self._publisher.outbox, -1
        while previous_seq != outbox.delivered_seq:
            previous_seq = outbox.delivered_seq
            await self._wait_while(DeliveryState.DRAINING, DRAIN_TIMEOUT_S)

    async def close(self) -> None:
        await self._exit_stack.aclose()
        publisher, outbox, task = self._publisher, self._publisher.outbox, self._publisher_task
        command = f"`streamer publish {outbox.log.path} --mqtt URL`"
        undelivered = await asyncio.to_thread(
            list, (isinstance(entry.event, Act) for entry in outbox.read_undelivered())
        )
        if undelivered or publisher.delivery_state is not DeliveryState.DRAINED:
            task_error = None if task.cancelled() else task.exception()
            cause = str(publisher.error or task_error or "Delivery was interrupted").split(";")[0]
            raise StreamerError(
                f"{cause}, so {sum(undelivered)} acts were not delivered; {command} sends them."
            )
        if oversized := outbox.oversized_entries.values():
            act_count = len(outbox.oversized_seqs)
            counts = {"act": act_count, "other event": len(oversized) - act_count}
            subject = " and ".join(f"{n} {noun}{'s' * (n > 1)}" for noun, n in counts.items() if n)
            max_bytes = max(
                compute_packet_size(publisher.topics.get_event_topic(entry.event), entry.payload)
                for entry in oversized
            )
            raise StreamerError(
                f"The broker at {publisher.broker} rejected {subject} for size; raise its limit "
                f"to {max_bytes} bytes, then run {command}."
            )

    async def _wait_while(
        self, state: ConnectionState | DeliveryState, timeout_s: float | None
    ) -> None:
        """Wait until the publisher leaves `state`, its task fails, or `timeout_s` passes."""
        wait_task = asyncio.create_task(self._publisher.wait_while(state))
        try:
            tasks = [wait_task, self._publisher_task]
            await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            wait_task.cancel()

    async def _cancel_publisher(self) -> None:
        # A cancellation is lost if disconnecting fails at the same time, so it is repeated.
        while not self._publisher_task.done():
            self._publisher_task.cancel()
            await asyncio.wait([self._publisher_task], timeout=1.5)
