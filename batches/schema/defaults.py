"""Defaults that follow from the size of the data."""

import math
import sys

from jagline.configs.run import RunConfig, TrainConfig

_WINDOW_BYTES = 128 << 20
_SEQUENCE_ENTRIES_PER_BATCH = 4_000_000  # Each entry takes memory for an embedding and its gradient.


def power_of_two(value: float, low: int, high: int = sys.maxsize) -> int:
    """Returns `value` rounded down to a power of two, and clamped to the bounds."""
    return min(max(1 << int(math.log2(max(value, 1))), low), high)


def is_resolved(config: RunConfig) -> bool:
    """Returns whether a run wrote this config. It must repeat that run, so it gets no newer defaults."""
    return not config.data.infer and config.data.window_rows is not None and config.data.split is not None


def window_rows(row_bytes: float) -> int:
    """Returns the default number of rows in a shuffle window."""
    return power_of_two(_WINDOW_BYTES / max(row_bytes, 1), 4096, 1 << 20)


def with_epochs(train: TrainConfig, rows: int, validates: bool) -> TrainConfig:
    """Fills in the number of epochs, if it is unset."""
    # With a validation set, early stopping ends the run; without one, more than a few passes overfit the tables.
    passes = round(20e6 / rows) if validates else round(3e6 / rows)
    epochs = min(max(passes, 1), 20 if validates else 3)
    if train.max_steps is not None:
        epochs = math.ceil(train.max_steps / math.ceil(rows / (train.batch_size or 1)))
    return train.replace(epochs=train.epochs or epochs)


def with_training(config: RunConfig, rows: int, validates: bool, longest_request: int = 1) -> RunConfig:
    """Fills in the batch size, the epochs, the embedding width and other unset keys, for `rows` training rows."""
    train = config.train
    embedding = config.embedding
    entries = sum(len(sequence.columns) * (sequence.max_length or 1) for sequence in config.sequences.values())
    largest = min(1.5 * math.sqrt(rows), rows / 30, _SEQUENCE_ENTRIES_PER_BATCH / max(entries, 1))
    listwise = config.listwise_tasks
    smallest = power_of_two(2 * longest_request - 1, 128, 8192) if listwise else 16
    batch_size = train.batch_size or power_of_two(largest, smallest, 8192)
    if listwise and config.data.group and train.monitor is None:
        train = train.replace(monitor="ndcg@10" if len(config.tasks) == 1 else f"{listwise[0]}/ndcg@10")
    model = config.model
    if model.name == "gated" and model.gate_penalty is None:
        # As in the lasso: an input must earn more than chance alone would give it with this many rows.
        model = model.replace(gate_penalty=float(f"{min(0.1 / math.sqrt(rows), 1e-3):.1g}"))
    return config.replace(
        model=model,
        train=with_epochs(train.replace(batch_size=batch_size), rows, validates),
        embedding=embedding.replace(dim=embedding.dim or (16 if rows < 50_000_000 else 32)),
    )
