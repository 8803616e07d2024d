"""The server's routes, and the way of a request from its body to its answer."""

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
_PENDING_BODIES = 16  # all pending requests together may hold this many times the body limit
_ARROW_START = b"\xff" * 4  # the continuation marker, with which an IPC stream begins


class Service:
    """Admits, reads and scores requests. Everything here but the model runs on the event loop.

    Each public coroutine is a route, whose docstring appears on the OpenAPI page. It hands its private namesake to
    `_answer`, which does what all routes share.
    """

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
        self._pending = 0
        self._pending_bytes = 0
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
        return await self._answer(request, self._explain)

    async def rank(self, request: Request) -> Response:
        """Scores candidates in one shared context, and returns the best `top_k` by their indices in the request."""
        return await self._answer(request, self._rank)

    async def recommend(self, request: Request) -> Response:
        """Returns the best `top_k` items for a user or after a history, with a model that was trained on a log."""
        return await self._answer(request, self._recommend)

    async def similar(self, request: Request) -> Response:
        """Returns the `top_k` items that are most like one item."""
        return await self._answer(request, self._similar)

    async def events(self, request: Request) -> Response:
        """Stores events, which the next request reflects. An event that is sent again counts once."""
        return await self._answer(request, self._add_events, writes=True)

    async def items(self, request: Request) -> Response:
        """Adds items, or changes the columns that each row gives."""
        return await self._answer(request, self._put_items, writes=True)

    async def erase(self, request: Request) -> Response:
        """Erases a user's events."""
        return await self._answer(request, self._erase, writes=True)

    async def health(self) -> Response:
        """Says which training step is being served, and whether a newer model on disk has been refused."""
        model = self.follower.model
        state = {"model": model.id, "step": model.step, "stale": self.follower.problem is not None}
        return _json(200, {"status": "ok", **state})

    async def prometheus(self) -> Response:
        """Returns the server's metrics, in Prometheus' text format."""
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _predict(self, request: Request, body: bytes, model: RowModel) -> Answer:
        is_arrow = request.headers.get("content-type", "").lower().startswith(ARROW) or body.startswith(_ARROW_START)
        data = await self._parse(read_arrow if is_arrow else _read_rows, body, model)
        return _scores_answer(await self.batcher.score(model, data), model)

    async def _explain(self, request: Request, body: bytes, model: RowModel) -> Answer:
        return await self._explanations.answer(body, model)

    async def _rank(self, request: Request, body: bytes, model: RowModel) -> Answer:
        ranking, top_k = await self._parse(_read_ranking, body, model)
        try:
            scores = await self.batcher.score(model, ranking.columns)
        except BadValueError as error:
            if error.column not in ranking.context_columns:
                raise
            raise BadValueError(f"in the context, {error.problem}", None, error.column) from None
        best = np.argsort(-scores[:, ranking.score_column], kind="stable")[:top_k]
        return {"indices": best, **_scores_answer(scores[best], model, ranking.score_column)}

    async def _recommend(self, request: Request, body: bytes, model: ItemModel) -> Answer:
        parsed = await self._read(RecommendRequest, body, model)
        arguments = {key: value for key, value in parsed if key != "user_id"}
        if parsed.user_id is not None:
            self._access.check_read(request.headers)
        if parsed.needs_state:
            arguments |= await self.state.read(model, parsed.user_id)
            arguments["user"] = arguments["user"] | parsed.user

        def recommend() -> Answer:
            counts: dict[str, IdCounts] = {}
            lists = model.recommend(**arguments, counts=counts)
            self.metrics.scored(rows=1, requests=1, counts=counts)
            return _list_answer(*lists)

        return await self.batcher.run_alone(recommend)

    async def _similar(self, request: Request, body: bytes, model: ItemModel) -> Answer:
        parsed = await self._read(SimilarRequest, body, model)
        await self.state.read(model)
        try:
            items, scores = await self.batcher.run_alone(lambda: model.similar(**dict(parsed)))
        except UnknownItemError as error:
            raise Refusal(404, str(error)) from None
        return _list_answer(items, scores)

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
        """Calls `read` on the body. A large one is read on another thread, so that the event loop stays free."""
        if len(body) <= _INLINE_BYTES:
            return read(body, model, self.limits)
        return await asyncio.get_running_loop().run_in_executor(self._parser, read, body, model, self.limits)

    async def _answer(self, request: Request, work: Work, writes: bool = False) -> Response:
        """Admits a request, receives its body, runs `work` on it, and turns any refusal into a response."""
        path = request.scope["route"].path_format  # the route's pattern, so that no user's ID gets into the metrics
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
            _check_model_answers(model, path)
            answer = await work(request, bytes(body), model)
            status = 200
        except RecursionError:
            status = 422
            answer = {"error": "A value of the request is nested too deeply."}
        except StoreUnavailableError as error:
            status = 503
            answer = {"error": f"{error} The request may be sent again."}
        except UserError as error:
            status = error.status if isinstance(error, Refusal) else 422
            answer = _error_answer(error)
        finally:
            self._pending -= 1
            self._pending_bytes -= len(body)
            self.metrics.answered(path, status, time.perf_counter() - start)
        return _json(status, answer)

    async def _receive(self, request: Request, body: bytearray) -> None:
        """Reads the request's body into `body`, within the limits on its size and its time."""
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
    """A middleware that asks for the bearer token on every path but /health."""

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
    """Returns the FastAPI application with the routes of `service`."""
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


