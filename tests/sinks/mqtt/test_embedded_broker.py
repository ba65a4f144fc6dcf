"""Access control and password handling of the embedded broker."""

import asyncio
import os
import re
import socket
import subprocess
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import aiomqtt
import psutil
import pytest

from streamer.sinks.mqtt.embedded_broker import run_embedded_broker
from streamer.sinks.mqtt.reorder_buffer import ReorderBuffer
from streamer.sinks.mqtt.subscriber import Subscriber
from tests import fixtures
from tests.conftest import require_programs
from tests.fixtures import parse_events, run_streamer, start_streamer, wait_until
from tests.sinks.mqtt.helpers import (
    FAST_SCORER,
    collect_acts,
    find_leaks,
)


@pytest.fixture(autouse=True)
def state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "my state"))
    return tmp_path / "my state"


@contextmanager
def start_embedded_replay(ctm, speed=1):
    with start_streamer("replay", ctm, *FAST_SCORER, "--mqtt", "embedded", "--speed", speed) as run:
        try:
            instructions = run.stderr.readline()
            url, port = re.search(r"mqtt://127\.0\.0\.1:(\d+)", instructions).group(0, 1)
            start_line = run.stdout.readline()
            yield SimpleNamespace(
                run=run, instructions=instructions, url=url, port=int(port), start_line=start_line
            )
        finally:
            run.kill()


def exits_without_warnings(run):
    return run.wait() == 0 and all("The session log is" in line for line in run.stderr)


def read_password(state_directory):
    return next(state_directory.rglob("password")).read_text()


@pytest.mark.slow
def test_watch_needs_no_login_or_shared_data_directory(ctm, tmp_path, state_directory):
    variables = {"STREAMER_DATA": "d", "STREAMER_CACHE": "c", "STREAMER_MQTT_USERNAME": "remote"}
    with start_embedded_replay(ctm, speed=10) as meeting:
        url = f"mqtt://localhost:{meeting.port}"
        result = run_streamer("watch", "--mqtt", url, env=os.environ | variables, cwd=tmp_path)
        stdout_text = meeting.start_line + meeting.run.stdout.read()
        assert exits_without_warnings(meeting.run)
    assert parse_events(result.stdout) == parse_events(stdout_text)
    assert not list(state_directory.rglob("password"))


@pytest.mark.parametrize("login", [(), ("-u", "streamer"), ("-u", "streamer", "-P", "guéss")])
@pytest.mark.slow
def test_client_without_password_cannot_subscribe_or_publish(ctm, login):
    require_programs("mosquitto_sub", "mosquitto_pub")
    with start_embedded_replay(ctm) as meeting:
        options = ["-h", "127.0.0.1", "-p", str(meeting.port), *login, "-t", "streamer/x"]
        for command in (["mosquitto_sub", "-t", "#", "-C", "1"], ["mosquitto_pub", "-m", "x"]):
            result = subprocess.run(command + options, capture_output=True, text=True, timeout=30)
            assert (result.stdout, "not authorised" in result.stderr) == ("", True)


@pytest.mark.slow
def test_printed_command_connects_without_exposing_password(ctm, state_directory):
    require_programs("mosquitto_sub")
    with start_embedded_replay(ctm) as meeting:
        command = re.search("`(XDG_CONFIG_HOME.*?)`", meeting.instructions)[1]
        output = subprocess.check_output(f"{command} -C 1 -W 20", shell=True, text=True)
        assert parse_events(meeting.start_line)[0]["run"] in output
        assert read_password(state_directory) not in meeting.instructions + str(
            psutil.Process(meeting.run.pid).cmdline()
        )
        (file,) = state_directory.rglob("password")
        assert str(file) in meeting.instructions
        assert not any(
            path.stat().st_mode & 0o077 for path in (file.parent, *file.parent.iterdir())
        )


