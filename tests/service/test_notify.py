"""Mail and webhooks, to servers that the test runs on loopback."""

import email
import json
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import pytest

from gputrim.common.config.service import NotifySettings
from gputrim.common.errors import GputrimError
from gputrim.common.records.decisions import Action, Decision, Mode, Policy
from gputrim.common.service.notify import Notifier
from support.records import T0, job


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(
            json.loads(self.rfile.read(int(self.headers["content-length"])))
        )
        self.send_response(204)
        self.end_headers()


class Relay(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 \r\n")
        for line in self.rfile:
            if line.lower().startswith(b"data"):
                self.wfile.write(b"354 \r\n")
                text = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.received.append(email.message_from_bytes(text))
            self.wfile.write(b"221 \r\n" if line.lower().startswith(b"quit") else b"250 \r\n")


@contextmanager
def listening(handler):
    with socketserver.TCPServer(("127.0.0.1", 0), handler) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_address[1], server.received
        finally:
            server.shutdown()


def warning(attempt):
    fields = {"policy": Policy.IDLE, "action": Action.WARN, "mode": Mode.ENFORCE, "at": T0}
    return Decision(job=attempt, reason="its GPU is idle", **fields)


def test_an_array_gets_one_digest_and_its_later_tasks_one_more(tmp_path):
    tasks = [warning(job(str(n), label=f"5_{n}", array_id="5")) for n in range(6)]
    with listening(Webhook) as (port, received):
        (tmp_path / "webhook").write_text(f"http://127.0.0.1:{port}\n")
        notifier = Notifier(NotifySettings(webhook_file=tmp_path / "webhook"))
        notifier.tell(tasks[:3])
        for task in tasks[3:]:
            notifier.tell([task])
        notifier.close()
    assert [message["subject"] for message in received] == ["gputrim: warn, 3 tasks of 5"] * 2
    assert "Job 5_4: its GPU is idle" in received[1]["text"]


def test_mail_goes_to_the_owner_alone_whatever_the_names_hold():
    with listening(Relay) as (port, received):
        settings = NotifySettings(smtp_host="127.0.0.1", smtp_port=port, mail_domain="example.org")
        notifier = Notifier(settings)
        notifier.tell([warning(job(user="a@example.com, b"))])
        notifier.tell([warning(job(label="7\nBcc: c@example.com"))])
        notifier.close()
    assert [(mail["To"], mail["Bcc"]) for mail in received] == [("alice@example.org", None)]


def test_a_webhook_that_cannot_be_read_is_named_at_the_start(tmp_path):
    with pytest.raises(GputrimError, match=r"notify\.webhook_file: no URL"):
        Notifier(NotifySettings(webhook_file=tmp_path / "none"))
