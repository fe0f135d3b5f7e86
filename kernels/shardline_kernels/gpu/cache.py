"""The paged cache, and the kernel that rotates a step's queries and keys as it fills the pages."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.gpu.fp8 import narrow, operand
from shardline_kernels.interface import Batch

_TILE = 1024  # pairs that a program rotates: one 16-byte load a half for each thread of four warps


def new_cache(
    pages: int,
    page_tokens: int,
    kv_heads: int,
    head_size: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> Tensor:
    """A head's keys in a page, then its values, make one run of memory."""
    return torch.empty(pages, kv_heads, 2, page_tokens, head_size, dtype=dtype, device=device)


def rotate_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rope: Tensor | None,
    batch: Batch,
    cache: Tensor,
    kv_scales: Tensor | None = None,
) -> None:
    if not k.numel():
        return
    _, kv_heads, _, page_tokens, head_size = cache.shape
    rotated_heads = 0 if rope is None else q.shape[1] // head_size
    pairs = triton.next_power_of_2(triton.cdiv(head_size, 2))
    tile_heads = _TILE // pairs
    tiles = triton.cdiv(kv_heads, tile_heads) + triton.cdiv(rotated_heads, tile_heads)
    _rotate_and_cache[len(k), tiles](
        q,
        q.stride(0),
        k,
        k.stride(0),
        v,
        v.stride(0),
        rope,
        batch.positions,
        batch.rows,
        batch.page_table,
        batch.page_table.stride(0),
        operand(cache),
        kv_scales,
        HEADS=rotated_heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        PAGE_TOKENS=page_tokens,
        TILE_HEADS=tile_heads,
        PAIRS=pairs,
    )


@triton.jit(do_not_specialize=["positions", "rows", "page_table", "table_stride"])
def _rotate_and_cache(
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    cache: tl.tensor,
    kv_scales: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A token's first programs take its keys and values, and the rest its queries."""
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    kv_tiles = (KV_HEADS + TILE_HEADS - 1) // TILE_HEADS
    position = tl.load(positions + token).to(tl.int64)

    if tile < kv_tiles:
        heads = tile * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        row = tl.load(rows + token).to(tl.int64)
        page = tl.load(page_table + row * table_stride + position // PAGE_TOKENS).to(tl.int64)
        slots = (page * KV_HEADS + heads) * 2 * PAGE_TOKENS + position % PAGE_TOKENS
        cached = cache + slots * HEAD_SIZE
        keys = k + token * k_stride + heads * HEAD_SIZE

        dims = tl.arange(0, 2 * PAIRS)[None, :]
        inside = (heads < KV_HEADS) & (dims < HEAD_SIZE)
        values = tl.load(v + token * v_stride + heads * HEAD_SIZE + dims, inside)
        if rope is None:
            _store(cached + dims, tl.load(keys + dims, inside), inside, kv_scales)
        else:
            angles = rope + position * HEAD_SIZE
            _rotate(keys, cached, heads < KV_HEADS, angles, kv_scales, HEAD_SIZE, PAIRS)
        value_scale = None if kv_scales is None else kv_scales + 1
        _store(cached + PAGE_TOKENS * HEAD_SIZE + dims, values, inside, value_scale)
    elif rope is not None:
        heads = (tile - kv_tiles) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        queries = q + token * q_stride + heads * HEAD_SIZE
        _rotate(
            queries, queries, heads < HEADS, rope + position * HEAD_SIZE, None, HEAD_SIZE, PAIRS
        )


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    present: tl.tensor,
    angles: tl.tensor,
    scale: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """`source` and `target` are columns of pointers to heads, and may be the same."""
    half: tl.constexpr = HEAD_SIZE // 2
    pairs = tl.arange(0, PAIRS)[None, :]
    inside = present & (pairs < half)
    cos = tl.load(angles + pairs, pairs < half)
    sin = tl.load(angles + half + pairs, pairs < half)
    low = tl.load(source + pairs, inside).to(tl.float32)
    high = tl.load(source + half + pairs, inside).to(tl.float32)
    _store(target + pairs, low * cos - high * sin, inside, scale)
    _store(target + half + pairs, high * cos + low * sin, inside, scale)


def cache_latents(x: Tensor, batch: Batch, cache: Tensor) -> None:
    _, _, page_tokens, width = cache.shape
    _cache_latents[(len(x),)](
        x,
        x.stride(0),
        batch.positions,
        batch.rows,
        batch.page_table,
        batch.page_table.stride(0),
        operand(cache),
        WIDTH=width,
        PAGE_TOKENS=page_tokens,
        BLOCK=triton.next_power_of_2(width),
    )


@triton.jit(do_not_specialize=["positions", "rows", "page_table", "table_stride"])
def _cache_latents(
    x: tl.tensor,
    x_stride: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    cache: tl.tensor,
    WIDTH: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    position, row = tl.load(positions + token), tl.load(rows + token).to(tl.int64)
    page = tl.load(page_table + row * table_stride + position // PAGE_TOKENS).to(tl.int64)
    slot = cache + (page * PAGE_TOKENS + position % PAGE_TOKENS) * WIDTH
    _store(slot + dims, tl.load(x + token * x_stride + dims, dims < WIDTH), dims < WIDTH, None)


@triton.jit
def _store(target: tl.tensor, x: tl.tensor, inside: tl.tensor, scale: tl.tensor) -> None:
    if scale is not None:
        x = x.to(tl.float32) / tl.load(scale)
    tl.store(target, narrow(x, target.dtype.element_ty), inside)
