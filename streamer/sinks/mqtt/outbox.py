"""Reads the session log as the publisher's outbox, and pages history to fit the size limit.

MQTT 3.1.1 does not announce that limit, so `SizeLimit` measures it. A broker either silently drops
an oversized payload or disconnects the sender, so probes use a separate connection without a will.
"""

import asyncio
import math
import secrets
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress

import aiomqtt
from msgspec import Raw

from streamer.core.events import Act, End, encode_json
from streamer.sinks.base import EventLog, LogEntry
from streamer.sinks.mqtt.connection import Broker, RefusedError, cancel_tasks
from streamer.sinks.mqtt.protocol import (
    MAX_PACKET_BYTES,
    HistoryReply,
    HistoryRequest,
    Message,
    Topics,
    compute_packet_size,
)

_MARKER_TIMEOUT_S = 2.0
_PROBE_TIMEOUT_S = 8.0
_PAGE_PACKET_SIZES = tuple(MAX_PACKET_BYTES >> shift for shift in range(7, -1, -1))
_MARKER = b"{}"
_INDEX_INTERVAL = 128


class SizeLimit:
    """The largest sizes that the broker has forwarded, and the smallest that it has rejected."""

    def __init__(self, broker: Broker, topics: Topics) -> None:
        self._broker = broker
        self._probe_topic = topics.get_history_reply_topic(secrets.token_hex(8))
        self._accepted_payload_bytes = self._accepted_packet_bytes = 0
        self._rejected_payload_bytes = self._rejected_packet_bytes = math.inf
        self._has_probe_failed = False

    @property
    def is_known(self) -> bool:
        return min(self._rejected_payload_bytes, self._rejected_packet_bytes) < math.inf

    def get_accepted_bytes(self, topic: str) -> int:
        """Return the largest payload size that is known to be forwarded on `topic`."""
        overhead_bytes = compute_packet_size(topic, b"")
        return min(self._accepted_payload_bytes, self._accepted_packet_bytes - overhead_bytes)

    def is_accepted(self, topic: str, payload: bytes) -> bool:
        return len(payload) <= self.get_accepted_bytes(topic)

    def is_rejected(self, topic: str, payload: bytes) -> bool:
        return (
            len(payload) >= self._rejected_payload_bytes
            or compute_packet_size(topic, payload) >= self._rejected_packet_bytes
        )

    def record_accepted(self, topic: str, payload: bytes) -> None:
        self._accepted_payload_bytes = max(self._accepted_payload_bytes, len(payload))
        self._accepted_packet_bytes = max(
            self._accepted_packet_bytes, compute_packet_size(topic, payload)
        )

    async def is_oversized(self, topic: str, payload: bytes) -> bool:
        """Probe the message's size if necessary. An inconclusive probe gives False."""
        if self._is_undecided(topic, payload):
            await self._probe_sizes([self._convert_size(topic, len(payload)), len(payload)])
        return self.is_rejected(topic, payload)

    async def measure_page_size(self, topic: str, payload_bytes: int) -> None:
        """Probe in doubling steps until `payload_bytes` is accepted or the limit is reached."""
        if payload_bytes <= self.get_accepted_bytes(topic):
            return
        overhead_bytes, sizes = compute_packet_size(topic, b""), []
        for size in _PAGE_PACKET_SIZES:
            sizes.append(self._convert_size(topic, size - overhead_bytes))
            if size - overhead_bytes >= payload_bytes:
                break
        await self._probe_sizes(sizes)

    def _convert_size(self, topic: str, payload_bytes: int) -> int:
        """Return the payload size that makes an equally large packet on the probe's topic."""
        return payload_bytes + len(topic.encode()) - len(self._probe_topic.encode())

    def _is_undecided(self, topic: str, payload: bytes) -> bool:
        return not self.is_accepted(topic, payload) and not self.is_rejected(topic, payload)

    async def _probe_sizes(self, payload_sizes: Iterable[int]) -> None:
        # Padding with spaces keeps a probe valid JSON for subscribers to `#`.
        probes = [_MARKER.ljust(size) for size in sorted(payload_sizes) if size > len(_MARKER)]
        if self._has_probe_failed or not any(
            self._is_undecided(self._probe_topic, p) for p in probes
        ):
            return
        self._has_probe_failed = True
        with suppress(aiomqtt.MqttError, RefusedError, TimeoutError):
            async with self._broker.connect() as client:
                await self._broker.subscribe(client, [(self._probe_topic, 1)])
                # If the marker alone does not return, the cause of a loss is not its size.
                async with asyncio.timeout(_MARKER_TIMEOUT_S):
                    await self._echo_payloads(client, [])
                for probe in (p for p in probes if self._is_undecided(self._probe_topic, p)):
                    await self._send_probe(client, probe)
                self._has_probe_failed = False

    async def _send_probe(self, client: aiomqtt.Client, probe: bytes) -> None:
        try:
            if probe in await self._echo_payloads(client, [probe]):
                self.record_accepted(self._probe_topic, probe)
            else:
                self._rejected_payload_bytes = len(probe)
        except aiomqtt.MqttError:
            self._rejected_packet_bytes = compute_packet_size(self._probe_topic, probe)

    async def _echo_payloads(self, client: aiomqtt.Client, payloads: list[bytes]) -> list[bytes]:
        """Return the payloads that are echoed. Raise `MqttError` only if it disconnects."""
        # `publish` waits out its timeout after a disconnection, so only the echo is awaited.
        sends = [
            asyncio.create_task(client.publish(self._probe_topic, payload, 1))
            for payload in (*payloads, _MARKER)
        ]
        try:
            echoes = []
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                while (echo := (await anext(client.messages)).payload) != _MARKER:
                    echoes.append(echo)
            return echoes
        finally:
            await cancel_tasks(sends)


