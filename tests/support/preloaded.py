"""What the fork server imports, once, so that the processes that it starts need not."""

import gc
import importlib

from jagline.trainer.runtime.environment import import_torchrec

import_torchrec()
for module in (
    *("jagline.trainer.api", "jagline.trainer.cli.app", "jagline.trainer.training.trainer", "torch._dynamo"),
    # Nearly every job imports these once it is under way. pyarrow imports pandas wherever that is installed.
    *("jagline.trainer.evaluation.engine_scoring", "jagline.trainer.workloads.rows.setup", "pandas"),
    "jagline.trainer.persia.helper",  # `forking` patches it in every child
    *("tensorboard.compat.proto.event_pb2", "tensorboard.summary.writer.record_writer"),
):
    importlib.import_module(module)
gc.freeze()  # or each child's first full collection would copy all these pages
