"""The SQL condition of `data.where`. DuckDB parses it, and evaluates it on rows or on the bounds of their values."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources.bounds import Bounds
from jagline.batches.sources.files import brief
from jagline.configs.common.errors import UserError

Node = dict[str, Any]  # a node of DuckDB's syntax tree, as JSON

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,
}
_TODAY = ("current_date", "today")
_NOW = (
    *("now", "current_timestamp", "get_current_timestamp", "transaction_timestamp"),
    *("localtimestamp", "current_localtimestamp"),
)
_OTHER_CLOCKS = ("age", "ago", "current_time", "get_current_time", "localtime", "current_localtime")
_NOT_ROW_BY_ROW = {"SUBQUERY": "a subquery", "WINDOW": "a window", "STAR": "*", "PARAMETER": "a parameter"}
_AT_LEAST = "COMPARE_GREATERTHANOREQUALTO"
_AT_MOST = "COMPARE_LESSTHANOREQUALTO"
_ORDERINGS = (_AT_LEAST, _AT_MOST, "COMPARE_GREATERTHAN", "COMPARE_LESSTHAN")
_MOST_LISTED_VALUES = 64  # An IN with more values than this is not checked against bounds.


class Verdict(NamedTuple):
    """What the bounds of each file or row group prove about a condition."""

    some: np.ndarray  # false where it is certain that no row matches
    every: np.ndarray  # true where it is certain that all rows match


class Condition:
    """A condition on rows. A row matches if the condition is true for it, and not if it is false or NULL.

    NaN counts as NULL, and times are in UTC. `key` names the condition in messages. `now` is the time that `now()` and
    `current_date` stand for, in seconds since 1970.
    """

    def __init__(self, text: str, key: str = "data.where", now: int | None = None) -> None:
        self.text = text
        self.key = key
        # These are the columns as the condition spells them. In the tree, column N goes by the alias `cN`.
        self.columns: list[str] = []
        self._now = datetime.fromtimestamp(int(time.time()) if now is None else now, UTC)
        self._connection = duckdb.connect(config=_SETTINGS)
        self._connection.execute("SET TimeZone = 'UTC'")
        self._connection.execute("SET enable_progress_bar = false")
        self._template = self._parse_statement("NULL")
        try:
            tree = self._parse(text)
            self._check_functions(tree)
            self._tree = self._resolve(tree, frozenset())
            self._sql = self._to_sql(self._tree)
        except RecursionError:
            raise self._refusal("it is nested too deeply") from None

    def matches(self, columns: Mapping[str, pa.Array], rows: int) -> np.ndarray:
        """Returns whether each row matches, given an array for each of `self.columns`."""
        try:
            return self._evaluate(self._sql, columns, rows)
        except duckdb.Error as error:
            raise self._refusal(brief(Exception(str(error).partition("\n")[0]))) from None

    def judge(self, bounds: Mapping[str, Bounds | None], parts: int) -> Verdict:
        """Returns what `bounds` prove for each of `parts` parts. The bounds of any column may be missing."""
        return self._judge_node(
            self._tree, {name: column_bounds for name, column_bounds in bounds.items() if column_bounds}, parts
        )

    def _judge_node(self, node: Node, bounds: Mapping[str, Bounds], parts: int) -> Verdict:
        if node["class"] == "CONJUNCTION":
            verdicts = [self._judge_node(child, bounds, parts) for child in node["children"]]
            return _combine_verdicts(verdicts, np.all if node["type"] == "CONJUNCTION_AND" else np.any)
        names = self._columns_in(node)
        if not all(name in bounds for name in names):
            return _unknown(parts)
        bounds = {name: bounds[name] for name in names}
        some, every = self._judge_by_order(node, bounds, parts)
        # Where each column holds a single value, the condition can simply be evaluated on it.
        constant = np.all(
            [np.ones(parts, bool), *(column_bounds.constant for column_bounds in bounds.values())], axis=0
        )
        values = {name: column_bounds.low.filter(constant) for name, column_bounds in bounds.items()}
        if constant.any() and (exact := self._try_evaluate(node, values, int(constant.sum()))) is not None:
            some[constant] = exact
            every[constant] = exact
        return Verdict(some, every)

    def _judge_by_order(self, node: Node, bounds: Mapping[str, Bounds], parts: int) -> Verdict:
        """Judges `<`, `<=`, `>` and `>=`, and rewrites `=`, BETWEEN and IN in terms of these."""

        def between(value: Node, low: Node, high: Node) -> Verdict:
            ends = [_comparison(_AT_LEAST, value, low), _comparison(_AT_MOST, value, high)]
            return _combine_verdicts([self._judge_by_ends(end, bounds, parts) for end in ends], np.all)

        if node["type"] in _ORDERINGS:
            return self._judge_by_ends(node, bounds, parts)
        if node["type"] == "COMPARE_EQUAL":
            return between(node["left"], node["right"], node["right"])
        if node["type"] == "COMPARE_BETWEEN":
            return between(node["input"], node["lower"], node["upper"])
        if node["type"] == "COMPARE_IN" and len(node["children"]) <= _MOST_LISTED_VALUES:
            value, *listed = node["children"]
            return _combine_verdicts([between(value, entry, entry) for entry in listed], np.any)
        return _unknown(parts)

    def _judge_by_ends(self, node: Node, bounds: Mapping[str, Bounds], parts: int) -> Verdict:
        """Judges a comparison of a column with a constant, by evaluating it at both ends of each range.

        It holds for some value only if it holds at one end, and for all values if it holds at both.
        """
        varying = [side for side in (node["left"], node["right"]) if self._columns_in(side)]
        if len(varying) != 1 or any(inner["class"] == "COLLATE" for inner in _nodes(node)):
            return _unknown(parts)
        name = self._columns_in(node)[0]
        column_bounds = bounds[name]
        is_day = pa.types.is_timestamp(column_bounds.low.type) and self._is_cast_to_date(varying[0])
        if varying[0]["class"] != "COLUMN_REF" and not is_day:
            return _unknown(parts)
        ends = pa.concat_arrays([column_bounds.low, column_bounds.high])
        if (holds := self._try_evaluate(node, {name: ends}, 2 * parts)) is None:
            return _unknown(parts)
        open_ended = ends.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return Verdict(
            (holds | open_ended).reshape(2, parts).any(0), holds.reshape(2, parts).all(0) & column_bounds.complete
        )

    def _is_cast_to_date(self, node: Node) -> bool:
        if node["class"] != "CAST" or node["child"]["class"] != "COLUMN_REF":
            return False
        return self._to_sql(node).upper().replace('"', "").endswith(" AS DATE)")

    def _try_evaluate(self, node: Node, columns: Mapping[str, pa.Array], rows: int) -> np.ndarray | None:
        """Evaluates a part of the condition, and returns None if that fails.

        A part may well fail on values that the rest of the condition would have ruled out.
        """
        try:
            return self._evaluate(self._to_sql(node), columns, rows)
        except duckdb.Error:
            return None

    def _evaluate(self, sql: str, columns: Mapping[str, pa.Array], rows: int) -> np.ndarray:
        arrays = {f"c{self.columns.index(name)}": _for_sql(values) for name, values in columns.items()}
        table = pa.table(arrays or {"none": pa.nulls(rows, pa.bool_())})
        result = self._connection.from_arrow(table).project(sql).to_arrow_table()
        if result.schema.types != [pa.bool_()] or len(result) != rows:
            raise self._refusal("it must be true or false for each row, as country = 'de' is")
        return np.asarray(result[0].fill_null(False).to_numpy(), bool)

    def _columns_in(self, node: Node) -> list[str]:
        aliases = {inner["column_names"][0] for inner in _nodes(node) if inner["class"] == "COLUMN_REF"}
        return [name for number, name in enumerate(self.columns) if f"c{number}" in aliases]

    def _resolve(self, value: Any, parameters: frozenset[str]) -> Any:
        """Returns the tree with calls of the clock replaced by constants, and columns by their aliases.

        It adds the columns that it meets to `self.columns`. `parameters` are the names that enclosing lambdas bind.
        """
        if isinstance(value, list):
            return [self._resolve(item, parameters) for item in value]
        if not isinstance(value, dict):
            return value
        kind = value.get("class")
        name = ".".join(value["column_names"]) if kind == "COLUMN_REF" else value.get("function_name", "")
        if kind == "COLUMN_REF" and name in parameters:
            return value | {"column_names": [f"parameter_{name}"]}
        # A column may be called `today` or `now`, so only some bare names count as the clock.
        is_clock = kind == "FUNCTION" or name.lower().startswith(("current_", "local"))
        if is_clock and name.lower() in _TODAY:
            return self._parse(f"DATE '{self._now.date()}'")
        if is_clock and name.lower() in _NOW:
            return self._parse(f"TIMESTAMPTZ '{self._now}'")
        if is_clock and name.lower() in _OTHER_CLOCKS:
            raise self._refusal(f"a run cannot pin {name}. Use now() or current_date, as in now() - INTERVAL 30 DAY")
        if kind == "COLUMN_REF":
            if name not in self.columns:
                self.columns.append(name)
            return value | {"column_names": [f"c{self.columns.index(name)}"]}
        if kind == "LAMBDA":
            parameters |= {node["column_names"][0] for node in _nodes(value["lhs"]) if node["class"] == "COLUMN_REF"}
        return {key: self._resolve(item, parameters) for key, item in value.items()}

    def _check_functions(self, tree: Node) -> None:
        """Refuses anything that could keep different rows on another rank, or in a job that resumes."""
        nodes = list(_nodes(tree))
        for node in nodes:
            if node["class"] in _NOT_ROW_BY_ROW:
                construct = _NOT_ROW_BY_ROW[node["class"]]
                raise self._refusal(f"it must depend on one row alone, so it cannot hold {construct}")
        if names := [node["function_name"].lower() for node in nodes if node["class"] == "FUNCTION"]:
            query = "SELECT function_name FROM duckdb_functions() WHERE stability = 'VOLATILE'"
            if volatile := {name for (name,) in self._connection.execute(query).fetchall()}.intersection(names):
                raise self._refusal(f"{min(volatile)}() varies between calls. To sample, write hash(user_id) % 10 = 0")

    def _parse(self, text: str) -> Node:
        """Returns the syntax tree of `text`, which must be a single expression."""
        parsed = self._parse_statement(text)
        if parsed["error"]:
            raise self._refusal(f"{brief(Exception(parsed['error_message']))}. Write SQL, such as country = 'de'")
        nodes = [statement["node"] for statement in parsed["statements"]]
        bare = self._template["statements"][0]["node"]
        # Apart from what it selects, the statement must equal `SELECT NULL`: no FROM, no second statement, and so on.
        has_other_clauses = [node | {"select_list": bare["select_list"]} for node in nodes] != [bare]
        if has_other_clauses or len(nodes[0]["select_list"]) > 1:
            raise self._refusal("it must be one condition. Join several with AND")
        expression = nodes[0]["select_list"][0]
        if expression["alias"]:
            raise self._refusal(f"{expression['alias']!r} is left over at its end")
        return dict(expression)

    def _parse_statement(self, text: str) -> Node:
        ((tree,),) = self._connection.execute("SELECT json_serialize_sql(?)", [f"SELECT {text}"]).fetchall()
        return dict(json.loads(tree))

    def _to_sql(self, node: Node) -> str:
        statement = self._template["statements"][0]
        tree = self._template | {"statements": [statement | {"node": statement["node"] | {"select_list": [node]}}]}
        ((sql,),) = self._connection.execute("SELECT json_deserialize_sql(?)", [json.dumps(tree)]).fetchall()
        return str(sql).removeprefix("SELECT ")

    def _refusal(self, problem: str) -> UserError:
        return UserError(f"{self.key} cannot be {self.text!r:.200}: {problem}.")


def _nodes(value: Any) -> Iterator[Node]:
    if isinstance(value, dict) and "class" in value:
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _nodes(inner)


def _comparison(kind: str, left: Node, right: Node) -> Node:
    return {"class": "COMPARISON", "type": kind, "alias": "", "left": left, "right": right}


def _unknown(parts: int) -> Verdict:
    return Verdict(np.ones(parts, bool), np.zeros(parts, bool))


def _combine_verdicts(verdicts: list[Verdict], join: Callable[..., Any]) -> Verdict:
    return Verdict(*(join(side, axis=0) for side in zip(*verdicts, strict=True)))


def _for_sql(values: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(values.type):  # DuckDB drops a literal's offset unless the column has a zone.
        return values.cast(pa.timestamp(values.type.unit, "UTC"))
    if pa.types.is_floating(values.type):  # DuckDB treats NaN as the greatest number.
        return pc.if_else(pc.is_nan(values), None, values)
    return values
