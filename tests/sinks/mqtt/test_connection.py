"""Deployed brokers: logins, certificates, WebSockets, access rules and packet size limits."""

import asyncio
import json
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import streamer
from streamer.core.errors import MAX_ACT_WORDS, MAX_NAME_LENGTH, MAX_WORD_LENGTH
from streamer.core.events import Gap
from streamer.sinks.mqtt.connection import parse_broker
from tests import fixtures
from tests.conftest import require, require_programs
from tests.fixtures import parse_events, read_log, run_streamer, start_streamer
from tests.sinks.mqtt.helpers import (
    FAST_SCORER,
    collect_acts,
    create_act,
    serve_history,
    write_log,
)

PACKET_LIMIT_SETTINGS = "allow_anonymous true\nmax_packet_size 131072"
CLIENT_CERTIFICATE_SETTINGS = ("cafile", "require_certificate", "use_identity_as_username")


@pytest.fixture(autouse=True)
def require_mosquitto():
    require_programs("mosquitto", "mosquitto_passwd", "openssl")


def run_shell(commands, directory):
    subprocess.run(["sh", "-ec", commands], cwd=directory, capture_output=True, check=True)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A directory of certificates, created by the commands in docs/mqtt.md."""
    require_programs("openssl")
    directory = tmp_path_factory.mktemp("certificates")
    run_shell(
        re.search(r"```sh\n(.*?)```", (fixtures.ROOT / "docs/mqtt.md").read_text(), re.S)[1],
        directory,
    )
    return directory


@pytest.fixture
def deploy_broker(certificates, tmp_path, monkeypatch):
    """Return a function that starts the example broker, with the named settings uncommented."""
    for directory in (certificates, fixtures.ROOT / "examples/mosquitto"):
        shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    run_shell(
        "touch passwords; for user in standup standup-reader; do mosquitto_passwd -b passwords $user s3cret; done",
        tmp_path,
    )
    monkeypatch.chdir(tmp_path)
    set_variables(monkeypatch, USERNAME="standup", PASSWORD="s3cret", CA="ca.crt")

    @contextmanager
    def deploy_broker(*enabled):
        settings = Path("mosquitto.conf").read_text().replace("/etc/mosquitto", str(tmp_path))
        for name in enabled:
            settings = settings.replace(f"#{name}", name)
        if "protocol" in enabled:  # Mosquitto does not start with WebSockets alone.
            settings += f"listener {fixtures.reserve_port()} 127.0.0.1"
        with fixtures.Mosquitto(tmp_path, settings.replace("listener 8883", "")) as broker:
            yield broker.url.replace("mqtt:", "wss:" if "protocol" in enabled else "mqtts:")

    return deploy_broker


def set_variables(monkeypatch, **values):
    for name, value in values.items():
        monkeypatch.setenv(f"STREAMER_MQTT_{name}", value)


@pytest.mark.slow
def test_tls_with_per_meeting_access_rules(deploy_broker, ctm, tmp_path, monkeypatch):
    log = tmp_path / "log.jsonl"
    with (
        deploy_broker() as url,
        start_streamer(
            "replay", ctm, *FAST_SCORER, "--mqtt", url, "--log", log, "--speed", 30
        ) as run,
    ):
        run.stdout.readline()
        set_variables(monkeypatch, USERNAME="standup-reader")
        acts = collect_acts(url)
        output = "".join(run.communicate())
    assert run.returncode == 0
    assert len(acts) == len(read_log(log, "act")) > 0
    assert "s3cret" not in output + log.read_text()


@pytest.mark.parametrize(
    ("setting", "meeting", "cause"),
    [
        ({"PASSWORD": "wrong"}, "standup", "refused the user name or password"),
        ({"CA": ""}, "standup", "does not verify .*STREAMER_MQTT_CA"),
        ({"CA": "missing"}, "standup", "Could not read STREAMER_MQTT_CA"),
        ({"CERT": "standup.crt", "KEY": "ca.key"}, "standup", "Could not read STREAMER_MQTT_CERT"),
        ({}, "board", "silently denies streamer/board/"),
    ],
)
@pytest.mark.slow
def test_refusal_names_its_cause(deploy_broker, ctm, monkeypatch, setting, meeting, cause):
    set_variables(monkeypatch, **setting)
    with deploy_broker() as url:
        result = run_streamer(
            "replay", ctm, *FAST_SCORER, "--mqtt", url, "--meeting", meeting, status=1
        )
    assert re.search(cause, result.stderr)


def test_documented_certificates_pass_strict_verification(certificates):
    for name, purpose in {"broker": "sslserver", "standup": "sslclient"}.items():
        run_shell(
            f"openssl verify -x509_strict -purpose {purpose} -CAfile ca.crt {name}.crt",
            certificates,
        )


def test_authority_without_key_usage_is_reported(deploy_broker):
    run_shell(
        "openssl req -x509 -key ca.key -subj '/CN=Streamer authority' -config certificates.cnf "
        "-addext basicConstraints=critical,CA:TRUE -addext subjectKeyIdentifier=hash -out ca.crt",
        ".",
    )
    with (
        deploy_broker() as url,
        pytest.raises(streamer.StreamerError, match=r"key usage.*docs/mqtt\.md"),
    ):
        collect_acts(url)


def test_host_name_mismatch_is_reported(deploy_broker):
    with (
        deploy_broker() as url,
        pytest.raises(streamer.StreamerError, match=r"mismatch.*host name"),
    ):
        collect_acts(url.replace("127.0.0.1", "localhost"))


@pytest.mark.parametrize(
    "enabled",
    [CLIENT_CERTIFICATE_SETTINGS, ("protocol",), ("protocol", *CLIENT_CERTIFICATE_SETTINGS)],
)
@pytest.mark.slow
def test_client_certificates_and_secure_websockets(deploy_broker, tmp_path, monkeypatch, enabled):
    if "cafile" in enabled:
        set_variables(monkeypatch, USERNAME="", CERT="standup.crt", KEY="standup.key")
    acts = [create_act(seq) for seq in range(1, 331)]
    with deploy_broker(*enabled) as url, serve_history(url, tmp_path, acts):
        assert collect_acts(url) == acts


def test_missing_client_certificate_is_reported(deploy_broker):
    with (
        deploy_broker(*CLIENT_CERTIFICATE_SETTINGS) as url,
        pytest.raises(streamer.StreamerError, match=r"client certificate.*STREAMER_MQTT_CERT"),
    ):
        collect_acts(url)


@pytest.mark.slow
def test_websocket_carries_packets_larger_than_send_buffer(tmp_path, monkeypatch):
    connect = socket.create_connection

    def connect_with_small_buffer(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        return connection

    monkeypatch.setattr(socket, "create_connection", connect_with_small_buffer)
    acts = [create_act(seq) for seq in range(1, 331)]
    settings = (
        f"protocol websockets\nallow_anonymous true\nlistener {fixtures.reserve_port()} 127.0.0.1"
    )
    with fixtures.Mosquitto(tmp_path, settings) as broker:
        url = broker.url.replace("mqtt:", "ws:")
        with serve_history(url, tmp_path, acts):
            assert collect_acts(url) == acts


def test_websocket_path_is_sent_but_not_displayed():
    async def main():
        async def record_request(reader, writer):
            requests.append(await reader.readline())
            writer.close()

        async with await asyncio.start_server(record_request, "127.0.0.1", 0) as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}/a/b?token=hunter2"
            with pytest.raises(streamer.StreamerError, match="Could not reach") as error_info:
                await anext(streamer.subscribe(url, "standup"))
        assert "hunter2" not in str(error_info.value)

    requests = []
    asyncio.run(main())
    assert requests == [b"GET /a/b?token=hunter2 HTTP/1.1\r\n"]
    assert parse_broker("wss://broker")[2:] == (443, "/mqtt")


@pytest.mark.parametrize(
    "meeting", ["standup", "\U0001f600" * MAX_NAME_LENGTH], ids=["short", "long"]
)
@pytest.mark.slow
def test_late_subscriber_receives_all_acts_under_packet_limit(tmp_path, meeting):
    acts = [create_act(seq, meeting) for seq in range(1, 331)]
    acts[200] = create_act(201, meeting, "w" * 100, MAX_ACT_WORDS)
    with (
        fixtures.Mosquitto(tmp_path, PACKET_LIMIT_SETTINGS) as broker,
        serve_history(broker.url, tmp_path, acts, meeting),
    ):
        assert collect_acts(broker.url, meeting, patience_s=3, run="r") == acts


@pytest.mark.slow
def test_many_gaps_between_acts_fit_packet_limit(tmp_path):
    gap = {"meeting": "standup", "run": "r", "speaker": "ana", "reason": "overload"}
    gaps = [Gap(start=float(second), end=second + 0.5, **gap) for second in range(1500)]
    with (
        fixtures.Mosquitto(tmp_path, PACKET_LIMIT_SETTINGS) as broker,
        serve_history(broker.url, tmp_path, [create_act(1), *gaps, create_act(2)]) as log,
    ):
        result = run_streamer("watch", "--mqtt", broker.url, "--meeting", "standup")
    assert parse_events(result.stdout) == read_log(log)


@pytest.mark.slow
def test_largest_act_is_served_or_its_size_is_reported(broker, tmp_path):
    acts = [
        create_act(1),
        create_act(2, word="é" * MAX_WORD_LENGTH, word_count=MAX_ACT_WORDS),
        create_act(3),
    ]
    with serve_history(broker.url, tmp_path, acts) as log:
        assert collect_acts(broker.url) == acts
    with fixtures.Mosquitto(tmp_path, PACKET_LIMIT_SETTINGS) as limited_broker:
        stderr_text = run_streamer("publish", log, "--mqtt", limited_broker.url, status=1).stderr
    assert re.search(r"a message of 4\d{5} bytes; raise its limit", stderr_text)


@pytest.mark.parametrize("setting", ["max_packet_size", "message_size_limit"])
@pytest.mark.slow
def test_oversized_act_is_reported_as_size_error(tmp_path, setting):
    log, _ = write_log(tmp_path, [create_act(1), create_act(2, word_count=MAX_ACT_WORDS)])
    with fixtures.Mosquitto(tmp_path, f"allow_anonymous true\n{setting} 10000") as limited_broker:
        stderr_text = run_streamer("publish", log, "--mqtt", limited_broker.url, status=1).stderr
    assert re.search(r"2\d{4} bytes", stderr_text) and "raise its limit" in stderr_text


@pytest.fixture
def restricted_broker_url(tmp_path):
    """A broker that refuses subscriptions to acts and to `streamer/+/status` in its SUBACK."""
    plugin = next(Path("/usr/lib").glob("*/mosquitto_dynamic_security.so"), None)
    require(plugin, "Mosquitto's dynamic security plugin")
    refused = ("streamer/standup/acts/+", "streamer/+/status")
    acls = [{"acltype": "subscribeLiteral", "topic": topic, "allow": False} for topic in refused]
    rules = {
        "defaultACLAccess": dict.fromkeys(
            ("publishClientSend", "publishClientReceive", "subscribe"), True
        ),
        "roles": [{"rolename": "guest", "acls": acls}],
        "groups": [{"groupname": "guests", "roles": [{"rolename": "guest"}]}],
        "anonymousGroup": "guests",
    }
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    settings = (
        f"allow_anonymous true\nplugin {plugin}\nplugin_opt_config_file {tmp_path}/rules.json"
    )
    with fixtures.Mosquitto(tmp_path, settings) as broker:
        yield broker.url


@pytest.mark.parametrize("command", ["replay", "watch", "watch --meeting standup"])
@pytest.mark.slow
def test_refused_subscription_is_error(restricted_broker_url, ctm, command):
    arguments = ["replay", ctm, *FAST_SCORER] if command == "replay" else command.split()
    result = run_streamer(*arguments, "--mqtt", restricted_broker_url, status=1, timeout=30)
    assert "refused a subscription to streamer/" in result.stderr
