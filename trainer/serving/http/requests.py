"""The bodies of requests, as Pydantic models. They check a body, word its errors, and give the OpenAPI page."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    ValidationError,
    WithJsonSchema,
)

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.features.columns import InputColumn
from jagline.configs.common.errors import UserError, suggestion
from jagline.configs.contract import folded
from jagline.trainer.bundles.columns import Columns
from jagline.trainer.bundles.model import LoadedModel
from jagline.trainer.bundles.row_model import RowModel
from jagline.trainer.bundles.rows import check_rows, column_values, key_names
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.http.json_body import parse_json
from jagline.trainer.serving.http.limits import Limits, Refusal


def _refuse_nested_values(items: Any) -> Any:
    if isinstance(items, list) and {list, dict} & set(map(type, items)):
        raise ValueError("an item is a list or an object")
    return items


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("true and false are no numbers")
    return value


# Pydantic checks only the container. The model's input contract reads the values, far faster than a check of each.
_ROW = {"component": "Row"}
Row = Annotated[InstanceOf[dict], WithJsonSchema(_ROW)]
Rows = Annotated[InstanceOf[list], WithJsonSchema({"type": "array", "items": _ROW})]
User = Annotated[InstanceOf[dict], WithJsonSchema({"component": "User"})]
Items = Annotated[
    InstanceOf[list],
    BeforeValidator(_refuse_nested_values),
    WithJsonSchema({"type": "array", "items": {"type": ["integer", "string"]}}),
]
Values = Annotated[
    InstanceOf[list], BeforeValidator(_refuse_nested_values), WithJsonSchema({"type": "array", "items": {}})
]
EventRows = Annotated[InstanceOf[list], WithJsonSchema({"type": "array", "items": {"component": "Event"}})]
ItemRows = Annotated[InstanceOf[list], WithJsonSchema({"type": "array", "items": {"component": "Item"}})]
Where = Annotated[InstanceOf[dict], WithJsonSchema({"type": "object"})]
Caps = Annotated[InstanceOf[dict], WithJsonSchema({"type": "object", "additionalProperties": {"type": "integer"}})]
Id = Annotated[StrictInt | StrictFloat | StrictStr, WithJsonSchema({"type": ["integer", "string"]})]
Count = Annotated[int, Field(ge=1, lt=10**18), BeforeValidator(_refuse_boolean)]


class RequestBody(BaseModel):
    """The base of all bodies.

    A field's description completes the error message "KEY must be ...". A key that is null counts as left out.
    `answered_by` is the kind of model that can answer the request.
    """

    model_config = ConfigDict(extra="forbid")
    answered_by: ClassVar[type[LoadedModel]]

    @classmethod
    def parse(cls, body: bytes, limits: Limits) -> Self:
        document = parse_json(body, limits)
        if not isinstance(document, dict):
            raise UserError(f"The body must be a JSON object with {', '.join(map(repr, cls.model_fields))}.")
        if unknown_keys := document.keys() - cls.model_fields.keys():
            key = unknown_keys.pop()
            raise UserError(f"The body has the unknown key {key!r:.60}. {suggestion(key[:200], cls.model_fields)}")
        try:
            request = cls.model_validate({key: value for key, value in document.items() if value is not None})
        except ValidationError as error:
            key = str(error.errors(include_input=False)[0]["loc"][0])
            raise UserError(f'"{key}" must be {cls.model_fields[key].description}.') from None
        for value in document.values():
            if isinstance(value, list):
                limits.check_rows(len(value))
        return request


class PredictRequest(RequestBody):
    answered_by = RowModel

    rows: Rows = Field(description="a list of objects, each with the columns of one row")


class ExplainRequest(PredictRequest):
    @classmethod
    def parse(cls, body: bytes, limits: Limits) -> Self:
        request = super().parse(body, limits)
        if len(request.rows) > limits.explained_rows:
            raise Refusal(
                413,
                f"The request has {len(request.rows):,} rows, and the limit for /explain is "
                f"{limits.explained_rows:,} (--max-explain-rows). Split it, or use `jagline explain`.",
            )
        return request


class ListRequest(RequestBody):
    """The keys that `/recommend` and `/similar` share."""

    answered_by = ItemModel

    top_k: Count = Field(10, description="a whole number from 1 up")
    allowed: Items | None = Field(None, description="a list of items, which are then the only ones to recommend")
    exclude: Items | None = Field(None, description="a list of items not to recommend")
    where: Where | None = Field(
        None, description='an object with, by column of the items, a value, a list, or {"min", "max", "not"}'
    )
    max_per: Caps | None = Field(None, description="an object with, by column, the most items that share a value")

    @classmethod
    def parse(cls, body: bytes, limits: Limits) -> Self:
        request = super().parse(body, limits)
        limits.check_rows(request.top_k)
        for rule in (request.where or {}).values():
            conditions = rule.values() if isinstance(rule, dict) else [rule]
            for values in conditions:
                limits.check_rows(len(values) if isinstance(values, list) else 1)
        return request


class SimilarRequest(ListRequest):
    item: Id = Field(description="an item")


class RecommendRequest(ListRequest):
    user_id: Id | None = Field(None, description="a user's ID, whose stored events are then the history")
    history: Items | None = Field(
        None, description="a list of items, the oldest first, and those of one time in order of their IDs"
    )
    times: Values | None = Field(None, description="a list with the time of each event of the history")
    types: Values | None = Field(None, description="a list with the type of each event of the history")
    weights: Values | None = Field(None, description="a list with the weight of each event of the history")
    reasons: StrictBool = Field(False, description="true or false: whether to say why each item is in the list")
    user: User = Field({}, description="an object of the user's features")
    keep_seen: StrictBool | None = Field(None, description="true or false; the model's own rule holds without it")

    @classmethod
    def parse(cls, body: bytes, limits: Limits) -> Self:
        request = super().parse(body, limits)
        if (request.user_id is None) == (request.history is None):
            raise UserError('Give either "user_id" or "history". For a guest, "history" must be a list, if empty.')
        if request.history is None and (request.times, request.types, request.weights) != (None, None, None):
            raise UserError('"times", "types" and "weights" lie beside a "history". Post a user\'s events to /events.')
        return request

    @property
    def needs_state(self) -> bool:
        """Whether the answer depends on a user's stored events, or on the latest changes to items."""
        return any(value is not None for value in (self.user_id, self.where, self.max_per))


