"""The ops at a step's two ends, which read and write the table of each sequence's tokens."""

import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.interface import REJECTED, Chunks, Inputs

_BLOCK = 1024
_REJECTED = tl.constexpr(REJECTED)


def expand_chunks(chunks: Chunks, tokens: Tensor, lengths: Tensor, out: Inputs) -> None:
    _expand_chunks[(len(chunks.starts),)](
        chunks.starts,
        chunks.rows,
        lengths,
        chunks.adapters,
        tokens,
        tokens.stride(0),
        out.ids,
        out.rows,
        out.positions,
        out.adapters,
        len(out.ids),
        BLOCK=_BLOCK,
    )


@triton.jit(do_not_specialize=range(11))
def _expand_chunks(
    starts: tl.tensor,
    chunk_rows: tl.tensor,
    lengths: tl.tensor,
    chunk_adapters: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    adapters: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes a chunk, and the last one takes the padding."""
    chunk = tl.program_id(0)
    real = chunk < tl.num_programs(0) - 1
    start, end = tl.load(starts + chunk), tl.load(starts + chunk + 1, real, other=count)
    row, adapter = tl.load(chunk_rows + chunk), tl.load(chunk_adapters + chunk)
    length = tl.load(lengths + row)
    tl.debug_barrier()  # Every warp must have read it before one moves it on.
    tl.store(lengths + row, length + end - start, real & (end > start))
    tokens += row.to(tl.int64) * tokens_stride
    for first in range(start, end, BLOCK):
        places = first + tl.arange(0, BLOCK)
        inside, position = places < end, tl.where(real, length + places - start, 0)
        tl.store(ids + places, tl.load(tokens + position, inside), inside)
        tl.store(rows + places, row, inside)
        tl.store(positions + places, position, inside)
        tl.store(adapters + places, adapter, inside)


def commit(
    ids: Tensor, rows: Tensor, later: Tensor, vocabulary: int, tokens: Tensor, lengths: Tensor
) -> None:
    _commit[(len(ids),)](
        ids, rows, later, vocabulary, tokens, tokens.stride(0), lengths, num_warps=1
    )


@triton.jit(do_not_specialize=range(7))
def _commit(
    ids: tl.tensor,
    rows: tl.tensor,
    later: tl.tensor,
    vocabulary: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    lengths: tl.tensor,
) -> None:
    """The program of a sequence's first draw takes all of them."""
    first = tl.program_id(0)
    if tl.load(later + first - 1, first > 0, other=0) > 0:
        return
    row, drafts = tl.load(rows + first).to(tl.int64), tl.load(later + first)
    start = tl.load(lengths + row) - drafts
    tokens += row * tokens_stride + start
    last = drafts  # of the draws that stand
    for draw in range(drafts + 1):
        drawn, drafted = tl.load(ids + first + draw), tl.load(tokens + draw)
        last = tl.where(drawn != drafted, tl.minimum(last, draw), last)
        tl.debug_barrier()  # One thread stores, and the others must have read first.
        tl.store(tokens + draw, tl.minimum(tl.maximum(drawn, 0), vocabulary - 1), draw <= last)
        tl.store(ids + first + draw, _REJECTED, draw > last)
    tl.store(lengths + row, start + last)
