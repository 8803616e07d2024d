"""The Python function `tune`. Heavy imports wait until its input has been checked."""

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
    """Searches for better settings with Optuna, and leaves the best trial as the run `out/best`.

    Trial 0 is the run that `train` would make. Call it again with the same arguments to resume, or with more `trials`
    to go on. Test rows are never opened, and nothing is published.

    Args:
        config: A YAML file, a dict or a `RunConfig`. Whatever it leaves unset is inferred from the data.
        overrides: Settings that override it, such as `["train.epochs=3"]`.
        out: The folder or URI of the search.
        data: The training rows, as files or a frame.
        valid: The validation rows. By default they are split off `data`.
        label: The label column, or several.
        trials: The number of trials that `out` should hold in the end.
        space: A dict that maps config keys to a list of choices or to `{"low", "high", "log"}`, or a YAML file that
            does. By default it lies around trial 0, and leaves out the keys that you have set.
        events: A log of events, in place of `data`.
        user: The log's user column.
        item: The log's item column.
        time: The log's time column.
        type: The log's column of event types.
        target: The type or types of event to predict.
        weight: The log's column of weights.
        items: A table of the items' attributes.

    Returns:
        A dict with the `trials`, the number of the `best`, and that run's `metrics`. It also has the `space`, the name
        of the `monitor` by which trials are compared, and `higher_is_better`.

    Raises:
        UserError: If the `tune` extra is missing, the space is not valid, there are no validation rows, or `out` holds
            a different search. A trial that fails is only recorded as failed.

    Example:
        ```python
        from jagline.trainer import tune

        space = {"model.dropout": [0.0, 0.2]}
        result = tune(None, ["train.epochs=1"], data="train.parquet", label="label", trials=2, space=space, out="tuned")
        print(result["best"], result["metrics"]["valid"]["auc"])
        ```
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

    folder = location(out)
    check_folder(folder, lambda path: (path / MARKER).is_file())
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with locked(folder, "--out"):
            return Study(folder, given, in_memory, checked).run(trials)
    finally:
        optuna.logging.set_verbosity(verbosity)
