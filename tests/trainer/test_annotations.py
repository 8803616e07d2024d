import numpy as np
import torch
from torchrec.distributed.train_pipeline import train_pipelines

from jagline.batches.keys.hashing import salted, salted_number
from jagline.trainer.network.annotations import SkippedSpans


def is_recorded():
    return isinstance(train_pipelines.record_function("span"), torch.autograd.profiler.record_function)


def test_spans_are_skipped_only_inside_a_step_with_no_profiler():
    spans = SkippedSpans()
    with spans:
        assert not is_recorded()
    assert is_recorded()
    with torch.profiler.profile(), spans:
        assert is_recorded()


def test_a_steps_seed_is_the_stored_hash():
    keys = np.array([0, 1, 12345, 2**40])
    for salt in (0, 7, 2**63 - 1):
        assert [salted_number(int(key), salt) for key in keys] == salted(keys, salt).tolist()
