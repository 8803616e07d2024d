"""A bundle that lives in memory, so that an estimator needs no folder."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from jagline.trainer.bundles.bundle import MANIFEST, MODEL, Bundle, check_writable
from jagline.trainer.bundles.model import Loading
from jagline.trainer.estimators.isolation import borrowed_generator
from jagline.trainer.runs.sealed_folder import appearing
from jagline.trainer.serving.scoring.predictor import Predictor
from jagline.trainer.storage.locations import LocationLike, location


class HeldBundle:
    """Holds a bundle's files as bytes. A pickle has only those, and the model is loaded from them when it is needed."""

    def __init__(self, bundle: Bundle) -> None:
        self._files = {name: bundle.read(name) for name in bundle.manifest["files"]}
        self._manifest = bundle.manifest

    @cached_property
    def predictor(self) -> Predictor:
        # Building the head draws random initial weights, before the stored ones replace them.
        with tempfile.TemporaryDirectory(prefix="jagline-") as folder, borrowed_generator():
            path = Path(folder, "bundle")
            self.save(path)
            # The bundle comes from this process or from a pickle, and either could already run any code.
            return Predictor(Bundle(path), Loading(allow_custom_head=True))

    def save(self, path: LocationLike) -> None:
        """Writes the bundle as `export` does: whole or not at all, and never over a folder that is no bundle."""
        target = location(path).resolve()
        with appearing(target, check_writable(target, MODEL, "path")) as folder:
            for name, content in self._files.items():
                folder.write(name, content)
            folder.seal(folder.path / MANIFEST, self._manifest)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "predictor"}
