"""Matmuls with integer weights, dense or by groups. Activations keep their type (W4A16, W8A16).

Programs are laid out as in matmul.py. Each dequantizes its weights in registers as it goes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.gpu.integers import dequantize, described
from shardline_kernels.gpu.matmul import locate_tile, store_sums, sum_splits
from shardline_kernels.gpu.matmul_plans import plan_integer_matmul
from shardline_kernels.integers import IntegerMatrix
from shardline_kernels.interface import Groups

_EMBEDDED = 256  # columns for each program


def integer_matmul(
    x: Tensor,
    weights: IntegerMatrix,
    groups: Groups | None,
    bias: Tensor | None,
    out: Tensor,
    accumulate: bool,
) -> None:
    if not out.numel() or not weights.count:
        return
    slots, outputs = out.shape
    plan = plan_integer_matmul(x, weights, slots)
    order, bounds = (None, None) if groups is None else (groups.order, groups.bounds)
    parts = out.new_empty(plan.splits * (plan.splits > 1), slots, outputs, dtype=torch.float32)
    _integer_matmul[plan.programs, plan.splits](
        x,
        x.stride(0),
        weights.sources if weights.format.gathered else None,
        order,
        bounds,
        slots,
        plan.slot_tiles,
        parts,
        bias,
        out,
        out.stride(0),
        **described(weights, plan.depth),
        ACCUMULATE=accumulate,
        K=slots // len(x),
        GROUPS=weights.count,
        INPUTS=weights.inputs,
        TILE_GROUPS=triton.next_power_of_2(weights.count),
        TILE_OUTPUTS=plan.tile.outputs,
        TILE_SLOTS=plan.tile.slots,
        STAGES=plan.tile.stages,
        num_warps=plan.tile.warps,
        maxnreg=255,
    )
    sum_splits(parts, groups, bias, out, accumulate)


def embed_integers(
    ids: Tensor, table: IntegerMatrix, first_id: int, out: Tensor, scale: float
) -> None:
    _embed_integers[len(ids), triton.cdiv(table.inputs, _EMBEDDED)](
        ids,
        first_id,
        float(scale),
        out,
        out.stride(0),
        **described(table, _EMBEDDED),
        WIDTH=table.inputs,
    )


@triton.jit(do_not_specialize=["order", "bounds", "count", "slot_tiles"])
def _integer_matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    sources: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    count: tl.tensor,
    slot_tiles: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    superscales: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    SUPERBLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_SLOTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    index, first, end, outputs = locate_tile(
        bounds, count, slot_tiles, GROUPS, OUTPUTS, TILE_GROUPS, TILE_OUTPUTS, TILE_SLOTS
    )
    if first >= end:
        return
    places = first + tl.arange(0, TILE_SLOTS)[None, :]
    has_slot, has_output = places < end, outputs < OUTPUTS
    slots = places if order is None else tl.load(order + places, has_slot, other=0)
    x += (slots // K).to(tl.int64) * x_stride

    split, splits = tl.program_id(1), tl.num_programs(1)
    steps: tl.constexpr = (COLUMNS + DEPTH - 1) // DEPTH
    sums = tl.zeros([TILE_OUTPUTS, TILE_SLOTS], tl.float32)
    for step in tl.range(split * steps // splits, (split + 1) * steps // splits, num_stages=STAGES):
        inputs = step * DEPTH + tl.arange(0, DEPTH)[:, None]
        if sources is None:
            has_input = (inputs < INPUTS) | (INPUTS % DEPTH == 0)
        else:
            inputs = tl.load(sources + index * COLUMNS + inputs, inputs < COLUMNS, other=-1)
            has_input = inputs >= 0
        right = tl.load(x + inputs, has_slot & has_input, other=0.0)
        left = dequantize(
            codes, scales, superscales, index.to(tl.int64), outputs, has_output, step * DEPTH,
            OUTPUTS, COLUMNS, BITS, KIND, BLOCK, SUPERBLOCK, DEPTH, SPAN,
        )  # fmt: skip
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
    store_sums(
        sums, parts, count, places, slots, outputs, has_output & has_slot, bias, out, out_stride,
        ACCUMULATE, OUTPUTS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["ids", "first_id"])
def _embed_integers(
    ids: tl.tensor,
    first_id: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    superscales: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    SUPERBLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH
    entry = tl.load(ids + token).to(tl.int64) - first_id + tl.zeros([1, 1], tl.int64)
    vector = dequantize(
        codes, scales, superscales, 0, entry, (entry >= 0) & (entry < OUTPUTS), first,
        OUTPUTS, COLUMNS, BITS, KIND, BLOCK, SUPERBLOCK, DEPTH, SPAN,
    )  # fmt: skip
    columns = first + tl.arange(0, DEPTH)[None, :]
    tl.store(out + token * out_stride + columns, vector * scale, columns < WIDTH)
