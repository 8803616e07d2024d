"""Chooses which of a log's events validate, and finds reasons why the held-out metrics may be too good."""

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

_FEWEST_NEW_EVENTS = 100  # a cut by time moves later only if this many events still follow it
_FEWEST_USERS = 2000  # a pipeline validates on at least this many users, if the log has them
_SMALLEST_SHARE = 0.05  # an overlap of fewer events than this share earns no caveat


def validation_split(
    interactions: Interactions, config: RunConfig, trained_until: int | None
) -> tuple[Split | None, DataConfig]:
    """Returns the validation split, and `config.data` with the keys that give the same split again.

    `trained_until` is the last second that a parent or the served model has trained on. A cut by time is moved forward
    to it. The new model then learns as much as they did, and is compared with them on events that none of them has
    seen.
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
        # A split by time that was inferred for an earlier log does not apply to this one.
        if data.split_inferred:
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
    """Returns the cut at `trained_until`, if that is later than the split's and enough events follow it."""
    rate = interactions.clock_rate()
    cut = last_tick(trained_until, rate or 1)
    enough = interactions.share_after(cut) * interactions.events >= _FEWEST_NEW_EVENTS
    return cut if rate and cut > split.cuts[0] and enough else None


def caveats(interactions: Interactions, split: Split | None, held_out_parts: list[int]) -> dict[str, list[Caveat]]:
    """Returns, for each held-out split, the reasons why its metrics may be too good.

    `held_out_parts` are the indices in `SPLITS` for which the user has given a log of its own.
    """
    by_split: dict[str, list[Caveat]] = {name: [] for name in SPLITS[1:]}
    if split and not split.cuts and interactions.clock_rate():
        by_split["valid"].append(Caveat("the model has trained on other users' later events", serious=False))
    for part in held_out_parts:
        overlap = interactions.overlap(part)
        of_split = by_split[SPLITS[part]]
        if overlap.repeated >= _SMALLEST_SHARE:
            of_split.append(Caveat(f"{percent(overlap.repeated)} of these events repeat earlier ones"))
        if overlap.before_user >= _SMALLEST_SHARE:
            of_split.append(Caveat(f"{percent(overlap.before_user)} of these events precede their user's history"))
        elif overlap.before_log >= _SMALLEST_SHARE and not of_split:
            clause = f"{percent(overlap.before_log)} of these events precede the last training event"
            of_split.append(Caveat(clause, serious=False))
    return by_split
