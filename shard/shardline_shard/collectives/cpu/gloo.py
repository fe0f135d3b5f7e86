"""Gloo, for ranks that cannot share memory."""

import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from shardline_shard.collectives.interface import Collective
from shardline_shard.collectives.rendezvous import background
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.collectives.rendezvous.store import RelayedStore


class Gloo(Collective):
    name = "gloo"
    recordable = False
    waited = 0

    def __init__(self, epoch: Epoch, host: str) -> None:
        self._epoch, self._size = epoch, epoch.size
        self._store = RelayedStore(epoch)
        self._closed = threading.Event()
        # With a peer dead the constructor blocks for five times its time-out, so it gets a thread.
        built = background.start(partial(self._build, epoch.rank, host))
        background.start(partial(self._destroy, built))
        try:
            background.finish(epoch, built, "gloo to connect")
        except ConnectionError:
            self.close()
            raise
        if error := built.exception():
            raise ConnectionError(f"gloo could not connect from {host} (--advertise-host): {error}")

    def all_reduce(self, x: Tensor) -> None:
        # Gloo's own all-reduce sums in an order that depends on an element's place in the buffer.
        first, *rest = self._gather(x)
        x.copy_(first)
        for part in rest:
            x += part

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        torch.cat(self._gather(x), dim=1, out=out)

    def close(self) -> None:
        self._closed.set()

    def _gather(self, x: Tensor) -> list[Tensor]:
        # Fresh buffers: gloo may still write to those of a call that was given up on.
        parts = [torch.empty_like(x) for _ in range(self._size)]
        start = time.perf_counter_ns()
        try:
            work = self._group.allgather([parts], [x.clone()])
            self._epoch.wait(partial(_done_within, work), "a peer in gloo")
        except RuntimeError as error:
            raise ConnectionError(f"gloo: {error}") from None
        self.waited += time.perf_counter_ns() - start
        return parts

    def _build(self, rank: int, host: str) -> None:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout = timedelta(seconds=self._epoch.timeout)
        options._threads = 1
        self._group = gloo(self._store, rank, self._size, options)

    def _destroy(self, built: Future[None]) -> None:
        if built.exception() is None:
            self._closed.wait()
            del self._group  # Gloo cannot be aborted: this waits for a blocked call to fail.


def _done_within(work: distributed.Work, seconds: float) -> bool:
    with suppress(RuntimeError):  # a time-out, or a failure that the second wait raises again
        work.wait(timedelta(seconds=seconds))
    return work.is_completed() and work.wait()
