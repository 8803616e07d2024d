"""Opens the store that `--state` names."""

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
    """Returns where the state is kept without `--state`.

    That is beside the model, whose own folder is replaced as a whole. For a remote model, it is the working folder.
    """
    path = location(model)
    if isinstance(path, Path):
        folder = Path(os.path.abspath(path))
    else:
        last_part = str(path).rstrip("/").rpartition("/")[2]
        folder = Path(last_part)
    return folder.with_name(f"{folder.name}.state.db")


def open_store(state: str | os.PathLike[str] | None, model: LocationLike, must_exist: bool = False) -> Store:
    """Opens the store at `state`, or else the model's default file, which is created only by the first write."""
    scheme, is_url, _ = str(state).partition("://")
    with store_errors_as_user_errors():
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
def store_errors_as_user_errors() -> Iterator[None]:
    """Turns a failure of the store into a `UserError`. A request can be retried, but a command should stop."""
    try:
        yield
    except StoreUnavailableError as error:
        raise UserError(f"{error} Check --state.") from None
