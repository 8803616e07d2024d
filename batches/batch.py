"""Batches that TorchRec's pipelines can move between devices and streams."""

import copyreg
import dataclasses
import keyword
import re
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import pyarrow as pa
import torch
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.streamable import Pipelineable

_TENSOR_LIKE = (torch.Tensor, JaggedTensor, KeyedJaggedTensor, KeyedTensor, Pipelineable)


class _BatchType(ABCMeta):
    """The metaclass of batches. It exists so that pickle can rebuild a generated class, which no module exports."""


class BatchBase(Pipelineable, metaclass=_BatchType):
    """The base class of batches: named tensors that TorchRec's pipelines can move between devices and streams.

    A subclass needs only `as_dict`. Its values may be tensors, TorchRec's jagged and keyed tensors, other batches, or
    dicts, lists and tuples of those. Any other value stays on the host unchanged.

    Example:
        ```python
        import torch

        from jagline.batches import BatchBase


        class Pairs(BatchBase):
            def __init__(self, users, items):
                self.users = users
                self.items = items

            def as_dict(self):
                return {"users": self.users, "items": self.items}


        batch = Pairs(torch.tensor([1, 2]), torch.tensor([7, 9])).to("cpu")
        assert batch.batch_size == 2
        ```
    """

    @abstractmethod
    def as_dict(self) -> dict[str, Any]:
        """Returns the fields that are present, as keyword arguments for the constructor."""

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Returns a batch of the same class with every tensor on `device`.

        Args:
            device: The target device.
            non_blocking: Whether a copy may be asynchronous, as in `torch.Tensor.to`.
        """
        target = torch.device(device)
        return self._map_tensors(lambda value: value.to(device=target, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Returns a batch of the same class with every tensor in pinned memory, which needs an accelerator."""
        return self._map_tensors(_pinned)

    def record_stream(self, stream: torch.Stream) -> None:
        """Marks every tensor as in use by `stream`, so that its memory is not reused until that work is done.

        Args:
            stream: The stream that reads the batch.
        """
        for value in _tensors_in(self.as_dict()):
            value.record_stream(stream)

    @property
    def batch_size(self) -> int:
        """The number of rows in the first field that holds a tensor of any kind.

        Raises:
            ValueError: If the batch holds no tensor.
        """
        for value in _tensors_in(self.as_dict()):
            if isinstance(value, KeyedJaggedTensor):
                return int(value.stride())
            if isinstance(value, BatchBase):
                return value.batch_size
            if isinstance(value, JaggedTensor):
                tensor = value.lengths()
            elif isinstance(value, KeyedTensor):
                tensor = value.values()
            else:
                tensor = value
            if isinstance(tensor, torch.Tensor) and tensor.dim():
                return len(tensor)
        raise ValueError(f"This {type(self).__name__} holds no tensor, so it has no batch size.")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={_describe_shape(value)}" for name, value in self.as_dict().items())
        return f"{type(self).__name__}({fields})"

    def _map_tensors(self, change: Callable[[Any], Any]) -> Self:
        return type(self)(**_mapped(self.as_dict(), change))


