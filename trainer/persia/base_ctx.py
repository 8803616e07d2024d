"""The contexts that do not need torch."""

import logging
from enum import Enum
from typing import Any, Self

from jagline.batches.stream.producer import StreamClosed, StreamLost, StreamProducer
from jagline.configs.common.errors import UserError
from jagline.trainer.persia.embedding.data import PersiaBatch, contents_of

log = logging.getLogger("jagline")

# In a producer that `PersiaServiceCtx` started, all contexts share this one connection.
process_producer: StreamProducer | None = None
_entered: list["BaseCtx"] = []


class PreprocessMode(Enum):
    """What a context does with its batches.

    Attributes:
        TRAIN: Embeddings get gradients, and new IDs get rows.
        EVAL: The tables are only read.
        INFERENCE: The tables are only read, and the labels are None.
    """

    TRAIN = 1
    EVAL = 2
    INFERENCE = 3


class TrainerStopped(StreamClosed, SystemExit):
    """Raised when the trainer has stopped. It quietly ends a `with DataCtx()` block, or else the producer."""


class _NoServers:
    """Accepts the calls with which scripts set up PERSIA's servers by hand. There are no servers here."""

    def init_nats_publisher(self, world_size: int | None = None) -> None:
        pass

    def wait_servers_ready(self) -> None:
        pass

    def configure_embedding_parameter_servers(
        self, low: float, high: float, admit_probability: float, bounded: bool, weight_bound: float
    ) -> None:
        if (low, high, admit_probability, bounded, weight_bound) != (-0.01, 0.01, 1, True, 10):
            raise UserError("Only a context can configure the tables. Pass it an EmbeddingConfig as embedding_config.")


class BaseCtx:
    """The base class of the contexts.

    Args:
        threadpool_worker_size: Ignored.
        device_id: The GPU to use. None or a negative number means the CPU.

    Raises:
        UserError: If torch sees no such GPU.
    """

    common_context = _NoServers()

    def __init__(self, threadpool_worker_size: int = 10, device_id: int | None = None) -> None:
        self.device_id = None if device_id is None or device_id < 0 else device_id
        if self.device_id is not None:
            import torch

            count = torch.cuda.device_count()
            if self.device_id >= count:
                raise UserError(f"device_id is {device_id}, but torch sees {count} GPUs. Pass None to use the CPU.")
            torch.cuda.set_device(self.device_id)

    def __enter__(self) -> Self:
        self._enter()
        _entered.append(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool | None:
        # Contexts on different threads may be left in any order, so this removes the latest entry of this one.
        del _entered[-1 - _entered[::-1].index(self)]
        return self._exit(error)

    def _enter(self) -> None:
        pass

    def _exit(self, error: BaseException | None) -> bool | None:
        return None


class DataCtx(BaseCtx):
    """A producer's context. It sends batches to the trainer at the address in `JAGLINE_STREAM`.

    It takes the arguments of `BaseCtx`. If training stops first, `send_data` leaves the `with` block quietly.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._producer: StreamProducer | None = process_producer or StreamProducer()

    def send_data(self, persia_batch: PersiaBatch) -> None:
        """Sends a batch, and returns once a rank has queued it.

        Raises:
            BatchRefused: If the batch has a feature that is not a known slot.
            StreamLost: If the trainer no longer answers.
        """
        self._producer = self._producer or StreamProducer()
        try:
            self._producer.send(contents_of(persia_batch).to_arrow())
        except StreamLost:
            raise
        except StreamClosed as closed:
            log.info("%s", closed)
            raise TrainerStopped from closed

    def _exit(self, error: BaseException | None) -> bool:
        if self._producer is not None and self._producer is not process_producer:
            producer = self._producer
            self._producer = None
            producer.__exit__(None if error is None else type(error))
        return isinstance(error, TrainerStopped)


def cnt_ctx() -> BaseCtx | None:
    """Returns the innermost context that has been entered, or None."""
    return _entered[-1] if _entered else None


def trainer_ctx() -> BaseCtx | None:
    """Works like `cnt_ctx`, but ignores a `DataCtx`, since a producer may run on a thread of the trainer."""
    return next((context for context in reversed(_entered) if not isinstance(context, DataCtx)), None)
