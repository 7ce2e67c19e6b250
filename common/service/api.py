"""The HTTP API: samples in, metrics out, and the features' routes."""

import asyncio
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from pydantic import ValidationError
from sqlalchemy.exc import DBAPIError
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from gputrim.common.errors import GputrimError
from gputrim.common.records.codec import decode, encode
from gputrim.common.records.samples import SampleBatch
from gputrim.common.service.access import CallerParam, Gatekeeper, identify
from gputrim.common.service.service import Service

MOST_BODY_BYTES = 4 * 2**20
_NAMING_LABELS = {"user", "account", "job_id"}


def build_api(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    gatekeeper = app.state.gatekeeper = Gatekeeper(service.config)
    app.add_middleware(_BodyLimit)
    for kind in (
        GputrimError,
        ClientDisconnect,
        DBAPIError,
        RequestValidationError,
        ValidationError,
    ):
        app.add_exception_handler(kind, _refusal)

    @app.get("/health")
    async def health() -> dict[str, float | None]:
        return {"looked_at": service.snapshot.at or None}

    # Anyone may scrape. A crowd must not take every thread, nor keep a token's holder waiting.
    scraping = {with_names: asyncio.Lock() for with_names in (False, True)}

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        view = _View(service.registry, gatekeeper.may_see_names(request))
        async with scraping[view.with_names]:
            text = await run_in_threadpool(generate_latest, view)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.post("/v1/samples")
    async def samples(request: Request, caller: CallerParam) -> Response:
        if not caller.is_system:
            raise HTTPException(403, "only an agent may send samples")
        batch = decode(SampleBatch, await request.body())
        if not all(math.isfinite(s.at) and 0 < s.interval_s < 86400 for s in batch.samples):
            raise HTTPException(422, "a sample needs a time, and an interval of under a day")
        receipt = service.tracker.inbox.receive(batch, time.time())
        return Response(encode(receipt), media_type="application/json")

    router = APIRouter(dependencies=[Depends(identify)])
    for feature in service.features:
        feature.routes(router)
    app.include_router(router)
    return app


async def _refusal(_request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError | ValidationError):
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the request"
        return JSONResponse({"detail": f"{place}: {first['msg']}"[:300]}, 422)
    if isinstance(error, DBAPIError):
        return JSONResponse({"detail": "the service cannot use its store; see its log"}, 507)
    return JSONResponse({"detail": str(error)}, 400)


@dataclass(frozen=True)
class _View:
    registry: CollectorRegistry
    with_names: bool

    def collect(self) -> Iterable[Metric]:
        for family in self.registry.collect():
            if self.with_names or all(_NAMING_LABELS.isdisjoint(s.labels) for s in family.samples):
                yield family


@dataclass(frozen=True)
class _BodyLimit:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        handler = self.app
        if b"transfer-encoding" in headers:
            handler = JSONResponse({"detail": "state the body's length"}, 411)
        elif int(headers.get(b"content-length", 0)) > MOST_BODY_BYTES:
            handler = JSONResponse({"detail": f"the body is over {MOST_BODY_BYTES >> 20} MiB"}, 413)
        await handler(scope, receive, send)
