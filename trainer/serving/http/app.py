"""The HTTP interface of a model."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import orjson
from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.encode.counts import IdCounts
from jagline.configs.common.errors import UserError
from jagline.trainer.bundles.follower import Follower
from jagline.trainer.bundles.model import LoadedModel
from jagline.trainer.bundles.row_model import RowModel
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.http.arrow_body import ARROW, read_arrow
from jagline.trainer.serving.http.batching import Input, MicroBatcher
from jagline.trainer.serving.http.limits import Limits, Refusal
from jagline.trainer.serving.http.monitoring import ServerMetrics
from jagline.trainer.serving.http.openapi import describe
from jagline.trainer.serving.http.requests import (
    REQUESTS,
    PredictRequest,
    Ranking,
    RankRequest,
    RecommendRequest,
    no_rows,
)
from jagline.trainer.workloads.choice import workload_of

Parsed = TypeVar("Parsed")
Answer = dict[str, Any]

_BODY_SECONDS = 30
_INLINE_BYTES = 1 << 20  # a larger body is parsed off the event loop
_FEW_ROWS = 32
_PENDING_BODIES = 16  # the bytes of all pending requests, in body limits


class Service:
    """Admits, reads and scores requests. Everything here but the model runs on the event loop."""

    def __init__(self, follower: Follower[LoadedModel], limits: Limits) -> None:
        self.follower, self.limits, self.metrics = follower, limits, ServerMetrics(follower)
        self.batcher = MicroBatcher(limits.batch_rows, self.metrics.scored)
        self._pending = self._pending_bytes = 0
        self._parser = ThreadPoolExecutor(1, "jagline-parser")  # a parsed body is many times its size, so one at a time

    def close(self) -> None:
        self._parser.shutdown()
        self.batcher.close()

    async def predict(self, request: Request) -> Response:
        """Scores rows, given as JSON or as an Arrow IPC stream."""
        return await self._answer(request, self._predict)

    async def rank(self, request: Request) -> Response:
        """Scores candidates in one shared context, and returns the best `top_k` by their places in the request."""
        return await self._answer(request, self._rank)

    async def recommend(self, request: Request) -> Response:
        """The best `top_k` items after a history, with a model that was trained on a log."""
        return await self._answer(request, self._recommend)

    async def health(self) -> Response:
        """Says which training step is being served, and whether the model on disk is another by now."""
        model = self.follower.model
        state = {"model": model.id, "step": model.step, "stale": self.follower.problem is not None}
        return _json(200, {"status": "ok", **state})

    async def prometheus(self) -> Response:
        """Metrics, in Prometheus' text format."""
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _predict(self, request: Request, body: bytes, model: RowModel) -> Answer:
        arrow = request.headers.get("content-type", "").lower().startswith(ARROW) or body.startswith(b"\xff" * 4)
        data = await self._parse(read_arrow if arrow else _read_rows, body, model)
        return _scores(await self.batcher.score(model, data), model)

    async def _rank(self, request: Request, body: bytes, model: RowModel) -> Answer:
        ranking, top_k = await self._parse(_read_ranking, body, model)
        try:
            scores = await self.batcher.score(model, ranking.columns)
        except BadValueError as error:
            if error.column not in ranking.context:
                raise
            raise BadValueError(f"in the context, {error.problem}", None, error.column) from None
        best = np.argsort(-scores[:, ranking.task], kind="stable")[:top_k]
        return {"indices": best, **_scores(scores[best], model, ranking.task)}

    async def _recommend(self, request: Request, body: bytes, model: ItemModel) -> Answer:
        asked = await self._parse(_read_history, body, model)

        def recommend() -> Answer:
            counts: dict[str, IdCounts] = {}
            items, scores = model.recommend(**dict(asked), counts=counts)
            self.metrics.scored(1, 1, counts)
            return {"items": [item.hex() if isinstance(item, bytes) else item for item in items], "scores": scores}

        return await self.batcher.alone(recommend)

    async def _parse(self, read: Callable[[bytes, Any, Limits], Parsed], body: bytes, model: LoadedModel) -> Parsed:
        if len(body) <= _INLINE_BYTES:
            return read(body, model, self.limits)
        return await asyncio.get_running_loop().run_in_executor(self._parser, read, body, model, self.limits)

    async def _answer(self, request: Request, work: Callable[[Request, bytes, Any], Awaitable[Answer]]) -> Response:
        start, status, body = time.perf_counter(), 500, bytearray()
        self._pending += 1
        try:
            if self._pending > self.limits.pending:
                raise _overload()
            await self._receive(request, body)
            model = self.follower.model
            if not isinstance(model, REQUESTS[request.scope["route"].path].answered_by):
                raise UserError(f"This model {workload_of(model.config).purpose}")
            answer = await work(request, bytes(body), model)
            status = 200
        except RecursionError:
            status = 422
            answer = {"error": "A value of the request is nested too deeply."}
        except UserError as error:
            status, answer = error.status if isinstance(error, Refusal) else 422, {"error": str(error)}
            if isinstance(error, BadValueError):
                place = {"row": error.row, "column": error.column}
                answer |= {key: value for key, value in place.items() if value is not None}
        finally:
            self._pending -= 1
            self._pending_bytes -= len(body)
            self.metrics.answered(request.scope["path"], status, time.perf_counter() - start)
        return _json(status, answer)

    async def _receive(self, request: Request, body: bytearray) -> None:
        limit, declared = self.limits.body_bytes, int(request.headers.get("content-length", 0))
        if request.headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "The server takes no compressed body. Send it as it is.")
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._pending_bytes += len(chunk)
                    if max(declared, len(body)) > limit:
                        raise Refusal(413, f"The body is over the limit of {limit:,} bytes (--max-body). Split it.")
                    if self._pending_bytes > _PENDING_BODIES * limit:
                        raise _overload()
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"The whole body did not arrive within {_BODY_SECONDS} seconds.") from None


