"""Times work on the device, and finds the ceilings that no work can pass."""

import statistics
import time
from typing import NamedTuple

import torch


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops: float  # in bfloat16

    def floor(self, moved_bytes, operations):
        """The least time that work can take."""
        return max(moved_bytes / self.bytes_per_second, operations / self.flops)


def measure_ceilings(stage):
    """On random data, since a GPU multiplies zeros faster."""
    side, device = stage.mode.ceiling_side, stage.mode.device
    a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
    source, target = torch.randn(2, 4 * side * side, device=device)
    bandwidth = 2 * source.nbytes / seconds_for(stage, lambda: target.copy_(source))
    ceilings = Ceilings(bandwidth, 2 * side**3 / seconds_for(stage, lambda: a @ b))
    result = f"{bandwidth / 1e12:.2f} TB/s copying, {ceilings.flops / 1e12:.0f} TFLOP/s in bfloat16"
    stage.time("ceilings", result, **ceilings._asdict())
    return ceilings


def seconds_for(stage, work, repeats=None):
    """The median of three rounds, of which the first may be warming up."""
    repeats = repeats or stage.mode.repeats
    synchronize = torch.get_device_module(stage.mode.device).synchronize

    def timed():
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize()
        return (time.perf_counter() - start) / repeats

    return statistics.median(timed() for _ in range(3))


def seconds_in_a_graph(stage, work):
    """As a step runs it, with no Python between its kernels."""
    if not stage.mode.has_graphs:
        return seconds_for(stage, work)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()  # Triton compiles, and cuBLAS sets itself up for the stream.
    with torch.cuda.graph(graph, stream=stream):
        work()
    return seconds_for(stage, graph.replay)
