"""Picks a few rows of a sample for the report, and shares out their scores among the input columns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jagline.configs.common.errors import UserError
from jagline.trainer import text
from jagline.trainer.diagnosis.survey import Values
from jagline.trainer.explanation.bundle_explainer import BundleExplainer
from jagline.trainer.explanation.shapley import SAMPLED_ORDERS
from jagline.trainer.insight.sample import Sample

# The very highest and lowest scores tend to be those of odd rows.
_SCORE_QUANTILES = {"A high score": 0.98, "A middling score": 0.5, "A low score": 0.02}
_SHOWN_COLUMNS = 8
_SPELLED_ENTRIES = 3
_MOST_SECONDS = 30.0


class Contribution(NamedTuple):
    column: str
    value: str
    amount: float


@dataclass
class ExplainedRow:
    title: str
    score: float
    class_name: str | None  # the class that `score` is for: the one that the model finds most likely
    label: str
    base: float
    contributions: list[Contribution]  # the largest first, and then the sum of the rest

    @property
    def total(self) -> float:
        return self.base + sum(contribution.amount for contribution in self.contributions)


def explained_rows(sample: Sample) -> list[list[ExplainedRow]]:
    """Returns, for each task, a row with a high, a middling and a low score.

    Raises:
        UserError: If the model has so many columns that this would take long.
    """
    task_count = len(sample.model.tasks)
    predictions = SAMPLED_ORDERS * len(sample.model.columns) * len(_SCORE_QUANTILES) * task_count
    if predictions > sample.rows_per_second * _MOST_SECONDS:
        raise UserError(f"That would take about {predictions:,} predictions. Use `jagline explain` instead.")
    explainer = BundleExplainer(sample.model)
    return [
        [_explained_row(sample, explainer, task_index, title, share) for title, share in _SCORE_QUANTILES.items()]
        for task_index in range(task_count)
    ]


def _explained_row(
    sample: Sample, explainer: BundleExplainer, task_index: int, title: str, quantile: float
) -> ExplainedRow:
    task = sample.model.tasks[task_index]
    span = sample.model.tasks.spans[task_index]
    scores = sample.scored.scores[:, span]
    row = int(np.argsort(scores.max(1), kind="stable")[round(quantile * (len(sample) - 1))])
    top_class = int(scores[row].argmax())
    score_index = span.start + top_class
    explanation = explainer.explanation_of(
        sample.model, {name: values[row : row + 1] for name, values in sample.inputs.items()}
    )

    amounts = explanation.contributions[0, :, score_index]
    largest_first = np.argsort(-np.abs(amounts), kind="stable")
    contributions = []
    for index in largest_first[:_SHOWN_COLUMNS]:
        column = explainer.input_columns[index]
        contributions.append(Contribution(column, _spelled_value(sample, column, row), float(amounts[index])))
    if len(rest := largest_first[_SHOWN_COLUMNS:]):
        contributions.append(Contribution(f"({len(rest)} more)", "", float(amounts[rest].sum())))
    return ExplainedRow(
        title=title,
        score=float(scores[row, top_class]),
        class_name=task.classes[top_class] if task.classes else None,
        label=_spelled_label(float(sample.scored.labels[row, task_index]), task.classes),
        base=float(explanation.base[0, score_index]),
        contributions=contributions,
    )


def _spelled_value(sample: Sample, column: str, row: int) -> str:
    values = Values.of(sample.inputs[column][row : row + 1], sample.model.encoder.config.features.get(column))
    entries = np.flatnonzero(values.present).tolist()
    if not entries:
        return "(missing)" if values.lengths is None else "(empty)"
    if len(entries) > _SPELLED_ENTRIES:
        return f"({len(entries):,} entries)"
    return ", ".join(map(values.spelling, entries))


def _spelled_label(label: float, classes: list[str]) -> str:
    if np.isnan(label):
        return "missing"
    return classes[int(label)] if classes else text.spelled(label)
