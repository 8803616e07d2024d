"""The registry of connectors, and the choice of one for a location."""

import os
import re
from typing import Any

from jagline.batches.sources.connector import Connector
from jagline.configs.common.errors import UserError
from jagline.configs.common.registry import Registry

# The first connector that claims a location opens it. Plain files take whatever is left.
SOURCES: Registry[Connector] = Registry(
    "source",
    {
        "in memory": "jagline.batches.sources.memory:Frames",
        "delta": "jagline.batches.sources.tables.delta:Delta",
        "iceberg": "jagline.batches.sources.tables.iceberg:Iceberg",
        "plain files": "jagline.batches.sources.file_formats:Files",
    },
)

_SCHEME = re.compile(r"([\w.]+(?::\w+)?)://")


def connector_for(location: Any) -> Connector:
    """Returns the connector for a location.

    `NAME://...` and `module:Class://...` name theirs; others must be claimed.
    """
    if isinstance(location, list | tuple) and len(location) == 1 and isinstance(location[0], str | os.PathLike):
        location = location[0]
    if isinstance(location, os.PathLike):
        location = os.fsdecode(location)
    scheme = _SCHEME.match(location) if isinstance(location, str) else None
    if scheme and (":" in scheme[1] or scheme[1] in SOURCES):
        kind = SOURCES.get(scheme[1])
        if not (isinstance(kind, type) and issubclass(kind, Connector)):
            raise UserError(f"The source {scheme[1]!r} must be a subclass of jagline.batches.Connector.")
        return kind(location)
    claimants = (kind for kind in map(SOURCES.get, SOURCES) if kind.claims(location))
    return next(claimants, SOURCES.get("plain files"))(location)
