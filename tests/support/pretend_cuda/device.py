"""The Python half of the pretend device: `torch.cuda`, FBGEMM's table module and NCCL."""

import ctypes
import importlib
import warnings
from contextlib import nullcontext

import torch
import torch.distributed as dist

from support.pretend_cuda.findings import StepWaits, note

GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")
MEMORY = 8 << 30
cached_bytes = 0  # a test sets this to stand for the blocks that torch has freed and kept


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _report(kind, operation):
    note(kind.decode(), operation.decode())


def install(library):
    # torchrec and FBGEMM look for CUDA's own libraries if they find a GPU while they are imported.
    importlib.import_module("support.preloaded")
    with warnings.catch_warnings(action="ignore"):
        library.install(_report)
    torch.autograd.set_multithreading_enabled(False)  # so that a finding in backward has a Python stack
    _pretend_cuda_module()
    _pretend_fbgemm(library)
    _pretend_nccl()


class _Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **identity) if identity else super().__new__(cls, GPU)

    def synchronize(self):
        note("wait", "Stream.synchronize")


def _current_stream(device=None):
    stream = torch.accelerator.current_stream()
    return _Stream(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)


class _Event:
    """To wait for an event of an earlier step costs nothing, as the device still has this step's work to do."""

    def __init__(self, *_, **__):
        self._step = None

    def record(self, stream=None):
        self._step = StepWaits.steps_ended

    def synchronize(self):
        if self._step == StepWaits.steps_ended:
            note("wait", "Event.synchronize")

    def wait(self, stream=None):
        pass


def _empty_cache():
    global cached_bytes
    cached_bytes = 0


def _memory_info(device=None):
    return MEMORY - cached_bytes, MEMORY


def _do_nothing(*_, **__):
    pass


def _pretend_cuda_module():
    vars(torch.cuda).update(
        Event=_Event,
        Stream=_Stream,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        _lazy_init=_do_nothing,
        current_device=lambda: 0,
        current_stream=_current_stream,
        default_generators=(torch.Generator(),),
        device=lambda _: nullcontext(),
        device_count=lambda: 1,
        empty_cache=_empty_cache,
        get_device_capability=lambda *_: (9, 0),
        is_available=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: False,
        manual_seed_all=_do_nothing,
        mem_get_info=_memory_info,
        set_device=_do_nothing,
        stream=lambda stream: stream or nullcontext(),
        synchronize=lambda *_: note("wait", "torch.cuda.synchronize"),
    )
    torch.cuda.nccl.version = lambda: (2, 0, 0)
    torch.optim.Optimizer._accelerator_graph_capture_health_check = _do_nothing


class _ToDevice(torch.autograd.Function):
    @staticmethod
    def forward(context, output):
        return output.to(GPU, non_blocking=True)

    @staticmethod
    def backward(context, gradient):
        return gradient.to(CPU, non_blocking=True)


def _pretend_fbgemm(library):
    """FBGEMM's table module runs on the CPU, and shows the device to its callers."""
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen as Kernel

    real = dict(vars(Kernel))

    def seen_from_device(value):
        if not isinstance(value, torch.Tensor):
            return type(value)(map(seen_from_device, value))
        view = torch.empty(0, dtype=value.dtype, device=GPU)
        library.share_memory(*(ctypes.c_void_p(tensor.untyped_storage()._cdata) for tensor in (value, view)))
        return view.as_strided(value.shape, value.stride(), value.storage_offset())

    def build(self, embedding_specs, *arguments, device=None, **options):
        on_host = [(rows, dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows, dim, *_ in embedding_specs]
        real["__init__"](self, on_host, *arguments, device=CPU, **options)
        if embedding_specs[0][3] == ComputeDevice.CUDA:
            self.current_device = GPU

    def forward(self, indices, offsets, per_sample_weights=None, **options):
        given = [indices, offsets, per_sample_weights]
        if self.current_device != GPU:
            return real["forward"](self, *given, **options)
        assert all(tensor is None or tensor.is_cuda for tensor in given), "a CPU tensor reached FBGEMM's CUDA lookup"
        on_host = [None if tensor is None else tensor.to(CPU, non_blocking=True) for tensor in given]
        self.current_device = CPU
        try:
            return _ToDevice.apply(real["forward"](self, *on_host, **options))
        finally:
            self.current_device = GPU

    def showing_device(name):
        def method(self):
            tensors = real[name](self)
            return seen_from_device(tensors) if self.current_device == GPU else tensors

        return method

    Kernel.__init__ = build
    Kernel.forward = forward
    Kernel.split_embedding_weights = showing_device("split_embedding_weights")
    Kernel.split_optimizer_states = showing_device("split_optimizer_states")


def _pretend_nccl():
    """A group that was asked for as NCCL is gloo underneath. Each kind of group refuses the other's tensors."""
    real_init = dist.init_process_group
    real_backend = dist.get_backend
    nccl_groups = []

    def init_process_group(backend, **options):
        real_init("gloo", **options)
        if backend == "nccl":
            nccl_groups.append(dist.group.WORLD)

    def get_backend(group=None):
        return "nccl" if (group or dist.group.WORLD) in nccl_groups else real_backend(group)

    def checked(collective):
        def call(*arguments, **options):
            given = [*arguments, *options.values()]
            group = next((value for value in given if isinstance(value, dist.ProcessGroup)), dist.group.WORLD)
            for value in given:
                if isinstance(value, torch.Tensor) and value.is_cuda != (group in nccl_groups):
                    raise RuntimeError(f"{collective.__name__} got a {value.device} tensor on {get_backend(group)}")
            return collective(*arguments, **options)

        return call

    dist.Logger.set_runtime_stats_and_log = _do_nothing  # it needs a CUDA timer
    dist.init_process_group = init_process_group
    dist.get_backend = get_backend
    for name in ("all_reduce", "broadcast", "all_gather", "send", "recv", "all_to_all_single"):
        setattr(dist, name, checked(getattr(dist, name)))
