"""Publishes a growing session log in order and at least once, across broker outages.

A broker acknowledges messages that its access rules then drop. The publisher therefore subscribes
to its own topics, and counts an event as delivered only when it is echoed. An event over the
broker's size limit is reported and skipped, so that it does not block later events.

Only one run may be live per meeting id. The publisher checks for a conflicting publisher before it
connects with a will. If two pass that check at once, the first status to reach the broker wins.
"""

import asyncio
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import batched, islice, takewhile

import aiomqtt

from streamer.core.errors import StreamerError
from streamer.core.events import Act, Draft, End, Gap, Start, encode_json
from streamer.sinks.base import LogEntry
from streamer.sinks.mqtt.connection import Broker, RefusedError, cancel_tasks, generate_retry_delays
from streamer.sinks.mqtt.outbox import Outbox, SizeLimit, build_history_messages
from streamer.sinks.mqtt.protocol import (
    MAX_SEQ,
    HistoryRequest,
    MeetingState,
    Message,
    Status,
    Topics,
    compute_packet_size,
    parse_message,
)

_CONFLICT_TIMEOUT_S = 4.0
_ECHO_TIMEOUT_S = 2.0
_BATCH_SIZE = 16
_MAX_PENDING_REQUESTS = 256


class ConnectionState(Enum):
    """STARTING goes to UP or DOWN, which then alternate. Each later change gives a warning."""

    STARTING = auto()
    """The first connection attempt has neither succeeded nor failed."""
    UP = auto()
    """The broker has echoed this run's status since the last error."""
    DOWN = auto()
    """The last attempt failed with `Publisher.error`, and is being retried."""


class DeliveryState(Enum):
    """Transitions only go down this list, independently of `ConnectionState`."""

    STREAMING = auto()
    """The log may still grow."""
    DRAINING = auto()
    """After `start_draining`: the log is final, but may have undelivered events."""
    DRAINED = auto()
    """Every event and the final status are delivered. History requests are still answered."""


class _PublisherConflictError(Exception):
    """Another run published a `live` status before this one."""


class _OversizedError(RefusedError):
    def __init__(self, broker: Broker, subject: str, message: Message) -> None:
        super().__init__(
            f"The broker at {broker} rejects {subject}, a message of "
            f"{compute_packet_size(*message)} bytes; raise its limit on message size "
            "(in Mosquitto, message_size_limit and max_packet_size)."
        )


