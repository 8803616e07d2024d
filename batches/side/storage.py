"""Features that live outside the training rows and are fetched by index."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from jagline.configs.common.errors import UserError, suggestion

Device = torch.device | str
Wrapper = TypeVar("Wrapper", bound=Callable[[Any], "FeatureStorage"])

_WRAPPERS: dict[type, Callable[[Any], "FeatureStorage"]] = {}


class ThreadedFuture:
    """Runs `target(*args)` on a thread of its own, starting at once."""

    def __init__(self, target: Callable[..., Any], args: Iterable[Any] = ()) -> None:
        self._result: Any = None
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(target, tuple(args)), daemon=True)
        self._thread.start()

    def wait(self) -> Any:
        """The target's result; or raises its exception."""
        self._thread.join()
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self, target: Callable[..., Any], args: tuple[Any, ...]) -> None:
        try:
            self._result = target(*args)
        except BaseException as error:
            self._error = error


class FeatureStorage(ABC):
    """Rows of features by index. To fetch in the background: `ThreadedFuture(storage.fetch, (indices, device))`."""

    @abstractmethod
    def fetch(self, indices: Any, device: Device, pin_memory: bool = False, **kwargs: Any) -> Any:
        """The rows at `indices`, on `device`. `pin_memory` stages them in pinned memory, where there is a GPU."""

    def requires_ddp(self) -> bool:
        """Whether `fetch` talks to other ranks, so that it needs a process group and every rank must call it."""
        return False


def register_storage_wrapper(kind: type) -> Callable[[Wrapper], Wrapper]:
    """A class decorator: `wrap_storage` then passes objects of `kind`, or of a subclass, to that class."""
    if not isinstance(kind, type):
        raise TypeError(f"register_storage_wrapper takes the type to wrap, not {kind!r}.")

    def register(wrapper: Wrapper) -> Wrapper:
        _WRAPPERS[kind] = wrapper
        return wrapper

    return register


def wrap_storage(source: Any) -> FeatureStorage:
    """A storage as it is, and anything else in the wrapper that is registered for its nearest type."""
    if isinstance(source, FeatureStorage):
        return source
    for kind in (*type(source).__mro__, *_WRAPPERS):
        if kind in _WRAPPERS and isinstance(source, kind):
            return _WRAPPERS[kind](source)
    known = ", ".join(kind.__name__ for kind in _WRAPPERS)
    raise UserError(
        f"A {type(source).__name__} cannot be a feature storage. Pass a FeatureStorage or one of {known}; "
        "or add a wrapper with register_storage_wrapper."
    )


def to_device(rows: Tensor, device: Device, pin_memory: bool) -> Tensor:
    pinned = pin_memory and rows.device.type == "cpu" and torch.cuda.is_available()
    return (rows.pin_memory() if pinned else rows).to(device, non_blocking=pinned)


def integer_indices(indices: Any) -> np.ndarray:
    values = indices.cpu().numpy() if isinstance(indices, Tensor) else np.asarray(indices)
    if values.dtype.kind not in "iu":
        found = values.dtype if isinstance(indices, Tensor | np.ndarray) else type(indices).__name__
        raise UserError(f"This storage takes a tensor of integer indices, not {found}.")
    return values


def _row_numbers(indices: Any, rows: int) -> np.ndarray:
    """Checked here, as NumPy would read a negative index from the end and a GPU would stop on an assertion."""
    values = integer_indices(indices)
    if values.size and not 0 <= values.min() <= values.max() < rows:
        wrong = values.min() if values.min() < 0 else values.max()
        raise IndexError(f"Index {wrong} is outside the storage, which has {rows} rows.")
    return values.astype(np.int64)


@register_storage_wrapper(Tensor)
class TensorStorage(FeatureStorage):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def fetch(self, indices: Tensor, device: Device, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        rows = torch.from_numpy(_row_numbers(indices, len(self.tensor))).to(self.tensor.device)
        found = self.tensor.index_select(0, rows.reshape(-1)).reshape(rows.shape + self.tensor.shape[1:])
        return to_device(found, device, pin_memory)


@register_storage_wrapper(np.ndarray)
class NumpyStorage(FeatureStorage):
    """An array, or a memory map of which only the fetched rows are read."""

    def __init__(self, array: np.ndarray) -> None:
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise UserError(f"A storage needs rows of numbers, not a {array.ndim}-dimensional array of {array.dtype}.")
        self.array = array

    def take(self, indices: Any) -> np.ndarray:
        rows = np.asarray(self.array)[_row_numbers(indices, len(self.array))]
        return np.asarray(rows, self.array.dtype.newbyteorder("="), order="C")

    def fetch(self, indices: Tensor, device: Device, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        return to_device(torch.from_numpy(self.take(indices)), device, pin_memory)


@register_storage_wrapper(Mapping)
class DictStorage(FeatureStorage):
    """Named storages. A dict of indices fetches from those that it names, and one tensor from all."""

    def __init__(self, storages: Mapping[Any, Any]) -> None:
        self.storages = {name: wrap_storage(storage) for name, storage in storages.items()}

    def fetch(
        self, indices: Tensor | Mapping[Any, Any], device: Device, pin_memory: bool = False, **kwargs: Any
    ) -> dict[Any, Any]:
        wanted = indices if isinstance(indices, Mapping) else dict.fromkeys(self.storages, indices)
        for name in wanted:
            if name not in self.storages:
                raise UserError(f"There is no storage {name!r}. {suggestion(str(name), map(str, self.storages))}")
        return {name: self.storages[name].fetch(rows, device, pin_memory, **kwargs) for name, rows in wanted.items()}

    def requires_ddp(self) -> bool:
        return any(storage.requires_ddp() for storage in self.storages.values())
