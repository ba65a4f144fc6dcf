"""Serves a page that sends the browser's microphone to Streamer, and shows drafts and acts.

    python examples/browser_microphone.py [PORT]

Each tab is a separate meeting, whose events are also printed here. The page opens a WebSocket,
sends `{"name": ..., "rate": ...}`, then 16-bit PCM, then any text to stop. Replies are JSON.
"""

import asyncio
import json
import logging
import sys
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

import msgspec
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

import streamer

PAGE = Path(__file__).with_suffix(".html").read_text("utf-8")


class Handshake(msgspec.Struct):
    name: str
    rate: int


def route_request(socket: ServerConnection, request: Request) -> Response | None:
    # Any site can open a WebSocket to loopback, or use DNS rebinding, so both headers are checked.
    port, host = socket.local_address[1], ",".join(request.headers.get_all("Host"))
    if host not in (f"127.0.0.1:{port}", f"localhost:{port}"):
        return socket.respond(HTTPStatus.FORBIDDEN, "Invalid Host header.\n")
    if request.path == "/":
        response = socket.respond(HTTPStatus.OK, PAGE)
        del response.headers["Content-Type"]
        response.headers["Content-Type"] = "text/html; charset=utf-8"
        response.headers["X-Frame-Options"] = "DENY"
        return response
    if request.headers.get_all("Origin") != [f"http://{host}"]:
        return socket.respond(HTTPStatus.FORBIDDEN, "Invalid Origin header.\n")
    return None


async def send_json(socket: ServerConnection, message: dict[str, object]) -> None:
    with suppress(ConnectionClosed):  # The meeting outlives its tab, to commit the last words.
        await socket.send(json.dumps(message))


async def forward_audio(socket: ServerConnection, session: streamer.PushSession) -> None:
    with suppress(ConnectionClosed):
        while isinstance(block := await socket.recv(), bytes):
            await session.push_audio(block)
    await session.end_input()


async def run_meeting(socket: ServerConnection) -> None:
    try:
        handshake = msgspec.json.decode(await socket.recv(), type=Handshake)
        stream = streamer.stream(
            [handshake.name], handshake.rate, options=streamer.Options(drafts=True)
        )
        async with stream as session, asyncio.TaskGroup() as tasks:
            tasks.create_task(forward_audio(socket, session))
            async for event in session:
                await send_json(socket, event.to_dict())
                if not isinstance(event, streamer.Draft):
                    print(json.dumps(event.to_dict()), flush=True)
    except* (streamer.StreamerError, msgspec.DecodeError, ConnectionClosed) as errors:
        await send_json(socket, {"type": "error", "text": str(errors.exceptions[0])})


async def main(port: int) -> None:
    # Browsers open and drop speculative connections, and each would log a traceback.
    logging.getLogger("websockets.server").addFilter(lambda r: r.msg != "opening handshake failed")
    # No pings: pongs would queue behind audio whenever the pipeline applies backpressure.
    server_context = serve(
        run_meeting, "127.0.0.1", port, process_request=route_request, ping_interval=None
    )
    async with server_context as server:  # Leaving closes every socket, and waits for its meeting.
        [listener] = server.sockets
        print(f"Open http://127.0.0.1:{listener.getsockname()[1]}/", file=sys.stderr)
        await asyncio.Event().wait()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 8765))
