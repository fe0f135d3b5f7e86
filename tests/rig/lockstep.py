"""Several ranks in one process, which starts far sooner than a server."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch

from shardline_shard.collectives.cpu.shared_memory import SharedMemory
from shardline_shard.collectives.interface import Collective


class Lockstep:
    """Each rank has a thread. With the CPU's own kernels they sum, and replay, as a server's do.

    With any others only one runs at a time: Triton's interpreter needs that.
    """

    def __init__(self, runners, native):
        self._runners = runners
        self.turn = nullcontext() if native else threading.Lock()
        self.barrier = threading.Barrier(len(runners))
        self.posted = [None] * len(runners)
        members = (
            _sharing(len(runners)) if native else (_Member(self, n) for n in range(len(runners)))
        )
        for runner, member in zip(runners, members, strict=True):
            runner.join(member)

    def launch(self, *arguments):
        with ThreadPoolExecutor(len(self._runners)) as pool:
            futures = [pool.submit(self._launch, each, *arguments) for each in self._runners]
        for future in futures:
            if not isinstance(future.exception(), threading.BrokenBarrierError | ConnectionError):
                assert future.result().result() == futures[0].result().result()
        return futures[0].result()

    def _launch(self, runner, *arguments):
        with self.turn:
            try:
                return runner.launch(*arguments)
            except BaseException:
                self.barrier.abort()
                for each in self._runners:
                    each.collective.close()
                raise


def _sharing(ranks):
    from shardline_kernels.cpu import SharedMemoryGroup

    epoch = partial(SimpleNamespace, size=ranks, timeout=120, on_end=lambda _: None)
    with os.fdopen(os.memfd_create("lockstep"), "wb") as memory:
        memory.truncate(SharedMemoryGroup.bytes_needed(ranks))
        return [SharedMemory(memory.fileno(), epoch(rank=rank)) for rank in range(ranks)]


class _Member(Collective):
    name, recordable = "threads", False

    def __init__(self, group, rank):
        self._group, self._rank = group, rank

    def all_reduce(self, x):
        x.copy_(sum(self._exchange(x)))

    def all_gather(self, x, out):
        out.copy_(torch.cat(self._exchange(x), dim=1))

    def _exchange(self, x):
        group = self._group
        group.posted[self._rank] = x.clone()
        group.turn.release()
        try:
            group.barrier.wait()
            parts = list(group.posted)
            group.barrier.wait()
        finally:
            group.turn.acquire()
        return parts
