"""How a matmul is cut into programs, from its shapes alone.

A weight has only two tiles, and more slots never go back to the smaller one. So the smallest step
and the largest compile all that the steps between them need.
"""

import math
from typing import Literal, NamedTuple

import triton
from torch import Tensor

from shardline_kernels.gpu import fp8
from shardline_kernels.integers import IntegerMatrix
from shardline_kernels.interface import Matrix, Weight

# Where FP8 scales apply: to the finished sum, to each step's matmul, or to each weight.
Scaling = Literal["none", "row", "step", "weight"]

_PROCESSORS = 132  # of an H100
_LEAST_DEPTH = 32  # that a matmul of FP8 takes
_LEAST_SPLIT = 512  # inputs that are worth a program of their own


class Tile(NamedTuple):
    outputs: int
    slots: int
    depth_bytes: int  # of each output's weights, in one step
    warps: int
    stages: int


# Weights are the left operand, so Hopper's wgmma gets its 64 rows however few the slots are.
_SMALL = Tile(64, 32, 256, 4, 4)
_LARGE = Tile(128, 128, 128, 8, 3)
_LARGE_BY_STEP = Tile(128, 64, 128, 8, 4)  # a step's matmul and scales take registers too
# With integer weights, `depth_bytes` are of their dequantized values.
_SMALL_INTEGER = Tile(64, 16, 256, 4, 4)
_LARGE_INTEGER = Tile(128, 128, 128, 8, 3)


class Plan(NamedTuple):
    tile: Tile
    depth: int  # the inputs in a step
    scaling: Scaling
    quantized: bool  # whether the activations become FP8 too
    slot_tiles: int
    programs: int  # for each split
    splits: int  # of the inputs


def plan_matmul(x: Tensor, weights: Matrix, slots: int) -> Plan:
    scaling = _scaling(weights)
    quantized = scaling in ("row", "step") and fp8.has_units(x.device)
    large = _LARGE_BY_STEP if scaling == "step" else _LARGE
    busy = slots >= 64 * weights.count and _programs(large, weights, slots) >= _PROCESSORS
    tile = large if busy else _SMALL
    tile = tile._replace(outputs=min(tile.outputs, _padded(weights.outputs, 16)))

    itemsize = 1 if quantized else 4 if scaling == "weight" else x.itemsize
    depth = min(tile.depth_bytes // itemsize, _padded(weights.inputs, _LEAST_DEPTH))
    if scaling == "step":
        depth = math.gcd(depth, weights.format.block)

    programs = _programs(tile, weights, slots)
    splits = 1 if busy else min(2 * _PROCESSORS // programs, weights.inputs // _LEAST_SPLIT)
    slot_tiles = _slot_tiles(tile, weights, slots)
    return Plan(tile, depth, scaling, quantized, slot_tiles, programs, max(splits, 1))


def plan_integer_matmul(x: Tensor, weights: IntegerMatrix, slots: int) -> Plan:
    """Few slots are bound by reading, and more programs keep more loads in flight."""
    columns = weights.format.columns(weights.inputs)
    busy = slots >= 64 * weights.count and _programs(_LARGE_INTEGER, weights, slots) >= _PROCESSORS
    tile = _LARGE_INTEGER if busy else _SMALL_INTEGER
    tile = tile._replace(outputs=min(tile.outputs, _padded(weights.outputs, 16)))
    depth = min(tile.depth_bytes // x.itemsize, _padded(columns, _LEAST_DEPTH))
    programs = _programs(tile, weights, slots)
    splits = 1 if busy else min(4 * _PROCESSORS // programs, columns // _LEAST_SPLIT)
    slot_tiles = _slot_tiles(tile, weights, slots)
    return Plan(tile, depth, "weight", False, slot_tiles, programs, max(splits, 1))


def _scaling(weights: Matrix) -> Scaling:
    if not weights.format.block or not weights.inputs:
        return "none"
    if weights.format.block >= weights.inputs:
        return "row"
    return "weight" if weights.format.block % _LEAST_DEPTH else "step"


def _slot_tiles(tile: Tile, weights: Weight, slots: int) -> int:
    """The host does not know the groups' sizes, so it allows each group a ragged tile."""
    return (slots + min(weights.count, slots) * (tile.slots - 1)) // tile.slots


def _programs(tile: Tile, weights: Weight, slots: int) -> int:
    return _slot_tiles(tile, weights, slots) * -(-weights.outputs // tile.outputs)


def _padded(size: int, least: int) -> int:
    return int(triton.next_power_of_2(max(size, least)))
