"""Paged attention: one kernel runs a plan's work items, and another merges those that are splits.

The kernel is compiled twice: with few queries to a tile for decodes, which are bound by reading the
cache, and with many for prefills, which are bound by the tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.gpu.attention_plans import load_item, plan
from shardline_kernels.gpu.fp8 import operand
from shardline_kernels.gpu.softmax import add_keys, add_sinks, empty_sums
from shardline_kernels.interface import Batch


def paged_attention(
    q: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    out: Tensor,
    *,
    window: int | None = None,
    softcap: float | None = None,
    kv_scales: Tensor | None = None,
    chunked: bool = False,
    sinks: Tensor | None = None,
) -> None:
    if q.numel():
        reach = -window if window and chunked else window
        _launch(q, cache, batch, scale, out, 0, reach, softcap, kv_scales, sinks)


def latent_attention(q: Tensor, cache: Tensor, batch: Batch, scale: float, out: Tensor) -> None:
    if q.numel():
        width = cache.shape[3]
        value_size = out.shape[1] // (q.shape[1] // width)
        _launch(q, cache[:, :, None, :, :value_size], batch, scale, out, width - value_size)


def _launch(
    q: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    out: Tensor,
    tail: int,
    window: int | None = None,
    softcap: float | None = None,
    kv_scales: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Queries and keys are wider than values by `tail`."""
    _, kv_heads, _, page_tokens, head_size = cache.shape
    group = out.shape[1] // (kv_heads * head_size)
    like_layers = window, kv_heads, group, head_size
    if like_layers not in batch.plans:
        batch.plans[like_layers] = plan(out, cache, batch, window)
        out.zero_()  # Stale rows of padding would each choose experts of their own, to be read.

    for tile, items, most_splits in batch.plans[like_layers]:
        log_totals = q.new_empty(most_splits, kv_heads, tile.queries, dtype=torch.float32)
        means = log_totals.new_empty(*log_totals.shape, head_size)
        _paged_attention[(len(items) * kv_heads,)](
            items,
            q,
            q.stride(0),
            operand(cache),
            kv_scales,
            batch.positions,
            batch.page_table,
            batch.page_table.stride(0),
            float(scale),
            window,
            None if softcap is None else float(softcap),
            sinks,
            means,
            log_totals,
            out,
            out.stride(0),
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_SIZE=head_size,
            TAIL=tail,
            TAIL_DIMS=max(triton.next_power_of_2(tail), 16),
            PAGE_TOKENS=page_tokens,
            QUERIES=tile.queries,
            KEYS=tile.keys,
            DIMS=tile.dims,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
        )
        _merge[(most_splits * kv_heads,)](
            items,
            means,
            log_totals,
            out,
            out.stride(0),
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_SIZE=head_size,
            QUERIES=tile.queries,
            DIMS=tile.dims,
            MERGED_QUERIES=tile.merged_queries,
            MERGED_SPLITS=tile.merged_splits,
            num_warps=tile.warps,
        )


