"""The subscriber: receives every act of a meeting exactly once and in order."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

import aiomqtt
import msgspec

from streamer.core.errors import StreamerError
from streamer.core.events import Act, Event, encode_json, event_decoder
from streamer.sinks.mqtt.connection import Broker, RefusedError, generate_retry_delays, parse_broker
from streamer.sinks.mqtt.protocol import (
    STATUS_TOPIC_FILTER,
    HistoryReply,
    HistoryRequest,
    Status,
    Topics,
    parse_message,
)
from streamer.sinks.mqtt.reorder_buffer import Hole, OversizedHole, ReorderBuffer

logger = logging.getLogger(__name__)

TIMEOUT_S = 15.0
_REQUEST_INTERVAL_S = 1.0


class MissingActsError(StreamerError):
    def __init__(self, hole: Hole) -> None:
        self.hole = hole
        remedy = "`streamer publish LOG --stay` serves them from the log"
        if isinstance(hole, OversizedHole):
            remedy = "raise that limit, and `streamer publish LOG --stay` serves it from the log"
        super().__init__(f"{describe_hole(hole)}; {remedy}.")


def describe_hole(hole: Hole) -> str:
    if isinstance(hole, OversizedHole):
        return f"Act {hole.first} is missing, as it exceeds the broker's limit on message size"
    return (
        f"Acts {hole.first} to {hole.last or 'the end'} are missing, "
        "and no publisher answers history requests"
    )


async def subscribe(
    url: str,
    meeting: str,
    *,
    since: int = 0,
    run: str | None = None,
    skip_ended: bool = False,
    on_hole: Callable[[Hole], None] | None = None,
    patience_s: float = TIMEOUT_S,
    on_names: Callable[[dict[str, str]], None] | None = None,
) -> AsyncGenerator[Act]:
    """Yield a meeting's acts after `since` until it ends, reconnecting after any outage.

    A restarted consumer passes the `seq` and `run` of the last act that it handled. A finished run
    is skipped for the next one if no publisher answers history requests, or always if `skip_ended`.
    Acts that are still missing after the timeout `patience_s` raise `MissingActsError`, unless
    `on_hole` is given. `on_names` receives the speakers' display names whenever they change.
    """
    if since and run is None:
        logger.warning(
            "`since` without `run` also skips the first %s acts of a new run; "
            "pass the `run` of the last act that was handled.",
            since,
        )
    buffer = ReorderBuffer(since, run, skip_ended)
    subscriber = Subscriber(
        parse_broker(url), meeting, buffer, patience_s, drafts=False, on_names=on_names
    )
    async with aclosing(subscriber.receive_events()) as items:
        async for item in items:
            if isinstance(item, Act):
                yield item
            elif isinstance(item, Hole):
                if on_hole is None:
                    raise MissingActsError(item)
                on_hole(item)


class Subscriber:
    """Feeds `buffer` from the broker, and requests history for the acts that it lacks."""

    def __init__(
        self,
        broker: Broker,
        meeting: str,
        buffer: ReorderBuffer,
        timeout_s: float,
        drafts: bool,
        on_warning: Callable[[str], None] = logger.warning,
        on_names: Callable[[dict[str, str]], None] | None = None,
    ) -> None:
        self._broker, self._buffer, self._timeout_s = broker, buffer, timeout_s
        self._meeting, self._on_warning, self._on_names = meeting, on_warning, on_names
        self._reply_id, self._topics = secrets.token_hex(8), (topics := Topics(meeting))
        self._reply_topic = topics.get_history_reply_topic(self._reply_id)
        qos_1_topics = (topics.status, topics.events, topics.acts, self._reply_topic)
        self._subscriptions = [(topic, 1) for topic in qos_1_topics] + [(topics.drafts, 0)] * drafts
        self._must_request, self._requested_at, self._unanswered_count = True, 0.0, 0
        self._outage: str | None = None
        self._warn_at = math.inf
        self.is_connected = False

    async def receive_events(self) -> AsyncGenerator[Event | Hole]:
        """Yield events in order, and a `Hole` for each range of acts that is unavailable."""
        buffer, delays_s, has_connected = self._buffer, generate_retry_delays(), False
        while True:
            try:
                async with self._broker.connect(f"streamer-{self._reply_id}") as client:
                    await self._broker.subscribe(client, self._subscriptions)
                    delays_s, has_connected, self.is_connected = generate_retry_delays(), True, True
                    self._must_request, self._unanswered_count = True, 0
                    while not buffer.is_complete:
                        names, items = buffer.names, await self._receive_items(client)
                        if self._on_names and buffer.names != names:
                            self._on_names(dict(buffer.names))
                        for item in items:
                            yield item
                            if isinstance(item, Hole) and item.last is None:
                                return
            except aiomqtt.MqttError as error:
                self.is_connected, diagnosis = False, self._broker.diagnose_error(error)
                if isinstance(diagnosis, RefusedError) or not has_connected:
                    raise diagnosis from error
                self._track_outage(f"The broker at {self._broker} cannot be reached")
                await asyncio.sleep(next(delays_s))
            if buffer.is_complete:
                if buffer.end:
                    yield buffer.end
                return

    def _track_outage(self, outage: str | None) -> None:
        """Warn once when `outage`, a description, has lasted for the timeout."""
        if outage != self._outage:
            self._outage, self._warn_at = outage, time.monotonic() + self._timeout_s
        if outage and time.monotonic() >= self._warn_at:
            self._warn_at = math.inf
            self._on_warning(f"{outage}; waiting for it to return.")

    async def _receive_items(self, client: aiomqtt.Client) -> list[Event | Hole]:
        """Request history if that is due, and process at most one message."""
        buffer, is_idle = self._buffer, not len(client.messages)
        if items := buffer.skip_oversized_act():
            return items
        is_offline = buffer.is_offline and is_idle
        self._track_outage(f"The publisher of {self._meeting!r} is offline" if is_offline else None)
        if not buffer.needs_history:
            self._unanswered_count = 0
        is_due = is_idle and time.monotonic() - self._requested_at >= _REQUEST_INTERVAL_S
        if buffer.run is not None and (self._must_request or (buffer.needs_history and is_due)):
            # Requests are counted instead of timed, so that a slow consumer is not a timeout.
            if self._unanswered_count * _REQUEST_INTERVAL_S >= self._timeout_s:
                if buffer.is_confirmed or not buffer.status:
                    return buffer.skip_missing_acts()
                buffer.mark_stale()
                self._must_request = False
                self._on_warning(
                    f"No publisher answers history requests for the last run of {self._meeting!r} "
                    f"(its status is {buffer.status.state}); waiting for the next run."
                )
                return []
            self._must_request, self._requested_at = False, time.monotonic()
            self._unanswered_count += 1
            request = HistoryRequest(buffer.seq, self._reply_id, buffer.run, skips_oversized=True)
            await client.publish(self._topics.history_request, encode_json(request), 1)
        with suppress(TimeoutError):
            async with asyncio.timeout(_REQUEST_INTERVAL_S):
                message = await anext(client.messages)
            return [*self.process_message(message.topic.value, message.payload, message.retain)]
        return []

    def process_message(self, topic: str, payload: bytes, is_retained: bool) -> list[Event]:
        """Return the events that the message releases. A malformed one is logged and ignored."""
        buffer, previous_run, previous_seq = self._buffer, self._buffer.run, self._buffer.seq
        try:
            if topic == self._topics.status:
                buffer.process_status(msgspec.json.decode(payload, type=Status), is_retained)
                if buffer.run != previous_run:
                    self._must_request, self._unanswered_count = True, 0
                return []
            if topic != self._reply_topic:
                events = [event_decoder.decode(payload)]
            else:
                reply = msgspec.json.decode(payload, type=HistoryReply)
                events = [event_decoder.decode(raw) for raw in reply.events]
                if reply.run == buffer.run:
                    buffer.mark_active()
                    self._must_request, self._unanswered_count = reply.more, 0
                    if reply.oversized_seq is not None:
                        buffer.mark_oversized(reply.oversized_seq)
        except (ValueError, RecursionError) as error:
            logger.warning("Ignored a malformed message on %r (%s).", topic, error)
            return []
        released = [ordered for event in events for ordered in buffer.process_event(event)]
        if buffer.seq > previous_seq:
            self._unanswered_count = 0
        return released


async def find_meeting(broker: Broker) -> str:
    """Return the id of the only live meeting on `broker`, waiting for one if there is none."""
    meetings: set[str] = set()
    try:
        async with broker.connect() as client:
            await broker.subscribe(client, [(STATUS_TOPIC_FILTER, 1)])
            # Retained statuses arrive in a burst, so the others get 0.2 s after the first live one.
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as timeout:
                    async for message in client.messages:
                        status = parse_message(message.payload, Status)
                        if status and status.state == "live":
                            meetings.add(status.meeting)
                        if meetings and timeout.when() is None:
                            timeout.reschedule(
                                asyncio.get_running_loop().time() + 0.2 * message.retain
                            )
    except aiomqtt.MqttError as error:
        raise broker.diagnose_error(error) from error
    if len(meetings) > 1:
        ids = ", ".join(sorted(meetings)[:5])
        raise StreamerError(
            f"{len(meetings)} meetings are live ({ids}); choose one with --meeting."
        )
    return meetings.pop()
