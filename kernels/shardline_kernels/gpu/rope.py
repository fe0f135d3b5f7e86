"""RoPE by itself, for the forms that the kernel which fills the cache does not cover."""

import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.interface import Batch

_TILE = 1024  # pairs that a program rotates


def rotate(x: Tensor, rope: Tensor, batch: Batch, interleaved: bool, out: Tensor) -> None:
    if not x.numel():
        return
    tokens, heads, size = x.shape
    pairs = triton.next_power_of_2(size // 2)
    tile_heads = min(triton.cdiv(_TILE, pairs), triton.next_power_of_2(heads))
    _rotate[tokens, triton.cdiv(heads, tile_heads)](
        x,
        *x.stride()[:2],
        rope,
        batch.positions,
        batch.rows,
        batch.rope_offsets,
        out,
        *out.stride()[:2],
        INTERLEAVED=interleaved,
        HEADS=heads,
        HALF=size // 2,
        TILE_HEADS=tile_heads,
        PAIRS=pairs,
    )


@triton.jit(do_not_specialize=["positions", "rows", "offsets"])
def _rotate(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token).to(tl.int64)
    if offsets is not None:
        position += tl.load(offsets + tl.load(rows + token))
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    pairs = tl.arange(0, PAIRS)[None, :]
    inside = (heads < HEADS) & (pairs < HALF)
    cos = tl.load(rope + position * 2 * HALF + pairs, pairs < HALF)
    sin = tl.load(rope + position * 2 * HALF + HALF + pairs, pairs < HALF)

    firsts = 2 * pairs if INTERLEAVED else pairs
    gap: tl.constexpr = 1 if INTERLEAVED else HALF
    x += token * x_stride + heads * x_head_stride + firsts
    out += token * out_stride + heads * out_head_stride + firsts
    low, high = tl.load(x, inside).to(tl.float32), tl.load(x + gap, inside).to(tl.float32)
    tl.store(out, low * cos - high * sin, inside)
    tl.store(out + gap, high * cos + low * sin, inside)
