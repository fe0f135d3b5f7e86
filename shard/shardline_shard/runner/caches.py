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
from shardline_shard.layers.caches import CacheSpec, Entry, PagedCache
from shardline_shard.layers.context import Rank

_MOST_TABLES = 8  # The router's work for each page of a sequence grows with them.
_MOST_PADDING = 1.05  # of memory, where the tables cannot divide the layers evenly

Pool = dict[Entry, Tensor]
"""Pages, as `[layers, pages, heads, ...]` for each kind of entry."""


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
        self.depths = Counter[Entry]()  # the most layers with each kind of entry in a table
        self._places: dict[int, tuple[Entry, int]] = {}  # of each layer, in a pool
        for table, layers in enumerate(tables):
            seen = Counter[Entry]()
            for layer in layers:
                entry = paged[layer].entry
                self.tables[layer], self._places[layer] = table, (entry, seen[entry])
                seen[entry] += 1
            self.depths |= seen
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
        """Of this rank's heads."""
        return sum(self.head_bytes(entry) * len(entry.heads) for entry in self.depths)

    @property
    def whole_page_bytes(self) -> int:
        return sum(self.head_bytes(entry) * entry.heads.total for entry in self.depths)

    def head_bytes(self, entry: Entry) -> int:
        """What one head of this kind adds to a page."""
        return self.depths[entry] * PAGE_TOKENS * entry.width * self.dtype.itemsize

    def allocate(self, pages: int) -> Pool:
        kernels, place = self._rank.kernels, self._rank.place
        pool = {}
        for entry, depth in self.depths.items():
            end_to_end = entry.allocate(depth * pages, kernels, self.dtype, place)
            pool[entry] = end_to_end.view(depth, pages, *end_to_end.shape[1:])
        return pool

    def by_layer(self, pool: Pool) -> list[Tensor]:
        layers = {entry: tensor.unbind() for entry, tensor in pool.items()}
        paged = {layer: layers[entry][nth] for layer, (entry, nth) in self._places.items()}
        return [tensor for _, tensor in sorted((self._states | paged).items())]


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
