"""The OpenAPI schemas of the scoring requests, from the model's own columns."""

from typing import Any

from jagline.trainer.serving.http.requests import ARROW, Limits
from jagline.trainer.serving.scoring.predictor import Predictor
from jagline.trainer.serving.scoring.recommender import Recommender

Schema = dict[str, Any]
_REFUSALS = {
    "400": "The body cannot be parsed.",
    "401": "The bearer token is missing or wrong.",
    "413": "The request is over a limit.",
    "422": "A row or a column is wrong.",
    "503": "The server is overloaded.",
}


def describe(document: Schema, predictor: Predictor, limits: Limits, secured: bool) -> Schema:
    """Adds the bodies, which the server reads itself, to FastAPI's document."""
    row = _object({column.name: column.json_schema() for column in predictor.columns})
    row["description"] = "A row may leave a column out, but some row of the request must have it, if only as null."
    row["examples"] = [{column.name: column.example() for column in predictor.columns}]
    error = _object({"error": {"type": "string"}, "row": {"type": "integer"}, "column": {"type": "string"}}, "error")
    document["components"] = {"schemas": {"Row": row, "Error": error}}
    if secured:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    reference = {"$ref": "#/components/schemas/Row"}
    rows, scores = _list(reference) | {"maxItems": limits.rows}, _list({"type": "number"})
    tasks = predictor.dense.tasks
    by_task = {task.name: _list(scores) if task.classes else scores for task in tasks}
    answer = {"scores": by_task[tasks.names[0]]}
    if len(tasks) > 1:
        answer["tasks"] = _object(by_task)
    if classes := {task.name: {"const": task.classes} for task in tasks if task.classes}:
        answer["classes"] = _object(classes)
    ranking = {
        "context": reference,
        "candidates": rows,
        "top_k": {"type": "integer", "minimum": 1},
        "task": {"enum": tasks.rankings()},
    }
    arrow = {ARROW: {"schema": {"type": "string", "format": "binary"}}}
    forms = {
        "/predict": (_json(_object({"rows": rows}, "rows")) | arrow, answer),
        "/rank": (
            _json(_object(ranking, "candidates")),
            {"indices": _list({"type": "integer"}), **answer, "scores": scores},
        ),
    }
    if isinstance(predictor, Recommender):
        forms = {"/recommend": _recommend_form(predictor, limits)}
    for path in {"/predict", "/rank", "/recommend"} - forms.keys():
        del document["paths"][path]
    refused = _json({"$ref": "#/components/schemas/Error"})
    for path, (body, fields) in forms.items():
        document["paths"][path]["post"] |= {
            "requestBody": {"required": True, "content": body},
            "responses": {"200": {"description": "Scores.", "content": _json(_object(fields, *fields))}}
            | {status: {"description": meaning, "content": refused} for status, meaning in _REFUSALS.items()},
            "security": [{"token": []}] if secured else [],
        }
    return document


def _recommend_form(recommender: Recommender, limits: Limits) -> tuple[Schema, Schema]:
    items = _list({"type": ["integer", "string"]}) | {"maxItems": limits.rows}
    body = {
        "history": items | {"description": "The user's items, the oldest first."},
        "top_k": {"type": "integer", "minimum": 1, "maximum": limits.rows, "default": 10},
        "user": _object({column.name: column.json_schema() for column in recommender.user_columns}),
        "keep_seen": {"type": "boolean", "default": False},
        "allowed": items,
    }
    return _json(_object(body, "history")), {"items": items, "scores": _list({"type": "number"})}


def _object(properties: Schema, *required: str) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
