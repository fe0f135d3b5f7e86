"""Where things are in the ranks' memory.

Each rank sees one window: all ranks' regions end to end, in rank order. A region holds

    a counter for each program | half 0: a slot for each row | half 1: the same
"""

from dataclasses import dataclass
from functools import cached_property

import torch

MOST_RANKS = 8
MOST_PROGRAMS = 128
COUNTER_BYTES = 128  # a cache line each, so that one program's polling does not slow another's
HEADER_BYTES = MOST_PROGRAMS * COUNTER_BYTES

_PAGE_BYTES = 2 << 20  # what GPU memory is mapped in
_VECTOR = 16  # in elements or in bytes, a multiple of this keeps loads 16 bytes wide


@dataclass(frozen=True)
class Layout:
    ranks: int
    width: int
    dtype: torch.dtype
    half_bytes: int = 8 << 20  # about the most that one launch can take
    one_shot_bytes: int = 2 << 20  # the most that a rank reads from its peers in one shot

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
        """Two shots cost a second meeting, and read 2 / ranks as much: no less, for two ranks."""
        return self.ranks > 2 and rows * self.slot_bytes * (self.ranks - 1) > self.one_shot_bytes


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
