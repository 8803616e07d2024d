"""Reads and writes a config's YAML, without YAML 1.1's surprising conversions, and within limits on its size."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from jagline.configs.common.encoding import check_not_mixed, encoding_of
from jagline.configs.common.errors import UserError

MAX_BYTES = 8 << 20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000
_TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels"
_TOO_LARGE = f"with its aliases expanded, it has over {MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB of text"

# YAML 1.1 reads `no` as false, `010` as 8, `1:30` as 90 and `1e-3` as text. These patterns follow YAML 1.2 instead.
# Each comes with the characters that a match can start with, so that most text is never tested against it.
_SCALARS = {
    "null": (r"~|null|Null|NULL|", [*"~nN", ""]),
    "bool": (r"true|True|TRUE|false|False|FALSE", "tTfF"),
    "int": (r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)", "-+0123456789"),
    "float": (r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)", "-+.0123456789"),
    "merge": (r"<<", "<"),
}
# Advice for an error, by the character at which the parser stopped.
_HINTS = {
    "?": " Quote a pattern that holds a ?.",
    "\t": " Indent with spaces, not tabs.",
    "`": " Remove the ``` lines.",
}


# libyaml's parser is ten times as fast. PyYAML's wheels have it, and a build from source may not.
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _tag, (_pattern, _first) in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), _first)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector, which would spend half of a large file's time walking its growing tree."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check_size(text: str) -> None:
    """Refuses a text that is past the limits, from the parser's events alone and so without building anything.

    Aliases let a few lines stand for any number of values, so each alias counts as everything that it stands for.
    """
    anchored: dict[str | None, tuple[int, int]] = {}  # the values and characters of each anchor's node
    open_nodes: list[tuple[str | None, int, int]] = []  # each unfinished node's anchor, and the counts before it
    values = 0
    characters = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1, len(event.value)
            values += 1
            characters += len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            more_values, more_characters = anchored.get(event.anchor, (0, 0))
            values += more_values
            characters += more_characters
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values, characters))
            # An alias inside its own node would expand without end.
            anchored[event.anchor] = MAX_VALUES, 0
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = open_nodes.pop()
            anchored[anchor] = values - values_before, characters - characters_before
        mark: Any = event.start_mark
        if len(open_nodes) > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=_TOO_DEEP, problem_mark=mark)
        if values > MAX_VALUES or characters > MAX_BYTES:
            raise yaml.MarkedYAMLError(problem=_TOO_LARGE, problem_mark=mark)


def _make_keys_text(root: yaml.Node) -> None:
    """Marks every key as text. It refuses keys that are repeated or not scalars, and aliases that nest too deep."""
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if depth >= MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=_TOO_DEEP, problem_mark=node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=key.start_mark)
                if key.value in seen:
                    problem = f"the key {key.value!r:.80} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                if key.value != "<<":
                    key.tag = "tag:yaml.org,2002:str"  # A column may be called 2020, true or null.
                pending.append((value, depth + 1))


@_without_garbage_collection()
def parse_yaml(text: str, origin: str) -> Any:
    """Returns the value of a YAML text. `origin` names the text in messages."""
    try:
        _check_size(text)
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        _make_keys_text(node)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # libyaml has a limit of its own on the depth, which may be reached first.
        problem = _TOO_DEEP if "nesting depth" in str(error.problem) else error.problem
        raise UserError(f"{origin}{line} is not valid YAML: {problem!s:.200}.{_hint(text, error)}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise UserError(f"{origin} is not valid YAML: {str(error).splitlines()[0]:.200}.") from None


def _hint(text: str, error: yaml.MarkedYAMLError) -> str:
    if "alias" in f"{error.context} {error.problem}" and error.problem != _TOO_LARGE:
        return " Quote a pattern that starts with *."
    if error.problem_mark and (hint := _HINTS.get(text[error.problem_mark.index :][:1])):
        return hint
    return " Replace its no-break spaces with plain ones." if "\xa0" in text else ""


def read_text(path: Path) -> str:
    """Reads a small text file, in any of the encodings that editors write."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if content.startswith(b"PAR1"):
        raise UserError(f"{path} is Parquet, not a config. Pass data with --data.")
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a config. Pass data with --data.")
    encoding = encoding_of(content)
    text = content.decode(encoding, errors="replace")
    check_not_mixed(text, encoding, str(path))
    return text.removeprefix("\ufeff")


def dump_yaml(value: Any, inline: bool | None = None, quoted: bool = False) -> str:
    style = '"' if quoted else None
    return yaml.dump(
        value,
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=inline,
        default_style=style,
        width=1 << 30,
    )
