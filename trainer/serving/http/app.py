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
from jagline.trainer.retrieval.inventory import UnknownItemError
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.http.access import Access
from jagline.trainer.serving.http.arrow_body import ARROW, read_arrow
from jagline.trainer.serving.http.batching import Input, MicroBatcher
from jagline.trainer.serving.http.explaining import Explanations
from jagline.trainer.serving.http.limits import Limits, Refusal
from jagline.trainer.serving.http.monitoring import ServerMetrics
from jagline.trainer.serving.http.openapi import describe
from jagline.trainer.serving.http.requests import (
    REQUESTS,
    EventsRequest,
    ItemsRequest,
    PredictRequest,
    Ranking,
    RankRequest,
    RecommendRequest,
    RequestBody,
    SimilarRequest,
    no_rows,
)
from jagline.trainer.serving.scoring.explain import NOT_FOR_RECOMMENDERS
from jagline.trainer.serving.state.opening import open_store
from jagline.trainer.serving.state.shop import ShopState
from jagline.trainer.serving.state.store import Store, StoreUnavailableError
from jagline.trainer.workloads.choice import workload_of

Parsed = TypeVar("Parsed")
Body = TypeVar("Body", bound=RequestBody)
Answer = dict[str, Any]
Work = Callable[[Request, bytes, Any], Awaitable[Answer]]

_BODY_SECONDS = 30
_INLINE_BYTES = 1 << 20  # a larger body is parsed off the event loop
_FEW_ROWS = 32
_PENDING_BODIES = 16  # the bytes of all pending requests, in body limits