def _check_model_answers(model: LoadedModel, path: str) -> None:
    """Refuses a route that is for the other kind of model."""
    needed = REQUESTS[path].answered_by if path in REQUESTS else ItemModel  # DELETE /users has no body
    if not isinstance(model, needed):
        purpose = NOT_FOR_RECOMMENDERS if path == "/explain" else workload_of(model.config).purpose
        raise UserError(f"This model {purpose}")


def _error_answer(error: UserError) -> Answer:
    answer: Answer = {"error": str(error)}
    if isinstance(error, BadValueError):
        if error.row is not None:
            answer["row"] = error.row
        if error.column is not None:
            answer["column"] = error.column
    return answer


def _read_rows(body: bytes, model: RowModel, limits: Limits) -> Input:
    """Reads the rows of a JSON request to /predict.

    A few rows with the same keys are left as dicts, so that the batcher reads them together with other requests' rows.
    """
    rows = PredictRequest.parse(body, limits).rows
    if not rows:
        return no_rows(model)
    if len(rows) <= _FEW_ROWS and all(type(row) is dict and row.keys() == rows[0].keys() for row in rows):
        return rows
    return model.reader.from_dicts(rows)


def _read_ranking(body: bytes, model: RowModel, limits: Limits) -> tuple[Ranking, int | None]:
    request = RankRequest.parse(body, limits)
    return request.ranking(model, limits), request.top_k


def _list_answer(items: list[Any], scores: list[float], reasons: list[Any] | None = None) -> Answer:
    answer: Answer = {"items": items, "scores": scores}
    if reasons is not None:
        answer["reasons"] = reasons
    return answer


def _overload() -> Refusal:
    return Refusal(503, "The server has too many requests pending. Try again shortly.")


def _scores_answer(scores: np.ndarray, model: RowModel, column: int | None = None) -> Answer:
    """Returns the answer for [rows, scores]. Its `scores` are the given column, or else the first task's."""
    tasks = model.tasks
    by_task = {}
    for task, span in zip(tasks, tasks.spans, strict=True):
        # orjson writes only contiguous arrays as numbers.
        by_task[task.name] = np.ascontiguousarray(scores[:, span if task.classes else span.start])
    answer: Answer = {"scores": by_task[tasks.names[0]] if column is None else np.ascontiguousarray(scores[:, column])}
    if len(tasks) > 1:
        answer["tasks"] = by_task
    if classes := {task.name: task.classes for task in tasks if task.classes}:
        answer["classes"] = classes
    return answer


def _json(status: int, content: Answer) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    body = orjson.dumps(content, default=_as_text, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, media_type="application/json")


def _as_text(value: Any) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)
