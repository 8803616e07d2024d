"""Every head's whole life on the pretend device, through the public API, and bugs that the device must catch."""

import math
import threading
from unittest import mock

import numpy as np
import torch

from jagline.batches import DataclassBatch
from jagline.trainer import Predictor, evaluate, export, predict, recommend, train
from jagline.trainer.models.registry import RANKERS, RETRIEVERS
from jagline.trainer.retrieval import top_k
from jagline.trainer.retrieval.lists import Allowed, ItemLists
from jagline.trainer.workloads.stored import follow

from support import click_rows, retrieval
from support.heads import Tiny
from support.pretend_cuda.findings import StepWaits, unrecorded, waits, watching

HEADS = [*RANKERS, *RETRIEVERS]
PUBLISHING = [next(iter(RANKERS)), next(iter(RETRIEVERS))]
LABELS = ["clicked", "bought"]
ROWS = click_rows(160).drop_columns(["timestamp", "history_time", "profile"])
HELD_OUT = click_rows(100, seed=1).select(ROWS.column_names)
MANY_ROWS = click_rows(500, seed=2).select(ROWS.column_names)
LOG = retrieval.event_log(users=60)
MIXED_LOG = retrieval.mixed_log(250, items=60)[0]
STEPS = 3  # before the job is stopped, and again after it has resumed
_MULTITASK = ("shared_bottom", "mmoe", "esmm")
_SMALL_HEAD = {"hidden": [16], "width": 8, "blocks": 1}
# The heads take turns with the kinds of table, so that each kind runs without a job of its own.
_TABLES = [
    {"sharding": "table_wise"},
    {"sharding": "row_wise", "optimizer": {"name": "rowwise_adagrad"}},
    {"sharding": "column_wise", "optimizer": {"name": "sgd"}},
    {"sharding": "data_parallel", "optimizer": {"name": "adam"}},
    {"encoding": "dynamic", "size": 64},
    {},
]


def has_dynamic_tables(head):
    return head in RANKERS and _tables(head).get("encoding") == "dynamic"


def has_whole_tables(head):
    return _tables(head).get("sharding") == "table_wise"


def _tables(head):
    return _TABLES[HEADS.index(head) % len(_TABLES)] if head in RANKERS else {}


def _job(head, **train_keys):
    """The config, and the arguments that give `train` its rows."""
    train_keys |= {"epochs": 1, "tensorboard": False, "decay": "none"}
    if head in RETRIEVERS:
        model = {"name": head, **_SMALL_HEAD}
        return retrieval.config(model=model, train=train_keys | {"batch_size": 8}), {"events": LOG}
    config = {
        "embedding": {"dim": 8, **_tables(head)},
        "model": {"name": head, **_SMALL_HEAD},
        "train": train_keys | {"batch_size": 20},
    }
    return config, {"data": ROWS, "valid": HELD_OUT, "label": LABELS if head in _MULTITASK else "clicked"}


def _life(head, precision, run):
    """Trains, validates, stops, resumes and evaluates. The first head of each kind also publishes from its ranks."""
    config, rows = _job(head, precision=precision)
    if head in PUBLISHING:
        config["publish"] = {"to": str(run.with_suffix(".published")), "hold_back": False}
    with watching() as findings:
        steps = StepWaits(findings)
        for max_steps in (STEPS, 2 * STEPS):
            metrics = train(config, {"train.max_steps": max_steps}, out=run, callbacks=[steps], **rows)
        evaluated = evaluate(run, held_out(head))
    return {"precision": precision, "train": metrics["train"], "evaluated": evaluated, **_summary(findings, steps)}


def held_out(head):
    return LOG if head in RETRIEVERS else HELD_OUT


def _summary(findings, steps):
    return {
        "watched_steps": steps.steps,
        "waits": steps.waits,
        "all_waits": steps.all_waits,
        "unrecorded": unrecorded(findings),
    }


class ReadsAValue(Tiny):
    def forward(self, inputs):
        return super().forward(inputs) / max(inputs.fields.abs().max().item(), 1)


class ForgetsTheDevice(Tiny):
    def forward(self, inputs):
        return super().forward(inputs) + torch.zeros(len(inputs.dense), 1)


