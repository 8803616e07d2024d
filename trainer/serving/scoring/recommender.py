"""Recommends items to one user at a time with a stored model. Imports neither torchrec nor FBGEMM."""

import os

from jagline.trainer.retrieval.model import ItemModel
from jagline.trainer.runtime.single_process import device_named
from jagline.trainer.workloads.next_item.workload import NextItem
from jagline.trainer.workloads.stored import open_model


class Recommender(ItemModel):
    """A trained model in memory, which recommends items. Get one from `Recommender.load`. Threads may share it.

    `recommend` makes one user's list, `similar` finds the items that are most like one, and `update_items` adds items
    or changes their columns.

    Example:
        ```python
        import pandas as pd

        from jagline.trainer import Recommender, train

        events = [(user, (user + step) % 20, step) for user in range(100) for step in range(8)]
        log = pd.DataFrame(events, columns=["user", "item", "time"])
        train({"model": {"name": "item_knn"}}, events=log, user="user", item="item", time="time", out="runs/knn")

        recommender = Recommender.load("runs/knn")
        items, scores = recommender.recommend([3, 4, 5], top_k=5)
        recommender.update_items([{"item": 6, "in_stock": True}, {"item": 7, "in_stock": False}])
        items, scores = recommender.similar(5, top_k=3, where={"in_stock": True})
        ```
    """

    @staticmethod
    def load(path: str | os.PathLike[str], allow_custom_head: bool = False, device: str = "cpu") -> "Recommender":
        """Loads a model.

        Args:
            path: An exported bundle, a folder that training publishes to, or a run.
            allow_custom_head: Whether a bundle may import the classes of yours that it names.
            device: Where a trained head searches: `cpu`, `cuda`, or `auto` for a GPU if there is one.

        Returns:
            The model, ready to recommend.

        Raises:
            UserError: If `path` holds no model, a damaged one, or one that scores rows.
        """
        stored = open_model(path, (), allow_custom_head)
        stored.workload.require(NextItem, path)
        return stored.load(Recommender, device_named(device))
