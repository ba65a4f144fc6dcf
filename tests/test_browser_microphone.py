"""The WebSocket example in Chromium, whose fake microphone plays the demo's synthetic speech."""

import json
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import httpx2
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from streamer.evaluation.benchmark import write_wav
from tests import fixtures
from tests.browser import launch_chromium
from tests.fixtures import read_log, wait_until

TIMEOUT_S = 180
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def server(vosk, tmp_path):
    command = [sys.executable, fixtures.ROOT / "examples/browser_microphone.py", "0"]
    stdout_path = tmp_path / "stdout.jsonl"
    with (
        stdout_path.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            (host,) = re.findall(r"http://(127\.0\.0\.1:\d+)/", process.stderr.readline())
            yield SimpleNamespace(
                host=host,
                origin=f"http://{host}",
                socket_url=f"ws://{host}/meeting",
                process=process,
                stdout_path=stdout_path,
            )
        finally:
            process.kill()
        assert "Traceback" not in (stderr_text := process.stderr.read()), stderr_text


@pytest.fixture
def speech(demo_tracks):
    """The first 6 s of Ana's track, which contain the word "decide"."""
    return demo_tracks[:1, : 6 * 16000]


@pytest.fixture
def browser(speech, tmp_path):
    microphone = f"--use-file-for-fake-audio-capture={write_wav(tmp_path / 'ana.wav', speech)}"
    flags = ("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream", microphone)
    with launch_chromium(tmp_path, *flags) as browser:
        yield browser


def start_meeting(browser, server, name):
    tab = browser.open(server.origin)
    tab.evaluate(f"document.querySelector('#speaker').value = {json.dumps(name)}")
    tab.evaluate("document.querySelector('#start').click()")
    return tab


def wait_for_text(tab, selector, text):
    script = f"document.querySelector('{selector}').textContent.toLowerCase()"
    wait_until(lambda: text in tab.evaluate(script), TIMEOUT_S)


def read_acts(server, speaker):
    return [act for act in read_log(server.stdout_path, "act") if act["speaker"] == speaker]


@pytest.mark.slow
def test_each_tab_is_separate_meeting_that_ends_on_stop_or_close(server, browser):
    stopped_tab, closed_tab = (
        start_meeting(browser, server, MARKUP),
        start_meeting(browser, server, "ben"),
    )
    wait_for_text(closed_tab, "#draft", "ben")
    closed_tab.close()
    wait_until(lambda: read_log(server.stdout_path, "end"), TIMEOUT_S)
    wait_for_text(stopped_tab, "#acts", "decide")
    stopped_tab.evaluate("document.querySelector('#stop').click()")
    wait_for_text(stopped_tab, "#status", "has ended")

    rows_script = (
        "[...document.querySelectorAll('tr')].map(r => [...r.cells].map(c => c.textContent))"
    )
    assert stopped_tab.evaluate(rows_script) == [
        [act["speaker"], act["label"], act["text"]] for act in read_acts(server, MARKUP)
    ]
    assert stopped_tab.evaluate("document.images.length") == 0
    assert [(end["run"], end["last_seq"]) for end in read_log(server.stdout_path, "end")] == [
        (acts[0]["run"], len(acts))
        for acts in (read_acts(server, "ben"), read_acts(server, MARKUP))
    ]


@pytest.mark.slow
def test_only_same_origin_page_may_connect(server, browser):
    connect_script = f"""new Promise(resolve => {{
        const socket = new WebSocket("{server.socket_url}");
        socket.onopen = socket.onerror = event => resolve(event.type);
    }})"""
    assert browser.open(server.origin).evaluate(connect_script) == "open"
    assert browser.open((fixtures.ROOT / "LICENSE").as_uri()).evaluate(connect_script) == "error"
    for origin in (None, "null", "http://127.0.0.1:1", f"{server.origin}.example"):
        with pytest.raises(InvalidStatus, match="403"):
            connect(server.socket_url, origin=origin)
    other_host = server.host.replace("127.0.0.1", "rebound.example")
    for path in ("/", "/meeting"):
        headers = {"Host": other_host, "Origin": f"http://{other_host}"}
        assert httpx2.get(server.origin + path, headers=headers).status_code == 403
    assert not read_log(server.stdout_path)


@pytest.mark.slow
def test_invalid_input_returns_error_and_sigint_ends_open_meetings(server, speech):
    handshake = json.dumps({"name": "ana", "rate": 16000})
    with connect(server.socket_url, origin=server.origin, max_queue=None) as valid_client:
        valid_client.send(handshake)
        valid_client.send((speech[0] * 32767).astype("<i2").tobytes())
        for messages in (["{"], [handshake.replace("16000", "5")], [handshake, b"odd"]):
            with connect(server.socket_url, origin=server.origin) as invalid_client:
                for message in messages:
                    invalid_client.send(message)
                assert json.loads(list(invalid_client)[-1])["type"] == "error"
        while json.loads(valid_client.recv(TIMEOUT_S))["type"] != "draft":
            pass
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(TIMEOUT_S) == 0
    assert any("decide" in act["text"].lower() for act in read_acts(server, "ana"))
    assert len(read_log(server.stdout_path, "end")) == 1
