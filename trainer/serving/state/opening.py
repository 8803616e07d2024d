"""From `--state` to a store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jagline.configs.common.errors import UserError
from jagline.configs.common.extras import require_extra
from jagline.trainer.runs.outputs import check_not_reserved
from jagline.trainer.serving.state.sqlite_store import SqliteStore
from jagline.trainer.serving.state.store import Store, StoreUnavailableError
from jagline.trainer.storage.locations import LocationLike, location

_VALKEY_SCHEMES = ("valkey", "valkeys", "redis", "rediss")


def default_file(model: LocationLike) -> Path:
    """Beside the model, since its own folder is replaced as a whole. A remote model's is in the working folder."""
    place = location(model)
    folder = Path(os.path.abspath(place) if isinstance(place, Path) else str(place).rstrip("/").rpartition("/")[2])
    return folder.with_name(f"{folder.name}.state.db")


def open_store(state: str | os.PathLike[str] | None, model: LocationLike, must_exist: bool = False) -> Store:
    """The store at `state`, or else the `model`'s default file, which is made only once it is written to."""
    scheme, is_url, _ = str(state).partition("://")
    with refusing():
        if is_url:
            if scheme not in _VALKEY_SCHEMES:
                raise UserError("--state takes a file, or valkey://HOST.")
            require_extra("valkey", "A state in Valkey", "valkey")
            from jagline.trainer.serving.state.valkey_store import ValkeyStore

            return ValkeyStore(str(state))
        path = default_file(model) if state is None else Path(state)
        if must_exist and not path.is_file():
            raise UserError(f"There is no state in {path}. Name the server's with --state.")
        store = SqliteStore(path)
        if state is not None:
            check_not_reserved(path, "--state")
            store.create()
        return store


@contextmanager
def refusing() -> Iterator[None]:
    """To a command, unlike a request, a store that fails is something to correct."""
    try:
        yield
    except StoreUnavailableError as error:
        raise UserError(f"{error} Check --state.") from None
