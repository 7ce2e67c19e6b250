"""How commands and agents call the service."""

import json
import os
import ssl
from typing import Any

import httpx

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.common.service.credentials import munge_encode, operator_token, request_digest


class ServiceUnavailableError(GputrimError):
    pass


class RefusedError(GputrimError):
    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class ServiceClient:
    """Uses the unix socket on the service's own host, and the token or MUNGE from elsewhere."""

    def __init__(self, config: Config, timeout_s: float = 30) -> None:
        self._config = config
        self._timeout_s = timeout_s
        self._http: httpx.Client | None = None
        self._is_local = False

    def get(self, path: str, **params: str | float | bool | None) -> Any:
        given = {name: value for name, value in params.items() if value is not None}
        return json.loads(self.send("GET", path, params=given))

    def post(self, path: str, body: object) -> Any:
        return json.loads(self.send("POST", path, json.dumps(body).encode()))

    def send(
        self, method: str, path: str, body: bytes = b"", params: dict[str, Any] | None = None
    ) -> bytes:
        http = self._http = self._http or self._connect()
        request = http.build_request(method, path, content=body, params=params or None)
        request.headers["content-type"] = "application/json"
        token = operator_token(self._config)
        try:
            if token:
                request.headers["authorization"] = f"Bearer {token}"
            elif not self._is_local:
                request.headers["authorization"] = self._munge(request)
            response = http.send(request)
        except (httpx.TransportError, GputrimError) as error:
            place = self._config.api_socket if self._is_local else http.base_url
            self.close()
            raise ServiceUnavailableError(
                f"the service did not answer at {place} ({error}); is `gputrim serve` running?"
            ) from error
        if response.is_success:
            return response.content
        is_json = response.headers.get("content-type") == "application/json"
        detail = response.json().get("detail") if is_json else None
        raise RefusedError(response.status_code, str(detail or response.reason_phrase))

    def close(self) -> None:
        if self._http:
            self._http.close()
        self._http = None

    def _connect(self) -> httpx.Client:
        settings, socket = self._config.service, self._config.api_socket
        self._is_local = not settings.url or os.path.exists(socket)  # noqa: PTH110 (never raises)
        url = "http://gputrim" if self._is_local else str(settings.url)
        try:
            # Loading authorities takes longer than a request, so it is left to TLS alone.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if url.startswith("https:"):
                context = ssl.create_default_context(cafile=settings.tls_ca)
        except OSError as error:
            raise GputrimError(f"service.tls_ca: cannot use {settings.tls_ca}: {error}") from error
        transport = httpx.HTTPTransport(
            verify=context,
            uds=str(socket) if self._is_local else None,
            limits=httpx.Limits(keepalive_expiry=60),
        )
        # Never through a proxy from the environment: credentials go to the service alone.
        return httpx.Client(
            base_url=url, transport=transport, timeout=self._timeout_s, trust_env=False
        )

    def _munge(self, request: httpx.Request) -> str:
        digest = request_digest(request.method, request.url.raw_path, request.content)
        return f"Munge {munge_encode(digest, self._config.service.munge_socket)}"
