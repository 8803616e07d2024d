"""Presents the trials of a search as a table, a plot and text."""

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import pyarrow as pa

from jagline.configs.common.store_path import Location
from jagline.trainer.runs.files import replacing
from jagline.trainer.runs.table_files import write_table

TABLE = "trials.csv"
PLOT = "trials.png"
_PANELS_PER_ROW = 3


def write_results(folder: Location, result: Mapping[str, Any]) -> None:
    """Writes the table and the plot for a result of `tune`."""
    trials = result["trials"]
    keys = list(result["space"])
    columns = {name: [trial[name] for trial in trials] for name in ("trial", "state")}
    columns[result["monitor"]] = [trial["value"] for trial in trials]
    columns |= {key: [_text(trial["settings"].get(key), exact=True) for trial in trials] for key in keys}
    write_table(folder / TABLE, [pa.table(columns)])
    _plot(folder / PLOT, result)


def describe(result: Mapping[str, Any]) -> str:
    """Returns the trials as aligned lines of text."""
    keys = list(result["space"])
    rows = [["trial", "state", result["monitor"], *keys]]
    for trial in result["trials"]:
        value = "" if trial["value"] is None else f"{trial['value']:.5f}"
        state = "best" if trial["trial"] == result["best"] else trial["state"]
        rows.append([str(trial["trial"]), state, value, *(_text(trial["settings"].get(key)) for key in keys)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _text(value: Any, exact: bool = False) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:.3g}" if isinstance(value, float) and not exact else json.dumps(value)


def _plot(path: Location, result: Mapping[str, Any]) -> None:
    """Plots the monitored metric by trial, and then against each key."""
    from matplotlib.figure import Figure

    trials = [trial for trial in result["trials"] if trial["value"] is not None]
    space = result["space"]
    rows = len(space) // _PANELS_PER_ROW + 1
    figure = Figure((11, 2.8 * rows), layout="constrained")
    panels = list(figure.subplots(rows, _PANELS_PER_ROW, sharey=True, squeeze=False).flat)

    def scatter(panel: Any, x_values: Sequence[Any], title: str) -> None:
        for state, style in (("complete", {"color": "C0"}), ("pruned", {"color": "gray", "marker": "x"})):
            points = [
                (x, trial["value"])
                for x, trial in zip(x_values, trials, strict=True)
                if trial["state"] == state and x is not None
            ]
            panel.scatter([x for x, _ in points], [y for _, y in points], s=18, label=state, **style)
        panel.set_xlabel(title, parse_math=False)

    numbers = [trial["trial"] for trial in trials]
    values = [trial["value"] for trial in trials]
    scatter(panels[0], numbers, "trial (0 is the default)")
    panels[0].step(numbers, list(accumulate(values, max if result["higher_is_better"] else min)), "C1", where="post")
    panels[0].set_ylabel(f"validation {result['monitor']}", parse_math=False)
    panels[0].legend(frameon=False)
    for panel, (key, options) in zip(panels[1:], space.items(), strict=False):
        x_values = [trial["settings"].get(key) for trial in trials]
        if isinstance(options, list):
            x_values = [options.index(value) if value in options else None for value in x_values]
            panel.set_xticks(range(len(options)), list(map(_text, options)), parse_math=False)
        elif options.get("log"):
            panel.set_xscale("log")
            panel.tick_params(which="minor", labelbottom=False)
        scatter(panel, x_values, key)
    for panel in panels[1 + len(space) :]:
        panel.remove()
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
