"""Carries a parent's head over to a model that has other features or more tasks."""

import torch
from torch import Tensor

from jagline.batches.features.encoder import Encoder
from jagline.configs.common.errors import UserError
from jagline.trainer.models.registry import build_head
from jagline.trainer.network.embedder import shapes_of
from jagline.trainer.network.transfer import HeadInputs, transferred
from jagline.trainer.tasks.registry import Tasks
from jagline.trainer.training.warm_start import MisfitError, weight_shapes


def carried_head(stored: dict[str, Tensor], parent: Encoder, child: Encoder) -> dict[str, Tensor]:
    """Returns the weights under which the child's head scores as the parent's did with `stored`."""
    config = child.config
    old, new = (HeadInputs(model.layout, shapes_of(model.layout, Tasks(model.config))) for model in (parent, child))
    if _names(old) == _names(new):
        return stored
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.train.seed)  # every rank must make the same new weights
        try:
            trained = build_head(old.shapes, config.model)
        except UserError:  # its keys name one of the new inputs
            raise MisfitError(inputs_too=False) from None
        if weight_shapes(trained.state_dict()) != weight_shapes(stored):
            raise MisfitError(inputs_too=False)
        trained.load_state_dict(stored)
        if (state := transferred(trained, old, new, config.model)) is None:
            raise MisfitError(inputs_too=True)
    return dict(state)


def _names(inputs: HeadInputs) -> tuple[object, ...]:
    """Returns the names of all the head's inputs and outputs, to compare two heads by."""
    sequences = tuple((spec.name, spec.id_columns, spec.number_columns) for spec in inputs.layout.sequences)
    return inputs.shapes.fields, tuple(inputs.dense), sequences, inputs.shapes.tasks
