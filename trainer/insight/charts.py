"""The page's plots, as inline SVG in the page's own colours. No name or text from the data enters a plot."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

# Stand-ins, which become CSS variables so that one drawing serves the light and the dark theme.
_COLOURS = {
    "muted": "#010101",
    "line": "#020202",
    "train": "#030303",
    "valid": "#040404",
    "test": "#050505",
    "data": "#060606",
    "part-1": "#070707",
    "part-2": "#080808",
    "part-3": "#090909",
    "part-4": "#0a0a0a",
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
_MOST_MARKED_POINTS = 30
_LATEST_DATE_SECONDS = 1e10  # Matplotlib draws no dates beyond the year 9999.
# An axis is logarithmic if the middle point lies within this share of its length from the low end.
_SKEWED_SHARE = 0.03

Splits = Mapping[str, tuple[np.ndarray, np.ndarray]]  # the labels, and their scores
Curve = Sequence[tuple[int, float]]


class Range(NamedTuple):
    low: float
    high: float

    def share_at(self, value: float) -> float:
        """Returns the length of a bar for `value`, from 0 to 1. Bars start at zero, unless the range goes below it."""
        start = min(self.low, 0.0)
        return (value - start) / (self.high - start or 1.0)


def learning_curves(curves: Mapping[str, Curve], metric: str, best_step: int | None) -> Markup | None:
    """Returns a plot of each split's curve over the steps, or None if all are empty."""
    if not any(curves.values()):
        return None

    def draw(axes: Any) -> None:
        for name, curve in curves.items():
            if not curve:
                continue
            stretches = np.array_split(np.array(curve, float), min(len(curve), _MOST_POINTS))
            steps, values = np.array([stretch.mean(0) for stretch in stretches]).T
            marker = "o" if len(curve) <= (1 if name == "train" else _MOST_MARKED_POINTS) else ""
            width = 1.1 if name == "train" else None
            axes.plot(steps, values, color=_COLOURS[name], label=_NAMES[name], marker=marker, linewidth=width)
        if best_step is not None:
            axes.axvline(best_step, color=_COLOURS["muted"], linewidth=0.9, linestyle=":", label="best model")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.legend(handlelength=1.2)

    return _svg(draw, "step", metric)


def roc_points(positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the false and the true positive rates, at thresholds spread over both classes."""
    negatives = np.sort(scores[~positive])
    positives = np.sort(scores[positive])
    picks = [
        ordered[np.linspace(0, len(ordered) - 1, _MOST_POINTS // 2).astype(int)] for ordered in (negatives, positives)
    ]
    thresholds = np.unique(np.concatenate([*picks, [np.inf]]))[::-1]
    false_rates = 1 - np.searchsorted(negatives, thresholds) / len(negatives)
    true_rates = 1 - np.searchsorted(positives, thresholds) / len(positives)
    return false_rates, true_rates


def calibration_points(positive: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean score and the mean label, in bins of about equally many rows. Equal scores share a bin."""
    count = min(max(len(scores) // 200, 4), 20)
    edges = np.quantile(scores, np.arange(1, count) / count)
    _, bins = np.unique(np.searchsorted(edges, scores), return_inverse=True)
    rows = np.bincount(bins)
    return np.bincount(bins, scores) / rows, np.bincount(bins, positive) / rows


def roc(splits: Splits) -> Markup | None:
    """Returns the ROC curves of the splits that have both classes, or None if none has."""
    points = {
        name: roc_points(labels > 0, scores) for name, (labels, scores) in splits.items() if len(np.unique(labels)) == 2
    }
    return _beside_diagonal(points, "false positive rate", "true positive rate", "")


def calibration(splits: Splits, actual: str) -> Markup | None:
    """Returns a plot of the mean label, which is called `actual`, against the mean score."""
    points = {name: calibration_points(labels, scores) for name, (labels, scores) in splits.items() if len(labels)}
    return _beside_diagonal(points, "mean score", actual, "o")


def dependence(amounts: np.ndarray, means: np.ndarray, is_time: bool, scale: Range, in_percent: bool) -> Markup:
    """Returns a plot of mean scores, as [points, scores], over a column's rising `amounts`."""

    def draw(axes: Any) -> None:
        positions = amounts
        if is_time and np.abs(amounts).max() < _LATEST_DATE_SECONDS:
            positions = amounts.astype("datetime64[s]")
            locator = AutoDateLocator(minticks=3, maxticks=6)
            axes.xaxis.set_major_locator(locator)
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        elif amounts[0] >= 0 and np.median(amounts) - amounts[0] < _SKEWED_SHARE * (amounts[-1] - amounts[0]):
            axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(amounts[amounts > 0][0])), linscale=0.5)
            axes.xaxis.get_major_locator().set_params(numticks=5)
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4))
        for number, line in enumerate(means.T, start=1):
            colour = _COLOURS["valid" if means.shape[1] == 1 else f"part-{number}"]
            axes.plot(positions, line, color=colour, marker="o", markersize=3)
        margin = 0.05 * (scale.high - scale.low) or 0.05
        axes.set_ylim(scale.low - margin, scale.high + margin)
        if in_percent:
            axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))

    return _svg(draw, "", "mean score")


def _beside_diagonal(points: Splits, x_label: str, y_label: str, marker: str) -> Markup | None:
    if not points:
        return None

    def draw(axes: Any) -> None:
        ends = [min(np.min(pair) for pair in points.values()), max(np.max(pair) for pair in points.values())]
        axes.plot(ends, ends, color=_COLOURS["muted"], linewidth=0.8, linestyle="--")
        for name, pair in points.items():
            axes.plot(*pair, color=_COLOURS[name], label=_NAMES[name], marker=marker, markersize=3)
        axes.legend(handlelength=1.2)

    return _svg(draw, x_label, y_label)


def _svg(draw: Callable[[Any], None], x_label: str, y_label: str) -> Markup:
    """Returns what `draw` puts on a pair of axes, as an SVG element that takes its fonts and colours from the page."""
    file = io.StringIO()
    # The backend is left out, since setting it would undo a notebook's own choice.
    defaults: Any = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _STYLE):
        figure = Figure((3.6, 2.9), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=x_label, ylabel=y_label)
        draw(axes)
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", transparent=True, metadata=metadata)
    document = file.getvalue()
    svg = document[document.index("<svg") :]
    svg = re.sub(r' xmlns(:xlink)?="[^"]*"|<style.*?</style>|font-family: [^;"]*;?', "", svg)
    for name, colour in _COLOURS.items():
        svg = svg.replace(colour, f"var(--{name})")
    return Markup(svg)
