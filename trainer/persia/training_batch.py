"""A batch on the trainer's side."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from jagline.trainer.persia.base_ctx import PreprocessMode
from jagline.trainer.persia.contents import Contents
from jagline.trainer.persia.pooling import Pooling
from jagline.trainer.persia.session import Session

if TYPE_CHECKING:
    from jagline.trainer.persia.tables import Lookup


class Features(NamedTuple):
    """The tensors of a batch."""

    non_id_type_features: list[Tensor]
    embeddings: list[Tensor]
    labels: list[Tensor] | None  # None in inference


class PersiaTrainingBatch:
    """The batch that `forward` and `prepare_features` take.

    A `DataLoader`'s batch is looked up only then, so its embeddings are never out of date.
    """

    def __init__(self, contents: Contents, session: Session, device_id: int | None) -> None:
        self.contents = contents
        self.session = session
        self.device_id = device_id
        self.pooling = Pooling(session.slots, contents)
        self.lookup: Lookup | None = None
        self.rows: dict[str, Tensor] = {}  # by table; backward leaves the gradients here

    def consume_all_meta_data(self) -> bytes | None:
        """Returns the `meta` bytes of the `PersiaBatch`, if it had any."""
        return self.contents.meta

    def features(self, mode: PreprocessMode, device: torch.device) -> Features:
        lookup = self.lookup or self.session.read(self.pooling.keys)
        self.rows = {
            table: lookup.rows[table].to(device).detach().requires_grad_(mode == PreprocessMode.TRAIN)
            for table in self.pooling.keys
        }
        arrays = [torch.from_numpy(array.values.copy()).to(device) for array in self.contents.arrays]
        labels = [torch.from_numpy(label.values.copy()).to(device) for label in self.contents.labels]
        return Features(arrays, self.pooling.embed(self.rows), None if mode == PreprocessMode.INFERENCE else labels)


def device_of(device_id: int | None) -> torch.device:
    return torch.device("cpu") if device_id is None or device_id < 0 else torch.device("cuda", device_id)


def _prepare_feature(batch: PersiaTrainingBatch, preprocess_mode: PreprocessMode = PreprocessMode.TRAIN) -> Features:
    """Returns the tensors of a batch outside any `EmbeddingCtx`. It changes no table."""
    return batch.features(preprocess_mode, device_of(batch.device_id))
