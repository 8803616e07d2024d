"""The page's plots, as inline SVG in the page's own colours. No name or value from the data enters a plot."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

# Stand-ins, which become CSS variables so that one drawing serves the light and the dark theme.
_COLOURS = {
    "muted": "#010101",
    "line": "#020202",
    "train": "#030303",
    "valid": "#040404",
    "test": "#050505",
    "data": "#060606",
}
_NAMES = {"train": "training", "valid": "validation", "test": "test", "data": "given rows"}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "jagline",
    "font.size": 9.5,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.linewidth": 1.8,
    "lines.markersize": 4,
    **dict.fromkeys(("axes.spines.top", "axes.spines.right"), False),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
    **dict.fromkeys(("axes.edgecolor", "grid.color"), _COLOURS["line"]),
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _COLOURS["muted"]),
}
_MOST_POINTS = 300

Splits = Mapping[str, tuple[np.ndarray, np.ndarray]]  # the labels, and their scores
Curve = Sequence[tuple[int, float]]


class _Chart:
    svg = Markup()

    @contextmanager
    def drawing(self, x: str, y: str) -> Iterator[Any]:
        with matplotlib.rc_context(matplotlib.rcParamsDefault | _STYLE):
            figure = Figure((3.6, 2.9), layout="constrained")
            file = io.StringIO()
            axes = figure.subplots()
            axes.set(xlabel=x, ylabel=y)
            yield axes
            axes.legend(handlelength=1.2)
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(file, format="svg", transparent=True, metadata=metadata)
        svg = file.getvalue()
        svg = re.sub(r' xmlns(:xlink)?="[^"]*"|<style.*?</style>|font-family: [^;"]*;?', "", svg[svg.index("<svg") :])
        for name, colour in _COLOURS.items():
            svg = svg.replace(colour, f"var(--{name})")
        self.svg = Markup(svg)


def learning_curves(curves: Mapping[str, Curve], what: str, best_step: int | None) -> Markup | None:
    if not any(curves.values()):
        return None
    with (chart := _Chart()).drawing("step", what) as axes:
        for name, curve in curves.items():
            if curve:
                runs = np.array_split(np.array(curve, float), min(len(curve), _MOST_POINTS))
                steps, values = np.array([run.mean(0) for run in runs]).T
                marker = "o" if len(curve) <= (1 if name == "train" else 30) else ""
                width = 1.1 if name == "train" else None
                axes.plot(steps, values, color=_COLOURS[name], label=_NAMES[name], marker=marker, linewidth=width)
        if best_step is not None:
            axes.axvline(best_step, color=_COLOURS["muted"], linewidth=0.9, linestyle=":", label="best model")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return chart.svg


def roc_points(positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates, at thresholds spread over both classes."""
    classes = np.sort(scores[~positive]), np.sort(scores[positive])
    picks = [found[np.linspace(0, len(found) - 1, _MOST_POINTS // 2).astype(int)] for found in classes]
    thresholds = np.unique(np.concatenate([*picks, [np.inf]]))[::-1]
    false, true = (1 - np.searchsorted(found, thresholds) / len(found) for found in classes)
    return false, true


def calibration_points(positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean score and the mean label, in bins of about equally many rows. Equal scores share a bin."""
    count = min(max(len(scores) // 200, 4), 20)
    _, bins = np.unique(np.searchsorted(np.quantile(scores, np.arange(1, count) / count), scores), return_inverse=True)
    rows = np.bincount(bins)
    return np.bincount(bins, scores) / rows, np.bincount(bins, positive) / rows


def roc(splits: Splits) -> Markup | None:
    mixed = {name: (labels > 0, scores) for name, (labels, scores) in splits.items() if len(np.unique(labels)) == 2}
    points = {name: roc_points(*pair) for name, pair in mixed.items()}
    return _beside_diagonal(points, "false positive rate", "true positive rate", "")


def calibration(splits: Splits, actual: str) -> Markup | None:
    points = {name: calibration_points(*pair) for name, pair in splits.items() if len(pair[0])}
    return _beside_diagonal(points, "mean score", actual, "o")


def _beside_diagonal(points: Splits, x: str, y: str, marker: str) -> Markup | None:
    if not points:
        return None
    with (chart := _Chart()).drawing(x, y) as axes:
        ends = [min(np.min(pair) for pair in points.values()), max(np.max(pair) for pair in points.values())]
        axes.plot(ends, ends, color=_COLOURS["muted"], linewidth=0.8, linestyle="--")
        for name, pair in points.items():
            axes.plot(*pair, color=_COLOURS[name], label=_NAMES[name], marker=marker, markersize=3)
    return chart.svg
