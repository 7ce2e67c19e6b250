"""The request and token counters of an inference server that runs inside a job.

Only a port that a process names as its HTTP port is ever called. Jobs also listen for NCCL, Gloo
and Ray, and a stray request to one of those ports can end them.
"""

import contextlib
import os
import re
import socket
import time
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

PORT_VARIABLE = "GPUTRIM_METRICS_PORT"
SCRAPE_DEADLINE_S = 0.25
MOST_BYTES = 1 << 20
_LOOK_AGAIN_S = 30
_MOST_SERVERS = 8
_MOST_DESCRIPTORS = 512  # of one process; a server opens its port before its clients' sockets

_DEFAULT_PORTS = {
    re.compile(rb"(^|[\0/])vllm\0serve\0|\0vllm\.entrypoints\.[\w.]*api_server\0"): 8000,
    re.compile(rb"(^|[\0/])sglang\0serve\0|\0sglang\.launch_server\0"): 30000,
}
_PORT_OPTION = re.compile(rb"\0--port[\0=](\d{1,5})\0")
_PORT_SETTING = re.compile(rb"(?:^|\0)%b=(\d{1,5})\0" % PORT_VARIABLE.encode())
# SGLang's releases differ in whether a colon or an underscore follows the prefix.
_COUNTER = re.compile(
    rb"\n(?:vllm|sglang)[:_](generation_tokens|request_success|num_requests)_total"
    rb"(?:\{.*\})? (\d[\d.e+]{0,30})(?: \d+)?(?=\n)"
)
_UNITS = {
    b"generation_tokens": "tokens",
    b"request_success": "requests",
    b"num_requests": "requests",
}
# As /proc/net writes them: the wildcard and loopback addresses, and how to reach each.
_LOOPBACK = {
    "00000000": "127.0.0.1",
    "0100007F": "127.0.0.1",
    "00000000000000000000000000000000": "::1",
    "00000000000000000000000001000000": "::1",
}
_LISTENING = "0A"


class _Endpoint(NamedTuple):
    address: tuple[str, int]
    pid: int
    link: str  # the descriptor under /proc by which the process holds the socket
    target: str


class ServerWatch:
    """The servers of one job."""

    def __init__(self, now: float) -> None:
        self._first_at = self._look_at = now
        self._endpoints: list[_Endpoint] = []
        self._last: dict[_Endpoint, dict[str, float]] = {}

    def gained(self, pids: Collection[int], now: float) -> dict[str, float]:
        """Work since each server last answered. Empty when none answers now."""
        if now >= self._look_at:
            self._look_at = now + min(now - self._first_at, _LOOK_AGAIN_S)
            self._endpoints = list(islice(_find(pids), _MOST_SERVERS))
            self._last = {found: self._last.get(found, {}) for found in self._endpoints}
        gained: dict[str, float] = {}
        deadline = time.monotonic() + SCRAPE_DEADLINE_S
        for endpoint in list(self._endpoints):
            counts = _scrape(endpoint, deadline) if endpoint.pid in pids else {}
            if not counts:
                self._endpoints.remove(endpoint)  # until the next look
            last = self._last[endpoint]
            for unit in counts.keys() & last.keys():
                gained[unit] = gained.get(unit, 0) + max(counts[unit] - last[unit], 0)
            last.update(counts)
        return gained


def _find(pids: Collection[int]) -> Iterator[_Endpoint]:
    named = {pid: port for pid in pids if (port := _named_port(pid))}
    listeners = dict(_listeners(set(named.values()))) if named else {}
    for pid in named:
        if not listeners:
            return
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in islice(descriptors, _MOST_DESCRIPTORS):
                if address := listeners.pop(target := _target(descriptor.path), None):
                    yield _Endpoint(address, pid, descriptor.path, target)


def _named_port(pid: int) -> int | None:
    try:
        environment = _start_of(f"/proc/{pid}/environ")
        arguments = _start_of(f"/proc/{pid}/cmdline")
    except OSError:
        return None
    if PORT_VARIABLE.encode() in environment and (stated := _PORT_SETTING.search(environment)):
        return int(stated[1])
    for program, default in _DEFAULT_PORTS.items():
        if program.search(arguments):
            return int([default, *_PORT_OPTION.findall(arguments)][-1])
    return None


def _start_of(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(1 << 17)


def _listeners(ports: set[int]) -> Iterator[tuple[str, tuple[str, int]]]:
    """One socket for each of these ports that loopback reaches, as its descriptor would name it."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), Path(table).open() as rows:
            for row in islice(rows, 1, None):
                fields = row.split()
                if fields[3] != _LISTENING:
                    break  # the kernel lists listeners first
                host, _, hex_port = fields[1].partition(":")
                if host in _LOOPBACK and (port := int(hex_port, 16)) in ports:
                    ports.remove(port)
                    yield f"socket:[{fields[9]}]", (_LOOPBACK[host], port)


def _target(link: str) -> str:
    try:
        return str(Path(link).readlink())
    except OSError:
        return ""


def _scrape(endpoint: _Endpoint, deadline: float) -> dict[str, float]:
    if _target(endpoint.link) != endpoint.target:
        return {}  # the port may be someone else's by now
    try:
        return counters_in(_get_metrics(endpoint.address, deadline))
    except (OSError, ValueError):
        return {}


def counters_in(exposition: bytes) -> dict[str, float]:
    counts: dict[str, float] = {}
    for name, value in _COUNTER.findall(exposition):
        counts[_UNITS[name]] = counts.get(_UNITS[name], 0) + float(value)
    return {unit: count for unit, count in counts.items() if count < 1e18}


def _get_metrics(address: tuple[str, int], deadline: float) -> bytes:
    # HTTP/1.0 over a bare socket: no redirect, proxy or chunking, and one deadline for it all.
    reply = bytearray()
    with socket.create_connection(address, timeout=_left_s(deadline)) as connection:
        connection.sendall(b"GET /metrics HTTP/1.0\r\nHost: localhost\r\n\r\n")
        while chunk := connection.recv(1 << 16):
            reply += chunk
            if len(reply) > MOST_BYTES:
                raise ValueError("the reply is too long")
            connection.settimeout(_left_s(deadline))
    return bytes(reply)


def _left_s(deadline: float) -> float:
    if (left_s := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left_s
