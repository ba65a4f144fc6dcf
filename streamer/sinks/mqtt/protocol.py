"""Broker URLs, a meeting's topics, and the messages that are not events.

This module imports no MQTT client, so that the CLI can validate a URL quickly.
"""

from typing import Annotated, Literal
from urllib.parse import urlsplit, urlunsplit

from msgspec import Meta, Raw, Struct, json

from streamer.core.errors import StreamerError
from streamer.core.events import Act, Draft, Event
from streamer.core.text import encode_topic_level

EMBEDDED = "embedded"
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
STATUS_TOPIC_FILTER = "streamer/+/status"
MAX_SEQ = 10**9
MAX_PACKET_BYTES = 128_000
"""Hosted brokers commonly limit a packet, including its topic, to 128 kB or 128 KiB."""

Seq = Annotated[int, Meta(ge=0, le=MAX_SEQ)]
MeetingState = Literal["live", "ended", "offline"]
type Message = tuple[str, bytes]
"""A topic and a payload."""


def parse_broker_url(url: str) -> tuple[str, str, int, str]:
    """Return the scheme, the host, the port and a WebSocket's path."""
    # Errors never quote `url`, as it may contain a password.
    if "@" in url:
        raise StreamerError(
            "Credentials in the --mqtt URL would be visible in the process list; "
            "set STREAMER_MQTT_USERNAME and STREAMER_MQTT_PASSWORD instead."
        )
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        host = (parts.hostname or "").encode("idna").decode()
        if host and parts.scheme in _DEFAULT_PORTS:
            path = urlunsplit(("", "", parts.path or "/mqtt", parts.query, ""))
            return parts.scheme, host, port, path if parts.scheme.startswith("ws") else ""
    except ValueError, KeyError:
        pass
    raise StreamerError(
        "The --mqtt value is not a broker's address; "
        "expected mqtt://HOST:PORT, or mqtts://, ws:// or wss://."
    )


class Status(Struct, frozen=True, kw_only=True):
    """The retained message on a meeting's status topic."""

    v: Literal[1] = 1
    meeting: str
    run: str
    state: MeetingState
    speakers: tuple[str, ...] = ()
    tags: str = ""
    last_seq: Seq | None = None
    """Null in the last will, which is registered at connection time."""
    names: dict[str, str] = {}
    """The display name of each named speaker. Speakers with the same name are one person."""
    inputs: dict[str, str] = {}
    """While audio is live, `ok` or `lost` for each of `speakers`. Clients accept other values."""


class HistoryRequest(Struct, frozen=True):
    since: Seq
    reply: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,64}\Z")]
    run: str | None = None
    skips_oversized: bool = False
    """The client reads `oversized_seq`, and does not request that act again."""


class HistoryReply(Struct, frozen=True, omit_defaults=True):
    """The events that follow act `since`, in order. If `more`, the client requests again."""

    run: str
    since: Seq
    events: list[Raw]
    more: bool
    oversized_seq: Seq | None = None
    """An act that exceeds the broker's size limit, and so will not be sent."""


def parse_message[T](payload: bytes, message_type: type[T]) -> T | None:
    """Return None if `payload` is malformed, as any client may publish on any topic."""
    try:
        return json.decode(payload, type=message_type)
    except ValueError, RecursionError:
        return None


class Topics:
    def __init__(self, meeting: str) -> None:
        self._root = f"streamer/{encode_topic_level(meeting)}"
        self.acts, self.drafts = f"{self._root}/acts/+", f"{self._root}/drafts/+"
        self.events, self.status = f"{self._root}/events", f"{self._root}/status"
        self.history_request = f"{self._root}/history/request"

    def get_history_reply_topic(self, reply_id: str) -> str:
        return f"{self._root}/history/reply/{reply_id}"

    def get_event_topic(self, event: Event) -> str:
        if isinstance(event, Act):
            return f"{self._root}/acts/{encode_topic_level(event.label)}"
        if isinstance(event, Draft):
            return f"{self._root}/drafts/{encode_topic_level(event.speaker)}"
        return self.events


def compute_packet_size(topic: str, payload: bytes) -> int:
    """Return the size in bytes of a PUBLISH packet with the longest possible header."""
    return 9 + len(topic.encode()) + len(payload)
