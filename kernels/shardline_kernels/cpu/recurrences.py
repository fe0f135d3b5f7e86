"""The ops of `Kernels` that have a recurrent state. csrc/delta_net.h has its layout."""

import torch
from torch import Tensor

from shardline_kernels.cpu import _native
from shardline_kernels.cpu.operands import array, divides, refuse, rows, shape
from shardline_kernels.interface import Batch, DeltaGates


def causal_conv(x: Tensor, weight: Tensor, states: Tensor, batch: Batch, out: Tensor) -> None:
    (tokens, width), (taps, _) = shape("x", x), shape("weight", weight)
    if not width:
        return
    if not divides(heads := states.shape[1], width):
        raise ValueError(f"x is {width} wide, which {heads} heads cannot share evenly")
    _native.causal_conv(
        rows("x", x, tokens, width),
        rows("weight", weight, taps, width),
        _states(states, (taps - 1) * width // heads, batch, tokens),
        rows("out", out, tokens, width),
    )


def gated_delta_rule(
    qkv: Tensor, gates: DeltaGates, states: Tensor, batch: Batch, out: Tensor
) -> None:
    (tokens, width), (_, values) = shape("qkv", qkv), shape("out", out)
    if not values:
        return
    key_heads, heads, keys = states.shape[1], gates.rate.numel(), width - values
    if not (divides(key_heads, heads) and divides(heads, values) and divides(2 * key_heads, keys)):
        refuse("qkv", qkv, f"{key_heads} key heads, with {heads} value heads {values} wide in all")
    _native.gated_delta_rule(
        rows("qkv", qkv, tokens, width),
        rows("forget", gates.forget, tokens, heads),
        rows("write", gates.write, tokens, heads),
        array("rate", gates.rate, heads),
        array("bias", gates.bias, heads),
        _states(states, keys // (2 * key_heads) * (values // key_heads), batch, tokens),
        rows("out", out, tokens, values),
    )


def _states(states: Tensor, size: int, batch: Batch, tokens: int) -> tuple[int, ...]:
    if states.ndim != 3 or batch.states is None:
        refuse("states", states, "three-dimensional, with slots in the batch")
    (slots, heads, _), entries = states.shape, max(batch.starts.numel(), 1)
    data, *_ = rows("states", states[:, 0], slots, size)
    drafts = 0 if batch.draft_states is None else batch.draft_states.numel()
    return (
        array("starts", batch.starts, entries, dtype=torch.int32),
        array("positions", batch.positions, tokens, dtype=torch.int32),
        *(array("slots", each, entries, dtype=torch.int32) for each in batch.states),
        *(entries - 1, data, slots, heads, states.stride(0), states.stride(1)),
        *(array("draft_states", batch.draft_states, drafts, dtype=torch.int32), drafts),
    )
