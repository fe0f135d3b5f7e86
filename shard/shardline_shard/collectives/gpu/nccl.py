"""NCCL, through a process group that lasts one epoch and is then aborted."""

import os
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import (
    AllgatherOptions,
    AllreduceOptions,
    BroadcastOptions,
    ErrorType,
)

from shardline_shard.collectives.interface import Collective
from shardline_shard.collectives.rendezvous import background
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.collectives.rendezvous.store import RelayedStore
from shardline_shard.errors import Crash

_CONNECT_SECONDS = 120  # Finding and connecting a topology takes far longer than any step.

# Left to itself, torch takes a dead peer as a reason to kill this process too.
_REQUIRED = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # which would turn that back on
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # These two poll the store for keys that may never come, which the relayed one cannot do.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    # After an error its watchdog sleeps four times this, holding a lock that every call takes.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    # Scoring a prompt calls NCCL directly while a graph that holds calls too is still running.
    "NCCL_GRAPH_MIXING_SUPPORT": "1",
}
_DEFAULTS = {
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(_CONNECT_SECONDS),  # An abort waits behind a connection.
    "NCCL_RUNTIME_CONNECT": "0",  # or each algorithm connects at first use, on a request's time
    "NCCL_GRAPH_REGISTER": "0",  # or peers map the buffers of a graph, which they may outlive
    "NCCL_RAS_ENABLE": "0",  # It listens on a fixed port.
}


def prepare_environment(spare_dev_shm: bool) -> None:
    """NCCL reads most settings once, so this must come before its first use."""
    os.environ.update(_REQUIRED)
    _set_defaults(_DEFAULTS | ({"NCCL_SHM_DISABLE": "1"} if spare_dev_shm else {}))


def pose_as_another_host() -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    host = f"shardline-{secrets.token_hex(8)}"
    _set_defaults({"NCCL_HOSTID": host, "NCCL_NVLS_ENABLE": "0", "NCCL_MNNVL_ENABLE": "0"})


def _set_defaults(settings: dict[str, str]) -> None:
    for name, value in settings.items():
        os.environ.setdefault(name, value)


class Nccl(Collective):
    name = "nccl"
    recordable = True

    def __init__(self, epoch: Epoch, device: torch.device) -> None:
        self._size, self._device, self._progress = epoch.size, device, epoch.progress
        self._store = RelayedStore(epoch)
        self._ended = threading.Event()
        self._calling = threading.Lock()
        self._reducing, self._gathering = AllreduceOptions(), AllgatherOptions()
        self._reducing.asyncOp = self._gathering.asyncOp = False  # so, on the current stream

        nccl: Any = distributed.ProcessGroupNCCL
        options = nccl.Options()
        options.config.blocking = 0
        # It connects at its first call.
        self._group = nccl(self._store, epoch.rank, epoch.size, options)

        connected = background.start(self._connect)
        self._aborted = background.start(partial(self._abort, connected))
        epoch.on_end(self._ended.set)
        try:
            background.finish(epoch, connected, "NCCL to connect", at_least=_CONNECT_SECONDS)
            if error := connected.exception():
                raise ConnectionError(f"could not connect (NCCL_DEBUG=WARN says more): {error}")
        except ConnectionError:
            self._ended.set()  # The abort is not waited for: the next epoch needs nothing of it.
            raise

    def all_reduce(self, x: Tensor) -> None:
        with self._call():
            self._group.allreduce([x], self._reducing)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        rows, width = x.shape
        stacked = x.new_empty(self._size * rows, width)
        with self._call():
            self._group._allgather_base(stacked, x, self._gathering)
        by_row = stacked.view(self._size, rows, width).transpose(0, 1)
        out.unflatten(1, (self._size, width)).copy_(by_row)

    def check(self) -> None:
        with self._call():  # Only an abort lets a kernel finish with garbage.
            if (error := self._group.get_error()) != ErrorType.SUCCESS:
                raise ConnectionError(f"NCCL reports {error.name}")

    def close(self) -> None:
        self._ended.set()
        with self._progress.aborting("NCCL"):
            if error := self._aborted.exception():  # Kernels may still spin: only a restart helps.
                raise Crash(f"could not abort NCCL: {_one_line(error)}")
            torch.cuda.synchronize(self._device)  # for whatever was queued behind its kernels

    @contextmanager
    def _call(self) -> Iterator[None]:
        try:
            with self._calling:
                if self._ended.is_set():
                    raise ConnectionError("NCCL was aborted")
                yield
        except RuntimeError as error:
            raise ConnectionError(f"NCCL: {_one_line(error)}") from None

    def _connect(self) -> None:
        """One call of each kind, so that nothing is left to set up while a graph is captured."""
        device = self._device
        stream = torch.cuda.Stream(device)  # If these calls are abandoned, they hold up no others.
        with torch.cuda.device(device), torch.cuda.stream(stream):
            self._try_out(torch.ones(2, 2, dtype=torch.float32, device=device))
            stream.synchronize()

    def _try_out(self, x: Tensor) -> None:
        self.all_reduce(x)
        self.all_gather(x, x.new_empty(2, 2 * self._size))

    def _abort(self, connected: Future[None]) -> None:
        """Ends the kernels at once, but returns only when no graph holds them any more."""
        self._ended.wait()
        with self._progress.aborting("NCCL"):
            # NCCL allows no call during an abort, so one that is under way gets a moment to return.
            # If it does not, it is waiting for a peer, and only the abort can free the device.
            if self._calling.acquire(timeout=1):
                self._calling.release()
            was_connecting = not connected.done()
            self._group.abort()
            if was_connecting:  # Its communicator may have been made too late for the first abort.
                wait([connected])
                self._group.abort()
            del self._group  # here, since its destructor joins threads


class NcclLink(Nccl):
    """Between two stages. It broadcasts within the pair, since torch would give sends a second
    communicator and another stream."""

    def send(self, x: Tensor) -> None:
        options = BroadcastOptions()
        options.rootRank, options.asyncOp = 0, False
        with self._call():
            self._group.broadcast([x], options)

    def receive(self, out: Tensor) -> None:
        self.send(out)

    def _try_out(self, x: Tensor) -> None:
        self.send(x)


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
