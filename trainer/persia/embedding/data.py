"""Features, labels and the batch that holds them. This module does not import torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jagline.configs.common.errors import UserError
from jagline.trainer.persia.contents import ARRAY_TYPES, Array, Contents, Ids

_ND_ARRAY_SUPPORT_TYPE = set(ARRAY_TYPES)


class BatchError(UserError, AssertionError):
    """Raised for a malformed feature or batch. It is also an `AssertionError`, which is what PERSIA's scripts catch."""


def _describe(data: Any) -> str:
    if isinstance(data, np.ndarray):
        return f"an array of {data.dtype} with the shape {list(data.shape)}"
    return f"a {type(data).__name__}"


def _check_ids(name: str, data: Any, what: str) -> None:
    if not isinstance(data, np.ndarray) or data.dtype != np.uint64 or data.ndim != 1:
        raise BatchError(f"Feature {name!r}: {what} is {_describe(data)}. Give a one-dimensional np.uint64 array.")


class IDTypeFeature:
    """A feature with any number of IDs per sample.

    Args:
        name: Its slot in the embedding config.
        data: A one-dimensional `np.uint64` array for each sample.
    """

    def __init__(self, name: str, data: Sequence[np.ndarray]) -> None:
        self.name = name
        self.data = data
        self._check()

    @property
    def batch_size(self) -> int:
        return len(self.data)

    def _check(self) -> None:
        if not hasattr(self.data, "__len__"):
            raise BatchError(f"Feature {self.name!r} is {_describe(self.data)}. Give a list of np.uint64 arrays.")
        try:
            if {(type(ids), ids.dtype, ids.ndim) for ids in self.data} == {(np.ndarray, np.dtype(np.uint64), 1)}:
                return
        except AttributeError:
            pass
        for sample, ids in enumerate(self.data):
            _check_ids(self.name, ids, f"sample {sample}")

    def _copy(self) -> Ids:
        values = np.concatenate(self.data)
        if values.dtype != np.uint64 or values.ndim != 1:  # The data has changed since it was checked.
            self._check()
        return Ids(str(self.name), values, np.fromiter(map(len, self.data), np.int64, len(self.data)))


class IDTypeFeatureWithSingleID:
    """A feature with exactly one ID per sample.

    Args:
        name: Its slot in the embedding config.
        data: A one-dimensional `np.uint64` array, with an ID for each sample.
    """

    def __init__(self, name: str, data: np.ndarray) -> None:
        _check_ids(name, data, "the data")
        self.name = name
        self.data = data

    @property
    def batch_size(self) -> int:
        return len(self.data)

    def _copy(self) -> Ids:
        _check_ids(self.name, self.data, "the data")
        return Ids(str(self.name), np.array(self.data), np.ones(len(self.data), np.int64))


class NdarrayDataBase:
    """The base class of `NonIDTypeFeature` and `Label`.

    Args:
        data: An array whose first dimension is the batch. Its type is bool, uint8, a signed integer, float32 or
            float64.
        name: A name for messages.
    """

    DEFAULT_NAME = "ndarray_base"

    def __init__(self, data: np.ndarray, name: str | None = None) -> None:
        self.data = data
        self.name = name or self.DEFAULT_NAME
        if not isinstance(data, np.ndarray) or data.dtype not in ARRAY_TYPES or not data.ndim:
            types = ", ".join(np.dtype(kind).name for kind in ARRAY_TYPES)
            raise BatchError(
                f"{type(self).__name__} {self.name!r} is {_describe(data)}. Give a NumPy array with the batch as its "
                f"first dimension, and one of these types: {types}."
            )

    @property
    def batch_size(self) -> int:
        return len(self.data)

    def __len__(self) -> int:
        return len(self.data)

    def _copy(self) -> Array:
        return Array(str(self.name), np.array(self.data, order="C"))


