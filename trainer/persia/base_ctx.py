"""The contexts that need no torch."""

import logging
from enum import Enum
from typing import Any, Self

from jagline.batches.stream.producer import StreamClosed, StreamLost, StreamProducer
from jagline.configs.common.errors import UserError
from jagline.trainer.persia.embedding.data import PersiaBatch, contents_of

log = logging.getLogger("jagline")

# In a producer that the helper started, the one connection that all its contexts share.
process_producer: StreamProducer | None = None
_entered: list["BaseCtx"] = []


class PreprocessMode(Enum):
    TRAIN = 1
    EVAL = 2
    INFERENCE = 3  # as EVAL, with None for the labels


class TrainerStopped(StreamClosed, SystemExit):
    """Ends a `with DataCtx()` block, or else the producer, quietly."""


class _NoServers:
    """Takes the calls with which scripts set up PERSIA's servers by hand."""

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
    common_context = _NoServers()

    def __init__(self, threadpool_worker_size: int = 10, device_id: int | None = None) -> None:
        self.device_id = None if device_id is None or device_id < 0 else device_id
        if self.device_id is not None:
            import torch

            if self.device_id >= (count := torch.cuda.device_count()):
                raise UserError(f"device_id is {device_id}, but torch sees {count} GPUs. Pass None to use the CPU.")
            torch.cuda.set_device(self.device_id)

    def __enter__(self) -> Self:
        self._enter()
        _entered.append(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool | None:
        del _entered[-1 - _entered[::-1].index(self)]
        return self._exit(error)

    def _enter(self) -> None:
        pass

    def _exit(self, error: BaseException | None) -> bool | None:
        return None


class DataCtx(BaseCtx):
    """Sends batches to the trainer at JAGLINE_STREAM."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._producer: StreamProducer | None = process_producer or StreamProducer()

    def send_data(self, persia_batch: PersiaBatch) -> None:
        """Returns once a rank has queued the batch."""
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
    """The innermost context that has been entered."""
    return _entered[-1] if _entered else None


def trainer_ctx() -> BaseCtx | None:
    """As `cnt_ctx`, overlooking producers: one may run on a thread of the trainer."""
    return next((context for context in reversed(_entered) if not isinstance(context, DataCtx)), None)
