"""Imported first by a peer's script: makes any network access an error."""

import os
import socket


def _refuse_connection(*arguments, **_):
    raise SystemExit(f"The peer tried to use the network: {arguments}")


os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
socket.getaddrinfo = socket.socket.connect = socket.socket.connect_ex = _refuse_connection
