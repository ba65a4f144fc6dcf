"""Opens pages in headless Chromium, and runs scripts in them."""

import html
import json
import os
import re
import subprocess
from contextlib import ExitStack, contextmanager

from websockets.sync.client import connect

from tests.conftest import require_programs
from tests.fixtures import wait_until

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server"
)
PHONE = {"width": 360, "height": 640}
DESKTOP = {"width": 1280, "height": 800}


def _build_command(directory, *arguments):
    require_programs("chromium")
    flags = [
        *_FLAGS.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--user-data-dir={directory}/profile",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    return ["chromium", *flags, *arguments]


def evaluate_in(page, script, directory):
    """Return what the body of a function gives once the page has loaded."""
    probe = f"<script>onload = () => {{ document.title = JSON.stringify((() => {{ {script} }})()) }}</script>"
    (directory / "probed.html").write_text(page.replace("</body>", f"{probe}</body>"), "utf-8")
    command = _build_command(directory, "--dump-dom", (directory / "probed.html").as_uri())
    dom = subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=120, check=True
    ).stdout
    return json.loads(html.unescape(re.search(r"<title>(.*?)</title>", dom, re.S)[1]))


@contextmanager
def launch_chromium(directory, *flags):
    """Yield a browser that stays open, driven by the DevTools protocol."""
    command = _build_command(directory, "--remote-debugging-port=0", *flags, "about:blank")
    address = directory / "profile/DevToolsActivePort"
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        stack.callback(process.terminate)
        port, path = wait_until(lambda: address.exists() and address.read_text().split(), 120)
        url = f"ws://127.0.0.1:{port}{path}"
        yield Browser(stack.enter_context(connect(url, open_timeout=120, ping_interval=None)))


class Browser:
    def __init__(self, socket):
        self._socket = socket

    def call(self, method, session=None, **parameters):
        request = {"id": 1, "method": method, "params": parameters}
        self._socket.send(json.dumps(request | ({"sessionId": session} if session else {})))
        while "id" not in (reply := json.loads(self._socket.recv(120))):
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, url, size=None):
        return Tab(self, url, size)


class Tab:
    def __init__(self, browser, url, size):
        self._browser = browser
        self._target = browser.call("Target.createTarget", url="about:blank")
        attached = browser.call("Target.attachToTarget", flatten=True, **self._target)
        self._session = attached["sessionId"]
        if size:
            metrics = {"deviceScaleFactor": 1, "mobile": size == PHONE}
            self.call("Emulation.setDeviceMetricsOverride", **metrics, **size)
        self.call("Page.navigate", url=url)
        self.wait_until("document.readyState == 'complete' && location.href != 'about:blank'")

    def call(self, method, **parameters):
        return self._browser.call(method, self._session, **parameters)

    def evaluate(self, expression):
        """Run it as if on a user's click, and wait for it if it is a promise."""
        evaluation_options = dict.fromkeys(("returnByValue", "awaitPromise", "userGesture"), True)
        reply = self.call("Runtime.evaluate", expression=expression, **evaluation_options)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def wait_until(self, expression):
        return wait_until(lambda: self.evaluate(expression), 120)

    def wait_for_render(self):
        """Let the page draw a few frames."""
        self.evaluate(
            "(async () => { for (const _ of Array(6)) await new Promise(requestAnimationFrame) })()"
        )

    def click(self, selector, across=0.5):
        """Scroll to an element and click there with the mouse, so that whatever covers it is hit."""
        element = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(
            f"{element}.scrollIntoView({{block: {element}.closest('#bar, #player') ? 'nearest' : 'center'}})"
        )
        self.wait_for_render()
        box = self.evaluate(f"{element}.getBoundingClientRect().toJSON()")
        position = {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call(
                "Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **position
            )
        self.wait_for_render()

    def type(self, text):
        self.call("Input.insertText", text=text)
        self.wait_for_render()

    def press(self, key):
        extra = {
            "Enter": {"text": "\r", "windowsVirtualKeyCode": 13},
            "Tab": {"windowsVirtualKeyCode": 9},
        }
        for kind in ("keyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, key=key, **extra.get(key, {}))
        self.wait_for_render()

    def back(self):
        self.evaluate(
            "new Promise(done => { addEventListener('popstate', () => done()); history.back() })"
        )
        self.wait_for_render()

    def close(self):
        self._browser.call("Target.closeTarget", **self._target)
