"""How attention is cut into tiles, chosen so that no kernel spills on sm_80 or sm_90."""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor


class Tile(NamedTuple):
    queries: int
    keys: int
    dims: int  # the head size, padded to a power of two
    warps: int
    stages: int  # page numbers take half of the pipeline, so 5 keeps two tiles of keys in flight
    resident: int = 1  # programs that an H100's SM holds at once
    waves: int = 8  # of programs, for whose partial results there is room
    merged_queries: int = 8  # the merge's own tile is of queries and splits
    merged_splits: int = 8
    alone: int | None = None  # a thread's registers, if only one program is resident

    @property
    def registers(self) -> int | None:
        """Each thread's share of an SM's. Left to itself, ptxas spills to fit in more programs."""
        share = 2**16 // (self.resident * self.warps * 32) // 8 * 8
        return share if self.resident > 1 else self.alone


# Hopper's wgmma needs 64 queries for every four warps, and reads its operands from shared memory.
_HOPPER_PREFILL = [Tile(128, 64, 64, 8, 5), Tile(128, 64, 128, 8, 5), Tile(128, 32, 256, 8, 5)]
# Other chips hold the operands in registers, and some have only 99 KiB of shared memory.
_PREFILL = [
    Tile(*shape, stages=5, alone=255)
    for shape in [(128, 64, 64, 8), (128, 32, 128, 8), (32, 32, 256, 4)]
]
# A decode has only its group's heads for queries, and 16 is the least that a matmul takes.
_DECODE = [
    Tile(16, keys, dims, 4, 5, resident=3, waves=4, merged_queries=1, merged_splits=32)
    for keys, dims in [(64, 64), (64, 128), (32, 256)]
]
# For latents and Gemma 4's global layers, whose sums alone would fill four warps' registers.
_WIDEST = Tile(16, 16, 512, 8, 5, waves=4, merged_queries=1, merged_splits=16)


def prefill_tile(q: Tensor, cache: Tensor) -> Tile:
    return _fit(_HOPPER_PREFILL if is_hopper(cache.device) else _PREFILL, q, cache)


def decode_tile(q: Tensor, cache: Tensor) -> Tile:
    return _fit(_DECODE, q, cache)


def wave(tile: Tile, device: torch.device) -> int:
    """How many programs run at once."""
    return tile.resident * sm_count(device)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Triton's interpreter stands in for one."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def sm_count(device: torch.device) -> int:
    """Triton's interpreter pays for every program in turn, so it stands in for a small chip."""
    if device.type != "cuda":
        return 4
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _fit(table: list[Tile], q: Tensor, cache: Tensor) -> Tile:
    head_size = cache.shape[-1]
    dims = max(triton.next_power_of_2(head_size), 16)
    for tile in *table, _WIDEST:
        if dims <= tile.dims:
            if q.itemsize == 4:  # twice the bytes, and no tensor cores
                tile = tile._replace(
                    queries=min(tile.queries, 32), keys=min(tile.keys, 32), stages=1
                )
            return tile._replace(dims=dims)
    raise ValueError(f"the head size is {head_size}; the limit on a GPU is {_WIDEST.dims}")
