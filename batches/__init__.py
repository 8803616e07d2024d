"""From files or a stream to batches."""

from jagline.configs.lazy import lazy_exports

__all__, __getattr__ = lazy_exports(
    __name__,
    {
        "batch": ("BatchBase", "DataclassBatch"),
        "leases": ("AssignmentLease", "DataReceipt", "DataReceiptBuilder", "Microshard", "WorkDisposition"),
        "pcvr": ("FeatureSchema", "PCVRParquetDataset", "get_pcvr_data"),
        "encode.times": ("BUCKET_BOUNDARIES", "NUM_TIME_BUCKETS"),
        "storage": (
            "DictStorage",
            "FeatureStorage",
            "NumpyStorage",
            "TensorStorage",
            "ThreadedFuture",
            "register_storage_wrapper",
            "wrap_storage",
        ),
        "side_files": ("ParquetStorage",),
        "sources.flight_producer": ("BatchRefused", "StreamClosed", "StreamLost", "StreamProducer"),
    },
)
