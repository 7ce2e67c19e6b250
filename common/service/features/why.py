"""The route behind `gputrim why`."""

from fastapi import APIRouter, Response

from gputrim.common.records.codec import encode
from gputrim.common.service.access import CallerParam
from gputrim.common.service.feature import Feature
from gputrim.common.service.features.reports import JobParam
from gputrim.common.store.explain import explain


class Why(Feature):
    def routes(self, router: APIRouter) -> None:
        @router.get("/v1/why")
        def why(job: JobParam, caller: CallerParam) -> Response:
            snapshot = self.service.snapshot
            queue = (*snapshot.running, *snapshot.pending)
            explanation = explain(self.service.store, job, queue, caller.may_see)
            return Response(encode(explanation), media_type="application/json")
