"""Settles a job that trains on a log. All ranks turn the log into rows, and rank 0 fits the config."""

import logging

from jagline.batches.encode.statistics import Statistics
from jagline.batches.events.catalogue import Catalogue
from jagline.batches.events.examples import HELD_OUT_FOLD
from jagline.batches.events.fit import AUTO, check_event_config, fit_retrieval, with_event_defaults, with_log_defaults
from jagline.batches.events.opening import LogRules
from jagline.batches.events.traits import LogTraits, check_has_order
from jagline.batches.features.encoder import Encoder
from jagline.batches.schema.explain import summary
from jagline.batches.sources.opening import pinned
from jagline.configs.common.errors import UserError
from jagline.configs.data import Pinned
from jagline.configs.loading import config_values, load_config
from jagline.configs.run import RunConfig
from jagline.trainer.models.registry import SOURCES
from jagline.trainer.retrieval.stored import counted_class, source_class
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.resume import check_same_files, resumed_config
from jagline.trainer.runs.warm_start import describe_changes, warm_config
from jagline.trainer.storage.locations import shown
from jagline.trainer.training.served import guarded_base
from jagline.trainer.training.shared_profile import check_same_view
from jagline.trainer.workloads.base import Job, Settled
from jagline.trainer.workloads.next_item.history import events_of_parent, events_of_served
from jagline.trainer.workloads.next_item.inputs import EventInputs, Logs, Past, event_inputs

log = logging.getLogger("jagline")


def settle_events(job: Job) -> Settled:
    world = job.world
    draft = _draft_config(job)
    check_event_config(draft)
    snapshots = Pinned(**world.broadcast(lambda: pinned(draft).data.pinned.model_dump()))
    draft = draft.replace(data=draft.data.replace(pinned=snapshots))
    if job.warm:
        RunFolder(str(job.given.train.warm_start)).check_head_is_outside(draft)
    _check_sources(draft)
    logs = Logs.open(draft, job.in_memory, LogRules.stored_in(draft))
    check_same_view(logs.files(), world.broadcast(logs.files), world)
    if job.resumed:
        check_same_files(logs.files(), job.resumed)
    parent_events = events_of_parent(job)
    trained_until = None
    if not job.resumed:
        is_guarded, served_until = world.broadcast(lambda: _served_until(draft))
        if is_guarded and draft.data.valid_ratio == 0 and not draft.data.valid:
            log.info(
                "Some events are held out at first, to compare this model with the one in %s.",
                shown(str(draft.publish.to)),
            )
            draft = draft.replace(data=draft.data.replace(valid_ratio=None), train=draft.train.replace(final_pass=True))
        times = [served_until, parent_events.newest if parent_events else None]
        trained_until = max((second for second in times if second is not None), default=None)
    start = job.resumed or job.warm
    past = Past(job.resumed is not None, LogTraits.stored_in(start.statistics) if start else None, trained_until)
    if past.traits:
        check_has_order(past.traits, logs.train)
    inputs = event_inputs(logs, draft, job.run, world, past)
    _check_rows(inputs)
    if job.resumed:
        return Settled(draft, job.resumed.statistics.to_bytes(), inputs, parent_events)
    draft = with_log_defaults(draft, inputs.traits, inputs.summary["events"])
    train = draft.train.replace(final_pass=inputs.summary["final_pass"])
    draft = draft.replace(data=draft.data.replace(**inputs.summary["data"]), train=train)
    config, stored = _fit(draft, inputs, job.warm) if world.is_rank_zero else (draft, b"")
    config = load_config(world.broadcast(lambda: config_values(config)))
    return Settled(config, world.broadcast_bytes(stored), inputs, parent_events)


def final_statistics(encoder: Encoder, inputs: EventInputs) -> Statistics:
    """The encoders with the held-out events counted in, and with rows for the items that only those have."""
    config = encoder.config
    known = encoder.statistics
    with_held_out = inputs.summary["final_fold"] == HELD_OUT_FOLD
    catalogue = inputs.catalogue(str(config.events.item), Catalogue.stored_in(known), with_held_out)
    plain = load_config(config_values(config))
    return fit_retrieval(
        plain, catalogue, inputs.sampled_users(), inputs.summary, inputs.traits, None, known
    ).statistics


def _served_until(config: RunConfig) -> tuple[bool, int | None]:
    """Whether there is a served model to compare with, and the last second that it is known to have trained on."""
    served = guarded_base(config)
    return served is not None, events_of_served(served).newest if served else None


def _draft_config(job: Job) -> RunConfig:
    if job.resumed:
        return resumed_config(job.given, job.resumed)
    if not job.warm:
        return with_event_defaults(job.given)
    if not job.warm.config.events.enabled:
        raise UserError(
            f"train.warm_start: {shown(str(job.given.train.warm_start))} scores rows, and was not trained on a log."
        )
    config = warm_config(job.given, job.warm)
    # The task's label is the item, which `data.label` must not name. An old parent's order of ties is not handed on.
    events = config.events.replace(same_time=job.given.events.same_time or "basket")
    return config.replace(data=config.data.replace(label=job.given.data.label), events=events)


def _check_sources(config: RunConfig) -> None:
    """Before the log is read."""
    names = [name for name in config.events.sources or [] if name != AUTO]
    if config.events.sources and counted_class(config):
        raise UserError(f"A pipeline is built around a head, and model.name is {config.model.name}. Leave it unset.")
    if "popularity" in names:
        raise UserError("events.sources: every pipeline has recent_popularity, which takes the place of popularity.")
    for name in {*names, *(SOURCES.keys() & config.model.options.keys() if config.events.sources else ())}:
        source_class(name, config)


def _check_rows(inputs: EventInputs) -> None:
    counts = inputs.summary
    if not counts.get("train"):
        events = counts["events"]
        users = counts["users"]
        found = "one event per user" if events <= users else f"only {events:,} events of {users:,} users"
        raise UserError(
            f"{inputs.logs.train.source.name} has {found}, so there is no next item to learn. Retrieval needs users "
            "with two events or more, beside those that validate. Check that --user names the user, and not the event."
        )
    for name, held_out in (("valid", inputs.logs.valid), ("test", inputs.logs.test)):
        if held_out and not counts.get(name):
            raise UserError(f"{held_out.source.name} (data.{name}) has no events.")


def _fit(draft: RunConfig, inputs: EventInputs, warm: Checkpoint | None) -> tuple[RunConfig, bytes]:
    known = warm.statistics if warm else None
    counts = inputs.summary
    catalogue = inputs.catalogue(str(draft.events.item), Catalogue.stored_in(known) if known else None)
    fitted = fit_retrieval(
        draft, catalogue, inputs.sampled_users(), counts, inputs.traits, inputs.logs.rules.time, known
    )
    if warm:
        describe_changes(fitted.config, warm)
    untrained = len(catalogue) - catalogue.trained
    log.info(
        "The log has %s events of %s users. The catalogue has %s items%s.",
        f"{counts['events']:,}",
        f"{counts['users']:,}",
        f"{len(catalogue):,}",
        f", of which {untrained:,} have no training event" if untrained else "",
    )
    events = fitted.config.events
    for line in inputs.traits.describe(events.target or []):
        log.info("  %s", line)
    had = f"had as {' or '.join(events.target)}" if events.target else "had"
    log.info("Lists %s the items that a user has %s.", "leave out" if events.exclude_seen else "may repeat", had)
    if counts["split"]:
        log.info("%s", counts["split"])
    if len(fitted.config.features) > 1:
        for line in summary(fitted):
            log.info("%s", line)
    return fitted.config, fitted.statistics.to_bytes()
