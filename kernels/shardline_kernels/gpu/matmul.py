"""The matmuls that cuBLAS lacks, as one kernel: by groups, with FP8 weights, or both.

A program takes a tile of one group's slots, and a tile of its weight's outputs. Where those would
leave the GPU idle, the inputs are cut into splits too, which a second kernel sums in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.gpu import fp8
from shardline_kernels.gpu.fp8 import widen
from shardline_kernels.gpu.matmul_plans import plan_matmul
from shardline_kernels.interface import Groups, Matrix

_BAND = tl.constexpr(8)  # tiles of slots that run together, and so share weights in the L2 cache
_SUMMED = 256  # outputs for each program that sums splits


def matmul(
    x: Tensor,
    weights: Matrix,
    groups: Groups | None,
    bias: Tensor | None,
    out: Tensor,
    accumulate: bool,
) -> None:
    """Without `groups`, every slot takes the one weight."""
    if not out.numel() or not weights.count:
        return
    slots, outputs = out.shape
    plan, block = plan_matmul(x, weights, slots), min(weights.format.block, weights.inputs)
    x, x_scales = fp8.quantize(x, block) if plan.quantized else (x, None)
    order, bounds = (None, None) if groups is None else (groups.order, groups.bounds)
    parts = out.new_empty(plan.splits * (plan.splits > 1), slots, outputs, dtype=torch.float32)

    _matmul[plan.programs, plan.splits](
        x,
        x.stride(0),
        x_scales,
        fp8.operand(weights.data),
        weights.scales,
        order,
        bounds,
        slots,
        plan.slot_tiles,
        parts,
        bias,
        out,
        out.stride(0),
        ACCUMULATE=accumulate,
        K=slots // len(x),
        GROUPS=weights.count,
        OUTPUTS=outputs,
        INPUTS=weights.inputs,
        BLOCK=block,
        SCALING=plan.scaling,
        TILE_GROUPS=triton.next_power_of_2(weights.count),
        TILE_OUTPUTS=plan.tile.outputs,
        TILE_SLOTS=plan.tile.slots,
        DEPTH=plan.depth,
        STAGES=plan.tile.stages,
        num_warps=plan.tile.warps,
        maxnreg=255,  # or ptxas may spill a few, to fit one more program on a multiprocessor
    )
    sum_splits(parts, groups, bias, out, accumulate)


def sum_splits(
    parts: Tensor, groups: Groups | None, bias: Tensor | None, out: Tensor, accumulate: bool
) -> None:
    splits, slots, outputs = parts.shape
    if splits:
        _sum_splits[slots, triton.cdiv(outputs, _SUMMED)](
            parts,
            splits,
            groups and groups.order,
            groups and groups.bounds,
            bias,
            out,
            out.stride(0),
            ACCUMULATE=accumulate,
            GROUPS=len(groups.bounds) - 1 if groups else 1,
            OUTPUTS=outputs,
            TILE_OUTPUTS=_SUMMED,
        )


@triton.jit(do_not_specialize=["order", "bounds", "count", "slot_tiles"])
def _matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    count: tl.tensor,
    slot_tiles: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    ACCUMULATE: tl.constexpr,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALING: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_SLOTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A slot's place is its index in `order`. Sums are `[outputs, slots]`."""
    index, first, end, outputs = locate_tile(
        bounds, count, slot_tiles, GROUPS, OUTPUTS, TILE_GROUPS, TILE_OUTPUTS, TILE_SLOTS
    )
    if first >= end:
        return

    places = first + tl.arange(0, TILE_SLOTS)[None, :]
    has_slot, has_output = places < end, outputs < OUTPUTS
    slots = places if order is None else tl.load(order + places, has_slot, other=0)
    tokens = (slots // K).to(tl.int64)
    x += tokens * x_stride
    weights += (index.to(tl.int64) * OUTPUTS + outputs) * INPUTS
    if SCALING != "none":
        blocks: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
        scales += index.to(tl.int64) * blocks * OUTPUTS + outputs
        if x_scales is not None:
            x_scales += tokens * blocks

    split, splits = tl.program_id(1), tl.num_programs(1)
    steps: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    sums = tl.zeros([TILE_OUTPUTS, TILE_SLOTS], tl.float32)
    # Only a loop that names its stages has the scales fetched ahead, as the operands are.
    for step in tl.range(split * steps // splits, (split + 1) * steps // splits, num_stages=STAGES):
        inputs = step * DEPTH + tl.arange(0, DEPTH)
        has_input = (inputs < INPUTS) | (INPUTS % DEPTH == 0)
        right = tl.load(x + inputs[:, None], has_slot & has_input[:, None], other=0.0)
        has_weight = has_output & has_input[None, :]
        left = tl.load(weights + inputs[None, :], has_weight, other=0.0)
        if SCALING == "weight":
            each = tl.load(scales + inputs[None, :] // BLOCK * OUTPUTS, has_weight, other=0.0)
            left = widen(left, tl.float32) * each
        left = widen(left, right.dtype)
        if SCALING == "step":
            product = tl.dot(left, right, input_precision="ieee")
            block = step * DEPTH // BLOCK
            sums += _scaled(product, scales, x_scales, block, has_output, has_slot, OUTPUTS)
        else:
            # Hopper's FP8 units keep a short sum, which would drift over a whole row.
            sums = tl.dot(left, right, sums, input_precision="ieee", max_num_imprecise_acc=DEPTH)
    if SCALING == "row":
        sums = _scaled(sums, scales, x_scales, 0, has_output, has_slot, OUTPUTS)
    store_sums(
        sums, parts, count, places, slots, outputs, has_output & has_slot, bias, out, out_stride,
        ACCUMULATE, OUTPUTS,
    )  # fmt: skip


@triton.jit
def locate_tile(
    bounds: tl.tensor,
    count: tl.tensor,
    slot_tiles: tl.tensor,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_SLOTS: tl.constexpr,
) -> tl.tuple:
    """This program's weight, its first place, its group's end, and a column of its outputs."""
    band_programs: tl.constexpr = _BAND * ((OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS)
    band, within = tl.program_id(0) // band_programs * _BAND, tl.program_id(0) % band_programs
    band_tiles = tl.minimum(slot_tiles - band, _BAND)
    tile = band + within % band_tiles
    if bounds is None:
        index, first, end = tl.zeros_like(tile), tile * TILE_SLOTS, count
    else:
        index, first, end = _locate(tile, bounds, GROUPS, TILE_GROUPS, TILE_SLOTS)
    outputs = within // band_tiles * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    return index, first, end, outputs


@triton.jit
def store_sums(
    sums: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    outputs: tl.tensor,
    inside: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    ACCUMULATE: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    if tl.num_programs(1) > 1:
        tl.store(parts + (tl.program_id(1) * count + places) * OUTPUTS + outputs, sums, inside)
    else:
        _finish(sums, bias, out + slots.to(tl.int64) * out_stride, outputs, inside, ACCUMULATE)


@triton.jit
def _locate(
    tile: tl.tensor,
    bounds: tl.tensor,
    GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_SLOTS: tl.constexpr,
) -> tl.tuple:
    """The group that has a tile, the tile's first place, and the group's end. Or else zeros."""
    indices = tl.arange(0, TILE_GROUPS)
    starts = tl.load(bounds + indices, indices < GROUPS, other=0)
    ends = tl.load(bounds + indices + 1, indices < GROUPS, other=0)
    tiles = (ends - starts + TILE_SLOTS - 1) // TILE_SLOTS
    firsts = starts + (tile + tiles - tl.cumsum(tiles, 0)) * TILE_SLOTS
    found = ((firsts >= starts) & (firsts < ends)).to(tl.int32)
    return tl.sum(found * indices), tl.sum(found * firsts), tl.sum(found * ends)


@triton.jit
def _scaled(
    sums: tl.tensor,
    scales: tl.tensor,
    x_scales: tl.tensor,
    block: tl.tensor,
    has_output: tl.tensor,
    has_slot: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    if x_scales is not None:
        sums *= tl.load(x_scales + block, has_slot, other=0.0)
    return sums * tl.load(scales + block * OUTPUTS, has_output, other=0.0)


@triton.jit(do_not_specialize=["splits", "order", "bounds"])
def _sum_splits(
    parts: tl.tensor,
    splits: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    ACCUMULATE: tl.constexpr,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    place, slot = tl.program_id(0), tl.program_id(0)
    if order is not None:
        if (place < tl.load(bounds)) | (place >= tl.load(bounds + GROUPS)):
            return
        slot = tl.load(order + place)
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    inside = outputs < OUTPUTS
    sums = tl.zeros([TILE_OUTPUTS], tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        sums += tl.load(parts + (split * tl.num_programs(0) + place) * OUTPUTS + outputs, inside)
    _finish(sums, bias, out + slot.to(tl.int64) * out_stride, outputs, inside, ACCUMULATE)


@triton.jit
def _finish(
    sums: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inside: tl.tensor,
    ACCUMULATE: tl.constexpr,
) -> None:
    if bias is not None:
        sums += tl.load(bias + outputs, inside).to(tl.float32)
    if ACCUMULATE:
        sums += tl.load(rows + outputs, inside).to(tl.float32)
    tl.store(rows + outputs, sums, inside)
