"""Which of a log's events validate, and what would make the figures of held-out events flatter."""

from dataclasses import replace
from typing import Any

from jagline.batches.events.examples import SPLITS
from jagline.batches.events.interactions import RANKER_USERS, Interactions, last_tick
from jagline.batches.events.split import Split
from jagline.configs.data import DataConfig
from jagline.configs.resolved import ResolvedEvents
from jagline.configs.run import RunConfig
from jagline.trainer.text import percent
from jagline.trainer.training.findings import Caveat

_FEWEST_NEW_EVENTS = 100
_FEWEST_USERS = 2000
_SMALLEST_SHARE = 0.05


def validation_split(
    interactions: Interactions, config: RunConfig, trained_until: int | None
) -> tuple[Split | None, DataConfig]:
    """The split, and `config.data` with the keys that make the same one again.

    `trained_until` is the last second that a parent or the served model has trained on. A cut by time moves up to it,
    so that the new model learns as much as they did, and is compared with them on events that none has seen.
    """
    data = config.data
    events = ResolvedEvents.of(config)
    if data.valid_ratio == 0:
        return None, data
    unit: Any = "event" if events.same_time == "hash" else None
    split = interactions.split(1, data, unit)
    if not split.cuts:
        users = interactions.users()
        # A pipeline's ranker learns from the other users, unless so few would be left to measure.
        left_by_ranker = max(1 - RANKER_USERS, _FEWEST_USERS / users) if events.sources else 1.0
        share = min(data.valid_ratio or left_by_ranker, events.valid_users / users, 1.0)
        if data.split_inferred:  # for another log, which could be cut by time
            data = data.replace(split=None, split_inferred=None)
        return replace(split, user_share=share), data
    if data.split is None:
        data = data.replace(split="time", split_inferred=True)
    if trained_until is not None and data.valid_ratio is None and data.split_after is None:
        later = interactions.ranks.broadcast(lambda: _later_cut(interactions, split, trained_until))
        if later is not None:
            split = replace(split, cuts=(later,))
            data = data.replace(split_after=trained_until)
    if unit is None:
        split = replace(split, user_share=min(events.valid_users / max(interactions.users(split.cuts[0]), 1), 1.0))
    return split, data


def _later_cut(interactions: Interactions, split: Split, trained_until: int) -> int | None:
    rate = interactions.clock_rate()
    cut = last_tick(trained_until, rate or 1)
    enough = interactions.share_after(cut) * interactions.events >= _FEWEST_NEW_EVENTS
    return cut if rate and cut > split.cuts[0] and enough else None


def caveats(interactions: Interactions, split: Split | None, given: list[int]) -> dict[str, list[Caveat]]:
    """By split, why its figures may flatter. `given` are the parts that the user has named held-out logs for."""
    found: dict[str, list[Caveat]] = {name: [] for name in SPLITS[1:]}
    if split and not split.cuts and interactions.clock_rate():
        found["valid"].append(Caveat("the model has trained on other users' later events", serious=False))
    for part in given:
        overlap = interactions.overlap(part)
        of_split = found[SPLITS[part]]
        if overlap.repeated >= _SMALLEST_SHARE:
            of_split.append(Caveat(f"{percent(overlap.repeated)} of these events repeat earlier ones"))
        if overlap.before_user >= _SMALLEST_SHARE:
            of_split.append(Caveat(f"{percent(overlap.before_user)} of these events precede their user's history"))
        elif overlap.before_log >= _SMALLEST_SHARE and not of_split:
            clause = f"{percent(overlap.before_log)} of these events precede the last training event"
            of_split.append(Caveat(clause, serious=False))
    return found
