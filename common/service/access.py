"""Who is calling, and how often they may."""

import hmac
import os
import pwd
import threading
import time
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from starlette.concurrency import run_in_threadpool

from gputrim.common.config.root import Config
from gputrim.common.service.credentials import (
    MungeError,
    munge_decode,
    operator_token,
    read_token,
    request_digest,
)

PEER_PREFIX = "uid="  # how the server names a caller on the unix socket; no address looks so
_REQUESTS_PER_S = 20
_BURST = 100


@dataclass(frozen=True, slots=True)
class Caller:
    user: str
    is_operator: bool = False
    is_system: bool = False  # root, the service's own user, or the token: may send samples

    def may_see(self, user: str) -> bool:
        return self.is_operator or user == self.user


class Gatekeeper:
    def __init__(self, config: Config) -> None:
        self._settings = config.service
        self._token = operator_token(config)
        self._metrics_token = read_token(config.service.metrics_token_file)
        self._allowance: dict[str, tuple[float, float]] = {}
        self._lock = threading.Lock()

    async def identify(self, request: Request) -> Caller:
        scheme, _, proof = request.headers.get("authorization", "").partition(" ")
        peer = request.client.host if request.client else ""
        if scheme == "Bearer" and _matches(proof, self._token):
            return Caller("operator", is_operator=True, is_system=True)
        if peer.startswith(PEER_PREFIX):
            return await run_in_threadpool(self._admit, int(peer.removeprefix(PEER_PREFIX)))
        if scheme == "Munge":
            query = request.scope["query_string"]
            target = request.scope["raw_path"] + (b"?" + query if query else b"")
            digest = request_digest(request.method, target, await request.body())
            return await run_in_threadpool(self._admit_by_munge, proof, digest)
        raise HTTPException(401, "prove who you are with MUNGE, the token or the unix socket")

    def may_see_names(self, request: Request) -> bool:
        proof = request.headers.get("authorization", "").removeprefix("Bearer ")
        return _matches(proof, self._metrics_token) or _matches(proof, self._token)

    def _admit_by_munge(self, credential: str, digest: bytes) -> Caller:
        try:
            uid, payload = munge_decode(credential, self._settings.munge_socket)
        except MungeError as error:
            raise HTTPException(401, str(error)) from error
        if payload != digest:
            raise HTTPException(401, "the credential was made for another request")
        return self._admit(uid)

    def _admit(self, uid: int) -> Caller:
        try:
            user = pwd.getpwuid(uid).pw_name
        except KeyError:
            user = str(uid)
        if uid in (0, os.geteuid()):
            return Caller(user, is_operator=True, is_system=True)
        self._ration(user)
        return Caller(user, is_operator=user in self._settings.operators)

    def _ration(self, user: str) -> None:
        now_s = time.monotonic()
        with self._lock:
            left, then_s = self._allowance.get(user, (_BURST, now_s))
            left = min(left + (now_s - then_s) * _REQUESTS_PER_S, _BURST)
            if left < 1:
                raise HTTPException(429, f"more than {_REQUESTS_PER_S} requests a second")
            self._allowance[user] = left - 1, now_s


def _matches(proof: str, token: str | None) -> bool:
    return token is not None and hmac.compare_digest(proof.encode(), token.encode())


async def identify(request: Request) -> Caller:
    gatekeeper: Gatekeeper = request.app.state.gatekeeper
    return await gatekeeper.identify(request)


CallerParam = Annotated[Caller, Depends(identify)]
