"""A pipeline's figures as tables, for the terminal and for the report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_TITLES = {
    "recommenders": "The pipeline, and each source alone",
    "by_history": "By events in the history",
    "by_item": "By held-out item",
    "new_items": "By the held-out item's events",
}
METRICS = {"recall@10": "recall@10", "ndcg@10": "NDCG@10"}


class Row(NamedTuple):
    name: str
    figures: Mapping[str, float]  # `users`, and each of `METRICS` with its margin


def tables(pipeline: Mapping[str, Any], split: str) -> dict[str, list[Row]]:
    """Returns the tables of a split, by title. `pipeline` is that entry of `metrics.json`."""

    def marked(name: str) -> str:
        return f"{name} (dropped)" if name in pipeline["sources"] and name not in pipeline["served"] else name

    by_title = {}
    for section, title in _TITLES.items():
        rows = pipeline[split].get(section, {})
        if len(rows) > 1:  # One row would only repeat the headline.
            by_title[title] = [Row(marked(name), figures) for name, figures in rows.items()]
    return by_title


def candidates_sentence(pipeline: Mapping[str, Any], split: str) -> str:
    """Returns a sentence on the recall of the ranker's candidates, or on why there is no ranker."""
    if not pipeline["ranker"]:
        return f"{pipeline['served'][0]} is served alone, as no ranker did better."
    for name, figures in pipeline[split].get("candidates", {}).items():
        return f"The {name} candidates, which the ranker orders, have a recall of {_interval(figures, 'recall')}."
    return ""


def as_text(pipeline: Mapping[str, Any], split: str) -> str:
    """Returns the tables of a split and the sentence on its candidates, for the terminal."""
    lines = []
    for title, rows in tables(pipeline, split).items():
        width = max(len(title), *(len(row.name) + 2 for row in rows))
        lines.append(f"  {title:{width}}  {'users':>7}" + "".join(f"  {name:>17}" for name in METRICS.values()))
        for name, figures in rows:
            intervals = "".join(f"  {_interval(figures, metric):>17}" for metric in METRICS)
            lines.append(f"    {name:{width - 2}}  {figures['users']:7,}{intervals}")
    return "\n".join([*lines, f"  {candidates_sentence(pipeline, split)} Intervals are of 95%."])


def _interval(figures: Mapping[str, float], metric: str) -> str:
    return f"{figures[metric]:.4f} +- {figures[f'{metric} margin']:.4f}"
