"""Gives each layer the cache that it declares, out of one pool of pages.

Layers that look back equally far share a page table, so that a window's pages can be freed while
full attention keeps its own. Every table has as many layers, so a page is the same size in any of
them: the nth layers of all tables keep their pages in one tensor. Recurrent states have a pool of
their own, and each of its slots holds those of all layers.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import groupby
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_protos import PAGE_TOKENS
from shardline_shard.layers.caches import CacheSpec, Entry, PagedCache, RecurrentState, SharedCache
from shardline_shard.layers.context import Rank

_MOST_TABLES = 8  # The router's work for each page of a sequence grows with them.
_MOST_PADDING = 1.2  # of memory, where the tables cannot divide the layers evenly

Pool = dict[Entry, Tensor]
"""Pages or states, as `[layers, count, heads, ...]` for each kind of entry."""


class Counts(NamedTuple):
    pages: int
    states: int = 0

    def of(self, entry: Entry) -> int:
        return self.states if isinstance(entry, RecurrentState) else self.pages


class CacheLayout:
    def __init__(
        self,
        specs: Sequence[CacheSpec],
        longest: int,
        rank: Rank,
        dtype: torch.dtype,
        own: slice = slice(None),
    ) -> None:
        """For sequences of up to `longest` tokens. A pipeline's stages all have the same tables,
        but each has memory for just its `own` layers."""
        self._rank, self._dtype, self.layers = rank, dtype, range(len(specs))[own]
        self.recurrent = any(isinstance(spec, RecurrentState) for spec in specs)
        paged = {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, PagedCache)}
        reaches = {layer: min(spec.window or longest, longest) for layer, spec in paged.items()}
        tables = _tables(reaches, {layer: spec.entry for layer, spec in paged.items()})
        self.windows = [reaches[layers[-1]] % longest for layers in tables]  # 0 where it sees all
        self.tables = [0] * len(specs)  # of each layer
        self.depths = Counter[Entry]()  # the most layers with each kind of entry in a table
        self._places: dict[int, tuple[Entry, int]] = {}  # of each layer, in a pool
        for table, layers in enumerate(tables):
            seen = Counter[Entry]()
            for layer in layers:
                entry, self.tables[layer] = paged[layer].entry, table
                if layer in self.layers:
                    self._places[layer] = entry, seen[entry]
                    seen[entry] += 1
            self.depths |= seen
        for layer in self.layers:
            if isinstance(spec := specs[layer], RecurrentState):
                self._places[layer] = spec, self.depths[spec]
                self.depths[spec] += 1
            elif isinstance(spec, SharedCache):
                self.tables[layer] = self.tables[spec.layer]
                self._places[layer] = self._places[spec.layer]

    @property
    def page_bytes(self) -> int:
        return self.bytes(Counts(1))

    def bytes(self, counts: Counts, whole: bool = False) -> int:
        """Of this rank's heads, or of the `whole` group's."""
        return sum(
            self.head_bytes(e) * counts.of(e) * (e.heads.total if whole else len(e.heads))
            for e in self.depths
        )

    def head_bytes(self, entry: Entry) -> int:
        """What one head of this kind adds to a page or a state."""
        size = 4 if isinstance(entry, RecurrentState) else PAGE_TOKENS * self._dtype.itemsize
        return self.depths[entry] * entry.width * size

    def allocate(self, counts: Counts) -> Pool:
        kernels, place = self._rank.kernels, self._rank.place
        pool = {}
        for entry, depth in self.depths.items():
            end_to_end = entry.allocate(depth * counts.of(entry), kernels, self._dtype, place)
            pool[entry] = end_to_end.view(depth, counts.of(entry), *end_to_end.shape[1:])
        return pool

    def by_layer(self, pool: Pool) -> list[tuple[Tensor, int]]:
        """Each layer's part of the pool, and its page table."""
        layers = {entry: tensor.unbind() for entry, tensor in pool.items()}
        places = sorted(self._places.items())
        return [(layers[entry][nth], self.tables[layer]) for layer, (entry, nth) in places]


def _tables(reaches: dict[int, int], entries: Mapping[int, Entry]) -> list[list[int]]:
    """The division of layers in which the longest sequence takes least memory, or the simplest."""

    def cost(tables: list[list[int]]) -> int:
        depths = reduce(or_, (Counter(entries[layer] for layer in table) for table in tables))
        page = sum(entry.heads.total * entry.width * depth for entry, depth in depths.items())
        return page * sum(reaches[table[-1]] for table in tables)

    layers = sorted(reaches, key=reaches.__getitem__)
    kinds = [[*alike] for _, alike in groupby(layers, reaches.__getitem__)]
    divisions = [
        tables
        for size in range(len(layers), 0, -1)
        for tables in (
            [layers[first : first + size] for first in range(0, len(layers), size)],
            # In turns, so that a pipeline stage has as many layers in one table as in another.
            [run[n :: -(-len(run) // size)] for run in kinds for n in range(-(-len(run) // size))],
        )
    ]
    fitting = [
        tables
        for tables in divisions
        if len(tables) <= _MOST_TABLES
        and max(map(len, tables)) * len(tables) <= _MOST_PADDING * len(layers)
    ]
    return min(fitting, key=cost, default=[])