class DataclassBatch(BatchBase):
    """The base class of batches that are dataclasses, whether written by hand or generated.

    A field that is `None` is absent: `as_dict`, `to`, `pin_memory` and `record_stream` skip it.

    Example:
        ```python
        import pyarrow as pa
        import torch

        from jagline.batches import DataclassBatch

        Clicks = DataclassBatch.from_schema("Clicks", pa.schema({"price": pa.float32(), "tags": pa.list_(pa.int64())}))
        batch = Clicks(price=torch.ones(3))
        assert batch.batch_size == 3
        assert list(batch.as_dict()) == ["price"]
        ```
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Unless the class has its own __repr__, @dataclass writes one that prints every value.
        if "__repr__" not in vars(cls):
            cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    @classmethod
    def feature_names(cls) -> list[str]:
        """Returns the names of all fields, whether they are present or not."""
        return [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []

    def as_dict(self) -> dict[str, Any]:
        """Returns the fields that are not `None`, by name."""
        return {name: value for name in self.feature_names() if (value := getattr(self, name)) is not None}

    @classmethod
    def from_fields(cls, name: str, fields: Mapping[str, Any]) -> type[Self]:
        """Generates a subclass whose fields are all `None` by default. The same arguments give the same class.

        Args:
            name: The name of the class.
            fields: Each field's type, by name.

        Returns:
            The new dataclass. It and its instances can be pickled.

        Raises:
            ValueError: If a field's name is not an identifier, is a keyword, or is an attribute of every batch.
        """
        key = (cls, name, tuple(fields.items()))
        if key not in _GENERATED:
            for field in fields:
                if not field.isidentifier() or keyword.iskeyword(field) or hasattr(DataclassBatch, field):
                    raise ValueError(
                        f"{field!r} cannot name a field of {name}: use an identifier that batches do not use."
                    )
            specs = [(field, kind, dataclasses.field(default=None)) for field, kind in fields.items()]
            _GENERATED[key] = dataclasses.make_dataclass(name, specs, bases=(cls,), eq=False)
            _GENERATED[key]._recipe = key
        generated: type[Self] = _GENERATED[key]
        return generated

    @classmethod
    def from_schema(cls, name: str, schema: pa.Schema) -> type[Self]:
        """Generates a subclass with one field for each column of an Arrow schema.

        A list of IDs becomes a `KeyedJaggedTensor`, and any other column a tensor. Characters that an identifier cannot
        hold become `_`, and a name that is already taken gets a `_` at its end.

        Args:
            name: The name of the class.
            schema: The columns.

        Returns:
            The new dataclass, as from `from_fields`.
        """
        fields: dict[str, Any] = {}
        for column in schema:
            field = re.sub(r"\W|^(?=\d)|^$", "_", column.name)
            while field in fields or keyword.iskeyword(field) or hasattr(DataclassBatch, field):
                field += "_"
            entry_type = None if pa.types.is_dictionary(column.type) else getattr(column.type, "value_type", None)
            holds_id_lists = entry_type is not None and not pa.types.is_floating(entry_type)
            fields[field] = KeyedJaggedTensor if holds_id_lists else torch.Tensor
        return cls.from_fields(name, fields)


# The generated classes, by the arguments of `from_fields`. Each class keeps those arguments as its `_recipe`.
_GENERATED: dict[Any, Any] = {}


def _regenerate(base: type[DataclassBatch], name: str, fields: tuple[tuple[str, Any], ...]) -> type[DataclassBatch]:
    return base.from_fields(name, dict(fields))


def _reduce_class(cls: Any) -> Any:
    """Tells pickle to store a generated class as its recipe, and any other class by its name."""
    return (_regenerate, cls._recipe) if "_recipe" in vars(cls) else cls.__qualname__


copyreg.pickle(_BatchType, _reduce_class)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to every tensor in a nest of dicts, lists and tuples."""
    if isinstance(value, _TENSOR_LIKE):
        return change(value)
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    return value


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, _TENSOR_LIKE):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _pinned(value: Any) -> Any:
    if isinstance(value, JaggedTensor):
        weights = value.weights_or_none()
        return JaggedTensor(
            value.values().pin_memory(), None if weights is None else weights.pin_memory(), value.lengths().pin_memory()
        )
    if isinstance(value, KeyedTensor):
        return KeyedTensor(value.keys(), value.length_per_key(), value.values().pin_memory(), value.key_dim())
    return value.pin_memory()


def _describe_shape(value: Any) -> str:
    if isinstance(value, KeyedJaggedTensor):
        return f"KeyedJaggedTensor(keys={len(value.keys())}, stride={value.stride()}, values={len(value.values())})"
    if isinstance(value, JaggedTensor | KeyedTensor):
        return f"{type(value).__name__}{list(value.values().shape)}"
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_describe_shape(item)}" for key, item in value.items()) + "}"
    return repr(value) if isinstance(value, BatchBase) else type(value).__name__
