"""Headless Chromium, driven over its debugging pipe."""

import base64
import itertools
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager

from gputrim.sandbox.waiting import wait_for
from support.needs import need

QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --remote-debugging-pipe"
)


class Browser:
    def __init__(self, process):
        self._process = process
        self._ids = itertools.count(1)
        self._unread = b""
        self._session = {}
        self.requested = []
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **target, flatten=True)
        self._call("Network.enable")

    def open(self, path, width):
        self.requested.clear()
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **size)
        self._call("Page.navigate", url=path.as_uri())
        loaded = (
            f"location.href == {json.dumps(path.as_uri())} && document.readyState == 'complete'"
        )
        wait_for("the page", lambda: self.evaluate(loaded), every_s=0.02)

    def evaluate(self, script):
        answer = self._call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def screenshot(self, down_to="footer"):
        width, height = self.evaluate(
            f"[innerWidth, document.querySelector('{down_to}').getBoundingClientRect().bottom + 14]"
        )
        clip = {"x": 0, "y": 0, "width": width, "height": height, "scale": 1}
        picture = self._call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(picture["data"])

    def close(self):
        self._session = {}
        self._call("Browser.close")

    def _call(self, method, **params):
        call = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(call).encode() + b"\0")
        while (message := self._receive()).get("id") != call["id"]:
            if message.get("method") == "Network.requestWillBeSent":
                self.requested.append(message["params"]["request"]["url"])
        assert "result" in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium has exited"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextmanager
def chromium():
    options = [*QUIET.split(), *["--no-sandbox"] * (os.geteuid() == 0)]
    on_its_pipes = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [need("chromium", package="chromium"), *options, f"--user-data-dir={profile}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen([*on_its_pipes, *command], **pipes) as process:
            browser = Browser(process)
            try:
                yield browser
            finally:
                browser.close()
