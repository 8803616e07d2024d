"""`data.text`: what the CSV and TSV reader cannot or should not guess."""

from pydantic import Field

from jagline.configs.section import Flag, Names, Section


class TextConfig(Section):
    separator: str | None = Field(None, description="The character between cells. Detected when unset.")
    header: Flag | None = Field(None, description="Whether a line of column names comes first. Detected when unset.")
    columns: Names = Field([], description="Column names, for a file without a header.")
