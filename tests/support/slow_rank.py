"""A head whose import makes rank 0 slow, once each, in the places that SLOW names."""

import os
import sys
import time

from jagline.embeddings.checkpoint.state import StoredTables
from jagline.trainer.bundles.bundle import BundleWriter

from support.heads import Tiny

_PLACES = set(os.environ.get("SLOW", "").split()) if os.environ.get("RANK") == "0" else set()


def _slowed(place, method):
    def call(*arguments):
        if place in _PLACES:
            _PLACES.remove(place)
            time.sleep(4.5)
            print("slept", file=sys.stderr)
        return method(*arguments)

    return call


class Head(Tiny):
    forward = _slowed("step", Tiny.forward)


StoredTables.others = _slowed("load", StoredTables.others)
BundleWriter.seal = _slowed("publish", BundleWriter.seal)
