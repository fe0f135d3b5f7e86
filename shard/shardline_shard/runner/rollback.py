"""Takes rejected drafts back out of recurrent states.

Pages need no such thing: what lies past a row's length is never read. A state has every token mixed
into it, so the forward pass also leaves the state before each draft, and the right one is put back.
In a pipeline the router says which that is, since only the last stage knows.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from shardline_shard.devices.interface import Device
from shardline_shard.layers.caches import RecurrentState
from shardline_shard.runner.caches import Pool
from shardline_shard.runner.rows import HostChunks, RowTable


class Rollback:
    def __init__(self, device: Device, table: RowTable, pool: Pool, pipelined: bool) -> None:
        self._device, self._lengths, self._pipelined = device, table.lengths, pipelined
        self._states = [each for entry, each in pool.items() if isinstance(entry, RecurrentState)]

    def move(self, pairs: Sequence[int]) -> None:
        self._copy(*self._device.upload(*np.array(pairs, np.int32).reshape(-1, 2).T))

    def start(self, step: HostChunks) -> Callable[[], None] | None:
        """Call it before the forward pass, and what it returns, if anything, after sampling."""
        if step.draft_states is None or self._pipelined:
            return None
        drafted, after_each = step.draws > 1, step.draft_states.copy()
        after_each[step.ends[drafted] - 1] = step.states[drafted, 1]
        rows, before_first, targets, slots = self._device.upload(
            step.rows[drafted],
            (step.ends - step.counts - 1)[drafted].astype(np.int32),
            step.states[drafted, 1],
            after_each,
        )
        offsets = before_first - self._lengths.index_select(0, rows)

        def finish() -> None:
            sources = slots.index_select(0, offsets + self._lengths.index_select(0, rows))
            self._copy(sources, targets)

        return finish

    def _copy(self, sources: Tensor, targets: Tensor) -> None:
        for states in self._states:
            self._device.kernels.copy_pages(states, sources, states, targets)
