"""Serves the API on a unix socket and a TCP port, beside the control loop."""

import asyncio
import resource
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.common.service.access import PEER_PREFIX
from gputrim.common.service.credentials import peer_uid, read_token

_BACKLOG = 4096


def allow_many_connections() -> None:
    """Each agent keeps one open, and the usual soft limit is 1,024 files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))


class _UnixProtocol(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.client = f"{PEER_PREFIX}{peer_uid(transport.get_extra_info('socket'))}", 0


@contextmanager
def serving(app: FastAPI, config: Config) -> Iterator[None]:
    settings = config.service
    for name in ("token_file", "metrics_token_file"):
        if (path := getattr(settings, name)) and not read_token(path):
            raise GputrimError(f"service.{name}: {path} is missing, empty or unreadable")
    if bool(settings.tls_certificate) != bool(settings.tls_key):
        raise GputrimError("service.tls_certificate and service.tls_key go together; set both")
    allow_many_connections()
    with ExitStack() as stack:
        if settings.port:
            tcp = _tcp_socket(settings.host, settings.port)
            stack.enter_context(
                _server(app, tcp, H11Protocol, settings.tls_certificate, settings.tls_key)
            )
        stack.enter_context(_server(app, _unix_socket(config.api_socket), _UnixProtocol))
        stack.callback(config.api_socket.unlink, missing_ok=True)
        yield


def _unix_socket(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        path.chmod(0o666)  # anyone may call; the kernel says who they are
    except OSError as error:
        raise GputrimError(f"run_dir: cannot listen on {path}: {error}") from error
    return listener


def _tcp_socket(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise GputrimError(f"service.host, service.port: cannot listen: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _server(
    app: FastAPI,
    listener: socket.socket,
    protocol: type[H11Protocol],
    certificate: Path | None = None,
    key: Path | None = None,
) -> Iterator[None]:
    settings = uvicorn.Config(
        app,
        http=protocol,
        ws="none",
        loop="asyncio",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,  # a header must never be able to name the caller
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
        backlog=_BACKLOG,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    try:
        settings.load()
    except OSError as error:
        raise GputrimError(f"service.tls_certificate, service.tls_key: {error}") from error
    listener.listen(_BACKLOG)
    server = uvicorn.Server(settings)
    thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(5)
