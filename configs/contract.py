"""`data.contract`: how training read each column, and so how every later row is read."""

from functools import cached_property
from typing import Any, Literal

from pydantic import Field, field_validator

from jagline.configs.section import Flag, Name, Section, folded, matching
from jagline.configs.text import TextConfig

VERSION = 2

Packing = Literal["YYYYMMDD", "YYMMDDHH", "YYYYMMDDHH", "YYYYMMDDHHMM", "YYYYMMDDHHMMSS", "YYMMDD"]


class ColumnRule(Section):
    type: Literal["integer", "float", "boolean", "time", "text"] = Field(
        description="What its values, or the items of its lists, were in training."
    )
    use: Literal["id", "number", "time"] = Field(
        "id", description="What the model needs. Only an `id` may be any text; elsewhere that is an error."
    )
    listed: Flag | None = Field(None, description="Whether a cell is a list.")
    separator: str | None = Field(None, min_length=1, description="What stands between a list's items.")
    decimal: Literal["point", "comma"] | None = Field(None, description="The decimal mark.")
    day_first: Flag | None = Field(None, description="Whether 01/02/2024 is the first of February.")
    packed: Packing | None = Field(None, description="How an integer spells a time.")
    float32: Flag | None = Field(None, description="Whether numbers are rounded to float32, as they were in training.")
    nulls: list[str] | None = Field(None, description="Its spellings of a missing value, where they are its own.")
    padded: Flag | None = Field(None, description="Whether spaces around text count.")
    composed: Flag | None = Field(
        None, description="Whether text is brought into Unicode's form NFC. Unset: as the contract's version says."
    )
    absent: Literal["missing", "zero"] | None = Field(
        None, description="What rows that leave the column out hold, if training rows did so too."
    )


class Contract(Section):
    version: int | None = Field(
        None,
        ge=0,
        description="Training writes this section. Its format: 2; 1 if text stays in the Unicode form that it "
        "comes in; or 0 for a model stored without one.",
    )
    nulls: list[str] | None = Field(None, description="The spellings of a missing value.")
    separator: str | None = Field(None, description="The training file's separator.")
    quoting: Literal["backslash", "none"] | None = Field(
        None, description="Its quoting, if that was not the usual one."
    )
    names: list[str] | None = Field(None, description="The training file's columns in order, if it had no header.")
    labels: list[str] | None = Field(None, description="Those of `names` that a later file may leave out.")
    units: list[str] | None = Field(None, description="The line of units below the training file's header.")
    columns: dict[Name, ColumnRule] = Field({}, description="How each column is read, by name.")
    lists: list[str] | None = Field(
        None, description="In place of `columns`: the only list columns. All else is inferred anew from each file."
    )

    @field_validator("version")
    @classmethod
    def _known(cls, version: int | None) -> int | None:
        if version is not None and version > VERSION:
            raise ValueError("a newer jagline wrote it. Upgrade jagline to read it")
        return version

    @property
    def has_rules(self) -> bool:
        """Whether `columns` holds every column that a trained model reads."""
        return self.version is not None and self.lists is None

    @property
    def composes(self) -> bool:
        """Whether text is read in Unicode's form NFC. Earlier models learned each form as an ID of its own."""
        return self.version is None or self.version >= 2

    def rule(self, column: str) -> ColumnRule | None:
        """The column's rule with its `nulls` and `composed` filled in."""
        return self._rules.get(column) or self._rules.get(folded(column))

    @cached_property
    def _rules(self) -> dict[str, ColumnRule]:
        rules = {
            name: rule.replace(
                nulls=self.nulls if rule.nulls is None else rule.nulls,
                composed=self.composes if rule.composed is None else rule.composed,
            )
            for name, rule in self.columns.items()
        }
        return {folded(name): rule for name, rule in rules.items()} | rules

    def replace(self, **changes: Any) -> "Contract":
        return Contract.model_construct(**dict(self) | changes)  # a copy would keep `_rules`

    def under(self, text: TextConfig) -> "Contract":
        """With what `text` says about values on top."""
        columns = {}
        for name, rule in self.columns.items():
            given = ColumnRule(type=rule.type, use=rule.use, decimal=text.decimal, day_first=text.day_first)
            if rule.listed and (patterns := matching(text.lists, name)):
                given = given.replace(separator=text.lists[patterns[-1]])
            columns[name] = rule.overlay(given)
        return self.replace(columns=columns, nulls=self.nulls if text.nulls is None else text.nulls)
