"""A step's inputs, token by token, from the few numbers that the host gives for each sequence."""

import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.interface import Chunks, Inputs

_BLOCK = 1024


def expand_chunks(chunks: Chunks, tokens: Tensor, out: Inputs) -> None:
    _expand_chunks[(len(chunks.starts),)](
        chunks.starts,
        chunks.rows,
        chunks.positions,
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
    chunk_positions: tl.tensor,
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
    shift = tl.load(chunk_positions + chunk) - start
    tokens += row.to(tl.int64) * tokens_stride
    for first in range(start, end, BLOCK):
        places = first + tl.arange(0, BLOCK)
        inside, position = places < end, tl.where(real, places + shift, 0)
        tl.store(ids + places, tl.load(tokens + position, inside), inside)
        tl.store(rows + places, row, inside)
        tl.store(positions + places, position, inside)
        tl.store(adapters + places, adapter, inside)
