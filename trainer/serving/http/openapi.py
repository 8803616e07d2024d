"""Writes the OpenAPI schemas of requests and answers, from the served model's own columns."""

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
    """Completes FastAPI's document, which knows no bodies because the server reads them itself.

    Paths that this kind of model does not answer are removed.
    """
    document["components"] = {"schemas": _shared_schemas(model)}
    if secured:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    answers = _answers(model)
    paths = document["paths"]
    if isinstance(model, ItemModel):
        user = {"name": "user_id", "in": "path", "required": True, "schema": {"type": "string"}}
        paths[_USER_PATH]["delete"] |= {"parameters": [user], **_responses(answers[_USER_PATH], secured)}
    else:
        del paths[_USER_PATH]
    for path, request in REQUESTS.items():
        if isinstance(model, request.answered_by):
            body = _request_body(path, model, limits)
            paths[path]["post"] |= {"requestBody": body, **_responses(answers[path], secured)}
        else:
            del paths[path]
    return document


def _request_body(path: str, model: LoadedModel, limits: Limits) -> Schema:
    """Returns the schema of the path's request model, with this server's limits and this model's tasks."""
    schema = _with_references(REQUESTS[path].model_json_schema())
    max_rows = min(limits.rows, limits.explained_rows) if path == "/explain" else limits.rows
    for key, field in schema["properties"].items():
        for alternative in field.get("anyOf", [field]):
            if alternative.get("type") == "array":
                alternative["maxItems"] = max_rows
        if key == "task":
            field["anyOf"][0]["enum"] = model.tasks.rankings()
    content = _json(schema)
    if path == "/predict":
        content[ARROW] = {"schema": {"type": "string", "format": "binary"}}
    return {"required": True, "content": content}


def _responses(answer_fields: Schema, secured: bool) -> Schema:
    """Returns an operation's `responses` and `security`."""
    required = [key for key in answer_fields if key != "reasons"]
    responses = {"200": {"description": "The answer.", "content": _json(_object(answer_fields, *required))}}
    for status, meaning in _REFUSALS.items():
        responses[status] = {"description": meaning, "content": _json({"$ref": "#/components/schemas/Error"})}
    return {"responses": responses, "security": [{"token": []}] if secured else []}


def _with_references(schema: Any) -> Any:
    """Turns each `component` key into a `$ref` to the served model's schema of that name.

    The request models cannot have the `$ref` themselves, since Pydantic would try to resolve it.
    """
    if isinstance(schema, list):
        return list(map(_with_references, schema))
    if not isinstance(schema, dict):
        return schema
    resolved = {key: _with_references(value) for key, value in schema.items() if key != "component"}
    if "component" in schema:
        resolved["$ref"] = f"#/components/schemas/{schema['component']}"
    return resolved


def _shared_schemas(model: LoadedModel) -> Schema:
    """Returns the schemas that requests and answers refer to by name."""
    row = _object({column.name: column.json_schema() for column in model.columns})
    row["description"] = "A row may leave a column out, but some row of the request must have it, if only as null."
    row["examples"] = [{column.name: column.example() for column in model.columns}]
    user = _object({name: row["properties"][name] for name in model.config.events.user_features or []})
    error = _object({"error": {"type": "string"}, "row": {"type": "integer"}, "column": {"type": "string"}}, "error")
    schemas = {"Row": row, "User": user, "Error": error}
    if isinstance(model, ItemModel):
        schemas |= _shop_schemas(model, user)
    return schemas


def _shop_schemas(model: ItemModel, user: Schema) -> Schema:
    """Returns the schemas of a row of /events and of /items."""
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
    """Returns the schemas of the fields in each path's answer."""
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
