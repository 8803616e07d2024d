"""A world of one process, for work that takes less time than importing torch does."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jagline.trainer.runtime.machine import usable_cores


class Alone:
    """Stands in for `World` in a single process, without importing torch."""

    rank = 0
    size = 1

    @property
    def cores(self) -> int:
        return usable_cores()

    def barrier(self) -> None:
        pass

    def share(self, folder: Path) -> None:
        pass

    def broadcast(self, decision: Callable[[], Any]) -> Any:
        return decision()

    def all_gather(self, value: Any) -> list[Any]:
        return [value]
