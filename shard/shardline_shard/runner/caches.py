"""Gives each layer the cache that it declares, out of one pool of pages.

Layers that look back equally far share a page table, so that a window's pages can be freed while
full attention keeps its own. Every table has as many layers, so a page is the same size in any of
them: the nth layers of all tables keep their pages in one tensor.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from shardline_protos import PAGE_TOKENS
from shardline_shard.layers.caches import CacheSpec, KeysAndValues, Latent, PagedCache
from shardline_shard.layers.context import Rank

_MOST_TABLES = 8  # The router's work for each page of a sequence grows with them.
_MOST_PADDING = 1.05  # of memory, where the tables cannot divide the layers evenly

_Slot = tuple[KeysAndValues | Latent, int]  # the nth layer of a table that has such entries


class CacheLayout:
    def __init__(
        self, specs: Sequence[CacheSpec], longest: int, rows: int, rank: Rank, dtype: torch.dtype
    ) -> None:
        """For `rows` sequences of up to `longest` tokens. It allocates recurrent states at once."""
        self._rank, self.dtype = rank, dtype
        paged = {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, PagedCache)}
        reaches = {layer: min(spec.window or longest, longest) for layer, spec in paged.items()}
        tables = _tables(reaches)
        self.windows = [reaches[layers[-1]] % longest for layers in tables]  # 0 where it sees all
        self.tables = [0] * len(specs)  # of each layer
        self._slots: dict[int, _Slot] = {}
        for table, layers in enumerate(tables):
            seen = Counter[KeysAndValues | Latent]()
            for layer in layers:
                entry = paged[layer].entry
                self.tables[layer], self._slots[layer] = table, (entry, seen[entry])
                seen[entry] += 1
        self._states = {
            layer: torch.zeros(rows, *spec.shape, dtype=torch.float32, device=rank.place)
            for layer, spec in enumerate(specs)
            if not isinstance(spec, PagedCache)
        }

    @property
    def recurrent(self) -> bool:
        return bool(self._states)

    @property
    def page_bytes(self) -> int:
        width = sum(entry.width for entry, _ in set(self._slots.values()))
        return PAGE_TOKENS * width * self.dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        """Each layer's tensor."""
        tensors = {
            slot: slot[0].allocate(pages, self._rank.kernels, self.dtype, self._rank.place)
            for slot in dict.fromkeys(self._slots.values())
        }
        by_layer = self._states | {layer: tensors[slot] for layer, slot in self._slots.items()}
        return [by_layer[layer] for layer in range(len(self.tables))]


def _tables(reaches: dict[int, int]) -> list[list[int]]:
    """The division of layers in which the longest sequence takes least memory, or the simplest."""
    layers = sorted(reaches, key=reaches.__getitem__)
    divisions = []
    for count in range(1, min(_MOST_TABLES, len(layers)) + 1):
        size = -(-len(layers) // count)
        if size * count <= _MOST_PADDING * len(layers):
            divisions.append(
                [layers[first : first + size] for first in range(0, len(layers), size)]
            )
    return min(
        divisions,
        key=lambda tables: len(tables[0]) * sum(reaches[table[-1]] for table in tables),
        default=[],
    )
