"""Lets the other ranks take their share of the profile pass while rank 0 fits the config."""

import json
from collections.abc import Mapping
from typing import Any

from jagline.batches.schema.profiling import Ranks, help_profile
from jagline.batches.sources.base import Source
from jagline.configs.common.errors import UserError
from jagline.configs.loading import config_values, load_config
from jagline.configs.run import RunConfig
from jagline.trainer.runs.inputs import Inputs
from jagline.trainer.runtime.distributed import World


def invite(world: World, config: RunConfig, train: Source) -> Ranks:
    """Asks the other ranks to help. Rank 0 calls it, with the config by which it opened `train`."""
    invitation = {"config": config_values(config), "files": Inputs(train, None, None).files()}
    world.broadcast_bytes(json.dumps(invitation).encode())
    return _ranks(world)


def dismiss(world: World) -> None:
    """Ends the other ranks' wait. Rank 0 calls it exactly once, whether or not it has invited them."""
    world.broadcast_bytes(b"")


def help_rank_zero(world: World, in_memory: Mapping[str, Any]) -> Source | None:
    """Profiles rows on a rank other than 0 until it is dismissed. Returns the training rows if it opened them."""
    if not (content := world.broadcast_bytes()):
        return None
    invitation = json.loads(content)
    train = Inputs.open_train(load_config(invitation["config"]), in_memory)
    check_same_view(Inputs(train, None, None).files(), invitation["files"], world)
    help_profile(train, _ranks(world))
    return train


def check_same_view(files: Mapping[str, Any], of_rank_zero: Mapping[str, Any], world: World) -> None:
    if files != of_rank_zero:
        raise UserError(
            f"Rank {world.rank} sees other input files than rank 0. Every rank needs the same data at the same paths."
        )


def _ranks(world: World) -> Ranks:
    return Ranks(world.rank, world.size, world.cores, world.broadcast_bytes, world.gather_bytes)
