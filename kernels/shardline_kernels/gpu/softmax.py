"""The inner loop of attention, shared by prefill and decode: an online softmax over paged keys."""

import triton
import triton.language as tl

from shardline_kernels.gpu.fp8 import widen

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def empty_sums(QUERIES: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    """For each query: its highest score, its total weight, and its weighted sum of values.

    Scores are in base 2, and weights are relative to the highest. That starts finite, so that a
    tile which a query cannot see at all makes no NaN.
    """
    peak = tl.full([QUERIES], -1e38, tl.float32)
    return peak, tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, DIMS], tl.float32)


@triton.jit
def first_key(position: tl.tensor, window: tl.tensor, PAGE_TOKENS: tl.constexpr) -> tl.tensor:
    """The start of the first page that a query at `position` can see."""
    if window is None:
        key = tl.zeros_like(position)
    else:
        key = _oldest(position, window) // PAGE_TOKENS * PAGE_TOKENS
    return key


@triton.jit
def _oldest(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    """A negative window stands for chunks of that size."""
    return tl.where(window > 0, tl.maximum(position + 1 - window, 0), position - position % -window)


@triton.jit
def add_sinks(sums: tl.tuple, sinks: tl.tensor) -> tl.tuple:
    peak, total, weighted = sums
    new_peak = tl.maximum(peak, sinks * _LOG2_E)
    decay = tl.exp2(peak - new_peak)
    return new_peak, total * decay + tl.exp2(sinks * _LOG2_E - new_peak), weighted * decay[:, None]


@triton.jit
def add_keys(
    sums: tl.tuple,
    queries: tl.tensor,
    tails: tl.tensor,
    positions: tl.tensor,
    head_cache: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Adds the keys from `start`, which begins a page, to `end`, in tiles of `KEYS`.

    `head_cache` points to one KV head in page 0, and `pages` to a row of the page table. A last
    tile may be ragged only past every query. Without `MASKED`, every query sees every key.

    In a latent cache a key is its value and then a `TAIL`, which meets the queries' `tails`.
    """
    peak, total, weighted = sums
    dims = tl.arange(0, queries.shape[1])[None, :]
    within_tile = tl.arange(0, KEYS)
    within_page = (within_tile % PAGE_TOKENS * (HEAD_SIZE + TAIL))[:, None]
    page_stride: tl.constexpr = KV_HEADS * PAGE_TOKENS * (HEAD_SIZE + (TAIL or HEAD_SIZE))
    if window is not None:
        oldest = _oldest(positions, window)
    gain = scale * _LOG2_E if softcap is None else softcap * _LOG2_E

    for first in range(start, end, KEYS):
        key = first + within_tile
        entries = pages + first // PAGE_TOKENS + within_tile // PAGE_TOKENS
        if MASKED:
            # A weight of zero is not enough to hide an unwritten slot, which may hold NaN.
            page = tl.load(entries, key < end, other=0)
            present = (key < end)[:, None] & (dims < HEAD_SIZE)
        else:
            page = tl.load(entries)
            present = dims < HEAD_SIZE
        slots = head_cache + page.to(tl.int64)[:, None] * page_stride + within_page
        keys = widen(tl.load(slots + dims, present, other=0.0), queries.dtype)
        if TAIL:
            values, rest = keys, tl.arange(0, tails.shape[1])[None, :]
            ends = tl.load(
                slots + HEAD_SIZE + rest, (key < end)[:, None] & (rest < TAIL), other=0.0
            )
        else:
            values = tl.load(slots + PAGE_TOKENS * HEAD_SIZE + dims, present, other=0.0)
            values = widen(values, queries.dtype)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if TAIL:
            scores = tl.dot(
                tails, tl.trans(widen(ends, tails.dtype)), scores, input_precision="ieee"
            )
        if softcap is not None:
            scores = 1 - 2 / (1 + tl.exp2(scores * (2 * _LOG2_E * scale / softcap)))  # tanh
        if MASKED:
            visible = key[None, :] <= positions[:, None]
            if window is not None:
                visible &= key[None, :] >= oldest[:, None]
            scores = tl.where(visible, scores, float("-inf"))

        # The gain is applied last, where it fuses with the subtraction.
        new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
        weights = tl.exp2(scores * gain - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(values.dtype), values, weighted, input_precision="ieee")
    return peak, total, weighted
