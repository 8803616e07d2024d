"""The whole config of a run, and its sections `train` and `checkpoint`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jagline.configs.common.registry import class_name
from jagline.configs.data import DataConfig, FeatureConfig, SequenceConfig
from jagline.configs.embedding import EmbeddingConfig
from jagline.configs.events import EventsConfig
from jagline.configs.model import ModelConfig
from jagline.configs.prepare import PrepareConfig
from jagline.configs.publish import PublishConfig
from jagline.configs.section import Flag, Name, Names, Section, as_list
from jagline.configs.tasks import TaskConfig
from jagline.configs.transforms import TransformConfig


class DenseOptimizerConfig(Section):
    name: Literal["adamw", "adam", "adagrad", "sgd"] = Field(
        "adamw", description="The optimizer of the head, which is all of the model but its embedding tables."
    )
    lr: float = Field(1e-3, ge=0, description="The head's learning rate.")
    weight_decay: float = Field(0.0, ge=0, description="The head's weight decay.")


def _callbacks(value: Any) -> list[Any]:
    """Returns `train.callbacks` as a list, in which any class is replaced by its `module:Class` name."""
    entries = as_list(value)
    for index, entry in enumerate(entries):
        name = class_name(entry.get("name") if isinstance(entry, dict) else entry)
        if not isinstance(name, str):
            raise ValueError("each must be a name, or a `name` with options, such as {name: mlflow, experiment: ads}")
        entries[index] = entry | {"name": name} if isinstance(entry, dict) else name
    return entries


class TrainConfig(Section):
    epochs: int | None = Field(
        None, ge=1, description="The most passes over the data. When unset, it is chosen from the size of the data."
    )
    max_steps: int | None = Field(None, ge=1, description="The most steps to train for, over all epochs.")
    batch_size: int | None = Field(
        None,
        ge=1,
        description="The rows in each step, over all ranks. When unset, it is chosen from the size of the data.",
    )
    seed: int = Field(0, ge=0, lt=2**63, description="The seed of the initial weights, the shuffle and dropout.")
    patience: int | None = Field(
        2,
        ge=1,
        description="Training stops after this many validations without a gain. With `null` it never stops early.",
    )
    monitor: str | None = Field(
        None,
        description="The validation metric that picks the best model, or `TASK/METRIC` for that of one task. When "
        "unset it is `auc`, `rmse` or `logloss` by the task's type, `loss` for tasks that differ in type or units, "
        "and `ndcg@10` for a log. If no key of the model or of its training is set, `logloss` takes the place of "
        "`auc`.",
    )
    metrics: Names = Field([], description="More metrics to measure, such as `ndcg@5`, or your own as `module:Class`.")
    eval_every_steps: int | None = Field(
        None,
        ge=1,
        description="The model is validated after every this many steps, as well as at the end of each epoch.",
    )
    search: Flag | None = Field(
        None,
        description="Whether to try a few ways to train, and keep the one that validates best. When unset, the search "
        "runs on small data, unless a key of the model or of its training is set.",
    )
    calibrate: Flag | None = Field(
        None,
        description="Whether a scale and a shift of the model's outputs are fitted at each validation. When unset, "
        "they are if there are validation rows.",
    )
    final_pass: Flag | Literal["tallies"] | None = Field(
        None,
        description="Whether the best model, once it has been measured, also trains on the rows that were split off. "
        "When unset it does after a split by time, and in a pipeline on a log. With `tallies`, only its counts and "
        "label rates learn from those rows; a split by time or a log takes that as `true`.",
    )
    average_steps: int | None = Field(
        None,
        ge=0,
        description="The model scores with the head's weights averaged over about this many steps. With 0 it uses the "
        "latest weights.",
    )
    eval_every_epochs: int | None = Field(
        None, ge=1, description="The model is validated only after every this many epochs, and after the last."
    )
    optimizer: DenseOptimizerConfig = DenseOptimizerConfig()
    warmup_steps: int = Field(0, ge=0, description="The number of steps over which all learning rates rise from zero.")
    decay: Literal["none", "linear", "cosine", "plateau"] = Field(
        "none",
        description="How all learning rates fall. `linear` and `cosine` lower them over the whole run, and `plateau` "
        "after each validation without a gain.",
    )
    decay_to: float = Field(
        0.1,
        ge=0,
        le=1,
        description="The share of the learning rates that is left at the end or, with `plateau`, after each lowering.",
    )
    clip_norm: float | None = Field(None, gt=0, description="The norm to which the head's gradient is clipped.")
    loss: Literal["bce", "focal", "softmax"] = Field(
        "bce",
        description="The loss of binary tasks: binary cross-entropy, focal loss, or a softmax over the rows of each "
        "`data.request`.",
    )
    focal_alpha: float = Field(0.1, ge=0, le=1, description="In the focal loss, the weight of positive rows.")
    focal_gamma: float = Field(2.0, ge=0, description="In the focal loss, how strongly easy rows are discounted.")
    precision: Literal["fp32", "tf32", "bf16"] = Field(
        "fp32",
        description="The precision of the head's arithmetic. `tf32` allows TF32 matrix products on GPUs, and `bf16` "
        "turns on mixed precision.",
    )
    run_ahead: int | None = Field(
        None,
        ge=0,
        le=16,
        description="How many steps the host may run ahead of the device. When unset it is 2 on a GPU, and 0 on a CPU.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="The device to train on. `auto` takes a GPU if there is one."
    )
    threads: int | None = Field(
        None,
        ge=1,
        description="The compute threads of each rank. When unset, a rank takes its share of the cores, or one thread "
        "if it trains on a log in small steps.",
    )
    timeout_seconds: float | None = Field(
        None,
        gt=0,
        description="How long a rank waits for the others within a step. When unset it is NCCL's 10 minutes on GPUs, "
        "and unlimited on CPUs.",
    )
    compile: Flag = Field(False, description="Whether the head is compiled with `torch.compile`.")
    trace_steps: int = Field(
        0, ge=0, description="How many steps are recorded by the profiler, whose trace goes to `RUN/trace`."
    )
    exact_metric_rows: int = Field(
        20_000_000,
        ge=0,
        description="AUC is exact for up to this many rows. With more, it is computed from bins of scores.",
    )
    tensorboard: Flag = Field(True, description="Whether scalars are written to `RUN/tensorboard`.")
    callbacks: Annotated[list[str | dict[str, Any]], BeforeValidator(_callbacks)] = Field(
        [],
        description="The callbacks to run: `mlflow`, or your own as `module:Class`. To pass options to one, write "
        "`{name: ..., OPTION: ...}`.",
    )
    warm_start: str | None = Field(
        None, description="An earlier run, from whose best weights and encoders this one starts."
    )

    def callback_options(self) -> list[tuple[str, dict[str, Any]]]:
        """Returns each callback's name and options."""
        entries = [{"name": entry} if isinstance(entry, str) else dict(entry) for entry in self.callbacks]
        return [(entry.pop("name"), entry) for entry in entries]