class Publisher:
    """All methods must be called on one event loop."""

    def __init__(
        self, broker: Broker, start: Start, outbox: Outbox, on_warning: Callable[[str], None]
    ) -> None:
        self.broker, self._start, self.outbox, self._on_warning = broker, start, outbox, on_warning
        self.topics = Topics(start.meeting)
        self.connection_state = ConnectionState.STARTING
        self.delivery_state = DeliveryState.STREAMING
        self.error: StreamerError | None = None
        self._state_changed, self._has_work, self._all_echoed = (asyncio.Event() for _ in range(3))
        self._drafts: dict[str, Draft] = {}
        self._requests: dict[str, HistoryRequest] = {}
        self._unechoed_payloads: set[bytes] = set()
        self._meeting_state: MeetingState = "live"
        self._names: dict[str, str] = {}
        self._lost_inputs: set[str] = set()
        self._is_status_outdated = False
        self._owns_status_topic = False
        """This connection's status was echoed before that of any other live run."""
        self._conflicting_run: str | None = None
        self._unresponsive_run: str | None = None
        self._foreign_status: Status | None = None
        self._size_limit = SizeLimit(broker, self.topics)
        self._unverified_message: Message | None = None
        """The largest message of this connection, if that size was not known to be accepted."""

    def notify_events(self, drafts: Sequence[Draft] = ()) -> None:
        """Signal that the log has grown. Each of `drafts` replaces its speaker's unsent draft."""
        self._drafts |= {draft.speaker: draft for draft in drafts}
        self._has_work.set()

    def set_speaker_names(self, names: Mapping[str, str]) -> None:
        if names != self._names:
            self._names, self._is_status_outdated = dict(names), True
            self._has_work.set()

    def start_draining(self) -> None:
        """Signal that the log is final."""
        if self.delivery_state is DeliveryState.STREAMING:
            self.delivery_state = DeliveryState.DRAINING
            self._has_work.set()

    async def wait_while(self, state: ConnectionState | DeliveryState) -> None:
        while state in (self.connection_state, self.delivery_state):
            self._state_changed.clear()
            await self._state_changed.wait()

    async def run(self) -> None:
        """Publish events and answer history requests until cancelled."""
        delays_s = generate_retry_delays()
        while True:
            try:
                await self._run_connection()
            except _PublisherConflictError:
                pass
            except (aiomqtt.MqttError, RefusedError) as error:
                if self.connection_state is not ConnectionState.DOWN:
                    delays_s = generate_retry_delays()
                if isinstance(error, RefusedError):
                    self._set_error(error)
                # A disconnection for an oversized packet is not an outage.
                elif not (
                    self._unverified_message
                    and await self._size_limit.is_oversized(*self._unverified_message)
                ):
                    self._set_error(self.broker.diagnose_error(error))
            await asyncio.sleep(next(delays_s))

    def _set_error(self, error: StreamerError | None) -> None:
        """Enter DOWN, or UP if `error` is None."""
        if self.connection_state is not ConnectionState.STARTING and type(error) is not type(
            self.error
        ):
            self._on_warning(
                f"{error} Acts are queued in the log." if error else "Reconnected to the broker."
            )
        if error:  # The broker may restart with a different limit.
            self._size_limit = SizeLimit(self.broker, self.topics)
        self.error = error
        self.connection_state = ConnectionState.DOWN if error else ConnectionState.UP
        self._state_changed.set()

    async def _run_connection(self) -> None:
        self._owns_status_topic, self._unverified_message = False, None
        # A fixed id makes the broker drop a half-open connection now, instead of publishing its
        # will later over a newer status.
        client_id = f"streamer-{self._start.run}"
        async with self.broker.connect(client_id) as client:
            self._unresponsive_run = await self._check_publisher_conflict(client)
        self._conflicting_run = None
        will = aiomqtt.Will(
            self.topics.status, self._encode_status("offline", None), 1, retain=True
        )
        async with self.broker.connect(client_id, will) as client:
            try:
                await self._run_loops(client)
            except _PublisherConflictError:
                raise  # The status topic belongs to the other run.
            except BaseException:
                # A clean disconnection cancels the will, so its status is published explicitly.
                if self.delivery_state is not DeliveryState.DRAINED:
                    status = self._encode_status("offline", self.outbox.delivered_seq)
                    with suppress(aiomqtt.MqttError):
                        await client.publish(self.topics.status, status, 1, retain=True, timeout=1)
                raise

    async def _check_publisher_conflict(self, client: aiomqtt.Client) -> str | None:
        """Raise `RefusedError` if another run is live. Return the id of one that only appears so.

        A `live` status can outlast its publisher, so that run must also answer a history request.
        """
        topics, reply_id, other_run = self.topics, secrets.token_hex(8), self._conflicting_run
        # The retained status has arrived by the time that the second subscription is granted.
        for topic in (topics.status, topics.get_history_reply_topic(reply_id)):
            await self.broker.subscribe(client, [(topic, 1)])
        while len(client.messages):
            status = parse_message((await anext(client.messages)).payload, Status)
            if status and status.run != self._start.run:
                other_run = status.run if status.state == "live" else None
        if other_run is None:
            return None
        request = HistoryRequest(MAX_SEQ, reply_id, other_run)
        await client.publish(topics.history_request, encode_json(request), 1)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONFLICT_TIMEOUT_S):
                async for message in client.messages:
                    status = parse_message(message.payload, Status)
                    if status and status.run == other_run and status.state != "live":
                        break
                    if message.topic.value != topics.status or (status and status.run == other_run):
                        raise RefusedError(
                            f"Another run of the meeting {self._start.meeting!r} is live on "
                            f"{self.broker}; end it, or choose another id with --meeting."
                        )
        return other_run

    async def _run_loops(self, client: aiomqtt.Client) -> None:
        topics = self.topics
        own_topics = (topics.acts, topics.events, topics.status, topics.history_request)
        await self.broker.subscribe(client, [(topic, 1) for topic in own_topics])
        tasks = [
            asyncio.create_task(self._receive_messages(client)),
            asyncio.create_task(self._send_messages(client)),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            await cancel_tasks(tasks)

    async def _receive_messages(self, client: aiomqtt.Client) -> None:
        async for message in client.messages:
            if message.topic.value == self.topics.history_request:
                self._queue_request(parse_message(message.payload, HistoryRequest))
            elif message.topic.value == self.topics.status:
                self._process_status(parse_message(message.payload, Status), message.retain)
            # A retained copy of this run's status is from an earlier connection, so it is no echo.
            if message.payload in self._unechoed_payloads and not message.retain:
                self._unechoed_payloads.remove(message.payload)
                self._owns_status_topic = True
                if not self._unechoed_payloads:
                    self._all_echoed.set()

    def _process_status(self, status: Status | None, is_retained: bool) -> None:
        if status is None or status.run == self._start.run:
            return
        # An unresponsive run has recovered if it publishes a new status.
        is_unresponsive = status.run == self._unresponsive_run
        is_harmless = is_retained if is_unresponsive else self._owns_status_topic
        if status.state == "live" and not is_harmless:
            self._conflicting_run = status.run
            raise _PublisherConflictError
        # An earlier run's late will, or a run that lost the race, has overwritten the status. Each
        # is corrected only once, so that two publishers cannot overwrite each other in a loop.
        is_live_owner = self._owns_status_topic and self._meeting_state == "live"
        if is_live_owner and status != self._foreign_status:
            self._foreign_status, self._is_status_outdated = status, True
            self._has_work.set()

    def _queue_request(self, request: HistoryRequest | None) -> None:
        has_capacity = len(self._requests) < _MAX_PENDING_REQUESTS
        if request and request.run in (None, self._start.run) and has_capacity:
            self._requests[request.reply] = request
            self._has_work.set()

    async def _send_messages(self, client: aiomqtt.Client) -> None:
        await self._deliver_status(client)
        while True:
            self._has_work.clear()
            # Read before the log, as an empty batch means the end only if the log was final.
            was_draining = self.delivery_state is DeliveryState.DRAINING
            if batch := self._read_batch():
                await self._deliver_batch(client, batch)
                self._has_work.set()
            if batch or self._is_status_outdated:
                await self._deliver_status(client)
            self._set_error(None)
            while self._drafts and len(batch) < _BATCH_SIZE:
                _, draft = self._drafts.popitem()
                message = self.topics.get_event_topic(draft), encode_json(draft)
                # A draft does not justify a size probe, or a second disconnection.
                if not self._size_limit.is_known or self._size_limit.is_accepted(*message):
                    self._track_size(message)
                    await client.publish(*message)
            for reply_id in list(self._requests):
                messages = await build_history_messages(
                    self._requests.pop(reply_id),
                    self._start.run,
                    self.outbox,
                    self.topics,
                    self._size_limit,
                )
                for replies in batched(messages, _BATCH_SIZE, strict=False):
                    await self._publish_messages(client, replies)
            if was_draining and not (batch or self._is_status_outdated):
                if self._meeting_state != "ended":
                    self._meeting_state = "offline"
                    await self._deliver_status(client)
                self.delivery_state = DeliveryState.DRAINED
                self._state_changed.set()
            await self._has_work.wait()

    def _build_message(self, entry: LogEntry) -> Message:
        return self.topics.get_event_topic(entry.event), entry.payload

    def _read_batch(self) -> list[LogEntry]:
        """An event of an unverified size is sent alone, so that its rejection affects no other."""
        entries, limit = list(islice(self.outbox.read_undelivered(), _BATCH_SIZE)), self._size_limit
        accepted = takewhile(lambda entry: limit.is_accepted(*self._build_message(entry)), entries)
        return list(accepted) or entries[:1]

    async def _deliver_batch(self, client: aiomqtt.Client, batch: list[LogEntry]) -> None:
        await asyncio.to_thread(self.outbox.log.sync)
        messages = [self._build_message(entry) for entry in batch]
        try:
            await self._deliver_messages(client, messages)
        except _OversizedError:
            self.outbox.mark_oversized(batch[0])
            self._unverified_message, event = None, batch[0].event
            subject = f"act {event.seq}" if isinstance(event, Act) else "an event"
            error = _OversizedError(self.broker, subject, messages[0])
            self._on_warning(f"{error} It remains in the log, and delivery continues.")
        for entry in batch:
            self.outbox.mark_delivered(entry)
            match entry.event:
                case Start():  # A resumed run has reopened every input.
                    self._lost_inputs.clear()
                case Gap(reason="device", speaker=str(speaker), ongoing=is_lost):
                    (self._lost_inputs.add if is_lost else self._lost_inputs.discard)(speaker)
        self._meeting_state = "ended" if isinstance(batch[-1].event, End) else "live"

    async def _deliver_status(self, client: aiomqtt.Client) -> None:
        self._is_status_outdated = False
        payload = self._encode_status(self._meeting_state, self.outbox.delivered_seq)
        await self._deliver_messages(client, [(self.topics.status, payload)])

    async def _deliver_messages(self, client: aiomqtt.Client, messages: list[Message]) -> None:
        """Publish `messages` and wait for their echoes. Raise `RefusedError` if one is dropped."""
        if self._size_limit.is_known:
            await self._check_size(messages[0])
        self._unechoed_payloads = {payload for _, payload in messages}
        self._all_echoed.clear()
        await self._publish_messages(client, messages)
        for _ in range(2):
            with suppress(TimeoutError):
                async with asyncio.timeout(_ECHO_TIMEOUT_S):
                    await self._all_echoed.wait()
                break
            # A broker that is only slow fails or delays this round trip as well.
            await self.broker.subscribe(client, [(self.topics.events, 1)])
            if messages[0][1] in self._unechoed_payloads:
                await self._check_size(messages[0])
        for topic, payload in messages:
            if payload in self._unechoed_payloads:
                raise RefusedError(
                    f"The broker at {self.broker} silently denies {topic}; allow this user to read "
                    f"and write {self.topics.status.removesuffix('status')}# in its access rules."
                )
            self._size_limit.record_accepted(topic, payload)

    async def _publish_messages(self, client: aiomqtt.Client, messages: Sequence[Message]) -> None:
        for message in messages:
            self._track_size(message)
        publications = (
            client.publish(topic, payload, 1, retain=topic == self.topics.status)
            for topic, payload in messages
        )
        # All are awaited, so that one failure does not leak the other tasks.
        for error in await asyncio.gather(*publications, return_exceptions=True):
            if error:
                raise error

    async def _check_size(self, message: Message) -> None:
        if await self._size_limit.is_oversized(*message):
            raise _OversizedError(self.broker, message[0], message)

    def _track_size(self, message: Message) -> None:
        if not self._size_limit.is_accepted(*message):
            largest = self._unverified_message or message
            self._unverified_message = max(largest, message, key=lambda m: compute_packet_size(*m))

    def _encode_status(self, state: MeetingState, last_seq: int | None) -> bytes:
        start = self._start
        inputs = start.speakers if state == "live" and start.source == "audio" else ()
        status = Status(
            meeting=start.meeting,
            run=start.run,
            state=state,
            speakers=start.speakers,
            tags=start.tags,
            last_seq=last_seq,
            names=self._names,
            inputs={name: "lost" if name in self._lost_inputs else "ok" for name in inputs},
        )
        return encode_json(status)