@triton.jit(do_not_specialize=["positions", "page_table", "table_stride", "window"])
def _paged_attention(
    items: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    cache: tl.tensor,
    kv_scales: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_DIMS: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """A split leaves each query's mean value and the log of its total weight, for `_merge`."""
    program = tl.program_id(0)
    token, count, row, first, start, end, split, splits = load_item(items, program // KV_HEADS)
    if count == 0:
        return

    # A ragged tile repeats its last query, so that only the store needs a mask for it.
    kv_head, indices = program % KV_HEADS, first + tl.arange(0, QUERIES)
    tokens, heads = _locate(tl.minimum(indices, count - 1), token, kv_head, GROUP)
    dims = tl.arange(0, DIMS)[None, :]
    columns = heads[:, None] * HEAD_SIZE + dims
    q += (tokens * q_stride + heads * (HEAD_SIZE + TAIL))[:, None]
    queries, rest = tl.load(q + dims, dims < HEAD_SIZE, other=0.0), tl.arange(0, TAIL_DIMS)[None, :]
    tails = tl.load(q + HEAD_SIZE + rest, rest < TAIL, other=0.0) if TAIL else None
    position = tl.load(positions + tokens)

    head_cache = cache + kv_head * 2 * PAGE_TOKENS * HEAD_SIZE
    pages = page_table + row.to(tl.int64) * table_stride
    if kv_scales is not None:
        scale *= tl.load(kv_scales)
    sums = empty_sums(QUERIES, DIMS)
    # Masks cost a decode less than starting a second loop would.
    if window is None and QUERIES > 16:
        diagonal = tl.load(positions + token + first // GROUP) // KEYS * KEYS
        diagonal = tl.minimum(tl.maximum(diagonal, start), end)
        sums = add_keys(
            sums, queries, tails, position, head_cache, pages, start, diagonal, scale, window,
            softcap, KV_HEADS, HEAD_SIZE, TAIL, PAGE_TOKENS, KEYS, MASKED=False,
        )  # fmt: skip
        start = diagonal
    sums = add_keys(
        sums, queries, tails, position, head_cache, pages, start, end, scale, window, softcap,
        KV_HEADS, HEAD_SIZE, TAIL, PAGE_TOKENS, KEYS, MASKED=True,
    )  # fmt: skip
    if sinks is not None:
        sums = add_sinks(sums, tl.where(split == 0, tl.load(sinks + heads), float("-inf")))

    peak, total, weighted = sums
    mean = weighted / tl.where(total == 0, 1.0, total)[:, None]  # a query may see none of a split
    if kv_scales is not None:
        mean *= tl.load(kv_scales + 1)
    inside = (indices < count)[:, None] & (dims < HEAD_SIZE)
    if splits == 1:
        tl.store(out + tokens[:, None] * out_stride + columns, mean, inside)
    else:
        parts = program * QUERIES + tl.arange(0, QUERIES)
        tl.store(means + parts[:, None] * HEAD_SIZE + dims, mean, inside)
        tl.store(log_totals + parts, peak + tl.log2(total), indices < count)


@triton.jit
def _merge(
    items: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    DIMS: tl.constexpr,
    MERGED_QUERIES: tl.constexpr,
    MERGED_SPLITS: tl.constexpr,
) -> None:
    """The programs of a tile's splits share out its queries, and sum their splits in order."""
    program = tl.program_id(0)
    token, count, _, first, _, _, split, splits = load_item(items, program // KV_HEADS)
    if splits == 1:
        return

    between_splits = tl.cdiv(count, QUERIES) * KV_HEADS * QUERIES
    first_part = program * QUERIES - split * between_splits
    held, dims = tl.minimum(count - first, QUERIES), tl.arange(0, DIMS)
    for first_query in range(split * MERGED_QUERIES, held, splits * MERGED_QUERIES):
        indices = first_query + tl.arange(0, MERGED_QUERIES)
        peak, total, weighted = empty_sums(MERGED_QUERIES, DIMS)
        for first_split in range(0, splits, MERGED_SPLITS):
            some = first_split + tl.arange(0, MERGED_SPLITS)[:, None]
            parts = first_part + some * between_splits + indices[None, :]
            present = (some < splits) & (indices < held)[None, :]
            log_total = tl.load(log_totals + parts, present, other=float("-inf"))
            mean = tl.load(
                means + parts[:, :, None] * HEAD_SIZE + dims[None, None, :],
                present[:, :, None] & (dims < HEAD_SIZE)[None, None, :],
                other=0.0,
            )
            new_peak = tl.maximum(peak, tl.max(log_total, 0))
            decay, weights = tl.exp2(peak - new_peak), tl.exp2(log_total - new_peak[None, :])
            peak, total = new_peak, total * decay + tl.sum(weights, 0)
            weighted = weighted * decay[:, None] + tl.sum(mean * weights[:, :, None], 0)

        tokens, heads = _locate(first + indices, token, program % KV_HEADS, GROUP)
        targets = out + (tokens * out_stride + heads * HEAD_SIZE)[:, None] + dims[None, :]
        inside = (indices < held)[:, None] & (dims < HEAD_SIZE)[None, :]
        tl.store(targets, weighted / total[:, None], inside)


@triton.jit
def _locate(
    indices: tl.tensor, first_token: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    """The token and the head of some of a sequence's queries."""
    return (first_token + indices // GROUP).to(tl.int64), kv_head * GROUP + indices % GROUP
