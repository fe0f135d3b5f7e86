"""How attention is cut into tiles, chosen so that no kernel spills on sm_80 or sm_90."""

from typing import NamedTuple

import triton
from torch import Tensor


class Tile(NamedTuple):
    queries: int
    keys: int
    dims: int  # the head size, padded to a power of two
    warps: int
    stages: int


# Hopper's wgmma needs 64 queries for every four warps.
_PREFILL = [Tile(128, 64, 64, 8, 3), Tile(128, 64, 128, 8, 3), Tile(128, 32, 256, 8, 3)]
# A decode has only its group's heads for queries, and 16 is the least that a product takes.
_DECODE = [Tile(16, 64, 64, 4, 3), Tile(16, 64, 128, 4, 3), Tile(16, 32, 256, 4, 3)]


def prefill_tile(cache: Tensor) -> Tile:
    return _fit(_PREFILL, cache)


def decode_tile(cache: Tensor) -> Tile:
    return _fit(_DECODE, cache)


def _fit(table: list[Tile], cache: Tensor) -> Tile:
    head_size = cache.shape[-1]
    dims = max(triton.next_power_of_2(head_size), 16)
    for tile in table:
        if dims <= tile.dims:
            if cache.itemsize == 4:  # twice the bytes, and no tensor cores
                tile = tile._replace(queries=min(tile.queries, 32), keys=32, stages=1)
            return tile._replace(dims=dims)
    raise ValueError(f"the head size is {head_size}; the limit on a GPU is {table[-1].dims}")
