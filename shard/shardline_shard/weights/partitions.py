"""Which part of each dimension a rank holds. Splits may be uneven, and some may be empty."""

from dataclasses import dataclass, replace
from typing import Literal

from shardline_shard.errors import StartError

MatrixRole = Literal["projection", "vocabulary", "delicate"]
"""Says how far it may be quantized. A delicate one is small, and much depends on it."""

_PART_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Partition:
    """The range `start:stop` of a dimension of size `total`."""

    start: int
    stop: int
    total: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __mul__(self, unit: int) -> "Partition":
        return Partition(self.start * unit, self.stop * unit, self.total * unit)

    def __floordiv__(self, unit: int) -> "Partition":
        return Partition(self.start // unit, self.stop // unit, self.total // unit)

    def in_block(self, index: int, blocks: int) -> "Partition":
        """The same range within one of several such dimensions that are stored end to end."""
        return self.within(index * self.total, blocks * self.total)

    def within(self, offset: int, total: int) -> "Partition":
        """The same range, where its dimension is stored as a stretch of a longer one."""
        return Partition(offset + self.start, offset + self.stop, total)

    def each(self) -> list["Partition"]:
        """One for each of its elements. If it has none, there is one empty one."""
        return [Partition(n, n + 1, self.total) for n in range(self.start, self.stop)] or [self]

    def within_block(self, index: int, blocks: int) -> "Partition":
        """The reverse: what it has of one of the equal blocks that its dimension is made of."""
        size = self.total // blocks
        start, stop = (min(max(end - index * size, 0), size) for end in (self.start, self.stop))
        return Partition(start, stop, size)


@dataclass(frozen=True)
class Slice:
    """A rank's part of the stored matrix `{name}.weight`."""

    name: str
    outputs: Partition
    inputs: Partition
    transposed: bool = False  # stored as [inputs, outputs]
    role: MatrixRole = "projection"

    def in_parts(self) -> list["Slice"]:
        """By outputs, so that a copy of one takes little memory. There is at least one."""
        start, stop, total = self.outputs.start, self.outputs.stop, self.outputs.total
        step = max(_PART_ELEMENTS // max(self.inputs.total, 1), len(self.outputs) // 32, 1)
        return [
            replace(self, outputs=Partition(first, min(first + step, stop), total))
            for first in range(start, max(stop, start + 1), step)
        ]


def whole(total: int) -> Partition:
    return Partition(0, total, total)


def split(total: int, rank: int, ranks: int) -> Partition:
    return Partition(total * rank // ranks, total * (rank + 1) // ranks, total)


def split_aligned(total: int, rank: int, ranks: int) -> Partition:
    """In the largest units that leave it even to within 3%, for GPU tiles and FP8 blocks."""
    for unit in (128, 64, 32, 16):
        units, spare = divmod(total, unit)
        if not spare and (units % ranks == 0 or units >= 32 * ranks):
            return split(units, rank, ranks) * unit
    return split(total, rank, ranks)


def split_padded(total: int, rank: int, ranks: int) -> Partition:
    """All equal but for the last, so that laid side by side they are in order with no gaps."""
    width = -(-total // ranks)
    return Partition(min(rank * width, total), min((rank + 1) * width, total), total)


@dataclass(frozen=True)
class Heads:
    """A rank's attention heads, as partitions of the query and of the key or value projection."""

    size: int
    queries: Partition
    kv: Partition


def split_heads(query_heads: int, kv_heads: int, size: int, rank: int, ranks: int) -> Heads:
    group, spare = divmod(query_heads, kv_heads)
    if spare:
        raise StartError(f"{query_heads} attention heads cannot share {kv_heads} KV heads evenly")
    if ranks <= kv_heads:
        kv = split(kv_heads, rank, ranks)
        return Heads(size, kv * group * size, kv * size)
    # Each KV head is copied to several ranks, which divide its query heads among them.
    head = next(head for head in range(kv_heads) if rank < split(ranks, head, kv_heads).stop)
    holders = split(ranks, head, kv_heads)
    queries = split(group, rank - holders.start, len(holders)).in_block(head, kv_heads)
    return Heads(size, queries * size, Partition(head, head + bool(queries), kv_heads) * size)
