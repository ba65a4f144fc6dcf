"""An in-process amqtt broker on loopback, protected by a per-run password.

amqtt acts on a CONNECT packet before it authenticates it, so a refused client could end another's
session or replace its will. It therefore receives only connections whose password has been checked.
"""

import asyncio
import io
import logging
import secrets
import shlex
import socket
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from amqtt.adapters import BufferReader, StreamReaderAdapter, StreamWriterAdapter
from amqtt.broker import Broker as AmqttBroker
from amqtt.mqtt.connack import NOT_AUTHORIZED, ConnackPacket
from amqtt.mqtt.connect import ConnectPacket

from streamer.sinks.mqtt.connection import (
    EMBEDDED_USERNAME,
    LOOPBACK,
    Broker,
    cancel_tasks,
    create_password,
    get_password_directory,
)

_DEFAULT_PORT = 1883
_SHUTDOWN_DELAY_S = 0.5
"""Time for subscribers to receive the last messages."""
_CONNECT_TIMEOUT_S = 10
_MAX_LENGTH_BYTES = 3
_CONFIG = {
    "listeners": {"default": {"type": "external"}},
    "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
}


class _Broker(AmqttBroker):  # type: ignore[misc]
    async def _publish_retained_messages_for_subscription(
        self, subscription: tuple[str, int], session: Any
    ) -> None:
        # amqtt calls this for a new client with the subscriptions of all the others.
        if any(other is session for other, _ in self.subscriptions.get(subscription[0], ())):
            await super()._publish_retained_messages_for_subscription(subscription, session)


class _PrefixedReader(StreamReaderAdapter):  # type: ignore[misc]
    """Returns `packet`, which was already read from `reader`, and then the remaining bytes."""

    def __init__(self, packet: bytes, reader: asyncio.StreamReader) -> None:
        super().__init__(reader)
        self._packet = io.BytesIO(packet)

    async def read(self, n: int = -1) -> bytes:
        return self._packet.read(n) or await super().read(n)


async def _read_packet(reader: asyncio.StreamReader) -> bytes:
    header, length = await reader.readexactly(1), 0
    for index in range(_MAX_LENGTH_BYTES):
        header += await reader.readexactly(1)
        length += (header[-1] & 0x7F) << 7 * index
        if header[-1] < 0x80:
            return header + await reader.readexactly(length)
    raise ValueError("The packet is too long for a CONNECT.")


async def _serve_client(
    broker: AmqttBroker, password: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    # Malformed input or an abrupt disconnection must end only this client's connection.
    with suppress(Exception):
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            packet = await _read_packet(reader)
        connect: Any = await ConnectPacket.from_stream(BufferReader(packet))
        if secrets.compare_digest((connect.password or "").encode(), password.encode()):
            stream = _PrefixedReader(packet, reader)
            await broker.external_connected(stream, StreamWriterAdapter(writer), "default")
        else:
            writer.write(ConnackPacket.build(0, NOT_AUTHORIZED).to_bytes())
    writer.close()


def _create_listener() -> socket.socket:
    """Listen on MQTT's default port, or on an ephemeral port if that one is in use."""
    try:
        return socket.create_server((LOOPBACK, _DEFAULT_PORT))
    except OSError:
        return socket.create_server((LOOPBACK, 0))


def format_login_instructions(address: Broker) -> str:
    directory = get_password_directory(address.port)
    return (
        f"The embedded broker is at {address}. Your `streamer watch` needs no login. Other clients "
        f"log in as {EMBEDDED_USERNAME} with the password in {directory / 'password'}, as does "
        f"`XDG_CONFIG_HOME={shlex.quote(str(directory))} mosquitto_sub -t 'streamer/#'`."
    )


@asynccontextmanager
async def run_embedded_broker() -> AsyncIterator[Broker]:
    """Run a broker for the duration of the block, and yield its address."""
    for name in ("amqtt", "transitions"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        broker = _Broker(_CONFIG)
    clients: dict[asyncio.Task[None], asyncio.StreamWriter] = {}

    def accept_client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio sets this only on sockets that it made itself.
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = asyncio.create_task(_serve_client(broker, password, reader, writer))
        clients[task] = writer
        task.add_done_callback(clients.pop)

    with (
        _create_listener() as listener,
        create_password(port := listener.getsockname()[1]) as password,
    ):
        await broker.start()
        server = await asyncio.start_server(accept_client, sock=listener)
        try:
            yield Broker("mqtt", LOOPBACK, port)
            await asyncio.sleep(_SHUTDOWN_DELAY_S)
        finally:
            server.close()
            for writer in clients.values():
                writer.transport.abort()
            if clients:  # amqtt ends its per-client tasks once it detects the disconnection.
                await asyncio.wait(clients, timeout=1)
            await broker.shutdown()
            await cancel_tasks(clients)
