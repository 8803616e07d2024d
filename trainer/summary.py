"""The results of `train` and `evaluate`: plain dicts that also show as a few lines, or as a table in a notebook."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from jagline.trainer.evaluation.verdicts import BASELINES
from jagline.trainer.tasks.metrics.registry import describe, headline

SPLIT_TITLES = {"valid": "Validation", "test": "Test"}


class SummaryRow(NamedTuple):
    """The figures of the model, or of a baseline, on one set of rows."""

    title: str
    metrics: Mapping[str, Any]
    caveats: str = ""
    is_baseline: bool = False

    def as_text(self) -> str:
        line = f"{self.title}: {describe(self.metrics)}"
        if self.caveats:
            line += f" ({self.caveats})"
        return f"  {line}" if self.is_baseline else line


class Metrics(dict[str, Any]):
    """A model's metrics on one set of rows."""

    def _repr_html_(self) -> str:
        return _html_table([SummaryRow("", self)])


class RunMetrics(dict[str, Any]):
    """The content of a run's `metrics.json`."""

    def effort(self) -> str:
        """Returns how many steps the run trained, and how fast."""
        return f"{self['train']['steps']:,} steps, {self['train']['rows_per_second']:,.0f} rows/s"

    def summary_rows(self, split: str) -> list[SummaryRow]:
        """Returns the model's figures on a split, and then those of the baselines that are no part of the model."""
        rows = []
        if split in self:
            caveats = "; ".join(self.get("caveats", {}).get(split, ()))
            rows.append(SummaryRow(SPLIT_TITLES[split], self[split], caveats))
        for name, metrics in self.get("baselines", {}).get(split, {}).items():
            if name not in self.get("pipeline", {}).get("sources", ()):
                rows.append(SummaryRow(BASELINES[name], metrics, is_baseline=True))
        return rows

    def _repr_html_(self) -> str:
        rows = [row for split in SPLIT_TITLES for row in self.summary_rows(split)]
        notes = [self.effort(), *(f"{row.title}: {row.caveats}" for row in rows if row.caveats)]
        return _html_table(rows) + "".join(f"<p>{escape(note)}.</p>" for note in notes)


def _html_table(rows: Sequence[SummaryRow]) -> str:
    """Returns a table with a line for each row and task, and a column for each headline figure."""
    lines: list[tuple[str, dict[str, str]]] = []
    for row in rows:
        title = f"{row.title} (baseline)" if row.is_baseline else row.title
        for task, metrics in row.metrics.get("tasks", {"": row.metrics}).items():
            lines.append((": ".join(filter(None, [title, task])), headline(metrics)))
    if not lines:
        return ""
    columns = list(dict.fromkeys(column for _, figures in lines for column in figures))
    columns.sort(key=lambda column: column in ("rows", "users"))  # the count comes last
    header = "".join(f"<th>{escape(column)}</th>" for column in ["", *columns])
    body = []
    for title, figures in lines:
        cells = "".join(f"<td>{figures.get(column, '')}</td>" for column in columns)
        body.append(f"<tr><th>{escape(title)}</th>{cells}</tr>")
    return f"<table><thead><tr>{header}</tr></thead><tbody>{''.join(body)}</tbody></table>"
