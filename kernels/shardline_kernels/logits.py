"""The ops that adjust and score logits. They are quick enough to be the CPU's too.

Those that adjust work in place, a row at a time, so that no row pays for what another asked for.
"""

import numpy as np
from torch import Tensor

from shardline_kernels.interface import Biases, Penalties

# For each byte of a mask, the most that each of its eight tokens' logits may be.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)


@np.errstate(all="ignore")  # An extreme penalty may make a logit infinite.
def penalize(logits: Tensor, penalties: Penalties, positions: Tensor, tokens: Tensor) -> None:
    rows, histories, ends = logits.numpy(), tokens.numpy(), positions.tolist()
    where = penalties.draws, penalties.rows, penalties.prompt_tokens
    strengths = penalties.repetition, penalties.presence, penalties.frequency
    entries = zip(*(column.tolist() for column in (*where, *strengths)), strict=True)
    for draw, row, prompt_tokens, repetition, presence, frequency in entries:
        own, history = rows[draw], histories[row, : ends[draw]]
        if repetition != 1:
            values = own.take(seen := history.astype(np.intp))
            own[seen] = np.where(values > 0, values / repetition, values * repetition)
        if presence or frequency:
            seen, counts = np.unique(history[prompt_tokens:], return_counts=True)
            own[seen] -= counts.astype(own.dtype) * frequency + presence


@np.errstate(all="ignore")
def add_biases(logits: Tensor, biases: Biases, positions: Tensor) -> None:
    rows, table, ends = logits.numpy(), biases.table.numpy(), positions.tolist()
    columns = biases.draws, biases.slots, biases.banned_until
    for draw, slot, banned_until in zip(*(column.tolist() for column in columns), strict=True):
        own = rows[draw]
        own += table[slot, int(ends[draw] < banned_until)]


def apply_masks(logits: Tensor, draws: Tensor, masks: Tensor) -> None:
    rows = logits.numpy()
    for draw, mask in zip(draws.tolist(), masks.numpy(), strict=True):
        own = rows[draw]
        np.minimum(own, _CEILINGS.take(mask, axis=0).ravel()[: len(own)], out=own)


def score(logits: Tensor, token_ids: Tensor, logprobs: Tensor, ids: Tensor) -> None:
    every = logits.log_softmax(1)
    ids[:, 0], ids[:, 1:] = token_ids, every.topk(ids.shape[1] - 1).indices
    logprobs.copy_(every.gather(1, ids.long()))
