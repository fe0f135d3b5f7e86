"""The ops that adjust and score logits, in torch. They are quick enough to be the CPU's too."""

import numpy as np
import torch
from torch import Tensor

from shardline_kernels.interface import Biases, Penalties


def penalize(logits: Tensor, penalties: Penalties, positions: Tensor, tokens: Tensor) -> None:
    draws = penalties.draws[:, None]
    ends = positions[draws]
    longest = int(ends.max())
    earlier = torch.arange(longest)
    known = earlier < ends
    # Past a row's end stands its first token again, which is in the prompt and so changes nothing.
    history = tokens[:, :longest][penalties.rows]
    history = torch.where(known, history, history[:, :1]).long()
    in_output = (known & (earlier >= penalties.prompt_tokens[:, None])).to(logits.dtype)
    counts = logits.new_zeros(len(draws), logits.shape[1]).scatter_add_(1, history, in_output)
    counts = counts.gather(1, history)

    values, repetition = logits[draws, history], penalties.repetition[:, None]
    values = torch.where(values > 0, values / repetition, values * repetition)
    charge = counts * penalties.frequency[:, None] + (counts > 0) * penalties.presence[:, None]
    logits[draws, history] = values - charge


def add_biases(logits: Tensor, biases: Biases, positions: Tensor) -> None:
    banned = positions[biases.draws] < biases.banned_until
    logits[biases.draws, biases.token_ids] += biases.values.masked_fill(banned, -torch.inf)


def apply_masks(logits: Tensor, draws: Tensor, masks: Tensor) -> None:
    for draw, mask in zip(draws.tolist(), masks.numpy(), strict=True):  # in place, a row at a time
        forbidden = np.unpackbits(~mask, count=logits.shape[1], bitorder="little").view(bool)
        np.putmask(logits[draw].numpy(), forbidden, -np.inf)


def score(logits: Tensor, token_ids: Tensor, logprobs: Tensor, ids: Tensor) -> None:
    every = logits.log_softmax(1)
    ids[:, 0], ids[:, 1:] = token_ids, every.topk(ids.shape[1] - 1).indices
    logprobs.copy_(every.gather(1, ids.long()))
