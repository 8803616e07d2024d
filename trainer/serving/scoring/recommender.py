"""Recommends items to one user at a time with a stored model. Imports neither torchrec nor FBGEMM."""

import os

from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.runtime.single_process import device_named
from jagline.trainer.workloads.next_item.workload import NextItem
from jagline.trainer.workloads.stored import open_model


class Recommender(ItemModel):
    """A model that recommends items, in memory. Threads may share it.

    Example:
        >>> items, scores = Recommender.load("retriever").recommend(["sku-3", "sku-17"], top_k=5)
    """

    @staticmethod
    def load(path: str | os.PathLike[str], allow_custom_head: bool = False, device: str = "cpu") -> "Recommender":
        """Loads a model.

        Args:
            path: An exported bundle, a folder that training publishes to, or a run.
            allow_custom_head: Whether a bundle may import the classes of yours that it names.
            device: Where a trained head searches: `cpu`, `cuda`, or `auto` for a GPU if there is one.

        Raises:
            UserError: If `path` holds no model, a damaged one, or one that scores rows.
        """
        stored = open_model(path, (), allow_custom_head)
        stored.workload.require(NextItem, path)
        return stored.load(Recommender, device_named(device))
