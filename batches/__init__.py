"""From files or a stream to batches."""

from jagline.configs.common.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "batch": ("BatchBase", "DataclassBatch"),
        "encode.arrays": ("BadValueError",),
        "features.base": ("Feature", "FieldSpec", "Fit"),
        "features.columns": ("InputColumn",),
        "features.registry": ("FEATURE_TYPES",),
        "features.rows": ("Encoded",),
        "features.transforms.base": ("Operands", "Transform"),
        "features.transforms.registry": ("TRANSFORMS",),
        "features.labels.base": ("LabelError",),
        "planning.receipts": ("AssignmentLease", "DataReceipt", "DataReceiptBuilder", "Microshard", "WorkDisposition"),
        "pcvr.dataset": ("FeatureSchema", "PCVRParquetDataset", "get_pcvr_data"),
        "encode.times": ("BUCKET_BOUNDARIES", "NUM_TIME_BUCKETS"),
        "side.storage": (
            "DictStorage",
            "FeatureStorage",
            "NumpyStorage",
            "TensorStorage",
            "ThreadedFuture",
            "register_storage_wrapper",
            "wrap_storage",
        ),
        "side.files": ("ParquetStorage",),
        "sources.base": ("RowGroup", "Source", "SourceFile"),
        "sources.connector": ("Connector", "ReadOptions"),
        "sources.registry": ("SOURCES",),
        "stream.producer": ("BatchRefused", "StreamClosed", "StreamLost", "StreamProducer"),
    },
)