class CheckpointConfig(Section):
    every_steps: int | None = Field(None, ge=1, description="A checkpoint is saved after every this many steps.")
    every_minutes: float | None = Field(
        15.0, gt=0, description="A checkpoint is saved when this many minutes have passed since the last one."
    )
    keep: int = Field(2, ge=1, description="How many of the latest checkpoints are kept, besides the best one.")


class RunConfig(Section):
    """The whole config of a run. It is frozen, and an unknown key or a value of the wrong type is an error.

    Build one with `load_config`. Its sections are its attributes, and the config reference describes every key. Keys
    that are left unset are inferred from the data when training starts.

    Example:
        ```python
        from jagline.configs import load_config

        config = load_config({"train": {"epochs": 3}})
        longer = config.replace(train=config.train.replace(epochs=10))
        assert (config.train.epochs, longer.train.epochs) == (3, 10)
        ```
    """

    data: DataConfig = DataConfig()
    events: EventsConfig = EventsConfig()
    prepare: PrepareConfig = PrepareConfig()
    tasks: dict[Name, TaskConfig] = Field({}, description="What the model predicts, by task name.")
    features: dict[Name, FeatureConfig] = Field(
        {}, description="How columns become model inputs, by column name or pattern. Whatever is unset is inferred."
    )
    sequences: dict[Name, SequenceConfig] = Field(
        {}, description="The behaviour sequences, by name. Each is a group of parallel list columns."
    )
    transforms: dict[Name, TransformConfig] = Field(
        {}, description="The features that are computed from other columns, by name."
    )
    embedding: EmbeddingConfig = EmbeddingConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    publish: PublishConfig = PublishConfig()

    @property
    def listwise_tasks(self) -> list[str]:
        """The names of the tasks whose loss is a softmax over the rows of each request."""
        names = []
        for name, task in self.tasks.items():
            default_loss = self.train.loss if task.type in (None, "binary") else None
            if (task.loss or default_loss) == "softmax":
                names.append(name)
        return names
