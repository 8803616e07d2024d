"""Describes a raw column that a model reads, and so what files and requests must give."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

ValueKind = Literal["id", "number", "time"]


class _JsonForm(NamedTuple):
    """How one kind of value appears in the schema of a request."""

    types: list[str]
    description: str
    example: int | float


_JSON_FORMS = {
    "id": _JsonForm(["integer", "string", "null"], "ID", 1),
    "number": _JsonForm(["number", "null"], "Number", 0.5),
    "time": _JsonForm(["integer", "string", "null"], "Time, as seconds since 1970 or in ISO 8601", 1_700_000_000),
}


@dataclass(frozen=True)
class InputColumn:
    """A raw column that a feature or a transform reads. Bundles store these, and build the request schema from them.

    Attributes:
        name: The column's name.
        kind: What it holds: `id`, `number` or `time`.
        listed: Whether each row holds a list of such values.
        text: Whether it is an ID that was text in training, so that "007" and 7 are different IDs.
        float32: Whether it was float32 in training. A later value such as 0.1 is then rounded in the same way, so that
            it finds the same ID or bucket.

    Example:
        ```python
        from jagline.batches import InputColumn

        tags = InputColumn("tags", "id", listed=True, text=True)
        assert tags.example() == ["text"]
        ```
    """

    name: str
    kind: ValueKind
    listed: bool = False
    text: bool = False
    float32: bool = False

    def json_schema(self) -> dict[str, Any]:
        """Returns the JSON Schema of this column's value in a request."""
        form = _JSON_FORMS[self.kind]
        value = {"type": form.types, "description": form.description}
        return {"type": ["array", "null"], "items": value} if self.listed else value

    def example(self) -> Any:
        """Returns a value that a request could hold in this column."""
        value = "text" if self.text else _JSON_FORMS[self.kind].example
        return [value] if self.listed else value
