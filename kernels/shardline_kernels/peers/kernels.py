"""All-reduce and all-gather. Program p takes slots p, p + programs, and so on.

No argument that varies between calls or ranks is specialised on, so each variant compiles once.
"""

import triton
import triton.language as tl

from shardline_kernels.peers.barrier import half, has_given_up, next_barrier, synchronize

_VARYING = ["window", "rank", "patience"]


@triton.jit
def _sum(first: tl.tensor, mask: tl.tensor, RANKS: tl.constexpr, REGION: tl.constexpr) -> tl.tensor:
    """In float32 and in rank order, rounded once: the same bits whichever rank does it."""
    total = tl.load(first, mask, other=0, cache_modifier=".cg").to(tl.float32)
    for peer in tl.static_range(1, RANKS):
        total += tl.load(first + peer * REGION, mask, other=0, cache_modifier=".cg").to(tl.float32)
    return total.to(first.dtype.element_ty)


@triton.jit(do_not_specialize=[*_VARYING, "rows"])
def all_reduce(
    window: tl.int64,
    state: tl.tensor,
    status: tl.tensor,
    rank: tl.tensor,
    patience: tl.int64,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    RANKS: tl.constexpr,
    REGION_BYTES: tl.constexpr,
    HALF_BYTES: tl.constexpr,
    SLOT_BYTES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
    SHARE_BLOCK: tl.constexpr,
    TWO_SHOT: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """`out = sum(x)`. With NORM, `residual += sum(x)` and then `out = rms_norm(residual)`."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    REGION: tl.constexpr = REGION_BYTES * 8 // DTYPE.primitive_bitwidth
    SLOT: tl.constexpr = SLOT_BYTES * 8 // DTYPE.primitive_bitwidth
    program, programs = tl.program_id(0), tl.num_programs(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH

    barrier = next_barrier(state)
    if has_given_up(state):
        return
    parts = half(window, barrier, HALF_BYTES, DTYPE)
    for row in range(program, rows, programs):
        part = tl.load(x + row * WIDTH + columns, inside)
        tl.store(parts + rank * REGION + row * SLOT + columns, part, inside)
    if synchronize(window, state, status, rank, patience, barrier, RANKS, REGION_BYTES) == 0:
        return

    if TWO_SHOT:
        sums = half(window, barrier + 1, HALF_BYTES, DTYPE)
        mine = rank * SHARE + tl.arange(0, SHARE_BLOCK)
        owned = (tl.arange(0, SHARE_BLOCK) < SHARE) & (mine < WIDTH)
        for row in range(program, rows, programs):
            share = _sum(parts + row * SLOT + mine, owned, RANKS, REGION)
            tl.store(sums + rank * REGION + row * SLOT + mine, share, owned)
        if (
            synchronize(window, state, status, rank, patience, barrier + 1, RANKS, REGION_BYTES)
            == 0
        ):
            return

    for row in range(program, rows, programs):
        if TWO_SHOT:
            at_owners = sums + row * SLOT + (columns // SHARE * REGION + columns)
            total = tl.load(at_owners, inside, other=0, cache_modifier=".cg")
        else:
            total = _sum(parts + row * SLOT + columns, inside, RANKS, REGION)
        if NORM:
            stream = residual + row * WIDTH + columns
            hidden = tl.load(stream, inside, other=0).to(tl.float32) + total.to(tl.float32)
            hidden = hidden.to(residual.dtype.element_ty)
            tl.store(stream, hidden, inside)
            wide = hidden.to(tl.float32)
            scale = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
            total = (wide * scale * tl.load(weight + columns, inside).to(tl.float32)).to(DTYPE)
        tl.store(out + row * WIDTH + columns, total, inside)


@triton.jit(do_not_specialize=[*_VARYING, "x", "out", "start", "end", "width", "out_stride"])
def all_gather(
    window: tl.int64,
    state: tl.tensor,
    status: tl.tensor,
    rank: tl.tensor,
    patience: tl.int64,
    x: tl.tensor,
    out: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    RANKS: tl.constexpr,
    REGION_BYTES: tl.constexpr,
    HALF_BYTES: tl.constexpr,
    SLOT_BYTES: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gathers elements `start` to `end` of the flattened `x`, a piece of them to a slot."""
    REGION: tl.constexpr = REGION_BYTES // 4
    SLOT: tl.constexpr = SLOT_BYTES // 4
    program, programs = tl.program_id(0), tl.num_programs(0)
    pieces = tl.cdiv(end - start, PIECE)
    lanes = tl.arange(0, BLOCK)

    barrier = next_barrier(state)
    if has_given_up(state):
        return
    parts = half(window, barrier, HALF_BYTES, tl.float32)
    for piece in range(program, pieces, programs):
        index = start + piece * PIECE + lanes
        inside = (lanes < PIECE) & (index < end)
        tl.store(parts + rank * REGION + piece * SLOT + lanes, tl.load(x + index, inside), inside)
    if synchronize(window, state, status, rank, patience, barrier, RANKS, REGION_BYTES) == 0:
        return

    for piece in range(program, pieces, programs):
        index = start + piece * PIECE + lanes
        inside = (lanes < PIECE) & (index < end)
        place = out + (index // width).to(tl.int64) * out_stride + index % width
        for peer in tl.static_range(RANKS):
            slot = parts + peer * REGION + piece * SLOT
            part = tl.load(slot + lanes, lanes < PIECE, cache_modifier=".cg")
            tl.store(place + peer * width, part, inside)
