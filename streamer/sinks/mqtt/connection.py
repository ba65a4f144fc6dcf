"""Connecting to a broker: TLS, credentials, error diagnosis and retry backoff.

An embedded broker stores its password in a directory named PORT-PID, for the same user's other
processes. That is not under STREAMER_DATA or STREAMER_CACHE, which may differ between processes.
"""

import asyncio
import os
import random
import secrets
import shutil
import ssl
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiomqtt
import platformdirs
import psutil
from aiomqtt.exceptions import MqttConnectError

from streamer.core.errors import StreamerError
from streamer.sinks.mqtt.aiomqtt_patches import ConnectionClosedError, PatchedClient
from streamer.sinks.mqtt.protocol import parse_broker_url

LOOPBACK = "127.0.0.1"
EMBEDDED_USERNAME = "streamer"
_TIMEOUT_S = 8
_KEEPALIVE_S = 10
_MAX_QUEUED_MESSAGES = 5000
_AUTH_FAILURE_CODES = (4, 5, 134, 135)
_CLIENT_CERTIFICATE_REMEDY = "set STREAMER_MQTT_CERT and STREAMER_MQTT_KEY to one that it trusts"
_VERIFY_CODE_REMEDIES = {
    **dict.fromkeys((2, 7, 18, 19, 20, 21), "set STREAMER_MQTT_CA to its authority's certificate"),
    **dict.fromkeys((9, 10), "renew it, or correct the system clock"),
    **dict.fromkeys((62, 64), "use the host name that it was issued for"),
}
"""By OpenSSL's X509_V_ERR code. Most other codes mean that a certificate is malformed."""


class RefusedError(StreamerError):
    """The broker is reachable, but configuration or access rules prevent its use."""


class Broker(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str = ""
    """For WebSockets. It is never displayed, as its query may contain a token."""

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    @property
    def _has_tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    @asynccontextmanager
    async def connect(
        self, client_id: str | None = None, will: aiomqtt.Will | None = None
    ) -> AsyncIterator[aiomqtt.Client]:
        """Yield a connected client. The default `client_id` is random."""
        tls_context = await asyncio.to_thread(_create_tls_context) if self._has_tls else None
        password = await asyncio.to_thread(self._find_embedded_password)
        is_websocket = self.scheme in ("ws", "wss")
        client = PatchedClient(
            # `localhost` also resolves to ::1, where another user may listen on the same port.
            LOOPBACK if password else self.host,
            self.port,
            identifier=client_id or f"streamer-{secrets.token_hex(8)}",
            username=EMBEDDED_USERNAME if password else _get_setting("USERNAME"),
            password=password or _get_setting("PASSWORD"),
            tls_context=tls_context,
            transport="websockets" if is_websocket else "tcp",
            websocket_path=self.path if is_websocket else None,
            will=will,
            timeout=_TIMEOUT_S,
            keepalive=_KEEPALIVE_S,
            max_queued_incoming_messages=_MAX_QUEUED_MESSAGES,
        )
        try:
            async with client:
                yield client
        except MqttConnectError as error:
            if await asyncio.to_thread(self._find_embedded_password) != password:
                raise aiomqtt.MqttError("it is still starting") from error
            raise

    async def subscribe(self, client: aiomqtt.Client, topics: list[tuple[str, int]]) -> None:
        """Subscribe to each (topic, QoS). Unlike aiomqtt, raise if the broker refuses one."""
        for (topic, _), code in zip(topics, await client.subscribe(topics), strict=False):
            if getattr(code, "is_failure", False):
                raise RefusedError(
                    f"The broker at {self} refused a subscription to {topic}; "
                    "allow this user to subscribe to it in the broker's access rules."
                )

    def diagnose_error(self, error: aiomqtt.MqttError) -> StreamerError:
        """Return an error that states the cause and the remedy."""
        if (
            isinstance(error, MqttConnectError)
            and getattr(error.rc, "value", 0) in _AUTH_FAILURE_CODES
        ):
            return RefusedError(
                f"The broker at {self} refused the user name or password; "
                "set STREAMER_MQTT_USERNAME and STREAMER_MQTT_PASSWORD."
            )
        cause = error.__cause__ or error.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            remedy = _VERIFY_CODE_REMEDIES.get(
                cause.verify_code, "recreate it and its authority with the commands in docs/mqtt.md"
            )
            reason = cause.verify_message.rstrip(".")
            return RefusedError(f"The certificate of {self} does not verify ({reason}); {remedy}.")
        reason = str(getattr(cause, "reason", ""))
        if "ALERT" in reason and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason):
            return RefusedError(
                f"The broker at {self} requires a valid client certificate ({reason}); "
                f"{_CLIENT_CERTIFICATE_REMEDY}."
            )
        if isinstance(error, ConnectionClosedError) and self._has_tls:
            return StreamerError(
                f"The broker at {self} closed the connection before authentication; "
                f"if it requires a client certificate, {_CLIENT_CERTIFICATE_REMEDY}."
            )
        return StreamerError(
            f"Could not reach the broker at {self} ({error}); start it, or check the address."
        )

    def _find_embedded_password(self) -> str | None:
        """Return the password if this user's embedded broker is listening at this address.

        A killed broker leaves its directory behind, and another process may now own its port.
        """
        if self.scheme != "mqtt" or self.host not in (LOOPBACK, "localhost"):
            return None
        for directory in _get_brokers_directory().glob(f"{self.port}-*"):
            with suppress(OSError, ValueError, psutil.Error):
                process = psutil.Process(_parse_pid(directory))
                if process.username() == psutil.Process().username() and any(
                    (socket.laddr, socket.status) == ((LOOPBACK, self.port), psutil.CONN_LISTEN)
                    for socket in process.net_connections("tcp4")
                ):
                    return (directory / "password").read_text()
        return None


