"""Finds and builds the head that `model.name` names. Importing this module imports no torch."""

import inspect
from typing import TYPE_CHECKING, Any

from jagline.configs.common.errors import UserError
from jagline.configs.common.registry import Registry
from jagline.configs.model import ModelConfig

if TYPE_CHECKING:
    from torch import nn

    from jagline.trainer.models.inputs import Shapes
    from jagline.trainer.models.retriever import RetrievalShapes

RETRIEVERS = {
    "sasrec": "jagline.trainer.models.sasrec:SASRec",
    "esasrec": "jagline.trainer.models.esasrec:ESASRec",
    "hstu": "jagline.trainer.models.hstu:HSTU",
    "two_tower": "jagline.trainer.models.two_tower:TwoTower",
}
RANKERS = {
    "gated": "jagline.trainer.models.gated:Gated",
    "mlp": "jagline.trainer.models.dnn:DNN",
    "deepfm": "jagline.trainer.models.deepfm:DeepFM",
    "dcnv2": "jagline.trainer.models.dcnv2:DCNv2",
    "dcnv3": "jagline.trainer.models.dcnv3:DCNv3",
    "rankmixer": "jagline.trainer.models.rankmixer:RankMixer",
    "dlrm": "jagline.trainer.models.dlrm:DLRM",
    "finalmlp": "jagline.trainer.models.finalmlp:FinalMLP",
    "din": "jagline.trainer.models.din:DIN",
    "transformer": "jagline.trainer.models.transformer:Transformer",
    "hyformer": "jagline.trainer.models.hyformer:HyFormer",
    "shared_bottom": "jagline.trainer.models.shared_bottom:SharedBottom",
    "mmoe": "jagline.trainer.models.mmoe:MMoE",
    "esmm": "jagline.trainer.models.esmm:ESMM",
}
# Candidate sources that are counted from a log, and so need no Engine.
SOURCES = {
    "own_items": "jagline.trainer.retrieval.candidates.own_items:OwnItems",
    "transitions": "jagline.trainer.retrieval.candidates.transitions:Transitions",
    "two_hops": "jagline.trainer.retrieval.candidates.two_hops:TwoHops",
    "ease": "jagline.trainer.retrieval.candidates.ease:Ease",
    "recent_popularity": "jagline.trainer.retrieval.candidates.popularity:RecentPopularity",
    "item_knn": "jagline.trainer.retrieval.candidates.item_knn:ItemKnn",
    "popularity": "jagline.trainer.retrieval.candidates.popularity:Popularity",
}
HEADS: Registry[Any] = Registry("head", RANKERS | RETRIEVERS | SOURCES)


def is_builtin(name: str) -> bool:
    return HEADS.is_builtin(name)


def check_head_name(name: str) -> None:
    HEADS.check_name(name, "model.name")


def build_head(shapes: "Shapes | RetrievalShapes", config: ModelConfig, read: set[str] | None = None) -> "nn.Module":
    """Builds the head. If it is a built-in one, the keys of `config` that it reads meanwhile are added to `read`."""
    head = _head_class(shapes, config)
    if read is not None and is_builtin(config.name):
        config = _recording_reads(config, read)
    return head(shapes, config)


def _head_class(shapes: "Shapes | RetrievalShapes", config: ModelConfig) -> "type[nn.Module]":
    """Returns the class that `model.name` names, after checking that it is a head for this kind of data."""
    from torch import nn

    from jagline.trainer.models.retriever import RetrievalShapes, Retriever

    head = HEADS.get(config.name, "model.name")
    if config.name not in SOURCES and not (isinstance(head, type) and issubclass(head, nn.Module)):
        raise UserError(
            f"model.name: {config.name!r} must be a subclass of torch.nn.Module or, on a log, of CountedSource."
        )
    if (config.name in SOURCES or issubclass(head, Retriever)) and not isinstance(shapes, RetrievalShapes):
        raise UserError(f"model.name: {config.name} retrieves items. Train it on a log, with --events.")
    if isinstance(shapes, RetrievalShapes) and not issubclass(head, Retriever):
        raise UserError(
            f"model.name: {config.name} scores rows. On a log, choose one of {', '.join(RETRIEVERS | SOURCES)}, "
            "or a subclass of Retriever. For ranking rows, see `jagline prepare`."
        )
    try:
        inspect.signature(head).bind(shapes, config)
    except TypeError:
        raise UserError(
            f"model.name: {config.name!r} must have a constructor __init__(self, shapes, config)."
        ) from None
    return head


def _recording_reads(config: ModelConfig, read: set[str]) -> ModelConfig:
    """Returns a copy of `config` that adds each key to `read` when it is read.

    This saves every head from listing its keys by hand, in a list that could fall out of date.
    """

    def recording_property(key: str) -> property:
        def get(self: ModelConfig) -> Any:
            read.add(key)
            return vars(self)[key]

        return property(get)

    class RecordingConfig(ModelConfig):
        pass

    for key in ModelConfig.model_fields:
        setattr(RecordingConfig, key, recording_property(key))
    return RecordingConfig.model_construct(**dict(config))


def ignored_keys(config: ModelConfig, read: set[str]) -> list[str]:
    """Returns the keys that are set but that the head did not read. A user's own head may read any key later on."""
    given = config.model_dump(exclude_defaults=True).keys() - {"name"}
    return sorted(given - read) if is_builtin(config.name) else []
