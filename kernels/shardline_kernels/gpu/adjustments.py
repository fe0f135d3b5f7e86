"""Penalties, biases and masks: one launch each, however many sequences have them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_kernels.interface import Biases, Penalties

_BLOCK = 1024
_INF = tl.constexpr(float("inf"))


def penalize(logits: Tensor, penalties: Penalties, positions: Tensor, tokens: Tensor) -> None:
    counts = logits.new_zeros(len(penalties.draws), logits.shape[1], dtype=torch.int32)
    _penalize[(len(counts),)](
        logits,
        logits.stride(0),
        logits.shape[1],
        penalties.draws,
        penalties.rows,
        penalties.prompt_tokens,
        penalties.repetition,
        penalties.presence,
        penalties.frequency,
        positions,
        tokens,
        tokens.stride(0),
        counts,
        BLOCK=_BLOCK,
        num_warps=8,
    )


@triton.jit(do_not_specialize=range(13))
def _penalize(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    draws: tl.tensor,
    rows: tl.tensor,
    prompt_tokens: tl.tensor,
    repetitions: tl.tensor,
    presences: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Counts a sequence's output. Then whichever thread first takes a token's count charges it.

    The atomics are on integers, so the result does not depend on their order.
    """
    entry = tl.program_id(0).to(tl.int64)
    draw = tl.load(draws + entry).to(tl.int64)
    logits += draw * stride
    counts += entry * width
    tokens += tl.load(rows + entry).to(tl.int64) * tokens_stride
    end = tl.load(positions + draw)

    for first in range(tl.load(prompt_tokens + entry), end, BLOCK):
        places = first + tl.arange(0, BLOCK)
        ids = tl.load(tokens + places, places < end, other=0)
        tl.atomic_add(counts + ids, 1, places < end, sem="relaxed", scope="cta")
    tl.debug_barrier()

    repetition = tl.load(repetitions + entry)
    presence, frequency = tl.load(presences + entry), tl.load(frequencies + entry)
    for first in range(0, end, BLOCK):
        places = first + tl.arange(0, BLOCK)
        ids = tl.load(tokens + places, places < end, other=0)
        count = tl.atomic_xchg(counts + ids, -1, places < end, sem="relaxed", scope="cta")
        charged = (places < end) & (count >= 0)
        x = tl.load(logits + ids, charged)
        x = tl.where(x > 0, x / repetition, x * repetition)
        tl.store(logits + ids, x - (count * frequency + tl.where(count > 0, presence, 0)), charged)


def add_biases(logits: Tensor, biases: Biases, positions: Tensor) -> None:
    width = logits.shape[1]
    _add_biases[triton.cdiv(width, _BLOCK), len(biases.draws)](
        logits,
        logits.stride(0),
        width,
        biases.table,
        biases.draws,
        biases.slots,
        biases.banned_until,
        positions,
        BLOCK=_BLOCK,
    )


@triton.jit(do_not_specialize=range(8))
def _add_biases(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    table: tl.tensor,
    draws: tl.tensor,
    slots: tl.tensor,
    banned_until: tl.tensor,
    positions: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    entry, ids = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    draw, inside = tl.load(draws + entry).to(tl.int64), ids < width
    bans_hold = tl.load(positions + draw) < tl.load(banned_until + entry)
    table += (2 * tl.load(slots + entry).to(tl.int64) + bans_hold.to(tl.int64)) * width
    logits += draw * stride
    tl.store(logits + ids, tl.load(logits + ids, inside) + tl.load(table + ids, inside), inside)


def apply_masks(logits: Tensor, draws: Tensor, masks: Tensor) -> None:
    width = logits.shape[1]
    _apply_masks[triton.cdiv(width, _BLOCK), len(draws)](
        logits, logits.stride(0), width, draws, masks, masks.stride(0), BLOCK=_BLOCK
    )


@triton.jit(do_not_specialize=range(6))
def _apply_masks(
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    draws: tl.tensor,
    masks: tl.tensor,
    masks_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    entry, ids = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    byte = tl.load(masks + entry * masks_stride + ids // 8, ids < width, other=255).to(tl.int32)
    logits += tl.load(draws + entry).to(tl.int64) * stride
    tl.store(logits + ids, -_INF, (byte >> ids % 8) & 1 == 0)
