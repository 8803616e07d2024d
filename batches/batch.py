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
    """Lets pickle rebuild a generated class, which no module holds by name."""


class BatchBase(Pipelineable, metaclass=_BatchType):
    """A set of named tensors. Values that are None are absent, and values that are not tensors stay on the host."""

    @abstractmethod
    def as_dict(self) -> dict[str, Any]:
        """The fields that are present, as arguments for the constructor."""

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        target = torch.device(device)
        return self._with(lambda value: value.to(device=target, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._with(_pinned)

    def record_stream(self, stream: torch.Stream) -> None:
        for value in _leaves(self.as_dict()):
            value.record_stream(stream)

    @property
    def batch_size(self) -> int:
        """The rows of the first field that holds a tensor of any kind."""
        for value in _leaves(self.as_dict()):
            if isinstance(value, KeyedJaggedTensor):
                return int(value.stride())
            if isinstance(value, BatchBase):
                return value.batch_size
            tensor = (
                value.lengths()
                if isinstance(value, JaggedTensor)
                else value.values()
                if isinstance(value, KeyedTensor)
                else value
            )
            if isinstance(tensor, torch.Tensor) and tensor.dim():
                return len(tensor)
        raise ValueError(f"This {type(self).__name__} holds no tensor, so it has no batch size.")

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={_shape(value)}' for name, value in self.as_dict().items())})"
        )

    def _with(self, change: Callable[[Any], Any]) -> Self:
        return type(self)(**_mapped(self.as_dict(), change))


class DataclassBatch(BatchBase):
    """The base of batches that are dataclasses, whether written by hand or generated."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__repr__" not in vars(cls):  # @dataclass would otherwise write one that prints every value
            cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    @classmethod
    def feature_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name in self.feature_names() if (value := getattr(self, name)) is not None}

    @classmethod
    def from_fields(cls, name: str, fields: Mapping[str, Any]) -> type[Self]:
        """A subclass with these fields, each None by default. The same arguments give the same class."""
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
        """A subclass with a field per column: a KeyedJaggedTensor for lists of IDs, and otherwise a tensor.

        Characters that an identifier cannot hold become `_`, and a name that is taken gets a `_` at its end.
        """
        fields: dict[str, Any] = {}
        for column in schema:
            field = re.sub(r"\W|^(?=\d)|^$", "_", column.name)
            while field in fields or keyword.iskeyword(field) or hasattr(DataclassBatch, field):
                field += "_"
            entries = None if pa.types.is_dictionary(column.type) else getattr(column.type, "value_type", None)
            fields[field] = torch.Tensor if entries is None or pa.types.is_floating(entries) else KeyedJaggedTensor
        return cls.from_fields(name, fields)


_GENERATED: dict[Any, Any] = {}


def _regenerate(base: type[DataclassBatch], name: str, fields: tuple[tuple[str, Any], ...]) -> type[DataclassBatch]:
    return base.from_fields(name, dict(fields))


def _reduce_class(cls: Any) -> Any:
    return (_regenerate, cls._recipe) if "_recipe" in vars(cls) else cls.__qualname__


copyreg.pickle(_BatchType, _reduce_class)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, _TENSOR_LIKE):
        return change(value)
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    return type(value)(_mapped(item, change) for item in value) if type(value) in (list, tuple) else value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, _TENSOR_LIKE):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)


def _pinned(value: Any) -> Any:
    if isinstance(value, JaggedTensor):
        weights = value.weights_or_none()
        return JaggedTensor(
            value.values().pin_memory(), None if weights is None else weights.pin_memory(), value.lengths().pin_memory()
        )
    if isinstance(value, KeyedTensor):
        return KeyedTensor(value.keys(), value.length_per_key(), value.values().pin_memory(), value.key_dim())
    return value.pin_memory()


def _shape(value: Any) -> str:
    if isinstance(value, KeyedJaggedTensor):
        return f"KeyedJaggedTensor(keys={len(value.keys())}, stride={value.stride()}, values={len(value.values())})"
    if isinstance(value, JaggedTensor | KeyedTensor):
        return f"{type(value).__name__}{list(value.values().shape)}"
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_shape(item)}" for key, item in value.items()) + "}"
    return repr(value) if isinstance(value, BatchBase) else type(value).__name__
