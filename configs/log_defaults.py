"""The defaults of a run on a log of events, where they differ from those for labelled rows.

`batches/events/fit.py` applies these tables, and the config reference prints them.
"""

from typing import Any

AUTO = "auto"  # In `events.sources`, this stands for the sources that suit the log.

EVERY_LOG: dict[str, Any] = {
    "events.negatives": 512,
    "events.in_batch_negatives": 128,
    "events.same_time": "basket",
    "embedding.dim": 64,
    "embedding.init_range": [-0.03, 0.03],
    "model.temperature": 0.07,
    "train.decay": "cosine",
    "train.decay_to": 0.05,
    "train.patience": 4,
}
WINDOW_ROWS = 1 << 18  # the default of `data.window_rows`
# A run fits a whole pipeline unless the user names one model.
UNNAMED_MODEL: dict[str, Any] = {"events.sources": [AUTO]}
VALID_USERS = 50_000
VALID_USERS_IN_PIPELINE = 10_000

SHORT_HISTORIES: dict[str, Any] = {
    "model.name": "sasrec",
    "events.max_length": 50,
    "model.blocks": 1,
    "model.dropout": 0.4,
    "train.optimizer.lr": 0.003,
}
LONG_HISTORIES: dict[str, Any] = {
    "model.name": "esasrec",
    "events.max_length": 100,
    "model.blocks": 2,
    "model.dropout": 0.1,
    "train.optimizer.lr": 0.005,
}
# A log has long histories if it is ordered, and meets all three of these limits.
LONG_HISTORY_BASKETS = 40  # A user has at least this many baskets, on average.
LARGE_BASKET_EVENTS = 4  # A basket has fewer events than this. A window would hold few larger ones, in no real order.
LONG_HISTORY_EVENTS = 100_000  # The log has at least this many events. The larger head would memorise fewer.

ATTENDING_HEADS = ("sasrec", "esasrec", "hstu")
# Of the keys that depend on the length of histories, these are set only for `ATTENDING_HEADS`.
ATTENTION_KEYS = ("model.blocks",)
_ATTENTION: dict[str, Any] = {"model.attention_heads": 2, "events.user_features": []}
BY_HEAD: dict[str, dict[str, Any]] = {
    "sasrec": _ATTENTION | {"model.expansion": 2},
    "esasrec": _ATTENTION | {"model.expansion": 2},
    "hstu": _ATTENTION,
    "two_tower": {"model.hidden": [128]},
}
# These replace `embedding.*` in the table of item IDs, so that every item with an event gets a row of its own.
ITEM_TABLE: dict[str, Any] = {"min_count": 1, "unseen_rate": 0.0}

# These keys have no fixed default: each run works them out from its log.
FROM_THE_LOG = (
    "data.split",
    "events.exclude_seen",
    "train.epochs",
    "train.batch_size",
    "train.eval_every_epochs",
    "train.final_pass",
)
# These keys are for labelled rows, and a run on a log refuses them.
REFUSED_KEYS = (
    *("tasks", "sequences", "transforms"),
    *(f"data.{key}" for key in ("label", "weight", "joins", "group", "time")),
    *(f"train.{key}" for key in ("search", "calibrate", "compile")),
)
