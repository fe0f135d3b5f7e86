"""One NVIDIA GPU."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from shardline_kernels import gpu
from shardline_kernels.peers import Layout
from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.gpu import dev_shm, nccl
from shardline_shard.collectives.gpu.forming import CudaCollectives
from shardline_shard.collectives.interface import Alone, Collective
from shardline_shard.collectives.pipeline import Link
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.devices.interface import Array, Bucket, Column, Device, Mark, Replay, pieces_of
from shardline_shard.errors import StartError, format_bytes
from shardline_shard.precision import Precision, uniform
from shardline_shard.settings import ShardSettings

log = logging.getLogger(__name__)

# What torch's allocator does not count, or has not seen when the peak is measured: the context,
# loaded kernels and graphs; and for a group, NCCL's buffers and the custom all-reduce's.
_OVERHEAD_ALONE, _OVERHEAD_IN_GROUP = 1 << 30, 2 << 30
# Past the last of these, an 8B should keep a GPU busy for longer than its launches take.
_MIXED_BUCKETS = 16, 32, 64, *range(128, 512, 64), *range(512, 2048 + 1, 128)
_ALIGNMENT = 16  # of each uploaded array, in bytes
_PORTABLE_AND_MAPPED = 1 | 2
_DTYPES = {np.dtype(n): getattr(torch, n) for n in ("uint8", "int32", "int64", "float32")}


class CudaDevice(Device):
    kernels = gpu
    pads = volatile = True
    step_tokens, rows, cache_tokens = 8192, 256, None

    def __init__(self, settings: ShardSettings) -> None:
        if settings.kernels not in ("auto", "triton"):
            raise StartError(f"--kernels {settings.kernels} needs --device cpu")
        index = settings.rank if settings.gpu is None else settings.gpu
        gpus = torch.cuda.device_count()
        self.place = torch.device("cuda", index % gpus)
        torch.cuda.set_device(self.place)
        if (capability := torch.cuda.get_device_capability()) < (8, 0):
            raise StartError(
                f"{torch.cuda.get_device_name()} has compute capability {capability}; "
                "the kernels need 8.0 or later, or --device cpu"
            )
        self._settings, self.swap_bytes = settings, settings.ranks * (8 << 30)
        sharers = len(range(self.place.index, settings.local_shards, gpus))
        # A group that has more ranks than there are GPUs says so itself, as it forms.
        first_to_share = index == gpus < settings.local_shards
        if first_to_share and settings.ranks <= gpus:
            log.warning(
                "%d shards share %d GPUs, so they take turns and divide the memory; run no more "
                "shards on this host than it has GPUs",
                settings.local_shards,
                gpus,
            )
        self._share = settings.gpu_memory_utilization / max(1, sharers)
        self._ranks, self._is_shared = 1, sharers > 1
        self._collectives: CudaCollectives | None = None
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._capture_stream, self._side_stream = torch.cuda.Stream(), torch.cuda.Stream()

    def precision(self, stored: torch.dtype, integers: bool) -> Precision:
        dtype = torch.float16 if stored == torch.float16 else torch.bfloat16
        if self._settings.dtype != "auto":
            dtype = getattr(torch, self._settings.dtype)
        return uniform(dtype, self._settings)

    def weight_room(self, ranks: int, held: int) -> int:
        """The cache gives way too, since its pages are also on the host."""
        return self._room(ranks, reserved=0)

    def prepare(self, dtype: torch.dtype, width: int, ranks: int) -> None:
        torch.cuda.empty_cache()  # It may have held another rank's weights.
        self._ranks = ranks
        self._collectives = None
        if ranks > 1:
            self._collectives = CudaCollectives(
                self._settings, self.place, Layout(ranks, width, dtype)
            )

    def cache_room(self, warm_up: Callable[[], None]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        warm_up()  # This also compiles every kernel, or loads it from Triton's cache on disk.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        passing = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        return self._room(self._ranks, torch.cuda.memory_reserved()) - passing

    def lacks_room(self, what: str, needed: int, available: int) -> Exception:
        return StartError(
            f"rank {self._settings.rank} needs {format_bytes(needed)} for {what}, and has "
            f"{format_bytes(available)} on {self.place}, which is "
            f"{format_bytes(needed - available)} short; raise --tp, or --gpu-memory-utilization "
            f"from {self._settings.gpu_memory_utilization:g}, or stop whatever else uses the GPU"
        )

    def form(self, epoch: Epoch) -> Collective:
        torch.cuda.empty_cache()  # The last epoch's graphs have left their pool.
        return self._collectives.form(epoch) if self._collectives else Alone()

    def link(self, pair: Epoch, carried: Tensor, in_flight: int) -> Link:
        nccl.prepare_environment(spare_dev_shm=dev_shm.is_short(dev_shm.measure()[0]))
        if self._is_shared:
            nccl.pose_as_another_host()
        return nccl.NcclLink(pair, self.place)

    def buckets(self, capacity: wire.Capacity) -> list[Bucket]:
        """Decodes have graphs of their own, whose attention allows for no prompt."""
        tokens, rows = capacity.step_tokens, min(capacity.rows, capacity.step_tokens)
        decodes = 1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, rows + 32, 32)
        return [
            *(Bucket(n, n, True) for n in sorted({min(n, rows) for n in decodes})),
            *(
                Bucket(n, min(n, rows), False)
                for n in sorted({min(n, tokens) for n in _MIXED_BUCKETS})
            ),
        ]

    def draw_buckets(self, most: int) -> list[int]:
        """Few will do, since the head is read once whatever the padding."""
        return sorted({min(n, most) for n in (1, 4, 16, 32, *range(64, most + 64, 64))})

    def record(self, forward: Callable[[], Tensor], tokens: int) -> Replay:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # Graphs never run at once, so they share one pool of memory. It dies with the last of them.
        pool = next((other.pool() for other in self._graphs), None)
        self._capture_stream.wait_stream(main)
        # Not torch.cuda.graph, which would wait for the device and empty the cache for each size.
        with torch.cuda.stream(self._capture_stream):
            forward()  # cuBLAS sets itself up for each stream, which a capture would not allow.
            # NCCL's watchdog thread makes calls that would otherwise spoil the capture.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            gc.disable()  # So would a collection that destroyed another graph.
            try:
                hidden = forward()
            finally:
                gc.enable()
                graph.capture_end()
        main.wait_stream(self._capture_stream)
        self._graphs.add(graph)

        def replay(_: int) -> Tensor:
            graph.replay()
            return hidden

        return replay

    def upload(self, *columns: Column) -> list[Tensor]:
        """In one copy."""
        each = [*map(pieces_of, columns)]
        sizes = [sum(piece.nbytes for piece in pieces) for pieces in each]
        starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        staged = self._staging((starts[-1],), torch.uint8)
        raw = staged.numpy()
        for pieces, span in zip(each, spans, strict=True):
            np.concatenate(pieces, out=raw[span].view(pieces[0].dtype))
        sent = staged.to(self.place, non_blocking=True)
        return [sent[span].view(_DTYPES[p[0].dtype]) for p, span in zip(each, spans, strict=True)]

    def write(self, target: Tensor, array: Array) -> None:
        staged = self._staging(array.shape, target.dtype)
        staged.numpy()[:] = array
        target.copy_(staged, non_blocking=True)

    def download(self, x: Tensor) -> Tensor:
        return self._staging(x.shape, x.dtype).copy_(x, non_blocking=True)

    @contextmanager
    def pinned(self, memory: Tensor) -> Iterator[None]:
        runtime = torch.cuda.cudart()
        error = runtime.cudaHostRegister(memory.data_ptr(), len(memory), _PORTABLE_AND_MAPPED)
        if error != runtime.cudaError.success:
            with suppress(RuntimeError):
                torch.ones(1, device=self.place)  # Torch blames the error on its next launch.
            raise StartError(
                f"cannot pin {format_bytes(len(memory))} of host memory for the swap space "
                f"(--swap-space): {runtime.cudaGetErrorString(error)}"
            )
        try:
            yield
        finally:
            runtime.cudaHostUnregister(memory.data_ptr())

    def beside(self, work: Callable[[], None]) -> Callable[[], None]:
        main = torch.cuda.current_stream()
        self._side_stream.wait_stream(main)
        with torch.cuda.stream(self._side_stream):
            work()
        return lambda: main.wait_stream(self._side_stream)

    def fence(self) -> Callable[[], bool]:
        event = torch.cuda.Event()
        event.record()
        return event.query

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start: Mark, end: Mark) -> int:
        return round(1e6 * float(start.elapsed_time(end)))

    def _staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # Torch reuses a pinned buffer only once its copy is done, so steps in flight never share.
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def _room(self, ranks: int, reserved: int) -> int:
        """What would be left of this rank's share of the GPU, or of the GPU if others have taken
        more, if torch's allocator had just so many bytes."""
        free, total = torch.cuda.mem_get_info()
        within_reach = min(int(total * self._share), free + torch.cuda.memory_reserved())
        overhead = (
            _OVERHEAD_ALONE
            if ranks == self._settings.pipeline_parallel_size == 1
            else _OVERHEAD_IN_GROUP
        )
        return max(0, within_reach - reserved - overhead)
