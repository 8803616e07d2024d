"""YAML as a config needs it: nothing read as another value than was meant, and a limit on size."""

import re
from pathlib import Path
from typing import Any

import yaml

from jagline.configs.common.encoding import check_not_mixed, encoding_of
from jagline.configs.common.errors import UserError

MAX_BYTES = 8 << 20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000

# YAML 1.1 reads `no` as false, `010` as 8, `1:30` as 90 and `1e-3` as text. These are YAML 1.2's rules instead.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it nests deeper than {MAX_DEPTH} levels", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark)
            seen.add(key.value)
            if key.value != "<<":
                key.tag = "tag:yaml.org,2002:str"  # a column may be called 2020, true or null
        return node


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _tag, _pattern in _SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def _check_expanded_size(root: yaml.Node) -> None:
    """Aliases let a few lines stand for endlessly many values."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"its aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.CollectionNode):
            pending += [(item[1] if isinstance(item, tuple) else item, depth + 1) for item in node.value]


def parse_yaml(text: str, origin: str) -> Any:
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        _check_expanded_size(node)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Quote a pattern that starts with *." if "alias" in f"{error.context} {error.problem}" else ""
        hint = " Quote a pattern that holds a ?." if "got '?'" in str(error.problem) else hint
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else hint
        hint = " Remove the ``` lines." if "'`'" in str(error.problem) else hint
        hint = " Replace its no-break spaces with plain ones." if "\xa0" in text and not hint else hint
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise UserError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None


def read_text(path: Path) -> str:
    """A small text file in any of the encodings that editors write."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if content.startswith(b"PAR1"):
        raise UserError(f"{path} is Parquet, not a config. Pass data with --data.")
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a config. Pass data with --data.")
    text = content.decode(encoding := encoding_of(content), errors="replace")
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
