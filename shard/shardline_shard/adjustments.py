"""Penalties, bias and masks, each applied to a whole batch of logits in a few ops."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_shard.devices.interface import Device
from shardline_shard.rows import Row


class Draw(NamedTuple):
    """One token to be sampled."""

    row: Row
    position: int
    mask: bytes | None


def penalize(logits: Tensor, draws: list[Draw], tokens: Tensor, device: Device) -> None:
    """Counts are taken from each row's tokens every time, so a replay has none to forget."""
    chosen = [(n, draw) for n, draw in enumerate(draws) if draw.row.penalized]
    if not chosen:
        return
    places = [(n, d.row.index, d.row.prompt_tokens, d.position) for n, d in chosen]
    indices, rows, prompt_ends, ends = device.upload(np.array(places)).T
    penalties = device.upload(np.array([draw.row.penalties for _, draw in chosen], np.float32))
    repetition, presence, frequency = penalties.T[:, :, None]

    longest = max(draw.position for _, draw in chosen)
    positions = torch.arange(longest, device=logits.device)
    known = positions < ends[:, None]
    # Past a row's end stands its first token again, which is in the prompt and so changes nothing.
    history = tokens[:, :longest][rows]
    history = torch.where(known, history, history[:, :1]).long()
    in_output = (known & (positions >= prompt_ends[:, None])).float()
    counts = logits.new_zeros(len(chosen), logits.shape[1]).scatter_add_(1, history, in_output)
    counts = counts.gather(1, history)

    values = logits[indices[:, None], history]
    values = torch.where(values > 0, values / repetition, values * repetition)
    logits[indices[:, None], history] = values - (counts * frequency + (counts > 0) * presence)


def add_bias(logits: Tensor, draws: list[Draw], device: Device) -> None:
    biases = [draw.row.bias_at(draw.position) for draw in draws]
    if places := [(n, token_id) for n, bias in enumerate(biases) for token_id in bias]:
        indices, token_ids = device.upload(np.array(places)).T
        values = np.array([value for bias in biases for value in bias.values()], np.float32)
        logits[indices, token_ids] += device.upload(values)


def apply_masks(logits: Tensor, draws: list[Draw], device: Device) -> None:
    vocabulary = logits.shape[1]
    size = -(-vocabulary // 8)
    masks = {n: d.mask[:size].ljust(size, b"\0") for n, d in enumerate(draws) if d.mask is not None}
    if not masks:
        return
    indices = device.upload(np.array([*masks]))
    packed = device.upload(np.frombuffer(bytearray().join(masks.values()), np.uint8))
    bits = packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    forbidden = bits.view(len(masks), -1)[:, :vocabulary] == 0
    logits[indices] = logits[indices].masked_fill_(forbidden, -torch.inf)
