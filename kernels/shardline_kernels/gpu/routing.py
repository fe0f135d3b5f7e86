"""What stands around a grouped matmul: choosing experts, sorting slots, and mixing results."""

import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.interface import Groups, SigmoidRouting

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
    x = tl.where(x == x, x, float("inf"))
    places = _places(x, K)
    weights = tl.exp(x - tl.max(x, 1, keep_dims=True))
    if NORMALIZE:
        weights = tl.where(places < K, weights, 0.0)
    slots, chosen = tokens * K + places, inside & (places < K)
    tl.store(choices + slots, experts, chosen)
    tl.store(topk_weights + slots, weights / tl.sum(weights, 1, keep_dims=True), chosen)


@triton.jit
def _places(x: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Each element's place among the K best of its row, or K. NaN would equal no maximum.

    Padding of -inf ties at best with a real element, whose index is lower.
    """
    indices, places = tl.arange(0, x.shape[1])[None, :], tl.full(x.shape, K, tl.int32)
    for place in range(K):
        free = places == K
        best = tl.max(tl.where(free, x, float("-inf")), 1, keep_dims=True)
        winner = tl.min(tl.where(free & (x == best), indices, x.shape[1]), 1, keep_dims=True)
        places = tl.where(indices == winner, place, places)
    return places


def topk_sigmoid(
    logits: Tensor, routing: SigmoidRouting, choices: Tensor, topk_weights: Tensor
) -> None:
    if not choices.numel():
        return
    tokens, experts = logits.shape
    groups = routing.groups if routing.kept < routing.groups else 1
    _topk_sigmoid[(tokens,)](
        logits,
        logits.stride(0),
        routing.bias,
        float(routing.scale),
        choices,
        topk_weights,
        NORMALIZE=routing.normalize,
        K=choices.shape[1],
        KEPT=routing.kept,
        GROUPS=groups,
        SIZE=experts // groups,
        GROUP_SPAN=triton.next_power_of_2(groups),
        SPAN=triton.next_power_of_2(experts // groups),
        num_warps=1,
    )


@triton.jit(do_not_specialize=["choices", "topk_weights"])
def _topk_sigmoid(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    choices: tl.tensor,
    topk_weights: tl.tensor,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
    KEPT: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP_SPAN: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A program takes one token, with a row for each group."""
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, GROUP_SPAN)[:, None], tl.arange(0, SPAN)[None, :]
    experts, inside = groups * SIZE + members, (groups < GROUPS) & (members < SIZE)
    ranks = tl.load(logits + token * logits_stride + experts, inside, other=0.0).to(tl.float32)
    scores = tl.sigmoid(ranks)
    if bias is not None:
        ranks = scores + tl.load(bias + experts, inside, other=0.0)
    # Real experts stay finite, so that none ties with the padding between groups.
    ranks = tl.where(inside, tl.clamp(tl.where(ranks == ranks, ranks, 1e30), -1e30, 1e30), -1e32)
    if GROUPS > 1:
        pairs = tl.sum(tl.where(_places(ranks, 2) < 2, ranks, 0.0), 1)
        kept = tl.reshape(_places(pairs[None, :], KEPT) < KEPT, [GROUP_SPAN, 1])
        ranks = tl.where(kept | ~inside, ranks, -1e31)
    places = tl.reshape(_places(tl.reshape(ranks, [1, GROUP_SPAN * SPAN]), K), ranks.shape)
    if NORMALIZE:
        scores /= tl.sum(tl.where(places < K, scores, 0.0)) + 1e-20
    tl.store(choices + token * K + places, experts, places < K)
    tl.store(topk_weights + token * K + places, scores * scale, places < K)


def group(choices: Tensor, groups: Groups) -> None:
    slots = len(groups.order)
    repeats = max(slots // max(len(choices), 1), 1)
    _group[(len(groups.bounds),)](
        choices, slots, groups.order, groups.bounds, repeats, _SLOTS, num_warps=8
    )


@triton.jit(do_not_specialize=["choices", "count", "order", "bounds"])
def _group(
    choices: tl.tensor,
    count: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    REPEATS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """A program counts the slots of the groups before its own, then lists its own after them."""
    index = tl.program_id(0)
    earlier = tl.zeros([SLOTS], tl.int32)
    for first in range(0, count, SLOTS):
        slots = first + tl.arange(0, SLOTS)
        choice = tl.load(choices + slots // REPEATS, slots < count, other=-1)
        earlier += ((choice >= 0) & (choice < index)).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(bounds + index, end)

    for first in range(0, count, SLOTS):
        slots = first + tl.arange(0, SLOTS)
        own = (tl.load(choices + slots // REPEATS, slots < count, other=-1) == index).to(tl.int32)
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
