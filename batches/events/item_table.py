"""Loads a table of item attributes, and checks it against the log that it belongs to."""

import logging
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from jagline.batches.encode.keys import canonical_keys
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError

if TYPE_CHECKING:
    from jagline.batches.side.table import SideTable

logger = logging.getLogger("jagline")

_FEWEST_MATCHED = 0.05
_MOSTLY_MATCHED = 0.9


def item_attributes(source: Source, item: str, logged: pa.Array) -> "SideTable":
    """Returns the table in memory, keyed by `item`. Raises `UserError` if it has almost none of the `logged` items."""
    from jagline.batches.side.files import ParquetStorage  # This imports torch.

    table = ParquetStorage(source, item, on=item)
    listed = table.to_arrow([]).column(0).combine_chunks()
    matched = np.isin(canonical_keys(logged)[0], canonical_keys(listed)[0])
    if matched.mean() < _FEWEST_MATCHED:
        example = f"{listed[0].as_py()!r:.60}" if len(listed) else "nothing"
        raise UserError(
            f"{source.name} has only {matched.sum():,} of the log's {len(logged):,} items in its column {item!r}: it "
            f"begins with {example}, and the log has items such as {logged[int(matched.argmin())].as_py()!r:.60}. "
            "Give it the log's IDs under that name."
        )
    if matched.mean() < _MOSTLY_MATCHED:
        logger.info(
            "%s has attributes for %s of the log's %s items.", source.name, f"{matched.sum():,}", f"{len(logged):,}"
        )
    return table
