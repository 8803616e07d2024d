"""What the fork server imports, once, so that the processes that it starts need not."""

import gc
import importlib

from jagline.trainer.runtime.environment import import_torchrec

import_torchrec()
for module in ("jagline.trainer.api", "jagline.trainer.cli.app", "jagline.trainer.training.trainer", "torch._dynamo"):
    importlib.import_module(module)
gc.freeze()  # or each child's first full collection would copy all these pages
