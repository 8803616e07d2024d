"""The section `data.contract`: how training read each column, and therefore how every later row is read."""

from functools import cached_property
from typing import Any, Literal

from pydantic import Field, field_validator

from jagline.configs.section import Flag, Name, Section, folded, matching
from jagline.configs.text import TextConfig

VERSION = 2

Packing = Literal["YYYYMMDD", "YYMMDDHH", "YYYYMMDDHH", "YYYYMMDDHHMM", "YYYYMMDDHHMMSS", "YYMMDD"]


class ColumnRule(Section):
    type: Literal["integer", "float", "boolean", "time", "text"] = Field(
        description="The type that the column's values, or the entries of its lists, had in training."
    )
    use: Literal["id", "number", "time"] = Field(
        "id",
        description="What the model reads the column as. An `id` may be any text, but text that is not a number or a "
        "time is an error for the other two.",
    )
    listed: Flag | None = Field(None, description="Whether each cell holds a list.")
    separator: str | None = Field(None, min_length=1, description="The text that separates the entries of a list.")
    decimal: Literal["point", "comma"] | None = Field(None, description="The decimal mark of the column's numbers.")
    day_first: Flag | None = Field(None, description="Whether 01/02/2024 means the first of February.")
    packed: Packing | None = Field(None, description="The form in which the column's integers spell times.")
    float32: Flag | None = Field(None, description="Whether numbers are rounded to float32, as they were in training.")
    nulls: list[str] | None = Field(
        None, description="The spellings of a missing value in this column, if they differ from `data.contract.nulls`."
    )
    padded: Flag | None = Field(None, description="Whether the spaces around a text are part of its value.")
    composed: Flag | None = Field(
        None,
        description="Whether text is normalised to Unicode's form NFC. When unset, the contract's version decides.",
    )
    absent: Literal["missing", "zero"] | None = Field(
        None,
        description="What a row holds here if it leaves the column out. It is set only if training rows left it out "
        "too.",
    )


class Contract(Section):
    version: int | None = Field(
        None,
        ge=0,
        description="The format of this section, which training writes. It is 2 today, 1 for a model that leaves text "
        "in the Unicode form that it comes in, and 0 for a model that was stored without a contract.",
    )
    nulls: list[str] | None = Field(None, description="The spellings of a missing value.")
    separator: str | None = Field(None, description="The separator between the cells of the training file.")
    quoting: Literal["backslash", "none"] | None = Field(
        None, description="The training file's way of quoting, if it was not the usual one."
    )
    names: list[str] | None = Field(None, description="The training file's columns in order, if it had no header.")
    labels: list[str] | None = Field(
        None, description="The label columns among `names`, which a later file may leave out."
    )
    units: list[str] | None = Field(
        None, description="The line of units below the training file's header, if it had one."
    )
    columns: dict[Name, ColumnRule] = Field({}, description="How each column is read, by name.")
    lists: list[str] | None = Field(
        None,
        description="In a model that was stored without `columns`, the only columns that hold lists. Everything else "
        "is then inferred anew from each file.",
    )

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int | None) -> int | None:
        if version is not None and version > VERSION:
            raise ValueError("a newer jagline wrote it. Upgrade jagline to read it")
        return version

    @property
    def has_rules(self) -> bool:
        """Whether `columns` has a rule for every column that the trained model reads."""
        return self.version is not None and self.lists is None

    @property
    def composes(self) -> bool:
        """Whether text is normalised to Unicode's form NFC. Older models learned each form as a separate ID."""
        return self.version is None or self.version >= 2

    def rule(self, column: str) -> ColumnRule | None:
        """Returns the column's rule, with its `nulls` and `composed` filled in from the contract."""
        return self._rules.get(column) or self._rules.get(folded(column))

    @cached_property
    def _rules(self) -> dict[str, ColumnRule]:
        """The completed rules, both by each column's exact name and by its folded name."""
        rules = {
            name: rule.replace(
                nulls=self.nulls if rule.nulls is None else rule.nulls,
                composed=self.composes if rule.composed is None else rule.composed,
            )
            for name, rule in self.columns.items()
        }
        return {folded(name): rule for name, rule in rules.items()} | rules

    def replace(self, **changes: Any) -> "Contract":
        # `model_copy` would keep the cached `_rules`.
        return Contract.model_construct(**dict(self) | changes)

    def under(self, text: TextConfig) -> "Contract":
        """Returns this contract with the user's settings in `text`, such as the decimal mark, on top."""
        columns = {}
        for name, rule in self.columns.items():
            overrides = ColumnRule(type=rule.type, use=rule.use, decimal=text.decimal, day_first=text.day_first)
            if rule.listed and (patterns := matching(text.lists, name)):
                overrides = overrides.replace(separator=text.lists[patterns[-1]])
            columns[name] = rule.overlay(overrides)
        return self.replace(columns=columns, nulls=self.nulls if text.nulls is None else text.nulls)
