"""Gives the server's event loop asynchronous access to the state."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.serving.state.histories import Histories
from jagline.trainer.serving.state.items import ItemChanges
from jagline.trainer.serving.state.store import Store

Result = TypeVar("Result")
Rows = Sequence[Mapping[str, Any]]


class ShopState:
    """The users' histories and the changes to items, behind coroutines.

    Reading and writing each have a thread, so that neither the model nor a read waits for the disk to flush.
    """

    def __init__(self, store: Store, history_limit: int) -> None:
        self.histories = Histories(store, history_limit)
        self.items = ItemChanges(store)
        self._store = store
        self._reader = ThreadPoolExecutor(1, "jagline-state-reader")
        self._writer = ThreadPoolExecutor(1, "jagline-state-writer")

    async def read(self, model: ItemModel, user: Any = None) -> dict[str, Any]:
        """Gives the model the latest changes to items. Returns the arguments of `recommend` for a `user`'s events."""

        def read() -> dict[str, Any]:
            self.items.bring_up_to_date(model)
            return {} if user is None else self.histories.request_for(user, model)

        return await _run_on(self._reader, read)

    async def add_events(self, rows: Rows, model: ItemModel) -> dict[str, int]:
        return await _run_on(self._writer, lambda: self.histories.add(rows, model))

    async def put_items(self, rows: Rows, model: ItemModel) -> None:
        await _run_on(self._writer, lambda: self.items.put(rows, model))

    async def erase(self, user: str) -> int:
        return await _run_on(self._writer, lambda: self.histories.erase(user))

    def close(self) -> None:
        self._reader.shutdown()
        self._writer.shutdown()
        self.items.close()
        self._store.close()


async def _run_on(thread: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    return await asyncio.get_running_loop().run_in_executor(thread, work)
