"""Carries out a step's copies between the cache's pages or states and the swap space's slots."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Device
from shardline_shard.layers.caches import RecurrentState
from shardline_shard.models.interface import Model
from shardline_shard.runner.caches import Pool

_Copies = dict[bool, list[Tensor]]  # by whether they are of states: where in the cache, and slots


class Swap:
    def __init__(self, model: Model, device: Device, pages: Pool, slots: Pool) -> None:
        self._rank, self._device, self._pages, self._slots = model.rank, device, pages, slots
        self._nothing = torch.zeros(1, model.width, dtype=model.rank.dtype, device=device.place)
        nothing = self._upload((), (), keep_empty=True)
        self._swap_in(nothing)  # Both directions compile now, and not in a step.
        self._swap_out(nothing)

    def start(self, step: wire.Step) -> Callable[[], None] | None:
        """Call it before the forward pass, and what it returns, if anything, after sampling."""
        outgoing = self._upload(step.swap_out, step.states_out)
        if outgoing and not self._device.volatile:
            self._swap_out(outgoing)
            self._wait_for_peers()  # Ranks that share a KV head also share its pages.
        self._swap_in(self._upload(step.swap_in, step.states_in))
        return self._write_through(outgoing) if outgoing and self._device.volatile else None

    def _write_through(self, copies: _Copies) -> Callable[[], None]:
        join = self._device.beside(lambda: self._swap_out(copies))

        def finish() -> None:
            join()
            copies.clear()  # Only now may their memory be used again.
            self._wait_for_peers()  # so that rank 0's result vouches for every rank's copies

        return finish

    def _upload(
        self, pages: Sequence[int], states: Sequence[int], keep_empty: bool = False
    ) -> _Copies:
        return {
            of_states: self._device.upload(*np.array(pairs, np.int32).reshape(-1, 2).T)
            for of_states, pairs in ((False, pages), (True, states))
            if pairs or keep_empty
        }

    def _swap_out(self, copies: _Copies) -> None:
        for resident, pages, swapped, slots in self._each(copies):
            self._rank.kernels.copy_pages(resident, pages, swapped, slots)

    def _swap_in(self, copies: _Copies) -> None:
        for resident, pages, swapped, slots in self._each(copies):
            self._rank.kernels.copy_pages(swapped, slots, resident, pages)

    def _each(self, copies: _Copies) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        for entry, swapped in self._slots.items():
            if indices := copies.get(isinstance(entry, RecurrentState)):
                yield self._pages[entry], indices[0], swapped, indices[1]

    def _wait_for_peers(self) -> None:
        self._rank.collective.all_reduce(self._nothing)