class Outbox:
    """A delivery cursor over `log`. The entries before it are the history."""

    def __init__(self, log: EventLog) -> None:
        self.log = log
        self._offset = 0
        self._act_offsets = array("q", [0])
        """A sparse index: the log offset after every `_INDEX_INTERVAL`th act."""
        self.delivered_seq = 0
        self.oversized_seqs: set[int] = set()
        self.oversized_entries: dict[int, LogEntry] = {}
        """The events that exceed the broker's size limit, by `next_offset`."""

    def read_undelivered(self) -> Iterator[LogEntry]:
        return self.log.read_entries(self._offset)

    def mark_delivered(self, entry: LogEntry) -> None:
        self._offset = entry.next_offset
        if isinstance(entry.event, Act):
            self.delivered_seq = entry.event.seq
            if entry.event.seq == len(self._act_offsets) * _INDEX_INTERVAL:
                self._act_offsets.append(entry.next_offset)

    def mark_oversized(self, entry: LogEntry) -> None:
        self.oversized_entries[entry.next_offset] = entry
        if isinstance(entry.event, Act):
            self.oversized_seqs.add(entry.event.seq)

    def is_oversized(self, entry: LogEntry) -> bool:
        return entry.next_offset in self.oversized_entries

    def read_history(self, since: int, max_bytes: int) -> tuple[list[LogEntry], bool]:
        """Return about `max_bytes` of the events after act `since`, and whether more follow.

        A request can only start at an act, so a partial list ends on one that is not oversized.
        That is never the last act, after which a client would not request the remaining events.
        """
        entries: list[LogEntry] = []
        total_bytes = end_index = 0
        for entry in self._read_delivered_after(since):
            entries.append(entry)
            if self.is_oversized(entry):
                continue
            total_bytes += len(entry.payload)
            if isinstance(entry.event, Act):
                if end_index and total_bytes > max_bytes:
                    return entries[:end_index], True
                end_index = len(entries)
        return entries, False

    def _read_delivered_after(self, since: int) -> Iterator[LogEntry]:
        index = min(since // _INDEX_INTERVAL, len(self._act_offsets) - 1)
        seq = index * _INDEX_INTERVAL
        for entry in self.log.read_entries(self._act_offsets[index]):
            if entry.next_offset > self._offset:
                return
            if seq >= since:
                yield entry
            if isinstance(entry.event, Act):
                seq = entry.event.seq


async def build_history_messages(
    request: HistoryRequest, run: str, outbox: Outbox, topics: Topics, limit: SizeLimit
) -> list[Message]:
    """Return the topic and payload of each message. Only the last reply can have `more`."""
    topic = topics.get_history_reply_topic(request.reply)
    max_bytes = MAX_PACKET_BYTES
    if request.since + 1 in outbox.oversized_seqs and not request.skips_oversized:
        # A client up to 0.2.0 repeats its request for as long as its run replies. It accepts the
        # events of any reply, so without `run` it times out on this act. It then yields the
        # later acts that it has buffered, and requests no more, so this response is longer.
        run, max_bytes = "", 8 * MAX_PACKET_BYTES
    entries, has_more = outbox.read_history(request.since, max_bytes)

    def encode_reply(events: list[Raw], more: bool = False, seq: int | None = None) -> bytes:
        return encode_json(HistoryReply(run, request.since, events, more, seq))

    envelope_bytes = len(encode_reply([]))
    total_bytes = sum(len(e.payload) + 1 for e in entries if not outbox.is_oversized(e))
    await limit.measure_page_size(topic, envelope_bytes + total_bytes)
    messages: list[Message] = []
    page: list[Raw] = []
    page_bytes = envelope_bytes
    # A client stops at the last act of an ended run, so the events after it must not arrive later.
    index = max((i for i, e in enumerate(entries) if isinstance(e.event, Act)), default=0)
    tail = entries[index:] if entries and isinstance(entries[-1].event, End) else []
    tail_bytes = sum(len(entry.payload) + len(",") for entry in tail)
    is_tail_split = envelope_bytes + tail_bytes > limit.get_accepted_bytes(topic)
    if tail and is_tail_split and isinstance(tail[0].event, Act):
        entries.append(entries.pop(index))
    for entry in entries:
        event, payload, _ = entry
        required_bytes = tail_bytes if tail and entry is tail[0] else len(payload)
        if page and page_bytes + required_bytes > limit.get_accepted_bytes(topic):
            messages.append((topic, encode_reply(page)))
            page, page_bytes = [], envelope_bytes
        if outbox.is_oversized(entry):
            if isinstance(event, Act):
                messages.append((topic, encode_reply([], seq=event.seq)))
        elif not page and await limit.is_oversized(topic, encode_reply([Raw(payload)])):
            # The event fits only without the reply's envelope, or the limit has been lowered.
            if not await limit.is_oversized(topics.get_event_topic(event), payload):
                messages.append((topics.get_event_topic(event), payload))
            else:
                outbox.mark_oversized(entry)
        else:
            page.append(Raw(payload))
            page_bytes += len(payload) + len(",")
    return [*messages, (topic, encode_reply(page, has_more))]
