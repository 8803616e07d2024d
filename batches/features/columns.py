"""A raw column that a model reads, as files and requests must give it."""

from dataclasses import dataclass
from typing import Any, Literal

ValueKind = Literal["id", "number", "time"]
_JSON = {
    "id": (["integer", "string", "null"], "ID", 1),
    "number": (["number", "null"], "Number", 0.5),
    "time": (["integer", "string", "null"], "Time, as seconds since 1970 or in ISO 8601", 1_700_000_000),
}


@dataclass(frozen=True)
class InputColumn:
    """Bundles store these fields."""

    name: str
    kind: ValueKind
    listed: bool = False
    text: bool = False  # an ID that was text in training, so that "007" is not 7
    float32: bool = False  # in training, so 0.1 must be rounded as it was then to find the same ID or bucket

    def json_schema(self) -> dict[str, Any]:
        types, meaning, _ = _JSON[self.kind]
        value = {"type": types, "description": meaning}
        return {"type": ["array", "null"], "items": value} if self.listed else value

    def example(self) -> Any:
        value = "text" if self.text else _JSON[self.kind][2]
        return [value] if self.listed else value
