"""Log-probabilities of a token and of its likeliest alternatives, from one pass over each row.

A row is dealt out to lanes, which each note their best token. After that, taking the best of them
all costs only another look at the one lane that it came from.
"""

import triton
import triton.language as tl
from torch import Tensor

_LANES = 4096
_INF = tl.constexpr(float("inf"))
_NO_ID = tl.constexpr(2**31 - 1)


def score(logits: Tensor, token_ids: Tensor, logprobs: Tensor, ids: Tensor) -> None:
    rows, width = logits.shape
    _score[(rows,)](
        logits,
        logits.stride(0),
        width,
        token_ids,
        logprobs,
        ids,
        ids.shape[1],
        LANES=_LANES,
        DEPTH=triton.next_power_of_2(triton.cdiv(width, _LANES)),
        num_warps=16,
    )


@triton.jit(do_not_specialize=range(7))
def _score(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    token_ids: tl.tensor,
    logprobs: tl.tensor,
    ids: tl.tensor,
    columns: tl.tensor,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The lowest id wins a tie, and NaN counts as -inf."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    logits += row * stride
    logprobs += row * columns
    ids += row * columns

    best, best_ids = tl.full([LANES], -_INF, tl.float32), tl.where(lanes < width, lanes, _NO_ID)
    totals = tl.zeros([LANES], tl.float32)  # relative to each lane's best
    for first in range(0, width, LANES):
        x = _load(logits, first + lanes, width)
        peak = tl.maximum(tl.maximum(best, x), -1e38)  # finite, so that -inf makes no NaN
        totals = totals * tl.exp(best - peak) + tl.exp(x - peak)
        best, best_ids = tl.maximum(best, x), tl.where(x > best, first + lanes, best_ids)
    highest = tl.max(best)
    log_total = tl.log(tl.sum(totals * tl.exp(best - highest)))

    own = tl.load(token_ids + row)
    tl.store(ids, own)
    tl.store(logprobs, tl.load(logits + own) - highest - log_total)
    for column in range(1, columns):
        top, top_id = _best(best, best_ids)
        tl.store(ids + column, top_id)
        tl.store(logprobs + column, top - highest - log_total)

        others = top_id % LANES + tl.arange(0, DEPTH) * LANES
        y = _load(logits, others, width)
        left = (others < width) & ((y < top) | ((y == top) & (others > top_id)))
        runner_up, runner_up_id = _best(tl.where(left, y, -_INF), tl.where(left, others, _NO_ID))
        best = tl.where(best_ids == top_id, runner_up, best)
        best_ids = tl.where(best_ids == top_id, runner_up_id, best_ids)


@triton.jit
def _load(logits: tl.tensor, ids: tl.tensor, width: tl.tensor) -> tl.tensor:
    x = tl.load(logits + ids, ids < width, other=-_INF)
    return tl.where(x > -_INF, x, -_INF)


@triton.jit
def _best(x: tl.tensor, ids: tl.tensor) -> tl.tuple:
    top = tl.max(x)
    return top, tl.min(tl.where(x == top, ids, _NO_ID))