class NonIDTypeFeature(NdarrayDataBase):
    """An array that the model gets as it is, such as dense features. It takes the arguments of `NdarrayDataBase`."""

    DEFAULT_NAME = "non_id_type_feature_anonymous"


class Label(NdarrayDataBase):
    """An array of labels. It takes the arguments of `NdarrayDataBase`."""

    DEFAULT_NAME = "label_anonymous"


class PersiaBatch:
    """A batch of features and labels. It copies them, so their arrays may be reused at once.

    Args:
        id_type_features: The features to look up in tables. There must be at least one.
        non_id_type_features: The arrays that the model gets as they are.
        labels: The labels.
        batch_size: The number of samples. By default it is that of the first feature.
        requires_grad: Whether the batch trains. If false, it only reads the tables.
        meta: Any bytes, which the trainer gets from `consume_all_meta_data`.

    Raises:
        UserError: If there is no ID feature or no sample, or the features differ in their number of samples.
        RuntimeError: If the batch trains but has no labels.

    Example:
        ```python
        import numpy as np

        from jagline.trainer.persia.embedding.data import IDTypeFeatureWithSingleID, Label, PersiaBatch

        users = IDTypeFeatureWithSingleID("user", np.array([7, 9], np.uint64))
        batch = PersiaBatch([users], labels=[Label(np.array([1, 0], np.float32))])
        assert batch.batch_size == 2
        ```
    """

    def __init__(
        self,
        id_type_features: Sequence[IDTypeFeature | IDTypeFeatureWithSingleID],
        non_id_type_features: Sequence[NonIDTypeFeature] | None = None,
        labels: Sequence[Label] | None = None,
        batch_size: int | None = None,
        requires_grad: bool = True,
        meta: bytes | None = None,
    ) -> None:
        ids = _listed("id_type_features", id_type_features, IDTypeFeature, IDTypeFeatureWithSingleID)
        arrays = _listed("non_id_type_features", non_id_type_features, NdarrayDataBase)
        targets = _listed("labels", labels, NdarrayDataBase)
        if not ids:
            raise BatchError("id_type_features is empty. A batch needs at least one ID feature.")
        self.batch_size: int = batch_size or ids[0].batch_size
        for feature in (*ids, *arrays, *targets):
            if feature.batch_size != self.batch_size:
                raise BatchError(
                    f"{type(feature).__name__} {feature.name!r} has {feature.batch_size} samples, but the batch size "
                    f"is {self.batch_size}. Give every feature and label one entry per sample."
                )
        if not self.batch_size:
            raise BatchError(f"Feature {ids[0].name!r} has no samples. Leave empty batches out.")
        if requires_grad and not targets:
            raise RuntimeError("A batch with requires_grad=True needs labels. Add some, or pass requires_grad=False.")
        if not isinstance(meta, bytes | str | None):
            raise BatchError(f"meta is {_describe(meta)}. Encode it as bytes.")
        self.data = Contents(
            [feature._copy() for feature in ids],
            [feature._copy() for feature in arrays],
            [label._copy() for label in targets],
            bool(requires_grad),
            meta.encode() if isinstance(meta, str) else meta,
        )

    def to_bytes(self) -> bytes:
        """Returns the batch as bytes, which `get_embedding_from_bytes` reads."""
        return self.data.to_bytes()


def contents_of(batch: PersiaBatch | Contents) -> Contents:
    if not isinstance(batch, PersiaBatch | Contents):
        raise TypeError(f"Expected a PersiaBatch, not {_describe(batch)}.")
    return batch.data if isinstance(batch, PersiaBatch) else batch


def _listed(argument: str, features: Any, *kinds: type) -> list[Any]:
    if isinstance(features, kinds):
        return [features]
    listed = [] if features is None else list(features)
    for index, feature in enumerate(listed):
        if not isinstance(feature, kinds):
            names = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"{argument}[{index}] is {_describe(feature)}. Wrap it in an {names}.")
    return listed
