"""Nonlinearities, each in one pass: an MLP's with its gate, and the cap on logits."""

import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.interface import Activation

_BLOCK = 1024  # one 16-byte load for each thread of four warps


def activate(kind: Activation, x: Tensor, up: Tensor | None, out: Tensor) -> None:
    if not out.numel():
        return
    tokens, width = out.shape
    _activate[(tokens * triton.cdiv(width, _BLOCK),)](
        x,
        x.stride(0),
        up,
        None if up is None else up.stride(0),
        out,
        out.stride(0),
        KIND=kind,
        WIDTH=width,
        BLOCK=_BLOCK,
    )


@triton.jit
def _activate(
    x: tl.tensor,
    x_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    y = _nonlinearity(tl.load(x + token * x_stride + columns, inside).to(tl.float32), KIND)
    if up is not None:
        y *= tl.load(up + token * up_stride + columns, inside).to(tl.float32)
    tl.store(out + token * out_stride + columns, y, inside)


@triton.jit
def _nonlinearity(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        y = x * tl.sigmoid(x)
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        # (1 + tanh z) / 2 is sigmoid 2z, and the factor is 2 sqrt(2 / pi).
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "sigmoid":
        y = tl.sigmoid(x)
    elif KIND == "identity":
        y = x
    else:
        tl.static_assert(KIND == "relu")
        y = tl.where(x < 0, 0.0, x)
    return y


def clamped_swiglu(gate: Tensor, up: Tensor, alpha: float, limit: float, out: Tensor) -> None:
    if out.numel():
        tokens, width = out.shape
        _clamped_swiglu[tokens, triton.cdiv(width, _BLOCK)](
            gate, gate.stride(0), up, up.stride(0), float(alpha), float(limit), out, out.stride(0),
            WIDTH=width, BLOCK=_BLOCK,
        )  # fmt: skip


@triton.jit
def _clamped_swiglu(
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.minimum(tl.load(gate + token * gate_stride + columns, inside).to(tl.float32), limit)
    y = tl.clamp(tl.load(up + token * up_stride + columns, inside).to(tl.float32), -limit, limit)
    tl.store(out + token * out_stride + columns, x * tl.sigmoid(alpha * x) * (y + 1), inside)


def soft_cap(x: Tensor, cap: float) -> None:
    if x.numel():
        rows, width = x.shape
        _soft_cap[rows, triton.cdiv(width, _BLOCK)](x, x.stride(0), width, float(cap), _BLOCK)


@triton.jit(do_not_specialize=["x", "x_stride", "width"])
def _soft_cap(
    x: tl.tensor, x_stride: tl.tensor, width: tl.tensor, cap: tl.tensor, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x += tl.program_id(0).to(tl.int64) * x_stride + columns
    tanh = 2 * tl.sigmoid(tl.load(x, columns < width) * (2 / cap)) - 1
    tl.store(x, cap * tanh, columns < width)