class _TokenCheck:
    """Guards every path but /health."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode(errors="surrogateescape")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self._token):
                refusal = _json(401, {"error": "Send the server's token, as `Authorization: Bearer TOKEN`."})
                return await refusal(scope, receive, send)
        await self._app(scope, receive, send)


def build_app(service: Service, token: str | None = None) -> FastAPI:
    app = FastAPI(title="jagline", redoc_url=None)
    app.post("/predict")(service.predict)
    app.post("/rank")(service.rank)
    app.post("/recommend")(service.recommend)
    app.get("/health")(service.health)
    app.get("/metrics")(service.prometheus)
    if token:
        app.add_middleware(_TokenCheck, token=token)

    def openapi() -> dict[str, Any]:  # never cached, since a new base may read other columns
        document = get_openapi(title="jagline", version="1", routes=app.routes)
        return describe(document, service.follower.model, service.limits, bool(token))

    app.openapi = openapi  # type: ignore[method-assign]
    return app


def _read_rows(body: bytes, model: RowModel, limits: Limits) -> Input:
    """A few rows with the same keys stay as they are, for the batcher to read together with other requests' rows."""
    rows = PredictRequest.parse(body, limits).rows
    if not rows:
        return no_rows(model)
    if len(rows) <= _FEW_ROWS and all(type(row) is dict and row.keys() == rows[0].keys() for row in rows):
        return rows
    return model.reader.from_dicts(rows)


def _read_ranking(body: bytes, model: RowModel, limits: Limits) -> tuple[Ranking, int | None]:
    request = RankRequest.parse(body, limits)
    return request.ranking(model, limits), request.top_k


def _read_history(body: bytes, _: ItemModel, limits: Limits) -> RecommendRequest:
    request = RecommendRequest.parse(body, limits)
    limits.check_rows(request.top_k)
    return request


def _overload() -> Refusal:
    return Refusal(503, "The server has too many requests pending. Try again shortly.")


def _scores(scores: np.ndarray, model: RowModel, column: int | None = None) -> Answer:
    """`scores` in the answer is that column, or else the first task's."""
    tasks, by_task, answer = model.tasks, {}, dict[str, Any]()
    for task, span in zip(tasks, tasks.spans, strict=True):
        by_task[task.name] = np.ascontiguousarray(scores[:, span if task.classes else span.start])
        if task.classes:
            answer.setdefault("classes", {})[task.name] = task.classes
    first = by_task[tasks.names[0]] if column is None else np.ascontiguousarray(scores[:, column])
    return {"scores": first, **({"tasks": by_task} if len(tasks) > 1 else {}), **answer}


def _json(status: int, content: Answer) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return Response(orjson.dumps(content, str, orjson.OPT_SERIALIZE_NUMPY), status, headers, "application/json")
