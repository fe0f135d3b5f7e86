"""The ops with a recurrent state, in plain torch. They are part of `reference`."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from shardline_kernels.interface import Batch, DeltaGates


def causal_conv(x: Tensor, weight: Tensor, states: Tensor, batch: Batch, out: Tensor) -> None:
    taps, heads = len(weight), states.shape[1]
    for tokens, state, targets in _sequences(states, batch):
        earlier = state.view(heads, taps - 1, -1).transpose(0, 1).flatten(1)
        inputs = torch.cat([earlier, x[tokens]])
        out[tokens] = functional.silu((inputs.unfold(0, taps, 1) * weight.T).sum(2))
        for token, target in targets.items():
            kept = inputs[token + 1 - tokens.start :][: taps - 1]
            target.copy_(kept.view(taps - 1, heads, -1).transpose(0, 1).flatten(1))


def gated_delta_rule(
    qkv: Tensor, gates: DeltaGates, states: Tensor, batch: Batch, out: Tensor
) -> None:
    for tokens, state, targets in _sequences(states, batch):
        heads, sharing = len(state), len(gates.rate) // len(state)
        key_size = (qkv.shape[1] - out.shape[1]) // heads // 2
        state = state.view(heads, sharing, key_size, -1)
        for token in range(tokens.start, tokens.stop):
            by_head = qkv[token].view(heads, -1).to(state.dtype)
            q, k, v = by_head.tensor_split([key_size, 2 * key_size], dim=1)
            q, k = (x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
            kept = (-gates.rate * functional.softplus(gates.forget[token] + gates.bias)).exp()
            state = state * kept.view(heads, sharing, 1, 1)
            error = v.view(heads, sharing, -1) - torch.einsum("hk,hskv->hsv", k, state)
            change = error * gates.write[token].sigmoid().view(heads, sharing, 1)
            state = state + torch.einsum("hk,hsv->hskv", k, change)
            out[token] = torch.einsum("hk,hskv->hsv", q, state).flatten() / key_size**0.5
            if token in targets:
                targets[token].copy_(state.flatten(1))


def _sequences(states: Tensor, batch: Batch) -> Iterator[tuple[slice, Tensor, dict[int, Tensor]]]:
    """Each one's tokens, the state that it starts from, and by token, the places for later ones."""
    assert batch.states
    drafts = [] if batch.draft_states is None else batch.draft_states.tolist()
    for (start, end), old, new in zip(pairwise(batch.starts.tolist()), *batch.states, strict=False):
        if start < end and states.numel():
            state = states[old].clone() if batch.positions[start] else torch.zeros_like(states[old])
            slots = {n: slot for n, slot in enumerate(drafts[start : end - 1], start) if slot != -1}
            slots[end - 1] = new
            yield slice(start, end), state, {n: states[slot] for n, slot in slots.items()}
