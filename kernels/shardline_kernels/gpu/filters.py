"""Top-k, top-p and min-p, as the lowest logit that each row keeps.

Nothing is sorted: the floor is found by bisection, at one pass over the row a step. One program
does all of a row's sums, in a fixed order, so every rank finds the same floor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.interface import Draws

HOTTEST = tl.constexpr(1e30)  # a higher temperature draws no differently, and may overflow
_INF = tl.constexpr(float("inf"))
# A pass reads `_DEPTH` logits for each thread at a time, and threads compare notes only at its end.
_DEPTH, _THREADS = tl.constexpr(16), tl.constexpr(1024)


def find_floors(logits: Tensor, draws: Draws) -> Tensor:
    rows, width = logits.shape
    floors = logits.new_empty(rows, dtype=torch.float32)
    _find_floor[(rows,)](
        logits,
        logits.stride(0),
        width,
        draws.temperature,
        draws.top_k,
        draws.top_p,
        draws.min_p,
        floors,
        num_warps=_THREADS.value // 32,
    )
    return floors


@triton.jit(
    do_not_specialize=["logits", "stride", "width", "temperatures", "top_ks", "top_ps", "min_ps"]
)
def _find_floor(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    floors: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    has_top_k = (top_k > 0) & (top_k < width)

    floor = tl.full([], -_INF, tl.float32)
    if (temperature > 0) & (has_top_k | (top_p < 1) | (min_p > 0)):
        lowest, peak = _extremes(logits, width)
        # Otherwise there is nothing to choose between, or an infinite logit wins anyway.
        if (lowest < peak) & (peak < _INF):
            floor = lowest
            temperature = tl.minimum(tl.maximum(temperature, 1 / HOTTEST), HOTTEST)
            if has_top_k:
                floor = _bisect(logits, width, floor, peak, None, top_k)
            if top_p < 1:
                coldness = 1 / temperature
                kept = _measure(logits, width, floor, peak, coldness)[0]
                if has_top_k:
                    # Top-p is a share of exactly k tokens, however many more tie with the last.
                    ties = tl.maximum(_measure(logits, width, floor, peak, None)[0] - top_k, 0.0)
                    kept -= ties * tl.exp((floor - peak) * coldness)
                floor = _bisect(logits, width, floor, peak, coldness, top_p * kept)
            if min_p > 0:
                floor = tl.maximum(floor, peak + temperature * tl.log(tl.minimum(min_p, 1.0)))
    tl.store(floors + row, floor)


@triton.jit
def _bisect(
    logits: tl.tensor,
    width: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    goal: tl.tensor,
) -> tl.tensor:
    """The highest logit, from `low` up, that with those above it measures at least `goal`.

    Each step moves a bound onto a logit, so the search ends once it has told two neighbours apart.
    """
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where((low < middle) & (middle < high), middle, high)
        measure, below, above = _measure(logits, width, pivot, peak, coldness)
        if measure >= goal:
            low = above
        else:
            high = below
    return low


@triton.jit
def _measure(
    logits: tl.tensor, width: tl.tensor, pivot: tl.tensor, peak: tl.tensor, coldness: tl.tensor
) -> tl.tuple:
    """The weight of the logits from `pivot` up, and the nearest logit on either side of that cut.

    Without `coldness`, which is 1 / temperature, each weighs 1. NaN is on neither side.
    """
    measure = tl.zeros([_THREADS], tl.float32)
    below, above = tl.full([_THREADS], -_INF, tl.float32), tl.full([_THREADS], _INF, tl.float32)
    for first in range(0, width, _DEPTH * _THREADS):
        x = _load(logits, first, width)
        weights = 1.0 if coldness is None else tl.exp((x - peak) * coldness)
        measure += tl.sum(tl.where(x >= pivot, weights, 0.0), 0)
        below = tl.maximum(below, tl.max(tl.where(x < pivot, x, -_INF), 0))
        above = tl.minimum(above, tl.min(tl.where(x >= pivot, x, _INF), 0))
    return tl.sum(measure), tl.max(below), tl.min(above)


@triton.jit
def _extremes(logits: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The lowest and highest of the logits that can win."""
    lowest, peak = tl.full([_THREADS], _INF, tl.float32), tl.full([_THREADS], -_INF, tl.float32)
    for first in range(0, width, _DEPTH * _THREADS):
        x = _load(logits, first, width)
        lowest = tl.minimum(lowest, tl.min(tl.where(x > -_INF, x, _INF), 0))
        peak = tl.maximum(peak, tl.max(tl.where(x > -_INF, x, -_INF), 0))
    return tl.min(lowest), tl.max(peak)


@triton.jit
def _load(logits: tl.tensor, first: tl.tensor, width: tl.tensor) -> tl.tensor:
    offsets = tl.arange(0, _DEPTH)[:, None] * _THREADS + tl.arange(0, _THREADS)[None, :]
    return tl.load(logits + first + offsets, offsets < width - first, other=-_INF)
