"""Gloo, for ranks that cannot share memory."""

import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import Store

from shardline_shard.collectives.epoch import Epoch


class Gloo:
    name = "gloo"
    recordable = False

    def __init__(self, epoch: Epoch, rank: int, size: int, host: str) -> None:
        self._epoch, self._size = epoch, size
        self._store = _RelayedStore(epoch)  # C++ does not keep the Python half alive
        self._closed = threading.Event()
        # With a peer dead the constructor blocks for five times its time-out, so it gets a thread.
        formed: Future[None] = Future()
        threading.Thread(target=self._live, args=(formed, rank, host), daemon=True).start()
        try:
            epoch.wait(lambda seconds: bool(wait([formed], seconds).done), "gloo to connect")
        except ConnectionError:
            self.close()
            raise
        if error := formed.exception():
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
        try:
            work = self._group.allgather([parts], [x.clone()])
            self._epoch.wait(partial(_done_within, work), "a peer in gloo")
        except RuntimeError as error:
            raise ConnectionError(f"gloo: {error}") from None
        return parts

    def _live(self, formed: Future[None], rank: int, host: str) -> None:
        """Builds the group and, once it is closed, destroys it. Either can block for long."""
        gloo: Any = distributed.ProcessGroupGloo
        try:
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=host)]
            options._timeout = timedelta(seconds=self._epoch.timeout)
            options._threads = 1
            self._group = gloo(self._store, rank, self._size, options)
        except Exception as error:
            formed.set_exception(error)
            return
        formed.set_result(None)
        self._closed.wait()
        del self._group  # Gloo cannot be aborted: this waits for a blocked call to fail.


def _done_within(work: distributed.Work, seconds: float) -> bool:
    with suppress(RuntimeError):  # a time-out, or a failure that the second wait raises again
        work.wait(timedelta(seconds=seconds))
    return work.is_completed() and work.wait()


class _RelayedStore(Store):
    """No rank hosts the rendezvous, so any of them may die."""

    def __init__(self, epoch: Epoch) -> None:
        super().__init__()
        self._epoch = epoch

    def set(self, key: str, value: Any) -> None:
        self._epoch.put(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._epoch.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._epoch.get(key)
