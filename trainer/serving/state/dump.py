"""`jagline dump`: writes a server's state as files for the next training."""

import os
import re
from contextlib import closing

from jagline.configs.common.errors import UserError
from jagline.configs.common.extras import require_extra
from jagline.trainer.runs.shared_scratch import shared_scratch
from jagline.trainer.runs.table_files import check_table, write_table
from jagline.trainer.runtime.alone import Alone
from jagline.trainer.storage.locations import LocationLike, location
from jagline.trainer.workloads.next_item.workload import NextItem
from jagline.trainer.workloads.stored import open_model


def dump(
    model: LocationLike,
    events: LocationLike | None = None,
    items: LocationLike | None = None,
    *,
    state: str | os.PathLike[str] | None = None,
    allow_custom_head: bool = False,
) -> dict[str, int]:
    """Writes the events and the changes to items that a model's servers have collected.

    The files have the columns of the training files, so the next training can read them. The servers may go on running.

    Args:
        model: What `jagline serve` was given.
        events: A file for the stored events, as a log.
        items: A file for the model's item table, with all changes and new items.
        state: The server's `--state`, if it was given one.
        allow_custom_head: Whether a bundle may import the classes of yours that it names.

    Returns:
        How many rows were written, under `events` and `items`.

    Raises:
        UserError: If there is no such state, or an output would replace a file that jagline did not write.

    Example:
        After `jagline serve runs/shop` has taken some events:

        ```python
        from jagline.trainer import dump

        print(dump("runs/shop", events="collected.parquet", items="items-now.parquet"))
        ```
    """
    if not (events or items):
        raise UserError("Name a file to write, with --events or --items.")
    if events and items and location(events).resolve() == location(items).resolve():
        raise UserError("Two outputs name the same file. Give each its own.")
    require_extra("serve", "Reading a server's state", "orjson")
    stored = open_model(model, (), allow_custom_head)
    stored.workload.require(NextItem, model)
    for path, what in ((events, "a log"), (items, "an item table")):
        if path:
            check_table(location(path), stored.inputs, re.escape(str(stored.config.events.item)), what)

    import torch

    from jagline.trainer.retrieval.model import ItemModel
    from jagline.trainer.serving.state.histories import Histories
    from jagline.trainer.serving.state.items import ItemChanges
    from jagline.trainer.serving.state.log_tables import log_tables
    from jagline.trainer.serving.state.opening import open_store, store_errors_as_user_errors

    written = {}
    with store_errors_as_user_errors(), closing(open_store(state, model, must_exist=True)) as store:
        loaded = stored.load(ItemModel, torch.device("cpu"))
        if events:
            with shared_scratch(Alone(), location(events)) as scratch:
                written["events"], tables = log_tables(Histories(store, limit=0), loaded, scratch)
                write_table(location(events), tables)
        if items:
            ItemChanges(store).bring_up_to_date(loaded)
            write_table(location(items), [loaded.inventory.table()])
            written["items"] = len(loaded.inventory)
    return written
