"""Sets up a job that trains on a log.

All ranks turn the log into rows, and then rank 0 fits the config and encoders.
"""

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
from jagline.trainer.workloads.base import Job, ResolvedJob
from jagline.trainer.workloads.next_item.history import events_of_parent, events_of_served
from jagline.trainer.workloads.next_item.inputs import EventInputs, Logs, Past, event_inputs

log = logging.getLogger("jagline")


def resolve_events(job: Job) -> ResolvedJob:
    """Returns the job's resolved config, its fitted encoders and its rows. All ranks must call it."""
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
        has_served_model, served_until = world.broadcast(lambda: _served_until(draft))
        if has_served_model:
            draft = _with_validation_for_gate(draft)
        times = [served_until, parent_events.newest if parent_events else None]
        trained_until = max((second for second in times if second is not None), default=None)
    earlier_model = job.resumed or job.warm
    earlier_traits = LogTraits.stored_in(earlier_model.statistics) if earlier_model else None
    if earlier_traits:
        check_has_order(earlier_traits, logs.train)
    inputs = event_inputs(logs, draft, job.run, world, Past(job.resumed is not None, earlier_traits, trained_until))
    _check_rows(inputs)
    if job.resumed:
        return ResolvedJob(draft, job.resumed.statistics.to_bytes(), inputs, parent_events)

    draft = with_log_defaults(draft, inputs.traits, inputs.summary["events"])
    train = draft.train.replace(final_pass=inputs.summary["final_pass"])
    draft = draft.replace(data=draft.data.replace(**inputs.summary["data"]), train=train)
    config, statistics = _fit(draft, inputs, job.warm) if world.is_rank_zero else (draft, b"")
    config = load_config(world.broadcast(lambda: config_values(config)))
    return ResolvedJob(config, world.broadcast_bytes(statistics), inputs, parent_events)


def _with_validation_for_gate(config: RunConfig) -> RunConfig:
    """Turns validation on, as the publishing gate needs it. A final pass then trains on the held-out events."""
    if config.data.valid_ratio != 0 or config.data.valid:
        return config
    log.info(
        "Some events are held out at first, to compare this model with the one in %s.", shown(str(config.publish.to))
    )
    return config.replace(data=config.data.replace(valid_ratio=None), train=config.train.replace(final_pass=True))


def final_statistics(encoder: Encoder, inputs: EventInputs) -> Statistics:
    """Returns the final pass's encoders.

    They count the held-out events too, and have rows for items that occur only there.
    """
    config = encoder.config
    earlier = encoder.statistics
    with_held_out = inputs.summary["final_fold"] == HELD_OUT_FOLD
    catalogue = inputs.catalogue(str(config.events.item), Catalogue.stored_in(earlier), with_held_out)
    unresolved = load_config(config_values(config))
    return fit_retrieval(
        unresolved, catalogue, inputs.sampled_users(), inputs.summary, inputs.traits, None, earlier
    ).statistics


def _served_until(config: RunConfig) -> tuple[bool, int | None]:
    """Returns whether there is a served model to compare with, and the last second that it trained on, if known."""
    served = guarded_base(config)
    return served is not None, events_of_served(served).newest if served else None


def _draft_config(job: Job) -> RunConfig:
    """Returns the job's config as far as it is known before the log is read."""
    if job.resumed:
        return resumed_config(job.given, job.resumed)
    if not job.warm:
        return with_event_defaults(job.given)
    if not job.warm.config.events.enabled:
        raise UserError(
            f"train.warm_start: {shown(str(job.given.train.warm_start))} scores rows, and was not trained on a log."
        )
    config = warm_config(job.given, job.warm)
    # A parent from an earlier release ordered events of one time by hash. That is not inherited.
    events = config.events.replace(same_time=job.given.events.same_time or "basket")
    # `warm_config` lists the task's label in `data.label`. Here that label is the item, which `data.label` must not
    # name.
    return config.replace(data=config.data.replace(label=job.given.data.label), events=events)


def _check_sources(config: RunConfig) -> None:
    """Checks the names and options of the pipeline's sources, which needs no data."""
    names = [name for name in config.events.sources or [] if name != AUTO]
    if config.events.sources and counted_class(config):
        raise UserError(f"A pipeline is built around a head, and model.name is {config.model.name}. Leave it unset.")
    if "popularity" in names:
        raise UserError("events.sources: every pipeline has recent_popularity, which takes the place of popularity.")
    with_options = SOURCES.keys() & config.model.options.keys() if config.events.sources else set()
    for name in {*names, *with_options}:
        source_class(name, config)


def _check_rows(inputs: EventInputs) -> None:
    """Refuses a log that gave no training rows, and a held-out log that gave none."""
    counts = inputs.summary
    if not counts.get("train"):
        events = counts["events"]
        users = counts["users"]
        amount = "one event per user" if events <= users else f"only {events:,} events of {users:,} users"
        raise UserError(
            f"{inputs.logs.train.source.name} has {amount}, so there is no next item to learn. Retrieval needs users "
            "with two events or more, beside those that validate. Check that --user names the user, and not the event."
        )
    for name, held_out in (("valid", inputs.logs.valid), ("test", inputs.logs.test)):
        if held_out and not counts.get(name):
            raise UserError(f"{held_out.source.name} (data.{name}) has no events.")


def _fit(draft: RunConfig, inputs: EventInputs, warm: Checkpoint | None) -> tuple[RunConfig, bytes]:
    """Returns the resolved config and the fitted encoders' bytes, and logs what was found."""
    parent = warm.statistics if warm else None
    catalogue = inputs.catalogue(str(draft.events.item), Catalogue.stored_in(parent) if parent else None)
    fitted = fit_retrieval(
        draft, catalogue, inputs.sampled_users(), inputs.summary, inputs.traits, inputs.logs.rules.time, parent
    )
    if warm:
        describe_changes(fitted.config, warm)
    _describe_log(inputs, catalogue, fitted.config)
    if len(fitted.config.features) > 1:
        for line in summary(fitted):
            log.info("%s", line)
    return fitted.config, fitted.statistics.to_bytes()


def _describe_log(inputs: EventInputs, catalogue: Catalogue, config: RunConfig) -> None:
    counts = inputs.summary
    untrained = len(catalogue) - catalogue.trained
    log.info(
        "The log has %s events of %s users. The catalogue has %s items%s.",
        f"{counts['events']:,}",
        f"{counts['users']:,}",
        f"{len(catalogue):,}",
        f", of which {untrained:,} have no training event" if untrained else "",
    )
    events = config.events
    for line in inputs.traits.describe(events.target or []):
        log.info("  %s", line)
    had = f"had as {' or '.join(events.target)}" if events.target else "had"
    log.info("Lists %s the items that a user has %s.", "leave out" if events.exclude_seen else "may repeat", had)
    if counts["split"]:
        log.info("%s", counts["split"])
