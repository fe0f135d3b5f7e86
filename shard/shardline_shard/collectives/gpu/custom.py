"""The custom all-reduce for GPU ranks on one host: Triton kernels over each other's memory."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from shardline_kernels import Kernels
from shardline_kernels.peers import Layout, PeerGroup
from shardline_shard.collectives.gpu.agreement import first_complaint
from shardline_shard.collectives.interface import Collective
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.collectives.rendezvous.mailbox import pass_around

# More than a GPU can do, so that a kernel outwaits the host, which can tell its peers to stop too.
_POLLS_PER_SECOND = 10_000_000
_REHEARSAL_SHARE = 0.25  # of the epoch's time-out, so that peers outwait a failed one
_ASKS_PER_COPY = 32  # The device counts the waiting, and a copy of its count costs a launch.


class Unavailable(Exception):
    """The group must do without the custom all-reduce. Every rank raises it, in the same words."""


class Custom(Collective):
    name = "custom"
    recordable = True

    def __init__(self, epoch: Epoch, layout: Layout, device: torch.device, programs: int) -> None:
        self.bulk: Collective | None = None  # takes the large messages, if set
        self._layout = layout
        with ExitStack() as undo:
            window = _map_regions(epoch, layout, undo)
            undo.callback(torch.cuda.synchronize, device)  # No kernel may outlast the window.
            patience = round(epoch.timeout * _POLLS_PER_SECOND)
            self._group = PeerGroup(layout, window, epoch.rank, device, programs, patience)
            undo.callback(self._group.release)
            epoch.on_end(self._group.release)
            _agree(epoch, "rehearsed", self._rehearse(epoch, device))
            self._waited, self._asks = self._group.read_waited(), 0
            self._undo = undo.pop_all()

    @property
    def waited(self) -> int:
        self._asks += 1
        if self._asks % _ASKS_PER_COPY == 0:
            self._group.read_waited(out=self._waited)
        return int(self._waited)

    def read_waited(self) -> Callable[[], int]:
        waited = self._group.read_waited()
        return lambda: int(waited)

    def all_reduce(self, x: Tensor) -> None:
        if self.bulk and self._layout.prefers_nccl(len(x)):
            self.bulk.all_reduce(x)
        else:
            self._group.all_reduce(x)

    def reduce_and_norm(
        self,
        kernels: Kernels,
        residual: Tensor,
        partial: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
    ) -> None:
        if self.bulk and self._layout.prefers_nccl(len(partial)):
            self.bulk.reduce_and_norm(kernels, residual, partial, weight, eps, out)
        elif partial.shape[1] != self._layout.width:  # as a draft model's is
            super().reduce_and_norm(kernels, residual, partial, weight, eps, out)
        else:
            self._group.reduce_and_norm(residual, partial, weight, eps, out)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        if self.bulk and x.numel() > self._layout.slots * self._layout.piece:
            self.bulk.all_gather(x, out)
        else:
            self._group.all_gather(x, out)

    def check(self) -> None:
        self._group.check()
        if self.bulk:
            self.bulk.check()

    def close(self) -> None:
        self._group.release()  # first, since NCCL's kernels may be queued behind a waiting one
        if self.bulk:
            self.bulk.close()
        self._undo.close()

    def _rehearse(self, epoch: Epoch, device: torch.device) -> str:
        """Tries the real kernel on the real mappings, in both halves and twice in one of them."""
        layout = self._layout
        turns = [
            torch.full((1, layout.width), epoch.rank + turn, dtype=layout.dtype, device=device)
            for turn in range(3)
        ]
        for x in turns:
            self._group.all_reduce(x)
        done = torch.cuda.Event()
        done.record()
        seconds_left = epoch.timeout * _REHEARSAL_SHARE

        def over_within(seconds: float) -> bool:
            nonlocal seconds_left
            if not done.query():
                time.sleep(seconds)
                seconds_left -= seconds
            return done.query() or seconds_left <= 0

        epoch.wait(over_within, "a peer in the custom all-reduce")
        if not done.query():
            return "its trial run never heard from a peer"
        for turn, x in enumerate(turns):
            if (x.cpu() != sum(range(turn, turn + layout.ranks))).any():
                return "its trial run gave a wrong sum"
        return ""


def _map_regions(epoch: Epoch, layout: Layout, undo: ExitStack) -> int:
    """The address of a window in which every rank's region is mapped and zeroed."""
    from shardline_shard.collectives.gpu.peer_memory import (  # needs cuda-bindings
        DriverError,
        PeerMemory,
    )

    complaint, own = "", None
    with ExitStack() as descriptors:
        try:
            window = PeerMemory(torch.cuda.current_device(), layout.ranks, layout.region_bytes)
            undo.callback(window.close)
            descriptors.callback(os.close, own := window.create(epoch.rank))
        except DriverError as error:
            complaint = str(error)
        _agree(epoch, "created", complaint)

        arrived = descriptors.enter_context(pass_around(epoch, own))
        try:
            for peer in range(layout.ranks):
                if peer not in arrived:
                    complaint = f"it shares no network namespace with rank {peer}"
                elif peer != epoch.rank:
                    window.attach(peer, arrived[peer])
        except DriverError as error:
            complaint = str(error)
        _agree(epoch, "mapped", complaint)
    return window.address


def _agree(epoch: Epoch, topic: str, complaint: str) -> None:
    if reason := first_complaint(epoch, topic, complaint):
        raise Unavailable(reason)
