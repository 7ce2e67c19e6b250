"""Proofs of identity: a unix socket's peer, a shared token, and a MUNGE credential."""

import ctypes
import hashlib
import os
import socket
import struct
from functools import cache
from pathlib import Path

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError

_MUNGE_OPT_SOCKET = 8
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class MungeError(GputrimError):
    pass


def peer_uid(connection: socket.socket) -> int:
    """Who is at the other end of a unix socket, by the kernel's word."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    uid: int = _CREDENTIALS.unpack(raw)[1]
    return uid


def operator_token(config: Config) -> str | None:
    """None where there is no token, or this user may not read it."""
    if config.service.token_file or config.scheduler != "ray":
        return read_token(config.service.token_file)
    path = os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token"
    return os.environ.get("RAY_AUTH_TOKEN", "").strip() or read_token(Path(path))


def read_token(path: Path | None) -> str | None:
    try:
        token = path.read_text(encoding="utf-8-sig", errors="replace").strip() if path else ""
    except OSError:
        return None
    if not (token.isascii() and token.isprintable()):
        raise GputrimError(
            f"{path} must hold one line of plain text, as from: openssl rand -hex 32"
        )
    return token or None


def request_digest(method: str, target: bytes, body: bytes) -> bytes:
    """A credential carries this, so that it cannot be moved to another request."""
    return hashlib.sha256(b"\n".join((b"gputrim", method.encode(), target, body))).digest()


def munge_encode(payload: bytes, socket_path: Path | None) -> str:
    credential = ctypes.c_char_p()
    _call("munge_encode", socket_path, ctypes.byref(credential), payload, len(payload))
    text = (credential.value or b"").decode()
    _libraries()[1].free(credential)
    return text


def munge_decode(credential: str, socket_path: Path | None) -> tuple[int, bytes]:
    """The sender's uid and the payload. MUNGE itself refuses replays and old credentials."""
    buffer, length, uid = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint()
    outputs = (ctypes.byref(buffer), ctypes.byref(length), ctypes.byref(uid), None)
    try:
        _call("munge_decode", socket_path, credential.encode(), *outputs)
        return uid.value, ctypes.string_at(buffer, length.value) if buffer else b""
    finally:
        if buffer:
            _libraries()[1].free(buffer)


def _call(function: str, socket_path: Path | None, first: object, *rest: object) -> None:
    munge = _libraries()[0]
    context = ctypes.c_void_p(munge.munge_ctx_create())
    try:
        if socket_path:
            munge.munge_ctx_set(context, _MUNGE_OPT_SOCKET, os.fsencode(socket_path))
        if getattr(munge, function)(first, context, *rest):
            raise MungeError(f"MUNGE: {munge.munge_ctx_strerror(context).decode()}")
    finally:
        munge.munge_ctx_destroy(context)


@cache
def _libraries() -> tuple[ctypes.CDLL, ctypes.CDLL]:
    try:
        munge = ctypes.CDLL("libmunge.so.2")
    except OSError as error:
        raise MungeError(
            "MUNGE is not installed, and service.token_file is not readable"
        ) from error
    munge.munge_ctx_create.restype = ctypes.c_void_p
    munge.munge_ctx_strerror.restype = ctypes.c_char_p
    return munge, ctypes.CDLL(None)
