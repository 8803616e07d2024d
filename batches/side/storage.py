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
    """Calls a function on a new thread, which starts at once.

    Args:
        target: The function to call.
        args: Its arguments.

    Example:
        ```python
        from jagline.batches import ThreadedFuture

        pending = ThreadedFuture(pow, (2, 10))
        assert pending.wait() == 1024
        ```
    """

    def __init__(self, target: Callable[..., Any], args: Iterable[Any] = ()) -> None:
        self._result: Any = None
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(target, tuple(args)), daemon=True)
        self._thread.start()

    def wait(self) -> Any:
        """Waits for the function and returns its result. If it raised an exception, that is raised here."""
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
    """The base class of anything that returns rows of features by index. A subclass implements `fetch`.

    To fetch in the background, use `ThreadedFuture(storage.fetch, (indices, device))`.

    Example:
        ```python
        import torch

        from jagline.batches import FeatureStorage


        class Squares(FeatureStorage):
            def fetch(self, indices, device, pin_memory=False, **kwargs):
                return indices.square().to(device)


        assert Squares().fetch(torch.tensor([2, 3]), "cpu").tolist() == [4, 9]
        ```
    """

    @abstractmethod
    def fetch(self, indices: Any, device: Device, pin_memory: bool = False, **kwargs: Any) -> Any:
        """Returns the rows at `indices`.

        Args:
            indices: Which rows to fetch, usually as a tensor of integers.
            device: The device to put the result on.
            pin_memory: Whether to copy through pinned memory. It has no effect without a GPU.
            **kwargs: Any options of the particular storage.
        """

    def requires_ddp(self) -> bool:
        """Returns whether `fetch` talks to other ranks.

        If so, it needs a process group, and every rank must call it.
        """
        return False


def register_storage_wrapper(kind: type) -> Callable[[Wrapper], Wrapper]:
    """Returns a class decorator that teaches `wrap_storage` a new type.

    Args:
        kind: The type whose objects, and those of its subclasses, are passed to the decorated class.

    Raises:
        TypeError: If `kind` is not a type.

    Example:
        ```python
        import torch

        from jagline.batches import TensorStorage, register_storage_wrapper, wrap_storage


        @register_storage_wrapper(range)
        class RangeStorage(TensorStorage):
            def __init__(self, numbers):
                super().__init__(torch.tensor(numbers))


        assert wrap_storage(range(5, 9)).fetch(torch.tensor([1]), "cpu").tolist() == [6]
        ```
    """
    if not isinstance(kind, type):
        raise TypeError(f"register_storage_wrapper takes the type to wrap, not {kind!r}.")

    def register(wrapper: Wrapper) -> Wrapper:
        _WRAPPERS[kind] = wrapper
        return wrapper

    return register


def wrap_storage(source: Any) -> FeatureStorage:
    """Returns a `FeatureStorage` for a tensor, an array, a dict of those, or an object of a registered type.

    Args:
        source: What holds the features. A `FeatureStorage` is returned as it is.

    Raises:
        UserError: If no wrapper is registered for its type.

    Example:
        ```python
        import torch

        from jagline.batches import wrap_storage

        storage = wrap_storage(torch.arange(12.0).view(6, 2))
        assert storage.fetch(torch.tensor([4, 0]), "cpu").tolist() == [[8, 9], [0, 1]]
        ```
    """
    if isinstance(source, FeatureStorage):
        return source
    # The most specific class wins. Abstract classes such as Mapping are not in the MRO, so they are tried last.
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
        actual_type = values.dtype if isinstance(indices, Tensor | np.ndarray) else type(indices).__name__
        raise UserError(f"This storage takes a tensor of integer indices, not {actual_type}.")
    return values


def _row_numbers(indices: Any, rows: int) -> np.ndarray:
    """Returns the indices after checking their range.

    NumPy would read a negative index from the end, and a GPU would stop on a device-side assertion.
    """
    values = integer_indices(indices)
    if values.size and not 0 <= values.min() <= values.max() < rows:
        wrong = values.min() if values.min() < 0 else values.max()
        raise IndexError(f"Index {wrong} is outside the storage, which has {rows} rows.")
    return values.astype(np.int64)


@register_storage_wrapper(Tensor)
class TensorStorage(FeatureStorage):
    """Fetches rows of a tensor. `fetch` raises `IndexError` for an index that is out of range or negative.

    Args:
        tensor: The features, with one row for each index along its first dimension.

    Example:
        ```python
        import torch

        from jagline.batches import TensorStorage

        storage = TensorStorage(torch.tensor([[0.0, 1.0], [2.0, 3.0]]))
        assert storage.fetch(torch.tensor([1]), "cpu").tolist() == [[2.0, 3.0]]
        ```
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def fetch(self, indices: Tensor, device: Device, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        rows = torch.from_numpy(_row_numbers(indices, len(self.tensor))).to(self.tensor.device)
        features = self.tensor.index_select(0, rows.reshape(-1)).reshape(rows.shape + self.tensor.shape[1:])
        return to_device(features, device, pin_memory)


@register_storage_wrapper(np.ndarray)
class NumpyStorage(FeatureStorage):
    """Fetches rows of a NumPy array. `fetch` raises `IndexError` for an index that is out of range or negative.

    Args:
        array: The features, with one row for each index. Of a memory map, only the fetched rows are read.

    Raises:
        UserError: If the array does not hold numbers.

    Example:
        ```python
        import numpy as np
        import torch

        from jagline.batches import NumpyStorage

        storage = NumpyStorage(np.array([[0.0, 1.0], [2.0, 3.0]]))
        assert storage.fetch(torch.tensor([1]), "cpu").tolist() == [[2.0, 3.0]]
        ```
    """

    def __init__(self, array: np.ndarray) -> None:
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise UserError(f"A storage needs rows of numbers, not a {array.ndim}-dimensional array of {array.dtype}.")
        self.array = array

    def take(self, indices: Any) -> np.ndarray:
        """Returns the rows at `indices` as a NumPy array."""
        rows = np.asarray(self.array)[_row_numbers(indices, len(self.array))]
        return np.asarray(rows, self.array.dtype.newbyteorder("="), order="C")

    def fetch(self, indices: Tensor, device: Device, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        return to_device(torch.from_numpy(self.take(indices)), device, pin_memory)


@register_storage_wrapper(Mapping)
class DictStorage(FeatureStorage):
    """Fetches from several named storages at once, and returns a dict.

    Given a dict of indices, `fetch` reads the storages that it names. Given one tensor, it reads all of them.

    Args:
        storages: Each storage by its name, or anything that `wrap_storage` accepts.

    Example:
        ```python
        import torch

        from jagline.batches import DictStorage

        storage = DictStorage({"age": torch.tensor([31, 45]), "visits": torch.tensor([2, 7])})
        assert storage.fetch(torch.tensor([1]), "cpu")["visits"].tolist() == [7]
        ```
    """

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
