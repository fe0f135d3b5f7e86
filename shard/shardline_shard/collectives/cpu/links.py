"""Links between CPU stages: shared memory on one host, and gloo across hosts.

Neither makes its sender wait. The router has only so many steps in flight, so there is always room.
"""

import mmap
import os
import select
import time
from collections import deque
from contextlib import ExitStack, suppress
from datetime import timedelta
from itertools import cycle
from queue import Empty, SimpleQueue

import torch
from torch import Tensor, distributed

from shardline_shard.collectives.cpu.gloo import Gloo
from shardline_shard.collectives.rendezvous import background
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.collectives.rendezvous.mailbox import pass_around
from shardline_shard.collectives.rendezvous.store import exchange

_STAGE_BEFORE = "the stage before"
_FOR_EVER = timedelta(days=3650)  # A receive that times out closes gloo's connection.


class SharedMemoryLink:
    """A ring with a slot for each step in flight, and an eventfd that counts the full ones."""

    name, waited = "shm", 0

    def __init__(self, epoch: Epoch, memory: int, bell: int, like: Tensor, slots: int) -> None:
        self._epoch, self._bell = epoch, os.fdopen(os.dup(bell), "rb", buffering=0)
        self._poller = select.poll()
        self._poller.register(self._bell, select.POLLIN)
        self._slots = cycle(torch.frombuffer(mmap.mmap(memory, 0), dtype=like.dtype).chunk(slots))

    def send(self, x: Tensor) -> None:
        next(self._slots)[: x.numel()].copy_(x.flatten())
        os.eventfd_write(self._bell.fileno(), 1)

    def receive(self, out: Tensor) -> None:
        start = time.perf_counter_ns()
        self._epoch.wait(lambda seconds: bool(self._poller.poll(1000 * seconds)), _STAGE_BEFORE)
        self.waited += time.perf_counter_ns() - start
        os.eventfd_read(self._bell.fileno())
        out.copy_(next(self._slots)[: out.numel()].view_as(out))

    def check(self) -> None:
        """A call that fails says so itself."""

    def close(self) -> None:
        self._bell.close()


def form_shared_link(
    pair: Epoch, wanted: bool, like: Tensor, slots: int
) -> SharedMemoryLink | None:
    """None, on both ranks, unless both want it and the memory has reached the second."""
    with ExitStack() as stack:
        own: list[int | None] = [None, None]
        if pair.rank == 0 and wanted:
            with suppress(OSError):  # A sandbox forbids memfd.
                stack.callback(os.close, memory := os.memfd_create("shardline-link"))
                os.ftruncate(memory, slots * like.nbytes)
                stack.callback(os.close, bell := os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC))
                own = [memory, bell]
        topics = zip(own, ("memory", "bell"), strict=True)
        got = [stack.enter_context(pass_around(pair, *each)).get(0, -1) for each in topics]
        if b"no" in exchange(pair, "shares", b"yes" if wanted and -1 not in got else b"no"):
            return None
        return SharedMemoryLink(pair, got[0], got[1], like, slots)


class GlooLink(Gloo):
    """Gloo sends only once the receiver has asked, so a thread there asks ahead of each step."""

    def __init__(self, pair: Epoch, host: str, like: Tensor, in_flight: int) -> None:
        self._sent = deque[distributed.Work](maxlen=in_flight)  # which must outlive their sends
        self._arrived = SimpleQueue[Tensor | str]()
        super().__init__(pair, host)
        if pair.rank:
            background.start(lambda: self._listen(like))

    def send(self, x: Tensor) -> None:
        try:
            self._sent.append(self._group.send([x.clone()], 1, 0))
        except RuntimeError as error:
            raise ConnectionError(f"gloo: {error}") from None

    def receive(self, out: Tensor) -> None:
        def came_within(seconds: float) -> bool:
            with suppress(Empty):
                if isinstance(arrived := self._arrived.get(timeout=seconds), str):
                    raise ConnectionError(f"gloo: {arrived}")
                out.copy_(arrived[: len(out)])
                return True
            return False

        start = time.perf_counter_ns()
        self._epoch.wait(came_within, _STAGE_BEFORE)
        self.waited += time.perf_counter_ns() - start

    def close(self) -> None:
        self._sent.clear()
        super().close()

    def _listen(self, like: Tensor) -> None:
        """It ends when the sender closes its end. Any step fits the buffer."""
        try:
            while not self._closed.is_set():
                self._group.recv([buffer := torch.empty_like(like)], 0, 0).wait(_FOR_EVER)
                self._arrived.put(buffer)
        except RuntimeError as error:
            self._arrived.put(str(error))
