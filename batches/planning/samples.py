"""A small sample of a source that keeps neighbouring rows together, as sessions and copies often are."""

from collections.abc import Sequence

import pyarrow as pa

from jagline.batches.planning.splits import Selection
from jagline.batches.sources.base import Source, UnreadableRowGroupError

# These keep the checks on a sample to about a second, whatever the data's size.
_MOST_ROWS = 250_000
_MOST_BYTES = 24 << 20
_FEWEST_ROW_GROUPS = 4


def leading_rows(selection: Selection, columns: Sequence[str], most_rows: int | None = None) -> pa.Table:
    """Returns the selected ones among the leading rows of a few row groups, or all of them if they are few.

    The columns keep the spelling of `columns`.
    """
    source = selection.source
    groups = selection.row_groups
    names = {name: source.require(name) for name in columns}
    read = list(dict.fromkeys([*names.values(), *filter(None, [selection.column])]))
    limit = max(min(most_rows or _MOST_ROWS, int(_MOST_BYTES / max(source.row_bytes(read), 1))), 1000)
    each = limit
    if (total := sum(group.rows for group in groups)) > limit:
        groups = groups[:: -(-len(groups) // max(_FEWEST_ROW_GROUPS, len(groups) * limit // total))]
        each = max(limit // len(groups), 1)
    starts = selection.first_row_ids()
    parts = []
    for group in groups:
        start = first = int(starts[group.file]) + group.first_row
        try:
            for chunk in source.read(group, read, min(each, group.rows)):
                mask = selection.mask(first, chunk)
                kept = chunk if mask is None else chunk.filter(mask)
                parts.append(pa.table({name: kept[spelling] for name, spelling in names.items()}))
                first += len(chunk)
                if first - start >= each:
                    break
        except UnreadableRowGroupError:
            if not selection.skip_unreadable:
                raise
    schema = pa.schema((name, source.schema.field(spelling).type) for name, spelling in names.items())
    return pa.concat_tables([schema.empty_table(), *parts], promote_options="permissive")


def first_rows(source: Source, columns: Sequence[str], rows: int) -> pa.Table:
    """The first rows of the first part that has any."""
    batch = next(iter(source.read(source.row_groups[0], [source.require(name) for name in columns], rows)))
    return pa.table(batch.columns, names=list(columns))
