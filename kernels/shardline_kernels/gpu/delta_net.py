"""Gated DeltaNet's two recurrences. A program follows one sequence through its chunk.

The delta rule goes a token at a time with the state in registers, so that any chunking gives the
same state. It uses no tensor cores.
"""

import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.interface import Batch, DeltaGates

_CHANNELS, _TOKENS = 64, 32  # of a convolution's tile
_COLUMNS = 16  # of a state, for one warp
_DRAFTS = 256  # entries of `draft_states` that are searched at once
_INDICES = ["starts", "positions", "sources", "targets", "drafts", "draft_count"]


def _drafts(batch: Batch) -> tuple[Tensor, int]:
    """Any int32 address will do for no entries, whereas None would be compiled separately."""
    drafts = batch.draft_states
    return (batch.starts, 0) if drafts is None else (drafts, len(drafts))


def causal_conv(x: Tensor, weight: Tensor, states: Tensor, batch: Batch, out: Tensor) -> None:
    if not x.numel():
        return
    assert batch.states
    taps, width = weight.shape
    _causal_conv[len(batch.starts) - 1, triton.cdiv(width, _CHANNELS)](
        x,
        x.stride(0),
        weight,
        states,
        *states.stride()[:2],
        batch.starts,
        batch.positions,
        *batch.states,
        *_drafts(batch),
        out,
        out.stride(0),
        TAPS=taps,
        WIDTH=width,
        HEAD_WIDTH=width // states.shape[1],
        TOKENS=triton.next_power_of_2(taps) if batch.decode_only else max(_TOKENS, taps),
        CHANNELS=_CHANNELS,
        DRAFTS=0 if batch.decode_only else _DRAFTS,
    )


