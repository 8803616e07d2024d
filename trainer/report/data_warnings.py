"""What would make a run's validation lie: copied rows, a leaked column, or labels that judge nothing."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from jagline.batches.encode.arrays import BadValueError
from jagline.batches.features.encoder import Encoder
from jagline.batches.features.registry import feature_of
from jagline.batches.planning.splits import Selection, split
from jagline.batches.sources.base import UnreadableRowGroupError
from jagline.configs.common.errors import UserError
from jagline.trainer.report import leakage, text
from jagline.trainer.report.duplicates import copied_share
from jagline.trainer.report.survey import Values
from jagline.trainer.runs.inputs import Inputs

# These keep the checks to about a second, whatever the data's size.
_MOST_ROWS, _MOST_BYTES, _MOST_ROW_GROUPS = 250_000, 24 << 20, 4
_LEAKAGE_ROWS, _LEAKAGE_COLUMNS, _LEAKAGE_BYTES = 10_000, 300, 4 << 20
_MOST_LISTED = 5


def data_warnings(encoder: Encoder, inputs: Inputs) -> list[str]:
    """Judged on samples. A bad value is left for training to report, with its place."""
    config, warnings = encoder.config, list[str]()
    training, held_out = split(inputs.train, config.data)
    validation = Selection.everything(inputs.valid) if inputs.valid else held_out
    columns, labels = encoder.columns(), [task.label for task in config.tasks.values()]
    try:
        trained = _sample(training, [*columns, *labels])
        warnings += _leaks(encoder, trained)
        if validation is not None:
            share = copied_share(_sample(validation, [*columns, *labels]), trained, columns, labels)
            if share:
                least = "at least " * (len(trained) < inputs.train.rows // 2)
                warnings.append(
                    f"The training rows hold copies of {least}{text.percent(share)} of the validation rows, so "
                    "validation rewards memorising. Remove the duplicates, or keep them on one side: with "
                    "data.split=user and data.group, with data.split=time, or with --valid."
                )
    except (BadValueError, UnreadableRowGroupError, UserError):
        pass
    return warnings


def _leaks(encoder: Encoder, rows: pa.Table) -> Iterator[str]:
    wanted = min(_LEAKAGE_ROWS, max(len(rows) * _LEAKAGE_BYTES // max(rows.nbytes, 1), 1000))
    rows = rows.take(np.random.default_rng(0).permutation(len(rows))[:wanted])
    found: dict[str, str] = {}
    for label in encoder.labels:
        labels = leakage.two_classes(label.encode(rows[str(label.config.label)].combine_chunks()))
        for column in encoder.columns()[:_LEAKAGE_COLUMNS] if leakage.can_judge(labels) else []:
            feature = encoder.config.features.get(column)
            ordered = feature is None or feature_of(column, feature).ordered
            if column not in found and (
                finding := leakage.find_leakage(Values.of(rows[column], feature), labels, ordered)
            ):
                found[column] = f"Column {column!r} may leak the label {label.config.label!r}: {finding.reason}."
    for column, finding_text in list(found.items())[:_MOST_LISTED]:
        yield f"{finding_text} If it is not known when you predict, leave it out with data.ignore={column}."
    if len(found) > _MOST_LISTED:
        yield f"{len(found) - _MOST_LISTED} more columns may leak a label. `jagline inspect` lists them."


def _sample(selection: Selection, columns: Sequence[str]) -> pa.Table:
    """The selected ones among the leading rows of a few row groups, or of all if they are small."""
    source, groups = selection.source, selection.row_groups
    names = {name: source.require(name) for name in columns}
    read = list(dict.fromkeys([*names.values(), *filter(None, [selection.column])]))
    each = limit = max(min(_MOST_ROWS, int(_MOST_BYTES / max(source.row_bytes(read), 1))), 1000)
    if (total := sum(group.rows for group in groups)) > limit:
        groups = groups[:: -(-len(groups) // max(_MOST_ROW_GROUPS, len(groups) * limit // total))]
        each = max(limit // len(groups), 1)
    starts, parts = selection.first_row_ids(), []
    for group in groups:
        first, left = int(starts[group.file]) + group.first_row, each
        for chunk in source.read(group, read, min(each, group.rows)):
            mask = selection.mask(first, chunk)
            kept = chunk if mask is None else chunk.filter(mask)
            parts.append(pa.table({name: kept[spelling] for name, spelling in names.items()}))
            first, left = first + len(chunk), left - len(chunk)
            if left <= 0:
                break
    schema = pa.schema((name, source.schema.field(spelling).type) for name, spelling in names.items())
    return pa.concat_tables([schema.empty_table(), *parts], promote_options="permissive")
