"""One epoch on Adult through the PERSIA API: python examples/persia_adult/train.py --out FOLDER [--nproc 2]

A producer process streams the batches. Rank 0 then scores the test split twice: with the trained model, and from
serialised batches with the checkpoint that it has dumped, as a server would.
"""

import argparse
import json
from functools import partial
from pathlib import Path

from adult_data import NUMBERS, SLOTS, batches

from jagline.trainer.persia.helper import ensure_persia_service

BATCH_SIZE = 128


def produce():
    from jagline.trainer.persia.ctx import DataCtx

    with DataCtx() as ctx:
        for batch in batches("train", BATCH_SIZE):
            ctx.send_data(batch)


def train(out):
    import torch
    from adult_model import Mlp

    from jagline.trainer.persia.ctx import TrainCtx
    from jagline.trainer.persia.data import DataLoader, StreamingDataset
    from jagline.trainer.persia.embedding.optim import Adagrad
    from jagline.trainer.persia.env import get_rank
    from jagline.trainer.persia.utils import setup_seed

    setup_seed(0)
    model = Mlp(len(NUMBERS) + 8 * len(SLOTS))
    with TrainCtx(
        embedding_optimizer=Adagrad(lr=0.05, initial_accumulator_value=1e-6),
        dense_optimizer=torch.optim.Adam(model.parameters(), lr=3e-3),
        model=model,
    ) as ctx:
        for batch in DataLoader(StreamingDataset()):
            logits, (labels,) = ctx.forward(batch)
            ctx.backward(torch.nn.functional.binary_cross_entropy_with_logits(logits, labels))
        if get_rank() == 0:
            scores, labels = evaluate(model)
            ctx.dump_checkpoint(out, with_jit_model=True)
            ctx.clear_embeddings()
            gap = float((serve(out) - scores).abs().max())
            print(json.dumps({"rows": len(labels), "test_auc": auc(scores, labels), "largest_score_gap": gap}))


def evaluate(model):
    import torch

    from jagline.trainer.persia.ctx import eval_ctx

    with eval_ctx(model=model.eval()) as ctx, torch.no_grad():
        outputs = [ctx.forward(ctx.get_embedding_from_data(batch)) for batch in batches("test", 1024)]
    return torch.cat([logits for logits, _ in outputs]).sigmoid(), torch.cat([labels[0] for _, labels in outputs])


def serve(checkpoint):
    import torch

    from jagline.trainer.persia.ctx import InferCtx

    requests = [batch.to_bytes() for batch in batches("test", 1024)]
    with InferCtx(model=torch.jit.load(checkpoint / "jit_dense.pt")) as ctx, torch.no_grad():
        ctx.load_embedding(checkpoint)
        return torch.cat([ctx.forward(ctx.get_embedding_from_bytes(request))[0] for request in requests]).sigmoid()


def auc(scores, labels):
    """Returns the share of pairs of a positive and a negative row that are in the right order. A tie counts half."""
    positives = scores[labels == 1].numpy()
    negatives = scores[labels == 0].sort().values.numpy()
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(below.mean() / 2 / len(negatives))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="the checkpoint's folder")
    parser.add_argument("--nproc", type=int, default=1, help="ranks")
    arguments = parser.parse_args()
    with ensure_persia_service(
        data_loader_func=produce,
        nn_worker_func=partial(train, arguments.out),
        embedding_config_path=Path(__file__).with_name("embedding_config.yml"),
        nproc_per_node=arguments.nproc,
    ):
        pass