@triton.jit(do_not_specialize=_INDICES)
def _causal_conv(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    drafts: tl.tensor,
    draft_count: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    if count == 0:
        return
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    real, tile = channels < WIDTH, tl.arange(0, TOKENS)[:, None]
    states += channels // HEAD_WIDTH * head_stride + channels % HEAD_WIDTH
    source = states + tl.load(sources + sequence).to(tl.int64) * slot_stride
    inputs = (
        x + start.to(tl.int64) * x_stride + channels,
        x_stride,
        source,
        tl.load(positions + start),
    )

    for first in range(0, count, TOKENS):
        tokens, total = first + tile, tl.zeros([TOKENS, CHANNELS], tl.float32)
        inside = real & (tokens < count)
        for tap in tl.static_range(TAPS):
            factor = tl.load(weight + tap * WIDTH + channels, real, other=0.0)
            total += factor * _input(inputs, tokens + tap, inside, TAPS - 1, HEAD_WIDTH)
        results = out + (start + tokens).to(tl.int64) * out_stride + channels
        tl.store(results, total * tl.sigmoid(total), inside)

    inside = real & (tile < TAPS - 1)
    if DRAFTS:
        drafts_end = tl.minimum(count - 1, draft_count - start)
        for first in range(0, drafts_end, DRAFTS):
            # Most chunks have no draft slot, and must not wait for a load per token to learn that.
            entries = first + tl.arange(0, DRAFTS)
            drafted = tl.load(drafts + start + entries, entries < drafts_end, other=-1) >= 0
            for token in range(first, tl.max(tl.where(drafted, entries + 1, 0))):
                slot = tl.load(drafts + start + token).to(tl.int64)
                wanted = inside & (slot >= 0)
                kept = _input(inputs, token + 1 + tile, wanted, TAPS - 1, HEAD_WIDTH)
                tl.store(states + slot * slot_stride + tile * HEAD_WIDTH, kept, wanted)

    last = _input(inputs, count + tile, inside, TAPS - 1, HEAD_WIDTH)
    tl.debug_barrier()  # The target may be the source, which other threads have been reading.
    target = states + tl.load(targets + sequence).to(tl.int64) * slot_stride
    tl.store(target + tile * HEAD_WIDTH, last, inside)


@triton.jit
def _input(
    inputs: tl.tuple,
    index: tl.tensor,
    inside: tl.tensor,
    KEPT: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Counted from the oldest that the state has."""
    x, x_stride, state, position = inputs
    old = tl.load(state + index * HEAD_WIDTH, inside & (index < KEPT) & (position > 0), other=0.0)
    new = tl.load(x + (index - KEPT).to(tl.int64) * x_stride, inside & (index >= KEPT), other=0.0)
    return old + new.to(tl.float32)


def gated_delta_rule(
    qkv: Tensor, gates: DeltaGates, states: Tensor, batch: Batch, out: Tensor
) -> None:
    if not out.numel():
        return
    assert batch.states
    key_heads, heads = states.shape[1], len(gates.rate)
    key_size, value_size = (qkv.shape[1] - out.shape[1]) // key_heads // 2, out.shape[1] // heads
    _gated_delta_rule[len(batch.starts) - 1, heads, triton.cdiv(value_size, _COLUMNS)](
        qkv,
        qkv.stride(0),
        gates.forget,
        gates.forget.stride(0),
        gates.write,
        gates.write.stride(0),
        gates.rate,
        gates.bias,
        states,
        *states.stride()[:2],
        batch.starts,
        batch.positions,
        *batch.states,
        *_drafts(batch),
        out,
        out.stride(0),
        SHARING=heads // key_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        DIMS=triton.next_power_of_2(key_size),
        COLUMNS=_COLUMNS,
        num_warps=1,  # so that no sum waits at a barrier
        maxnreg=168 if key_size <= 128 else 255,  # With more than 168, an SM holds 8 warps, not 12.
    )


@triton.jit(do_not_specialize=["forget", "write", *_INDICES])
def _gated_delta_rule(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    forget: tl.tensor,
    forget_stride: tl.tensor,
    write: tl.tensor,
    write_stride: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    states: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    drafts: tl.tensor,
    draft_count: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    SHARING: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start == end:
        return
    dims, columns = tl.arange(0, DIMS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (columns < VALUE_SIZE)[:, None] & (dims < KEY_SIZE)[None, :]
    states += head // SHARING * head_stride
    places = (head % SHARING * VALUE_SIZE + columns[:, None]) * KEY_SIZE + dims[None, :]
    source = states + tl.load(sources + sequence).to(tl.int64) * slot_stride
    state = tl.load(source + places, inside & (tl.load(positions + start) > 0), other=0.0)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    qkv += head // SHARING * (2 * KEY_SIZE + SHARING * VALUE_SIZE)
    values = 2 * KEY_SIZE + head % SHARING * VALUE_SIZE + columns
    target, drafts_end = tl.load(targets + sequence), tl.minimum(end - 1, draft_count)

    for index in range(start, end):
        token = tl.cast(index, tl.int64)
        row = qkv + token * qkv_stride
        slot = tl.load(drafts + token, index < drafts_end, other=-1)
        slot = tl.where(index == end - 1, target, slot)
        q = tl.load(row + dims, dims < KEY_SIZE, other=0.0).to(tl.float32)
        k = tl.load(row + KEY_SIZE + dims, dims < KEY_SIZE, other=0.0).to(tl.float32)
        v = tl.load(row + values, columns < VALUE_SIZE, other=0.0).to(tl.float32)
        x = tl.load(forget + token * forget_stride + head).to(tl.float32) + bias
        strength = tl.sigmoid(tl.load(write + token * write_stride + head).to(tl.float32))
        q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_SIZE)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        state *= tl.exp(-rate * (tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))))
        state += ((v - tl.sum(state * k[None, :], 1)) * strength)[:, None] * k[None, :]
        results = out + token * out_stride + head * VALUE_SIZE + columns
        tl.store(results, tl.sum(state * q[None, :], 1), columns < VALUE_SIZE)
        if slot >= 0:  # One store serves drafts and the target, so their bits cannot differ.
            tl.store(states + slot.to(tl.int64) * slot_stride + places, state, inside)
