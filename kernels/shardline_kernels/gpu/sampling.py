"""Drawing a token as the highest noisy logit: first in each block of a row, then among those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.gpu.filters import HOTTEST, find_floors
from shardline_kernels.gpu.noise import gumbel
from shardline_kernels.interface import Draws

_BLOCK = 1024  # so that one row of a large vocabulary reaches most of an H100's multiprocessors
_INF = tl.constexpr(float("inf"))


def sample(logits: Tensor, first_id: int, draws: Draws, scores: Tensor, ids: Tensor) -> None:
    rows, width = logits.shape
    if not rows:
        return
    blocks = max(triton.cdiv(width, _BLOCK), 1)
    block_scores = logits.new_empty(rows, blocks, dtype=torch.float32)
    block_ids = logits.new_empty(rows, blocks, dtype=torch.int32)
    _best_of_block[blocks, rows](
        logits,
        logits.stride(0),
        width,
        first_id,
        find_floors(logits, draws),
        draws.temperature,
        draws.seed,
        draws.position,
        block_scores,
        block_ids,
        BLOCK=_BLOCK,
    )
    _best_of_row[(rows,)](
        block_scores, block_ids, blocks, scores, ids, BLOCKS=triton.next_power_of_2(blocks)
    )


@triton.jit(
    do_not_specialize=[
        "logits",
        "stride",
        "width",
        "first_id",
        "temperatures",
        "seeds",
        "positions",
    ]
)
def _best_of_block(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    first_id: tl.tensor,
    floors: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    block_scores: tl.tensor,
    block_ids: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    ids = first_id + columns
    scores = tl.load(logits + row * stride + columns, columns < width, other=-_INF)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        noise = gumbel(tl.load(seeds + row), tl.load(positions + row), ids)
        noisy = scores + tl.minimum(temperature, HOTTEST) * noise
        scores = tl.where(scores >= tl.load(floors + row), noisy, -_INF)
    scores = tl.where(scores > -_INF, scores, -_INF)  # for NaN
    place = row * tl.num_programs(0) + block
    _store_best(scores, ids, block_scores + place, block_ids + place)


@triton.jit(do_not_specialize=["blocks", "scores", "ids"])
def _best_of_row(
    block_scores: tl.tensor,
    block_ids: tl.tensor,
    blocks: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    row, block = tl.program_id(0), tl.arange(0, BLOCKS)
    _store_best(
        tl.load(block_scores + row * blocks + block, block < blocks, other=-_INF),
        tl.load(block_ids + row * blocks + block, block < blocks, other=-1),
        scores + row,
        ids + row,
    )


@triton.jit
def _store_best(scores: tl.tensor, ids: tl.tensor, score_out: tl.tensor, id_out: tl.tensor) -> None:
    """The lowest id wins a tie, and none wins with -inf."""
    best = tl.max(scores)
    winner = tl.min(tl.where(scores == best, ids, 2**31 - 1))
    tl.store(score_out, best)
    tl.store(id_out, tl.where(best > -_INF, winner, -1))
