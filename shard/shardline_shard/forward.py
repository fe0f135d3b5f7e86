"""Runs the model over a step's tokens. A step of single tokens replays a recording of itself."""

import gc
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate, takewhile

import numpy as np
from torch import Tensor

from shardline_kernels import Placement
from shardline_protos import PAGE_TOKENS
from shardline_protos import wire_pb2 as wire
from shardline_shard.devices.interface import Device
from shardline_shard.layers.lora import choose_adapters
from shardline_shard.layers.rank import Rank
from shardline_shard.models.interface import Model
from shardline_shard.rows import RowTable


class Forward:
    def __init__(
        self,
        model: Model,
        rank: Rank,
        device: Device,
        rows: RowTable,
        capacity: wire.Capacity,
        eager: bool,
    ) -> None:
        self._eager = eager or not device.can_record
        self._model, self._rank, self._device, self._rows = model, rank, device, rows
        self._caches = [
            rank.cache(capacity.pages + 1, PAGE_TOKENS, model.heads) for _ in model.layers
        ]
        # Tokens' rows, positions and adapters, sequences' starts, and tokens' ids. They stay put.
        self._inputs = rows.tokens.new_empty(5, capacity.step_tokens + 1)
        self._views = lru_cache(maxsize=1)(partial(_views_of, self._inputs))
        self._sizes = device.decode_sizes(min(capacity.rows, capacity.step_tokens))
        self._recordings: dict[int, Callable[[], Tensor]] = {}

    def prepare(
        self, rows: list[int], starts: list[int], counts: list[int]
    ) -> Callable[[], Tensor]:
        """Returns a function that gives the last hidden state of each token of these chunks."""
        tokens = sum(counts)
        if tokens == len(rows) and self._can_record:
            size = next((size for size in self._sizes if size >= tokens), tokens)
            padding = size - tokens
            self._lay_out(rows + [self._rows.spare] * padding, starts + [0] * padding, [1] * size)
            replay = self._recording(size)
            return lambda: replay()[:tokens]
        self._lay_out(rows, starts, counts)
        decodes = tokens == len(rows)
        return partial(self._run, tokens, len(rows), decodes)

    def record_ahead(self, on_progress: Callable[[float], None]) -> None:
        """The largest first, so that the rest fit in the memory that it took."""
        for done, size in enumerate(reversed(self._sizes if self._can_record else [])):
            if size not in self._recordings:
                self._lay_out([self._rows.spare] * size, [0] * size, [1] * size)
                self._recording(size)
                on_progress(done / len(self._sizes))

    def forget_recordings(self) -> None:
        self._recordings.clear()
        gc.collect()  # A capture that failed may be held by the cycle in its traceback.

    @property
    def _can_record(self) -> bool:
        return not self._eager and self._rank.collective.recordable

    def _recording(self, size: int) -> Callable[[], Tensor]:
        if size not in self._recordings:
            self._recordings[size] = self._device.record(partial(self._run, size, size, True))
        return self._recordings[size]

    def _lay_out(self, rows: list[int], starts: list[int], counts: list[int]) -> None:
        adapters, bounds = [self._rows.adapters[row] for row in rows], [0, *accumulate(counts)]
        tokens = bounds[-1]
        layout = np.zeros((4, tokens + 1), np.int32)
        layout[3, : len(bounds)] = bounds
        if tokens == len(rows):
            layout[:3, :tokens] = rows, starts, adapters
        else:
            layout[:3, :tokens] = np.repeat([rows, starts, adapters], counts, axis=1)
            layout[1, :tokens] += np.arange(tokens) - np.repeat(bounds[:-1], counts)
        uploaded, token_rows, positions, ids = self._views(tokens)
        uploaded.copy_(self._device.upload(layout))
        # The ids come from the device: the last step may still be sampling some of them.
        ids.copy_(self._rows.tokens[token_rows, positions])

    def _run(self, tokens: int, sequences: int, decodes: int) -> Tensor:
        rows, positions, adapters, _, ids = self._inputs[:, :tokens]
        if self._rank.adapters:
            choose_adapters(self._rank, adapters)
        at = Placement(positions, rows, self._rows.pages, self._inputs[3, : sequences + 1], decodes)
        return self._model(ids, at, self._caches)


def _views_of(inputs: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, positions, _, _, ids = inputs[:, :tokens]
    return inputs[:4, : tokens + 1], rows, positions, ids
