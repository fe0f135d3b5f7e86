"""The shared-memory all-reduce against gloo's own, between two processes, at decode sizes."""

import os
import statistics
import tempfile
import time

import torch
from torch import distributed

from shardline_kernels import cpu

WIDTH, ROUNDS = 576, 5


def microseconds(call, repeats):
    call()  # which also brings the ranks together
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return 1e6 * (time.perf_counter() - start) / repeats


def run_rank(rank, memory, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    group = cpu.SharedMemoryGroup(memory, rank, 2, 10)
    for tokens in (1, 4, 16):
        x = torch.zeros(tokens, WIDTH)
        ours = cpu.Recording(lambda: [group.all_reduce(x) for _ in range(60)])  # noqa: B023
        rounds = [
            (microseconds(ours, 50) / 60, microseconds(lambda: distributed.all_reduce(x), 200))  # noqa: B023
            for _ in range(ROUNDS)
        ]
        shared, gloo = map(statistics.median, zip(*rounds, strict=True))
        if rank == 0:
            print(
                f"{tokens:2} tokens: {shared:5.1f} us against {gloo:6.0f} us, {gloo / shared:.0f}x"
            )
    distributed.destroy_process_group()


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    memory = os.memfd_create("all-reduce")
    os.ftruncate(memory, cpu.SharedMemoryGroup.bytes_needed(2))
    with tempfile.TemporaryDirectory() as folder:
        child = os.fork()
        run_rank(int(not child), memory, f"{folder}/store")
        if not child:
            os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    main()
