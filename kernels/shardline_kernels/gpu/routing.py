"""What stands around a grouped matmul: choosing experts, sorting slots, and mixing results."""

import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.interface import Groups

_LOGITS = 512  # that a program chooses from
_SLOTS = 2048  # that a program looks through at once
_COLUMNS = 1024  # one 16-byte load for each thread of four warps


def topk_softmax(logits: Tensor, normalize: bool, choices: Tensor, topk_weights: Tensor) -> None:
    if not choices.numel():
        return
    tokens, experts = logits.shape
    span = triton.next_power_of_2(experts)
    tile_tokens = triton.cdiv(_LOGITS, span)
    _topk_softmax[(triton.cdiv(tokens, tile_tokens),)](
        logits,
        logits.stride(0),
        choices,
        topk_weights,
        tokens,
        NORMALIZE=normalize,
        EXPERTS=experts,
        K=choices.shape[1],
        TILE_TOKENS=tile_tokens,
        SPAN=span,
    )


@triton.jit(do_not_specialize=["choices", "topk_weights", "count"])
def _topk_softmax(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    choices: tl.tensor,
    topk_weights: tl.tensor,
    count: tl.tensor,
    NORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    experts = tl.arange(0, SPAN)[None, :]
    inside = (tokens < count) & (experts < EXPERTS)
    x = tl.load(logits + tokens * logits_stride + experts, inside, other=0.0).to(tl.float32)
    x = tl.where(experts < EXPERTS, x, float("-inf"))
    x = tl.where(x == x, x, float("inf"))  # NaN would equal no maximum

    # The padding ties at best with a real expert, whose index is lower.
    places = tl.full(x.shape, K, tl.int32)
    for place in range(K):
        free = places == K
        best = tl.max(tl.where(free, x, float("-inf")), 1, keep_dims=True)
        winner = tl.min(tl.where(free & (x == best), experts, SPAN), 1, keep_dims=True)
        places = tl.where(experts == winner, place, places)

    weights = tl.exp(x - tl.max(x, 1, keep_dims=True))
    if NORMALIZE:
        weights = tl.where(places < K, weights, 0.0)
    slots, chosen = tokens * K + places, inside & (places < K)
    tl.store(choices + slots, experts, chosen)
    tl.store(topk_weights + slots, weights / tl.sum(weights, 1, keep_dims=True), chosen)


def group(choices: Tensor, groups: Groups) -> None:
    _group[(len(groups.bounds),)](
        choices, len(choices), groups.order, groups.bounds, _SLOTS, num_warps=8
    )


@triton.jit(do_not_specialize=["choices", "count", "order", "bounds"])
def _group(
    choices: tl.tensor, count: tl.tensor, order: tl.tensor, bounds: tl.tensor, SLOTS: tl.constexpr
) -> None:
    """A program counts the slots of the groups before its own, then lists its own after them."""
    index = tl.program_id(0)
    earlier = tl.zeros([SLOTS], tl.int32)
    for first in range(0, count, SLOTS):
        slots = first + tl.arange(0, SLOTS)
        choice = tl.load(choices + slots, slots < count, other=-1)
        earlier += ((choice >= 0) & (choice < index)).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(bounds + index, end)

    for first in range(0, count, SLOTS):
        slots = first + tl.arange(0, SLOTS)
        own = (tl.load(choices + slots, slots < count, other=-1) == index).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, slots, own != 0)
        end += tl.sum(own)


def combine(x: Tensor, topk_weights: Tensor, out: Tensor) -> None:
    if out.numel():
        tokens, width = out.shape
        _combine[tokens, triton.cdiv(width, _COLUMNS)](
            x, x.stride(0), topk_weights, out, out.stride(0), topk_weights.shape[1], width, _COLUMNS
        )


@triton.jit(do_not_specialize=["topk_weights"])
def _combine(
    x: tl.tensor,
    x_stride: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for place in tl.static_range(K):
        slot = token * K + place
        result = tl.load(x + slot * x_stride + columns, columns < WIDTH)
        total += tl.load(topk_weights + slot) * result.to(tl.float32)
    tl.store(out + token * out_stride + columns, total, columns < WIDTH)
