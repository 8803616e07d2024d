"""A bundle loaded into memory. This module imports neither torchrec nor FBGEMM."""

import copy
import threading
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from jagline.batches.encode.statistics import Statistics
from jagline.batches.features.columns import InputColumn
from jagline.batches.features.encoder import Encoder
from jagline.configs.common.errors import UserError
from jagline.configs.extensions import own_classes
from jagline.trainer.bundles.bundle import DELTA, ENCODERS, Bundle
from jagline.trainer.bundles.columns import side_columns
from jagline.trainer.bundles.rows import RowReader
from jagline.trainer.bundles.side_arrays import restore_side_table
from jagline.trainer.bundles.weights import Weights
from jagline.trainer.storage.locations import LocationLike
from jagline.trainer.tasks.registry import Tasks


@dataclass(frozen=True)
class Loading:
    """The options for loading a bundle."""

    allow_custom_head: bool = False
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (a device cannot change)
    exact: bool = False  # whether items are searched exactly, however many there are


class LoadedModel:
    """What all loaded bundles share: the encoder, the side tables, and applying deltas.

    It is thread-safe, and every call sees the model either wholly before a delta or wholly after it.
    """

    encoder_class: ClassVar[type[Encoder]] = Encoder
    weights: Weights[Any] | None = None

    def __init__(self, bundle: Bundle, loading: Loading) -> None:
        manifest = bundle.manifest
        config = bundle.config
        if not loading.allow_custom_head and (imported := own_classes(config, scoring=True)):
            raise UserError(
                f"{bundle.path} would import and run {', '.join(sorted(set(imported.values())))}. If you trust that, "
                "pass --allow-custom-head (in Python, allow_custom_head=True)."
            )
        self.config = config
        self.encoder = self.encoder_class(config, Statistics.from_bytes(bundle.read(ENCODERS)))
        self.tasks = Tasks(self.encoder.config)
        self.columns = [InputColumn(**column) for column in manifest["columns"]]
        self.contract = config.data.contract.under(config.data.text)
        self.side_tables = [restore_side_table(side, bundle.arrays(side["file"])) for side in manifest["side_tables"]]
        self.reader = RowReader(self.columns, self.contract, side_columns(config, self.side_tables))
        self._lock = threading.RLock()
        self._take_manifest(manifest)

    def apply(self, path: LocationLike) -> None:
        """Applies the next delta. All of it is read and checked first, so a refused one changes nothing."""
        delta = Bundle(path)
        if delta.kind != DELTA or delta.manifest["parent"] != self.id or self.weights is None:
            raise UserError(
                f"{delta.path} does not follow the model of step {self.step:,}: "
                "it is from another run, or a delta before it is missing."
            )
        with self._lock:
            dense = copy.deepcopy(self.weights.dense)
        change = self.weights.read_change(delta, dense)
        with self._lock:
            self.weights.apply(change)
            self._take_manifest(delta.manifest)
            self._after_delta()

    def _after_delta(self) -> None:
        """Lets a subclass refresh what it derives from the weights. The lock is held."""

    def _take_manifest(self, manifest: dict[str, Any]) -> None:
        self.id: str = manifest["id"]
        self.step: int = manifest["step"]
        # Figures from the model's validation, where the bundle has them. The publishing gate compares later models with
        # them.
        self.skills = manifest.get("skills", {})
        self.shares = manifest.get("shares")
