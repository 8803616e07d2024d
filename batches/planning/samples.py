"""Takes a small sample of a source. Neighbouring rows stay together, since sessions and copies are often adjacent."""

from collections.abc import Sequence

import pyarrow as pa

from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import Source, UnreadableRowGroupError

# These keep the checks on a sample to about a second, whatever the data's size.
_MOST_ROWS = 250_000
_MOST_BYTES = 24 << 20
_FEWEST_ROW_GROUPS = 4


def leading_rows(selection: Selection, columns: Sequence[str], most_rows: int | None = None) -> pa.Table:
    """Returns the selected rows from the start of a few evenly spaced row groups. A small source is read whole.

    The result's columns are spelled as in `columns`.
    """
    source = selection.source
    groups = selection.row_groups
    names = {name: source.require(name) for name in columns}
    source_columns = list(dict.fromkeys([*names.values(), *filter(None, [selection.column])]))
    limit = max(min(most_rows or _MOST_ROWS, int(_MOST_BYTES / max(source.row_bytes(source_columns), 1))), 1000)
    rows_per_group = limit
    total = sum(group.rows for group in groups)
    if total > limit:
        sampled_groups = max(_FEWEST_ROW_GROUPS, len(groups) * limit // total)
        stride = -(-len(groups) // sampled_groups)
        groups = groups[::stride]
        rows_per_group = max(limit // len(groups), 1)
    file_starts = selection.first_row_ids()
    parts = []
    for group in groups:
        start = first_row_id = int(file_starts[group.file]) + group.first_row
        try:
            for chunk in source.read(group, source_columns, min(rows_per_group, group.rows)):
                mask = selection.mask(first_row_id, chunk)
                kept = chunk if mask is None else chunk.filter(mask)
                parts.append(pa.table({name: kept[spelling] for name, spelling in names.items()}))
                first_row_id += len(chunk)
                if first_row_id - start >= rows_per_group:
                    break
        except UnreadableRowGroupError:
            if not selection.skip_unreadable:
                raise
    schema = pa.schema((name, source.schema.field(spelling).type) for name, spelling in names.items())
    return pa.concat_tables([schema.empty_table(), *parts], promote_options="permissive")


def first_rows(source: Source, columns: Sequence[str], rows: int) -> pa.Table:
    """Returns up to `rows` rows from the start of the first row group."""
    batch = next(iter(source.read(source.row_groups[0], [source.require(name) for name in columns], rows)))
    return pa.table(batch.columns, names=list(columns))
