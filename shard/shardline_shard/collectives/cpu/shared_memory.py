"""The custom all-reduce for CPU ranks on one host.

The memory is a memfd. It has no name in any file system, so it cannot leak, and /dev/shm's size
does not matter.
"""

import os
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from torch import Tensor

from shardline_shard.collectives.interface import Collective
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.collectives.rendezvous.mailbox import pass_around
from shardline_shard.collectives.rendezvous.store import exchange

if TYPE_CHECKING:
    from shardline_kernels.cpu import SharedMemoryGroup


class SharedMemory(Collective):
    name = "shm"
    recordable = True

    def __init__(self, fd: int, epoch: Epoch) -> None:
        self._group = _native_group()(fd, epoch.rank, epoch.size, epoch.timeout)
        epoch.on_end(self.close)

    @property
    def waited(self) -> int:
        return self._group.waited

    @property
    def blocked(self) -> bool:
        return self._group.blocked

    def all_reduce(self, x: Tensor) -> None:
        self._group.all_reduce(x)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        self._group.all_gather(x, out)

    def close(self) -> None:
        self._group.abort()


def form_shared_memory(epoch: Epoch, wanted: bool) -> SharedMemory | None:
    """None, on every rank, unless all of them want it and the memory has reached them all."""
    with ExitStack() as stack:
        memory = None
        if epoch.rank == 0 and wanted:
            with suppress(OSError):  # A sandbox forbids memfd.
                stack.callback(os.close, empty := os.memfd_create("shardline-all-reduce"))
                os.ftruncate(empty, _native_group().bytes_needed(epoch.size))
                memory = empty
        arrived = stack.enter_context(pass_around(epoch, memory))
        vote = b"yes" if wanted and 0 in arrived else b"no"
        if b"no" in exchange(epoch, "shares", vote):
            return None
        return SharedMemory(arrived[0], epoch)


def _native_group() -> type["SharedMemoryGroup"]:
    """Imported late: a rank that does not want this collective may lack the C++ extension."""
    from shardline_kernels.cpu import SharedMemoryGroup

    return SharedMemoryGroup