def _with_bug(run, head="mlp", **train_keys):
    config, rows = _job(head, max_steps=STEPS, **train_keys)
    with watching() as findings:
        steps = StepWaits(findings)
        try:
            train(config, out=run, callbacks=[steps], **rows)
        except RuntimeError as error:
            return {"error": str(error)}
    return _summary(findings, steps)


def _memory(run):
    """Trains while torch's cache fills the device. Returns each batch's pinned bytes, and those that it counts."""
    from support.pretend_cuda import device

    device.cached_bytes = device.MEMORY
    sizes = []
    batches = []
    pin_tensor = torch.Tensor.pin_memory
    pin_batch = DataclassBatch.pin_memory

    def pinning_tensor(tensor):
        sizes.append(2 ** math.ceil(math.log2(tensor.nbytes)) if tensor.nbytes else 0)
        return pin_tensor(tensor)

    def pinning_batch(batch):
        with one_at_a_time:
            sizes.clear()
            pinned = pin_batch(batch)
            batches.append({"pinned": sum(sizes), "counted": batch.position.nbytes})
        return pinned

    one_at_a_time = threading.Lock()
    config, rows = _job("mlp", max_steps=1)
    with (
        mock.patch.object(torch.Tensor, "pin_memory", pinning_tensor),
        mock.patch.object(DataclassBatch, "pin_memory", pinning_batch),
    ):
        train(config, out=run, **rows)
    return batches


def _stored_models(folder):
    """What stored models give on the device, and how often a search in many blocks waits for it."""
    retriever = folder / f"{next(iter(RETRIEVERS))}-1.bundle"
    ranker = folder / f"{next(iter(RANKERS))}-1.bundle"
    history = retrieval.histories(LOG)["u1"]
    served = follow(retriever, device="auto").model
    queries, vectors = torch.randn(1000, 4).cuda().split([100, 900])
    allowed = Allowed(np.arange(1, 900), ItemLists.of_one_each(np.arange(100)))
    with mock.patch.dict(top_k._BLOCK_SIZES, cuda=top_k._BlockSize(10, 500)), watching() as findings:
        top_k.top_by_product(queries, vectors, 5, allowed)
    with mock.patch.object(top_k, "_best_of_block", wraps=top_k._best_of_block) as search:
        lists = recommend(retriever, LOG)["items"].to_pylist()
    return {
        "devices": [served.index.vectors.device.type, search.call_args.args[1].device.type],
        "served": served.recommend(history, allowed=[f"i{n}" for n in range(20)])[0],
        "lists": lists,
        "scores": Predictor.load(ranker, device="cuda").predict(HELD_OUT).tolist(),
        "search_waits": waits(findings),
    }


def _planted_bugs(folder):
    results = {
        "a value is read": _with_bug(folder / "reads", f"{__name__}:ReadsAValue"),
        "the loss is read at once": _with_bug(folder / "at_once", run_ahead=0),
        "mixed devices": _with_bug(folder / "mixed", f"{__name__}:ForgetsTheDevice"),
    }
    DataclassBatch.record_stream = lambda *_: None  # last, as this rank's process keeps it
    return results | {"no record_stream": _with_bug(folder / "unrecorded")}


def every_head(folder, ranks):
    """Launch it on 2 ranks and then on 1. Each head runs in fp32 on one of these, and in bf16 on the other."""
    results = {}
    for place, head in enumerate(HEADS):
        precision = "bf16" if (place + ranks) % 2 else "fp32"
        results[head] = _life(head, precision, folder / f"{head}-{ranks}")
    results["cudnn_attention"] = torch.backends.cuda.cudnn_sdp_enabled()
    if ranks > 1:
        results["pipeline"] = train(retrieval.mixed_config(), events=MIXED_LOG, out=folder / "pipeline")
        return results
    results["pipeline"] = recommend(folder / "pipeline", MIXED_LOG[:110])["scores"].to_pylist()
    for head in HEADS:  # exports run in one process, and hold the bundle to the run's scores on the device
        for trained_on in (1, 2):
            export(folder / f"{head}-{trained_on}", folder / f"{head}-{trained_on}.bundle")
        if head in RANKERS:
            in_bf16 = folder / f"{head}-{1 if results[head]['precision'] == 'bf16' else 2}"
            results[head]["distinct_bf16_scores"] = len(predict(in_bf16, MANY_ROWS).column(0).unique())
    results["stored"] = _stored_models(folder)
    results["batch_bytes"] = _memory(folder / "memory")
    return results | _planted_bugs(folder)
