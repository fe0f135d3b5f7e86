"""Where things are in the ranks' memory.

Each rank sees one window: all ranks' regions end to end, in rank order. A region holds

    a counter for each program | half 0: a slot for each row | half 1: the same
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

MOST_RANKS = 8
MOST_PROGRAMS = 128
COUNTER_BYTES = 128  # a cache line each, so that one program's polling does not slow another's
HEADER_BYTES = MOST_PROGRAMS * COUNTER_BYTES

_PAGE_BYTES = 2 << 20  # what GPU memory is mapped in
_VECTOR = 16  # in elements or in bytes, a multiple of this keeps loads 16 bytes wide
_KIB, _MIB = 1 << 10, 1 << 20


class Thresholds(NamedTuple):
    """The largest message for each method, in bytes. NCCL takes anything larger."""

    one_shot: float
    two_shots: float


# By rank count, after vLLM's and SGLang's figures for Hopper: see docs/collectives.md.
THRESHOLDS = {
    2: Thresholds(math.inf, 32 * _MIB),  # A second shot would read no less.
    3: Thresholds(1 * _MIB, 16 * _MIB),
    4: Thresholds(384 * _KIB, 16 * _MIB),
    5: Thresholds(192 * _KIB, 8 * _MIB),
    6: Thresholds(128 * _KIB, 2 * _MIB),
    7: Thresholds(128 * _KIB, 1 * _MIB),
    8: Thresholds(128 * _KIB, 512 * _KIB),
}


@dataclass(frozen=True)
class Layout:
    ranks: int
    width: int
    dtype: torch.dtype
    half_bytes: int = 32 * _MIB  # about the most that one launch can take

    @cached_property
    def slot_bytes(self) -> int:
        return _round_up(self.width * self.dtype.itemsize, _VECTOR)

    @cached_property
    def slots(self) -> int:
        """Rounded, so that the parts of a longer message are as well aligned as the first."""
        return _round_up(max(1, self.half_bytes // self.slot_bytes), _VECTOR)

    @cached_property
    def region_bytes(self) -> int:
        return _round_up(HEADER_BYTES + 2 * self.slots * self.slot_bytes, _PAGE_BYTES)

    @cached_property
    def share(self) -> int:
        """How many columns each rank sums in a two-shot all-reduce."""
        return _round_up(-(-self.width // self.ranks), _VECTOR)

    @cached_property
    def piece(self) -> int:
        """How many float32s an all-gather puts in a slot."""
        return min(self.slot_bytes // 4, 2048)

    def takes_two_shots(self, rows: int) -> bool:
        """Two shots cost a second barrier, and read 2 / ranks as much."""
        return rows * self.slot_bytes > THRESHOLDS[self.ranks].one_shot

    def prefers_nccl(self, rows: int) -> bool:
        """By shape alone, so that all ranks choose alike, and a graph can hold the choice."""
        return rows > self.slots or rows * self.slot_bytes > THRESHOLDS[self.ranks].two_shots


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
