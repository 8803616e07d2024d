"""The dense heads, which turn embedded features into logits. The names exported here are for writing your own."""

from jagline.configs.common.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "inputs": ("Events", "Inputs", "SequenceShape", "Shapes"),
        "layers": ("Pooled", "mlp"),
        "retriever": ("RetrievalShapes", "Retriever"),
    },
)
