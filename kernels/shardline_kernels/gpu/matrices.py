"""Weights, which stay as `[outputs, inputs]`: multiplied by cuBLAS, or read by row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.interface import Matrix

_BLOCK = 1024


def pack(weight: Tensor) -> Matrix:
    # A slice of a checkpoint may be dense, and yet misaligned or holding on to the whole.
    owns_storage = weight.is_contiguous() and weight.nbytes == weight.untyped_storage().nbytes()
    data = weight if owns_storage else weight.clone(memory_format=torch.contiguous_format)
    return Matrix(data, *weight.shape)


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor) -> None:
    columns = weight.data.T
    if out.dtype != x.dtype:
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


def embed(ids: Tensor, table: Matrix, first_id: int, out: Tensor) -> None:
    if out.numel():
        _embed[len(ids), triton.cdiv(table.inputs, _BLOCK)](
            ids, table.data, first_id, table.outputs, out, out.stride(0), table.inputs, _BLOCK
        )


@triton.jit(do_not_specialize=["ids", "first_id", "entries"])
def _embed(
    ids: tl.tensor,
    table: tl.tensor,
    first_id: tl.tensor,
    entries: tl.tensor,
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
    tl.store(out + token * out_stride + columns, vector, columns < WIDTH)