@pytest.mark.slow
def test_password_of_killed_broker_is_not_sent_to_next_listener(ctm, state_directory):
    with start_embedded_replay(ctm) as meeting:
        password = read_password(state_directory)
        meeting.run.kill()
    with (
        socket.create_server(("127.0.0.1", meeting.port)) as other_server,
        start_streamer("watch", "--mqtt", meeting.url),
    ):
        with other_server.accept()[0] as connection:
            login = connection.recv(1000)
        assert b"MQTT" in login
        assert password.encode() not in login
    with start_embedded_replay(ctm):
        assert [file.read_text() != password for file in state_directory.rglob("password")] == [
            True
        ]


@pytest.mark.slow
def test_password_is_not_sent_to_other_address(ctm, state_directory):
    with (
        start_embedded_replay(ctm) as meeting,
        socket.create_server(("127.0.0.2", meeting.port)) as other_server,
        start_streamer("watch", "--mqtt", f"mqtt://127.0.0.2:{meeting.port}"),
        other_server.accept()[0] as connection,
    ):
        assert read_password(state_directory).encode() not in connection.recv(1000)


@pytest.mark.slow
def test_localhost_connects_to_loopback_regardless_of_resolution(ctm, monkeypatch):
    resolve = socket.getaddrinfo

    def resolve_to_other_address(host, *arguments, **options):
        return resolve("127.0.0.2" if host == "localhost" else host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_other_address)
    with start_embedded_replay(ctm, speed=20) as meeting:
        assert collect_acts(f"mqtt://localhost:{meeting.port}")


@pytest.mark.slow
def test_subscriber_reconnects_to_next_broker_on_same_port(monkeypatch):
    monkeypatch.setattr(
        "streamer.sinks.mqtt.embedded_broker._DEFAULT_PORT", fixtures.reserve_port()
    )

    async def main():
        async with run_embedded_broker() as address:
            subscriber = Subscriber(
                address, "standup", ReorderBuffer(0, None, False), 15, drafts=False
            )
            receive_task = asyncio.create_task(anext(subscriber.receive_events()))
            await asyncio.to_thread(wait_until, lambda: subscriber.is_connected)
            _, idle_writer = await asyncio.open_connection(address.host, address.port)
        idle_writer.close()
        await asyncio.to_thread(wait_until, lambda: not subscriber.is_connected)
        async with run_embedded_broker():
            await asyncio.to_thread(wait_until, lambda: subscriber.is_connected)
            receive_task.cancel()
            await asyncio.gather(receive_task, return_exceptions=True)

    assert find_leaks(main) == []


@pytest.mark.slow
def test_retained_status_is_sent_only_to_its_subscribers(ctm, state_directory):
    async def main(port):
        login = {"username": "streamer", "password": read_password(state_directory)}
        async with aiomqtt.Client("127.0.0.1", port, **login) as client:
            await client.subscribe("streamer/standup/acts/+")
            return (await anext(client.messages)).topic.value

    with start_embedded_replay(ctm, speed=3) as meeting:
        assert "/acts/" in asyncio.run(main(meeting.port))


@pytest.mark.slow
def test_refused_clients_do_not_disrupt_meeting(ctm):
    async def connect_as(client_id, port):
        with suppress(aiomqtt.MqttError):
            async with aiomqtt.Client("127.0.0.1", port, identifier=client_id):
                pass

    with start_embedded_replay(ctm, speed=10) as meeting:
        asyncio.run(
            connect_as(f"streamer-{parse_events(meeting.start_line)[0]['run']}", meeting.port)
        )
        for malformed in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\x10\x00", b"\x10\xff\xff\xff\x7f"):
            with socket.create_connection(("127.0.0.1", meeting.port)) as connection:
                connection.sendall(malformed)
        with socket.create_connection(("127.0.0.1", meeting.port)):
            acts = collect_acts(meeting.url)
            assert len(acts) == len(parse_events(meeting.run.stdout.read(), "act"))
            assert exits_without_warnings(meeting.run)


def test_unwritable_password_directory_is_reported(ctm, state_directory):
    state_directory.touch()
    assert "XDG_STATE_HOME" in run_streamer("replay", ctm, "--mqtt", "embedded", status=1).stderr
