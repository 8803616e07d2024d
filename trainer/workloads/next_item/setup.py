"""Settles a job that trains retrieval on a log. All ranks turn the log into rows, and rank 0 fits the config."""

import logging
from collections.abc import Mapping
from typing import Any

from jagline.batches.events.fit import check_event_config, fit_retrieval, with_event_defaults
from jagline.batches.schema.explain import summary
from jagline.configs.common.errors import UserError
from jagline.configs.loading import config_values, load_config
from jagline.configs.run import RunConfig
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.resume import check_same_files, resumed_config
from jagline.trainer.runs.warm_start import describe_changes, warm_config
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.shared_profile import check_same_view
from jagline.trainer.workloads.next_item.inputs import EVENTS_FOLDER, EventInputs, event_inputs, open_logs

log = logging.getLogger("jagline")


def settle_events(
    given: RunConfig,
    in_memory: Mapping[str, Any],
    run: RunFolder,
    world: World,
    resumed: Checkpoint | None,
    warm: Checkpoint | None,
) -> tuple[RunConfig, bytes, EventInputs]:
    """The resolved config, the encoders and the rows, on every rank."""
    if warm and not warm.config.events.enabled:
        raise UserError(f"train.warm_start: {given.train.warm_start} scores rows, and was not trained on a log.")
    draft = (
        resumed_config(given, resumed) if resumed else warm_config(given, warm) if warm else with_event_defaults(given)
    )
    check_event_config(draft)
    logs = open_logs(draft, in_memory)
    check_same_view(logs.files(), world.broadcast(logs.files), world)
    if resumed:
        check_same_files(logs.files(), resumed)
    elif warm:
        RunFolder(str(given.train.warm_start)).check_head_is_outside(draft)
    inputs = event_inputs(logs, draft, run.path / EVENTS_FOLDER, world, reuse=resumed is not None)
    _check_rows(inputs)
    if resumed:
        return draft, resumed.statistics.to_bytes(), inputs
    config, stored = _fit(draft, inputs, warm) if world.is_rank_zero else (draft, b"")
    return load_config(world.broadcast(lambda: config_values(config))), world.broadcast_bytes(stored), inputs


def _check_rows(inputs: EventInputs) -> None:
    logs, counts = inputs.logs, inputs.summary
    if not counts.get("train"):
        events, users = logs.train.rows, counts["users"]
        found = "one event per user" if events <= users else f"only {events:,} events of {users:,} users"
        raise UserError(
            f"{logs.train.name} has {found}, so there is no next item to learn. Retrieval needs users with two events "
            "or more, beside those that validate. Check that --user names the user, and not the event."
        )
    for name, source in (("valid", logs.valid), ("test", logs.test)):
        if source and not counts.get(name):
            raise UserError(f"{source.name} (data.{name}) has no events.")


def _fit(draft: RunConfig, inputs: EventInputs, warm: Checkpoint | None) -> tuple[RunConfig, bytes]:
    catalogue, counts = inputs.catalogue(str(draft.events.item)), inputs.summary
    fitted = fit_retrieval(draft, catalogue, inputs.sampled_users(), counts, warm.statistics if warm else None)
    if warm:
        describe_changes(fitted.config, warm)
    new = len(catalogue) - catalogue.trained
    log.info(
        "The log has %s events of %s users. The catalogue has %s items%s.",
        f"{inputs.logs.train.rows:,}",
        f"{counts['users']:,}",
        f"{len(catalogue):,}",
        f", of which {new:,} have no training event" * bool(new),
    )
    if len(fitted.config.features) > 1:
        for line in summary(fitted):
            log.info("%s", line)
    return fitted.config, fitted.statistics.to_bytes()
