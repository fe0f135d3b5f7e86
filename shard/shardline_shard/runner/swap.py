"""Carries out a step's copies between the cache's pages and the slots of the swap space."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Device
from shardline_shard.models.interface import Model
from shardline_shard.runner.caches import Pool


class Swap:
    def __init__(self, model: Model, device: Device, pages: Pool, slots: Pool) -> None:
        self._rank, self._device, self._pages, self._slots = model.rank, device, pages, slots
        self._nothing = torch.zeros(1, model.width, dtype=model.rank.dtype, device=device.place)
        self._swap_in(*self._upload(()))  # Both directions compile now, and not in a step.
        self._swap_out(*self._upload(()))

    def start(self, step: wire.Step) -> Callable[[], None] | None:
        """Call it before the forward pass, and what it returns, if anything, after sampling."""
        if step.swap_out and not self._device.volatile:
            self._swap_out(*self._upload(step.swap_out))
            self._wait_for_peers()  # Ranks that share a KV head also share its pages.
        if step.swap_in:
            self._swap_in(*self._upload(step.swap_in))
        return self._write_through(step) if step.swap_out and self._device.volatile else None

    def _write_through(self, step: wire.Step) -> Callable[[], None]:
        indices = self._upload(step.swap_out)
        join = self._device.beside(lambda: self._swap_out(*indices))

        def finish() -> None:
            join()
            indices.clear()  # Only now may their memory be used again.
            self._wait_for_peers()  # so that rank 0's result vouches for every rank's copies

        return finish

    def _upload(self, pairs: Sequence[int]) -> list[Tensor]:
        return self._device.upload(*np.array(pairs, np.int32).reshape(-1, 2).T)

    def _swap_out(self, pages: Tensor, slots: Tensor) -> None:
        for entry, swapped in self._slots.items():
            self._rank.kernels.copy_pages(self._pages[entry], pages, swapped, slots)

    def _swap_in(self, pages: Tensor, slots: Tensor) -> None:
        for entry, swapped in self._slots.items():
            self._rank.kernels.copy_pages(swapped, slots, self._pages[entry], pages)

    def _wait_for_peers(self) -> None:
        self._rank.collective.all_reduce(self._nothing)
