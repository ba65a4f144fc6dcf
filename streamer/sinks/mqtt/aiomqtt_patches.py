"""A subclass of aiomqtt's client that is safe on a long-lived event loop.

After a failed or cancelled connection, aiomqtt 2 leaks a socket, a task and unretrieved
exceptions. It also reports a disconnection before CONNACK as a timeout, and paho drops a packet
that a WebSocket does not accept at once. The fixes use private members of both libraries, which
are therefore pinned.
"""

import asyncio
import logging
import socket
import ssl
from contextlib import suppress
from typing import Any, Self

import aiomqtt


class ConnectionClosedError(aiomqtt.MqttError):
    """The broker closed the connection before it sent CONNACK."""


class _TlsErrorLogger(logging.Logger):
    """Discards records, as every failure reaches the user as a `StreamerError`.

    It saves the first TLS error after the handshake, which paho only logs.
    """

    tls_error: ssl.SSLError | None = None

    def handle(self, record: logging.LogRecord) -> None:
        for value in record.args or ():
            if isinstance(value, ssl.SSLError):
                self.tls_error = self.tls_error or value


class PatchedClient(aiomqtt.Client):
    """Each instance makes one connection."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._tls_logger = _TlsErrorLogger("mqtt", logging.ERROR)
        super().__init__(*arguments, logger=self._tls_logger, **options)
        self._is_connecting, self._is_closed = True, False
        for future in (self._connected, self._disconnected):
            future.add_done_callback(lambda f: f.cancelled() or f.exception())
        self._original_send = self._client._sock_send
        self._client._sock_send = self._send_bytes  # type: ignore[method-assign]

    def _send_bytes(self, buf: Any) -> int:
        if byte_count := self._original_send(buf):
            return byte_count
        raise BlockingIOError  # Paho retries the packet after this, but drops it after a 0.

    async def __aenter__(self) -> Self:
        try:
            return await super().__aenter__()
        except BaseException:
            await self._release_resources()
            raise

    async def __aexit__(self, *exception_info: Any) -> None:
        try:
            # A failed DISCONNECT must not mask a cancellation or another exception.
            with suppress(aiomqtt.MqttError, OSError):
                await super().__aexit__(*exception_info)
        finally:
            await self._release_resources()

    async def _release_resources(self) -> None:
        self._is_closed = True
        if not self._is_connecting:
            self._client._sock_close()
            if self._misc_task:
                self._misc_task.cancel()
                await asyncio.wait([self._misc_task])

    def _client_connect(self) -> None:
        """Open the socket. This runs on a thread, so a cancellation does not stop it."""
        try:
            super()._client_connect()
        finally:
            self._loop.call_soon_threadsafe(self._finish_connecting)

    def _finish_connecting(self) -> None:
        self._is_connecting = False
        if self._is_closed:
            self._client._sock_close()

    def _on_socket_open(self, client: Any, userdata: Any, sock: Any) -> None:
        # Without this, an act that follows a draft waits 40 ms for the draft's TCP ACK.
        # aiomqtt's `socket_options` do not reach the socket inside a WebSocket.
        getattr(sock, "_socket", sock).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super()._on_socket_open(client, userdata, sock)

    def _on_disconnect(self, *arguments: Any, **options: Any) -> None:
        if self._is_closed:
            return
        if not self._connected.done():
            error = ConnectionClosedError("it closed the connection")
            error.__cause__ = self._tls_logger.tls_error
            self._connected.set_exception(error)
        elif not self._connected.cancelled():
            super()._on_disconnect(*arguments, **options)

    def _on_socket_register_write(self, client: Any, userdata: Any, sock: Any) -> None:
        def write_packets() -> None:
            try:
                client.loop_write()
            except OSError as error:
                if not self._disconnected.done():
                    self._disconnected.set_exception(error)

        def register_writer() -> None:
            # An abandoned CONNECT would evict the next connection, which has the same client id.
            if client.socket() is sock and not self._is_closed:
                self._loop.add_writer(sock.fileno(), write_packets)

        self._loop.call_soon_threadsafe(register_writer)
