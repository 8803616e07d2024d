"""`tune` in Python. Heavy imports wait until the input has been checked."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from jagline.configs.common.errors import UserError
from jagline.configs.common.extras import require_extra
from jagline.configs.loading import ConfigLike, Overrides
from jagline.configs.publish import PublishConfig
from jagline.trainer.runs.files import locked
from jagline.trainer.runs.inputs import Data, PathLike, training_config
from jagline.trainer.runs.outputs import check_folder
from jagline.trainer.runtime.console import configure_logging
from jagline.trainer.storage.locations import location


def tune(
    config: ConfigLike = None,
    overrides: Overrides = (),
    *,
    out: PathLike,
    data: Data = None,
    valid: Data = None,
    label: str | Sequence[str] | None = None,
    trials: int = 20,
    space: Mapping[str, Any] | PathLike | None = None,
    events: Data = None,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    type: str | None = None,
    target: str | Sequence[str] | None = None,
    weight: str | None = None,
    items: Data = None,
) -> dict[str, Any]:
    """Searches until the folder `out` holds `trials` trials, and leaves the best as the run `out/best`.

    `space` maps config keys to a list of choices or to `{"low", "high", "log"}`, or is a YAML file that does.
    Returns the `trials`, the number of the `best`, and its `metrics`.
    """
    configure_logging()
    roles = {"user": user, "item": item, "time": time, "type": type, "target": target, "weight": weight}
    given, in_memory = training_config(config, overrides, label, data, events, roles, valid=valid, items=items)
    given = given.replace(data=given.data.replace(test=[]), publish=PublishConfig())
    if trials < 1:
        raise UserError("A search needs at least one trial.")
    if given.data.is_stream or os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError(
            "Tuning reads its rows many times, in one process. Give it files, and start it without torchrun."
        )
    if given.data.valid_ratio == 0 and not given.data.valid:
        raise UserError("Tuning needs validation rows. Pass --valid, or raise data.valid_ratio.")
    require_extra("tune", "Tuning", "optuna", "matplotlib")
    import optuna

    from jagline.trainer.tuning.space import load_space

    checked = load_space(space, given)
    from jagline.trainer.tuning.study import MARKER, Study

    check_folder(folder := location(out), lambda path: (path / MARKER).is_file())
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with locked(folder, "--out"):
            return Study(folder, given, in_memory, checked).run(trials)
    finally:
        optuna.logging.set_verbosity(verbosity)
