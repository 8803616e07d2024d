"""The OpenAPI schemas of the scoring requests, from the model's own columns."""

from typing import Any

from jagline.trainer.bundles.model import LoadedModel
from jagline.trainer.explanation.explainer import explanation_names
from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.http.arrow_body import ARROW
from jagline.trainer.serving.http.limits import Limits
from jagline.trainer.serving.http.requests import REQUESTS

Schema = dict[str, Any]
_USER_PATH = "/users/{user_id}"
_ID = {"type": ["integer", "string"]}
_COUNT = {"type": "integer"}
_REFUSALS = {
    "400": "The body cannot be parsed.",
    "401": "The bearer token is missing or wrong.",
    "403": "Without a token, the state cannot be used from there.",
    "413": "The request is over a limit.",
    "422": "A row or a column is wrong.",
    "503": "The server is overloaded, or cannot reach its state.",
}


def describe(document: Schema, model: LoadedModel, limits: Limits, secured: bool) -> Schema:
    """Adds the bodies, which the server reads itself, to FastAPI's document. Paths that the model lacks go."""
    document["components"] = {"schemas": _shared_schemas(model)}
    if secured:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    refused = _json({"$ref": "#/components/schemas/Error"})
    answers = _answers(model)

    def outcomes(path: str) -> Schema:
        required = [key for key in answers[path] if key != "reasons"]
        answer = {"description": "The answer.", "content": _json(_object(answers[path], *required))}
        refusals = {status: {"description": meaning, "content": refused} for status, meaning in _REFUSALS.items()}
        return {"responses": {"200": answer} | refusals, "security": [{"token": []}] if secured else []}

    if isinstance(model, ItemModel):
        user = {"name": "user_id", "in": "path", "required": True, "schema": {"type": "string"}}
        document["paths"][_USER_PATH]["delete"] |= {"parameters": [user], **outcomes(_USER_PATH)}
    else:
        del document["paths"][_USER_PATH]
    for path, request in REQUESTS.items():
        if not isinstance(model, request.answered_by):
            del document["paths"][path]
            continue
        body = _with_references(request.model_json_schema())
        for key, field in body["properties"].items():
            for form in field.get("anyOf", [field]):
                if form.get("type") == "array":
                    form["maxItems"] = min(limits.rows, limits.explained_rows) if path == "/explain" else limits.rows
            if key == "task":
                field["anyOf"][0]["enum"] = model.tasks.rankings()
        arrow = {ARROW: {"schema": {"type": "string", "format": "binary"}}} if path == "/predict" else {}
        document["paths"][path]["post"] |= {
            "requestBody": {"required": True, "content": _json(body) | arrow},
            **outcomes(path),
        }
    return document


def _with_references(schema: Any) -> Any:
    """A body names the served model's `Row` and `User` by `component`, as Pydantic would try to resolve a `$ref`."""
    if isinstance(schema, list):
        return list(map(_with_references, schema))
    if not isinstance(schema, dict):
        return schema
    resolved = {key: _with_references(value) for key, value in schema.items() if key != "component"}
    return resolved | ({"$ref": f"#/components/schemas/{schema['component']}"} if "component" in schema else {})


def _shared_schemas(model: LoadedModel) -> Schema:
    row = _object({column.name: column.json_schema() for column in model.columns})
    row["description"] = "A row may leave a column out, but some row of the request must have it, if only as null."
    row["examples"] = [{column.name: column.example() for column in model.columns}]
    user = _object({name: row["properties"][name] for name in model.config.events.user_features or []})
    error = _object({"error": {"type": "string"}, "row": {"type": "integer"}, "column": {"type": "string"}}, "error")
    return {"Row": row, "User": user, "Error": error} | (
        _shop_schemas(model, user) if isinstance(model, ItemModel) else {}
    )


def _shop_schemas(model: ItemModel, user: Schema) -> Schema:
    events = model.config.events
    logged = {str(events.user): _ID, str(events.item): _ID}
    if events.time:
        logged[events.time] = {"type": ["number", "string"]}
    if events.type:
        logged[events.type] = _ID
    optional = user["properties"] | ({events.weight: {"type": ["number", "null"]}} if events.weight else {})
    item, *attributes = model.inventory.columns
    return {
        "Event": _object(logged | optional, *logged),
        "Item": _object({item: _ID} | {name: {} for name in attributes}, item),
    }


def _answers(model: LoadedModel) -> dict[str, Schema]:
    """The fields of each path's answer."""
    scores = _list({"type": "number"})
    reason = _object({"source": {"type": "string"}, "item": {"type": ["integer", "string", "null"]}}, "source", "item")
    tasks = model.tasks
    by_task = {task.name: _list(scores) if task.classes else scores for task in tasks}
    predicted = {"scores": by_task[tasks.names[0]]}
    if len(tasks) > 1:
        predicted["tasks"] = _object(by_task)
    if classes := {task.name: {"const": task.classes} for task in tasks if task.classes}:
        predicted["classes"] = _object(classes)
    return {
        "/predict": predicted,
        "/explain": {"rows": _list(_explained_row(model))},
        "/rank": {"indices": _list({"type": "integer"}), **predicted, "scores": scores},
        "/recommend": {"items": _list(_ID), "scores": scores, "reasons": _list(reason)},
        "/similar": {"items": _list(_ID), "scores": scores},
        "/events": dict.fromkeys(("added", "repeated", "guests"), _COUNT),
        "/items": {"updated": _COUNT},
        _USER_PATH: {"erased": _COUNT},
    }


def _explained_row(model: LoadedModel) -> Schema:
    inputs = [column.name for column in model.columns]
    numbers = [*model.tasks.score_names(), *explanation_names(model.tasks, inputs)]
    return _object({name: {} for name in model.tasks.column_names} | {name: {"type": "number"} for name in numbers})


def _object(properties: Schema, *required: str) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
