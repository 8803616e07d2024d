"""Works out what a training job is, whether fresh, warm or resumed, and gives every rank the same answer."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jagline.batches.encode.statistics import Statistics
from jagline.configs.run import RunConfig
from jagline.trainer.runs.folder import Checkpoint, RunFolder
from jagline.trainer.runs.inputs import Inputs
from jagline.trainer.runtime.distributed import World
from jagline.trainer.training.prepared import Prepared
from jagline.trainer.workloads.base import Job, ResolvedJob
from jagline.trainer.workloads.choice import workload_of

if TYPE_CHECKING:
    from jagline.trainer.training.streams.base import Stream


def prepare(
    given: RunConfig,
    in_memory: Mapping[str, Any],
    run: RunFolder,
    world: World,
    stream: "Stream | None" = None,
    chosen: RunConfig | None = None,
    profiled: tuple[Statistics, Inputs] | None = None,
) -> Prepared:
    """Returns the job, ready to train. A new run starts from `chosen`, if a search has added keys to `given`.

    If another run has already `profiled` the rows, its statistics and inputs are taken over. `given` must then be
    resolved.
    """
    resumed, warm = _checkpoints(given, run, world)
    workload = workload_of(given, *(start.config for start in (resumed, warm) if start))
    job = Job(given if resumed else chosen or given, in_memory, run, world, stream, resumed, warm)
    if profiled and not resumed:
        statistics, inputs = profiled
        return workload.prepared(job, given, ResolvedJob(given, statistics.to_bytes(), inputs))
    return workload.prepared(job, given, workload.resolve(job))


def _checkpoints(given: RunConfig, run: RunFolder, world: World) -> tuple[Checkpoint | None, Checkpoint | None]:
    """Returns the checkpoint to resume and the one to warm-start from, of which at most one is set."""
    resumed = _agreed(run, lambda: run.latest() if run.checkpoints() else None, world)
    if resumed or not given.train.warm_start:
        return resumed, None
    parent = RunFolder(given.train.warm_start)
    return None, _agreed(parent, parent.best, world)


def _agreed(run: RunFolder, choose: Callable[[], Checkpoint | None], world: World) -> Checkpoint | None:
    """Returns on all ranks the checkpoint that rank 0 chooses, checks and holds."""
    chosen = choose() if world.is_rank_zero else None
    name = world.broadcast(lambda: chosen and run.name_of(chosen))
    return chosen or (run.checkpoint_named(name) if name else None)
