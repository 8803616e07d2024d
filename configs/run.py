"""The whole configuration of a run, and its `train`, `checkpoint` and `publish` sections."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jagline.configs.common.registry import class_name
from jagline.configs.data import DataConfig, FeatureConfig, SequenceConfig
from jagline.configs.embedding import EmbeddingConfig
from jagline.configs.events import EventsConfig
from jagline.configs.model import ModelConfig
from jagline.configs.prepare import PrepareConfig
from jagline.configs.publish import PublishConfig
from jagline.configs.section import Flag, Name, Names, Section
from jagline.configs.tasks import TaskConfig
from jagline.configs.transforms import TransformConfig


class DenseOptimizerConfig(Section):
    name: Literal["adamw", "adam", "adagrad", "sgd"] = Field("adamw", description="The head's optimizer.")
    lr: float = Field(1e-3, ge=0, description="Its learning rate.")
    weight_decay: float = Field(0.0, ge=0, description="Its weight decay.")


def _callbacks(value: Any) -> list[Any]:
    entries = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    for place, entry in enumerate(entries):
        name = class_name(entry.get("name") if isinstance(entry, dict) else entry)
        if not isinstance(name, str):
            raise ValueError("each must be a name, or a `name` with options, such as {name: mlflow, experiment: ads}")
        entries[place] = entry | {"name": name} if isinstance(entry, dict) else name
    return entries


class TrainConfig(Section):
    epochs: int | None = Field(
        None, ge=1, description="The most passes over the data. Chosen from its size when unset."
    )
    max_steps: int | None = Field(None, ge=1, description="The most steps, over all epochs.")
    batch_size: int | None = Field(None, ge=1, description="Rows per step, over all ranks. Unset: by data size.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seeds the weights, the shuffle and dropout.")
    patience: int | None = Field(2, ge=1, description="Stop after this many validations with no gain. `null`: never.")
    monitor: str | None = Field(
        None,
        description="The validation metric that picks the best model, or `TASK/METRIC` for one task's. Unset: `auc`, "
        "`rmse` or `logloss` by the task's type, or `loss` for tasks that differ in type or units. With no key of the "
        "model or of its training set, inference takes `logloss` in place of `auc`.",
    )
    metrics: Names = Field([], description="More metrics to measure, such as `ndcg@5` or your own as `module:Class`.")
    eval_every_steps: int | None = Field(None, ge=1, description="Validate this often, and at each epoch's end.")
    search: Flag | None = Field(
        None,
        description="Try a few ways to train, and keep the one that validates best. Unset: on small data, unless a key "
        "of the model or of its training is set.",
    )
    calibrate: Flag | None = Field(
        None, description="Fit a scale and a shift of the outputs at each validation. Inference turns it on."
    )
    final_pass: Flag | None = Field(
        None,
        description="Whether the best model, once measured, also trains on the rows that were split off. Inference "
        "turns it on for a split by time.",
    )
    average_steps: int | None = Field(
        None, ge=0, description="Score with the head's weights averaged over about this many steps. 0: the last."
    )
    eval_every_epochs: int | None = Field(
        None, ge=1, description="Validate only at the end of every Nth epoch, and of the last."
    )
    optimizer: DenseOptimizerConfig = DenseOptimizerConfig()
    warmup_steps: int = Field(0, ge=0, description="Steps over which all learning rates rise from zero.")
    decay: Literal["none", "linear", "cosine", "plateau"] = Field(
        "none", description="How all learning rates fall: over the whole run, or after each validation with no gain."
    )
    decay_to: float = Field(0.1, ge=0, le=1, description="The final share of the rates, or each plateau's factor.")
    clip_norm: float | None = Field(None, gt=0, description="Clip the norm of the head's gradient to this.")
    loss: Literal["bce", "focal", "softmax"] = Field(
        "bce", description="Binary cross-entropy, focal loss, or a softmax over the rows of each `data.request`."
    )
    focal_alpha: float = Field(0.1, ge=0, le=1, description="focal: the weight of positive rows.")
    focal_gamma: float = Field(2.0, ge=0, description="focal: how strongly easy rows are discounted.")
    precision: Literal["fp32", "tf32", "bf16"] = Field(
        "fp32",
        description="The head's arithmetic: `tf32` for TF32 matrix products on GPUs, `bf16` for mixed precision.",
    )
    run_ahead: int | None = Field(
        None, ge=0, le=16, description="Steps by which the host may lead the device. Unset: 2 on a GPU, 0 on a CPU."
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto` takes a GPU if there is one.")
    threads: int | None = Field(
        None,
        ge=1,
        description="Compute threads per rank. Unset: its share of the cores, or 1 for small retrieval steps.",
    )
    timeout_seconds: float | None = Field(
        None,
        gt=0,
        description="How long a rank waits for the others inside a step. "
        "Unset: NCCL's 10 minutes, or no limit on CPUs.",
    )
    compile: Flag = Field(False, description="Compile the head with `torch.compile`.")
    trace_steps: int = Field(0, ge=0, description="Write a profiler trace of this many steps to `RUN/trace`.")
    exact_metric_rows: int = Field(20_000_000, ge=0, description="Past this many rows, AUC is binned.")
    tensorboard: Flag = Field(True, description="Write scalars to `RUN/tensorboard`.")
    callbacks: Annotated[list[str | dict[str, Any]], BeforeValidator(_callbacks)] = Field(
        [], description="Callbacks: `mlflow`, your own as `module:Class`, or with options `{name: ..., OPTION: ...}`."
    )
    warm_start: str | None = Field(
        None, description="Another run, whose best weights and encoders this one starts from."
    )

    def callback_options(self) -> list[tuple[str, dict[str, Any]]]:
        """Each callback's name and options."""
        entries = [{"name": entry} if isinstance(entry, str) else dict(entry) for entry in self.callbacks]
        return [(entry.pop("name"), entry) for entry in entries]


class CheckpointConfig(Section):
    every_steps: int | None = Field(None, ge=1, description="Save every this many steps.")
    every_minutes: float | None = Field(15.0, gt=0, description="Save when this long has passed since the last save.")
    keep: int = Field(2, ge=1, description="The latest checkpoints kept, beside the best.")


class RunConfig(Section):
    data: DataConfig = DataConfig()
    events: EventsConfig = EventsConfig()
    prepare: PrepareConfig = PrepareConfig()
    tasks: dict[Name, TaskConfig] = Field({}, description="What to predict, by task name.")
    features: dict[Name, FeatureConfig] = Field({}, description="Features, by column name or pattern.")
    sequences: dict[Name, SequenceConfig] = Field({}, description="Behaviour sequences, by name.")
    transforms: dict[Name, TransformConfig] = Field({}, description="Features computed from columns, by name.")
    embedding: EmbeddingConfig = EmbeddingConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    publish: PublishConfig = PublishConfig()

    @property
    def listwise_tasks(self) -> list[str]:
        losses = {n: t.loss or (self.train.loss if t.type in (None, "binary") else None) for n, t in self.tasks.items()}
        return [name for name, loss in losses.items() if loss == "softmax"]
