"""Tells owners by mail and webhook, on a thread of its own so that a slow relay delays nothing."""

import logging
import queue
import re
import smtplib
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from email.message import EmailMessage

import httpx

from gputrim.common.config.service import NotifySettings
from gputrim.common.errors import GputrimError
from gputrim.common.records.decisions import Action, Decision
from gputrim.common.report.text import printable
from gputrim.common.service.credentials import read_token

log = logging.getLogger(__name__)

_TIMEOUT_S = 10
_MOST_QUEUED = 10_000
_MOST_LINES = 50
# After the first word about an array, later ones are gathered for this long.
DIGEST_S = 900

_Topic = tuple[str, str, Action]  # user, array or job, action


@dataclass(frozen=True, slots=True)
class Message:
    user: str
    subject: str
    text: str


class Notifier:
    def __init__(self, settings: NotifySettings) -> None:
        self._settings = settings
        self._outbox: queue.Queue[Message | None] = queue.Queue(_MOST_QUEUED)
        self._gathered: defaultdict[_Topic, list[Decision]] = defaultdict(list)
        self._quiet_until: dict[_Topic, float] = {}
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._deliver, name="notify", daemon=True)
        self._webhook_url = read_token(settings.webhook_file)
        if settings.webhook_file and not (self._webhook_url or "").startswith(("http:", "https:")):
            raise GputrimError(
                f"notify.webhook_file: no URL can be read from {settings.webhook_file}"
            )
        if settings.smtp_host or self._webhook_url:
            self._thread.start()

    def send(self, user: str, subject: str, text: str) -> None:
        if not self._thread.is_alive():
            return
        try:
            self._outbox.put_nowait(Message(user, printable(subject), text))
        except queue.Full:
            log.warning("dropped a notice for %s: too many are waiting", printable(user))

    def tell(self, decisions: Iterable[Decision]) -> None:
        with self._lock:
            for decision in decisions:
                job = decision.job
                self._gathered[job.user, job.array_id or job.id, decision.action].append(decision)
        self.send_digests(time.monotonic())

    def send_digests(self, monotonic_s: float) -> None:
        with self._lock:
            self._quiet_until = {t: s for t, s in self._quiet_until.items() if s > monotonic_s}
            for topic in [topic for topic in self._gathered if topic not in self._quiet_until]:
                decisions = self._gathered.pop(topic)
                if decisions[0].job.array_id:
                    self._quiet_until[topic] = monotonic_s + DIGEST_S
                self.send(topic[0], *_digest(decisions))

    def close(self) -> None:
        self.send_digests(float("inf"))
        if self._thread.is_alive() and not self._outbox.full():
            self._outbox.put(None)
            self._thread.join(_TIMEOUT_S)

    def _deliver(self) -> None:
        while message := self._outbox.get():
            for channel in (self._mail, self._post):
                try:
                    channel(message)
                except httpx.HTTPStatusError as error:  # its text holds the URL, often a secret
                    log.warning("the webhook answered %d", error.response.status_code)
                except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
                    log.warning("could not tell %s: %s", printable(message.user), error)

    def _mail(self, message: Message) -> None:
        settings = self._settings
        if not settings.smtp_host:
            return
        # On Ray a user's name is whatever the job says, and must not choose the recipient.
        if not re.fullmatch(r"[\w.-]+", message.user):
            raise ValueError("the name is not a mailbox")
        mail = EmailMessage()
        mail["From"], mail["Subject"] = settings.sender, message.subject
        mail["To"] = "@".join(filter(None, (message.user, settings.mail_domain)))
        mail.set_content(message.text)
        with smtplib.SMTP(settings.smtp_host, settings.smtp_port, timeout=_TIMEOUT_S) as relay:
            relay.send_message(mail)

    def _post(self, message: Message) -> None:
        if url := self._webhook_url:
            httpx.post(url, json=asdict(message), timeout=_TIMEOUT_S).raise_for_status()


def _digest(decisions: Sequence[Decision]) -> tuple[str, str]:
    first = decisions[0]
    about = f"job {first.job.display_id}"
    if len(decisions) > 1:
        about = f"{len(decisions)} tasks of {first.job.array_id or first.job.display_id}"
    lines = [printable(f"Job {d.job.display_id}: {d.reason}") for d in decisions[:_MOST_LINES]]
    if len(decisions) > _MOST_LINES:
        lines.append(f"... and {len(decisions) - _MOST_LINES} more.")
    lines += ["", printable(f"For the evidence, run: gputrim why {first.job.display_id}")]
    return f"gputrim: {first.action}, {about}", "\n".join(lines)