class Service:
    """Admits, reads and scores requests. Everything here but the model runs on the event loop."""

    def __init__(
        self, follower: Follower[LoadedModel], limits: Limits, store: Store | None = None, access: Access | None = None
    ) -> None:
        self.follower = follower
        self.limits = limits
        self.metrics = ServerMetrics(follower)
        self.state = ShopState(store or open_store(None, follower.path), limits.history)
        self._access = access or Access()
        self.batcher = MicroBatcher(limits.batch_rows, self.metrics.scored)
        self._explanations = Explanations(limits)
        self._pending = self._pending_bytes = 0
        self._parser = ThreadPoolExecutor(1, "jagline-parser")  # a parsed body is many times its size, so one at a time

    def close(self) -> None:
        self._parser.shutdown()
        self._explanations.close()
        self.batcher.close()
        self.state.close()

    async def predict(self, request: Request) -> Response:
        """Scores rows, given as JSON or as an Arrow IPC stream."""
        return await self._answer(request, self._predict)

    async def explain(self, request: Request) -> Response:
        """Gives each row's score with each input column's contribution to it."""
        return await self._answer(request, lambda _, body, model: self._explanations.answer(body, model))

    async def rank(self, request: Request) -> Response:
        """Scores candidates in one shared context, and returns the best `top_k` by their places in the request."""
        return await self._answer(request, self._rank)

    async def recommend(self, request: Request) -> Response:
        """The best `top_k` items for a user, or after a history, with a model that was trained on a log."""
        return await self._answer(request, self._recommend)

    async def similar(self, request: Request) -> Response:
        """The `top_k` items that are most like one."""
        return await self._answer(request, self._similar)

    async def events(self, request: Request) -> Response:
        """Stores events, which the next request reflects. One that is stored already counts once."""
        return await self._answer(request, self._add_events, writes=True)

    async def items(self, request: Request) -> Response:
        """Adds items, or changes the columns that each row gives."""
        return await self._answer(request, self._put_items, writes=True)

    async def erase(self, request: Request) -> Response:
        """Erases a user's events."""
        return await self._answer(request, self._erase, writes=True)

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
        asked = await self._read(RecommendRequest, body, model)
        arguments = {key: value for key, value in asked if key != "user_id"}
        if asked.user_id is not None:
            self._access.check_read(request.headers)
        if asked.needs_state:
            arguments |= await self.state.read(model, asked.user_id)
            arguments["user"] = arguments["user"] | asked.user

        def recommend() -> Answer:
            counts: dict[str, IdCounts] = {}
            found = model.recommend(**arguments, counts=counts)
            self.metrics.scored(1, 1, counts)
            return _list(*found)

        return await self.batcher.alone(recommend)

    async def _similar(self, request: Request, body: bytes, model: ItemModel) -> Answer:
        asked = await self._read(SimilarRequest, body, model)
        await self.state.read(model)
        try:
            return _list(*await self.batcher.alone(lambda: model.similar(**dict(asked))))
        except UnknownItemError as error:
            raise Refusal(404, str(error)) from None

    async def _add_events(self, request: Request, body: bytes, model: ItemModel) -> Answer:
        rows = (await self._read(EventsRequest, body, model)).rows
        counts = await self.state.add_events(rows, model)
        self.metrics.stored(counts["added"])
        return counts

    async def _put_items(self, request: Request, body: bytes, model: ItemModel) -> Answer:
        rows = (await self._read(ItemsRequest, body, model)).rows
        await self.state.put_items(rows, model)
        return {"updated": len(rows)}

    async def _erase(self, request: Request, body: bytes, model: ItemModel) -> Answer:
        return {"erased": await self.state.erase(request.path_params["user_id"])}

    async def _read(self, kind: type[Body], body: bytes, model: ItemModel) -> Body:
        return await self._parse(lambda content, _, limits: kind.parse(content, limits), body, model)

    async def _parse(self, read: Callable[[bytes, Any, Limits], Parsed], body: bytes, model: LoadedModel) -> Parsed:
        if len(body) <= _INLINE_BYTES:
            return read(body, model, self.limits)
        return await asyncio.get_running_loop().run_in_executor(self._parser, read, body, model, self.limits)

    async def _answer(self, request: Request, work: Work, writes: bool = False) -> Response:
        path = request.scope["route"].path_format  # which holds no user's ID
        start = time.perf_counter()
        status = 500
        body = bytearray()
        self._pending += 1
        try:
            if self._pending > self.limits.pending:
                raise _overload()
            if writes:
                self._access.check_write(request.headers)
            await self._receive(request, body)
            model = self.follower.model
            if not isinstance(model, REQUESTS[path].answered_by if path in REQUESTS else ItemModel):
                purpose = NOT_FOR_RECOMMENDERS if path == "/explain" else workload_of(model.config).purpose
                raise UserError(f"This model {purpose}")
            answer = await work(request, bytes(body), model)
            status = 200
        except RecursionError:
            status = 422
            answer = {"error": "A value of the request is nested too deeply."}
        except StoreUnavailableError as error:
            status = 503
            answer = {"error": f"{error} The request may be sent again."}
        except UserError as error:
            status, answer = error.status if isinstance(error, Refusal) else 422, {"error": str(error)}
            if isinstance(error, BadValueError):
                place = {"row": error.row, "column": error.column}
                answer |= {key: value for key, value in place.items() if value is not None}
        finally:
            self._pending -= 1
            self._pending_bytes -= len(body)
            self.metrics.answered(path, status, time.perf_counter() - start)
        return _json(status, answer)

    async def _receive(self, request: Request, body: bytearray) -> None:
        limit = self.limits.body_bytes
        declared = int(request.headers.get("content-length", 0))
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
        self._app = app
        self._token = token.encode(errors="surrogateescape")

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
    app.post("/explain")(service.explain)
    app.post("/rank")(service.rank)
    app.post("/recommend")(service.recommend)
    app.post("/similar")(service.similar)
    app.post("/events")(service.events)
    app.post("/items")(service.items)
    app.delete("/users/{user_id:path}")(service.erase)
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


def _list(*columns: list[Any]) -> Answer:
    return dict(zip(("items", "scores", "reasons"), columns, strict=False))


def _overload() -> Refusal:
    return Refusal(503, "The server has too many requests pending. Try again shortly.")


def _scores(scores: np.ndarray, model: RowModel, column: int | None = None) -> Answer:
    """`scores` in the answer is that column, or else the first task's."""
    tasks = model.tasks
    by_task = {}
    answer = dict[str, Any]()
    for task, span in zip(tasks, tasks.spans, strict=True):
        by_task[task.name] = np.ascontiguousarray(scores[:, span if task.classes else span.start])
        if task.classes:
            answer.setdefault("classes", {})[task.name] = task.classes
    first = by_task[tasks.names[0]] if column is None else np.ascontiguousarray(scores[:, column])
    return {"scores": first, **({"tasks": by_task} if len(tasks) > 1 else {}), **answer}


def _json(status: int, content: Answer) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return Response(orjson.dumps(content, _as_text, orjson.OPT_SERIALIZE_NUMPY), status, headers, "application/json")


def _as_text(value: Any) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)
