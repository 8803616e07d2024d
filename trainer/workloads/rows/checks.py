"""Refuses held-out rows that cannot be scored, before any training is spent."""

import numpy as np

from jagline.batches.planning.splits import Selection
from jagline.configs.common.errors import UserError
from jagline.trainer.evaluation.reading import scoring_reader
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.prepared import Prepared


def check_held_out_rows(prepared: Prepared, world: World) -> None:
    """Encodes every validation and test row once. All ranks call it, and each takes a share."""
    config = prepared.encoder.config
    inputs = prepared.inputs
    selections = {"test": Selection.everything(inputs.test) if inputs.test else None}
    if inputs.valid:
        selections["valid"] = Selection.everything(inputs.valid)
    elif config.data.split in ("time", "tail") and not prepared.stream:
        # Rows that other splits hold out lie among the training rows, and are read with the first of those.
        selections["valid"] = inputs.selections(config.data)[1]
    for name, selection in selections.items():
        if selection is None:
            continue
        shares = world.all_gather(_label_ranges(prepared, selection, world))
        if problem := next((share for share in shares if isinstance(share, str)), None):
            raise UserError(problem)
        labels_by_task = [{label for share in shares for label in share[task]} for task in range(len(config.tasks))]
        labels_vary = any(len(labels) > 1 for labels in labels_by_task)
        picks_a_model = config.train.epochs > 1 or config.train.eval_every_steps or prepared.warm
        if name == "valid" and inputs.valid and inputs.valid.rows and picks_a_model and not labels_vary:
            raise UserError(
                f"The rows of {inputs.valid.name} (data.valid) have no labels, or all the same one, so they cannot "
                "pick the best model. Give rows with every class, or leave --valid out to have some split off."
            )


def _label_ranges(prepared: Prepared, selection: Selection, world: World) -> list[list[float]] | str:
    """Returns each task's least and greatest labels among this rank's rows, or else what is wrong with those rows."""
    ranges: list[set[float]] = [set() for _ in prepared.encoder.labels]
    try:
        reader = scoring_reader(selection, prepared.encoder, world, labelled=True)
        for lease in reader.plan.leases(0)[world.rank :: world.size]:
            window = reader.read(lease)
            labels = window.rows.take(window.order[window.order >= 0]).columns["labels"]
            for found, values in zip(ranges, labels.T, strict=True):
                if len(known := values[~np.isnan(values)]):
                    found |= {float(known.min()), float(known.max())}
    except UserError as error:
        return str(error)
    return [sorted(found) for found in ranges]
