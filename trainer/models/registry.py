"""From `model.name` to a head. Importing this module imports no torch."""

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
    """`read` gains the keys of `config` that the head looks at while it is built."""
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
    return head(shapes, config if read is None or not is_builtin(config.name) else _watched(config, read))


def _watched(config: ModelConfig, read: set[str]) -> ModelConfig:
    class Watched(ModelConfig):
        def __getattribute__(self, key: str) -> Any:
            read.add(key)
            return super().__getattribute__(key)

    return Watched.model_construct(**dict(config))


def ignored_keys(config: ModelConfig, read: set[str]) -> list[str]:
    """Those that are set to no effect. A user's own head may read any key later on."""
    given = config.model_dump(exclude_defaults=True).keys() - {"name"}
    return sorted(given - read) if is_builtin(config.name) else []
