"""Weights, kept as `[outputs, inputs]`: multiplied, by cuBLAS where it can, or read by row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.gpu.integer_matmul import embed_integers, integer_matmul
from shardline_kernels.gpu.matmul import matmul
from shardline_kernels.gpu.scaled_mm import scaled_mm, wins
from shardline_kernels.integers import IntegerMatrix
from shardline_kernels.interface import Format, Groups, Matrix, Weight

_BLOCK = 1024


def new_matrix(
    count: int,
    outputs: int,
    inputs: int,
    format: Format,
    device: torch.device,
    arithmetic: torch.dtype = torch.float32,
) -> Matrix:
    """Scales are `[count, blocks, outputs]`, since a kernel takes one block's for many outputs."""
    data = torch.zeros(count, outputs, inputs, dtype=format.dtype, device=device)
    scales = data.new_zeros(count, format.blocks(inputs), outputs, dtype=torch.float32)
    return Matrix(format, data, outputs, inputs, count, scales if format.block else None)


def fill(
    matrix: Matrix, index: int, first_output: int, rows: Tensor, scales: Tensor | None
) -> None:
    outputs = slice(first_output, first_output + len(rows))
    matrix.data[index, outputs].copy_(rows)
    if matrix.scales is not None and scales is not None:
        matrix.scales[index, :, outputs].copy_(scales.T)


def linear(x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor) -> None:
    if isinstance(weight, IntegerMatrix):
        integer_matmul(x, weight, None, bias, out, accumulate=False)
        return
    columns = weight.data[0].T
    if weight.format.block and out.dtype == x.dtype and out.is_contiguous() and wins(x, weight):
        scaled_mm(x, weight, bias, out)
    elif weight.format.block:
        matmul(x, weight, None, bias, out, accumulate=False)
    elif out.dtype != x.dtype:
        if x.is_cpu:  # under Triton's interpreter; torch has `out_dtype` only for CUDA
            torch.mm(x.to(out.dtype), columns.to(out.dtype), out=out)
        else:
            torch.mm(x, columns, out_dtype=out.dtype, out=out)
        if bias is not None:
            out += bias
    elif bias is None:
        torch.mm(x, columns, out=out)
    else:
        torch.addmm(bias, x, columns, out=out)


def grouped_linear(
    x: Tensor, weights: Weight, groups: Groups, out: Tensor, accumulate: bool = False
) -> None:
    if isinstance(weights, IntegerMatrix):
        integer_matmul(x, weights, groups, None, out, accumulate)
    else:
        matmul(x, weights, groups, None, out, accumulate)


def embed(ids: Tensor, table: Weight, first_id: int, out: Tensor, scale: float = 1) -> None:
    if not out.numel():
        return
    if isinstance(table, IntegerMatrix):
        embed_integers(ids, table, first_id, out, scale)
    else:
        _embed[len(ids), triton.cdiv(table.inputs, _BLOCK)](
            ids,
            table.data,
            first_id,
            table.outputs,
            float(scale),
            out,
            out.stride(0),
            WIDTH=table.inputs,
            BLOCK=_BLOCK,
        )


@triton.jit(do_not_specialize=["ids", "first_id", "entries"])
def _embed(
    ids: tl.tensor,
    table: tl.tensor,
    first_id: tl.tensor,
    entries: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    entry = tl.load(ids + token).to(tl.int64) - first_id
    held = (entry >= 0) & (entry < entries)
    vector = tl.load(table + entry * WIDTH + columns, held & (columns < WIDTH), other=0.0)
    tl.store(out + token * out_stride + columns, vector.to(tl.float32) * scale, columns < WIDTH)