def parse_broker(url: str) -> Broker:
    return Broker(*parse_broker_url(url))


def generate_retry_delays() -> Iterator[float]:
    """Yield an exponential backoff in seconds, with jitter to spread out reconnections."""
    delay_s = 0.1
    while True:
        yield delay_s * random.uniform(0.7, 1.0)
        delay_s = min(2 * delay_s, 3.0)


async def cancel_tasks(tasks: Collection[asyncio.Task[None]]) -> None:
    """Cancel `tasks`, wait for them, and discard their exceptions."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def get_password_directory(port: int) -> Path:
    """Return the directory for the password of this process's embedded broker."""
    return _get_brokers_directory() / f"{port}-{os.getpid()}"


@contextmanager
def create_password(port: int) -> Iterator[str]:
    """Generate an embedded broker's password, and store it for the duration of the block."""
    directory, password = get_password_directory(port), secrets.token_hex(16)
    # mosquitto_sub reads options from this file, so they do not appear in the process list.
    options = f"-h {LOOPBACK}\n-p {port}\n-u {EMBEDDED_USERNAME}\n-P {password}\n"
    try:
        for existing in _get_brokers_directory().glob("*-*"):
            with suppress(ValueError):
                if existing == directory or not psutil.pid_exists(_parse_pid(existing)):
                    shutil.rmtree(existing, ignore_errors=True)
        directory.mkdir(mode=0o700, parents=True)
        for name, text in {"password": password, "mosquitto_sub": options}.items():
            (directory / name).touch(mode=0o600)
            (directory / name).write_text(text)
    except OSError as error:
        raise StreamerError(
            f"Could not store the embedded broker's password in {directory} ({error.strerror}); "
            "make that directory writable, or set XDG_STATE_HOME to another."
        ) from error
    try:
        yield password
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _get_brokers_directory() -> Path:
    return platformdirs.user_state_path("streamer") / "brokers"


def _parse_pid(directory: Path) -> int:
    return int(directory.name.partition("-")[2])


def _get_setting(name: str) -> str | None:
    return os.environ.get(f"STREAMER_MQTT_{name}") or None


def _create_tls_context() -> ssl.SSLContext:
    ca_path, certificate_path, key_path = map(_get_setting, ("CA", "CERT", "KEY"))
    try:
        context = ssl.create_default_context(cafile=ca_path)
    except OSError as error:
        raise RefusedError(
            f"Could not read STREAMER_MQTT_CA ({error}); set it to a PEM file."
        ) from error
    if certificate_path or key_path:
        try:
            # Without `password`, OpenSSL would prompt on the terminal at every reconnection.
            context.load_cert_chain(certificate_path or "", key_path, password="")
        except OSError as error:
            raise RefusedError(
                f"Could not read STREAMER_MQTT_CERT and STREAMER_MQTT_KEY ({error}); "
                "set them to the PEM files of a certificate and its unencrypted key."
            ) from error
    return context