class EventsRequest(RequestBody):
    answered_by = ItemModel

    rows: EventRows = Field(description="a list of objects, each with the log's columns of one event")


class ItemsRequest(RequestBody):
    answered_by = ItemModel

    rows: ItemRows = Field(description="a list of objects, each with an item and those of its columns that change")


@dataclass
class Ranking:
    """A request to /rank, read for one model."""

    columns: Columns
    score_column: int  # the column of the scores to rank by
    context_columns: set[str]  # the names of the input columns that came from the context


class RankRequest(RequestBody):
    answered_by = RowModel

    context: Row = Field({}, description="an object of the columns that all candidates share")
    candidates: Rows = Field(description="a list of objects, each with the columns of one row")
    top_k: Count | None = Field(None, description="a whole number from 1 up; all candidates come without it")
    task: str | None = Field(None, description="the task to rank by, as TASK or TASK=CLASS; by default the first")

    def ranking(self, model: RowModel, limits: Limits) -> Ranking:
        """Reads the candidates as the model's columns, and repeats the context's columns for each of them."""
        choices = model.tasks.rankings()
        task = model.tasks.names[0] if self.task is None else self.task
        if task not in choices:
            raise UserError(f"The model cannot rank by the task {task!r:.60}. {suggestion(task[:200], choices)}")
        ranking = Ranking(no_rows(model), choices.index(task), set())
        if not self.candidates:
            return ranking
        check_rows(self.candidates)
        reader = model.reader
        candidate_keys = {*map(folded, key_names(self.candidates))}
        repeated_bytes = 0
        for column in reader.all_columns:
            values = None
            if _may_hold(candidate_keys, column.name):  # saves a search of all candidates for a context column
                values = column_values(self.candidates, column.name, reader.all_columns)
            shared = self._context_value(column, model)
            if values is not None and shared is not None:
                raise UserError(f"Column {column.name!r} is both in the context and in the candidates. Give it once.")
            if values is not None:
                ranking.columns[column.name] = reader.array(values, column)
            elif shared is not None:
                repeated_bytes += shared.nbytes * len(self.candidates)
                limits.check_growth(repeated_bytes)
                ranking.columns[column.name] = shared.take(np.zeros(len(self.candidates), np.int64))
                ranking.context_columns.add(column.name)
            elif column not in reader.optional:
                given = key_names([self.context, *self.candidates])
                ranking.columns[column.name] = reader.absent(column, len(self.candidates), given)
        return ranking

    def _context_value(self, column: InputColumn, model: RowModel) -> pa.Array | None:
        """Returns the context's value of the column as an array of one row, or None if the context lacks it."""
        try:
            values = column_values([self.context], column.name, model.reader.all_columns)
            return None if values is None else model.reader.array(values, column)
        except BadValueError as error:
            raise BadValueError(f"in the context, {error.problem}", None, error.column) from None


def _may_hold(folded_keys: set[str], column_name: str) -> bool:
    """Returns whether a key is the column's name or, for a nested column such as `a.b.c`, that of a parent."""
    parts = folded(column_name).split(".")
    return any(".".join(parts[: count + 1]) in folded_keys for count in range(len(parts)))


REQUESTS: dict[str, type[RequestBody]] = {
    "/predict": PredictRequest,
    "/explain": ExplainRequest,
    "/rank": RankRequest,
    "/recommend": RecommendRequest,
    "/similar": SimilarRequest,
    "/events": EventsRequest,
    "/items": ItemsRequest,
}


def no_rows(model: RowModel) -> Columns:
    """Returns the model's columns with no rows in them."""
    return dict.fromkeys((column.name for column in model.columns), pa.nulls(0))
