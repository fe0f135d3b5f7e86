"""A rank's inputs of an integer weight, as columns that come in whole blocks.

A rank whose inputs start within a chunk keeps the whole chunk, and its neighbour's columns take no
input. With act-order, each group's inputs are brought together, and padded to a multiple of 16.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from shardline_kernels import IntegerFormat, IntegerRows
from shardline_kernels.integers import CHUNK
from shardline_shard.weights.partitions import Partition

_LEAST_BLOCK = 16


@dataclass
class Columns:
    whole: IntegerFormat  # of the stored rows
    inputs: Partition
    order: Tensor | None = None  # each of all the inputs' block, if they are not in runs

    def __post_init__(self) -> None:
        inputs, whole = self.inputs, self.whole
        self._first = inputs.start // CHUNK * CHUNK
        if self.order is not None and len(inputs):
            # The same for any order, so that experts can be stacked.
            groups = -(-inputs.total // whole.block)
            even = len(inputs) == inputs.total == groups * whole.block
            padding = 0 if even else min(groups, len(inputs)) * (_LEAST_BLOCK - 1)
            block = whole.block if even else _LEAST_BLOCK
            self.format = replace(whole, block=block, gathered=_chunks(len(inputs) + padding))
        else:
            lead = inputs.start - self._first if len(inputs) else 0
            columns = _chunks(lead + len(inputs))
            self.format = replace(
                whole,
                block=self._within(whole.block, columns),
                superblock=whole.superblock and self._within(whole.superblock, columns),
                gathered=columns if lead else 0,
            )

    @property
    def stored(self) -> Partition:
        """The inputs that its columns lie within, where there is no order."""
        stop = self._first + self.format.columns(len(self.inputs))
        return Partition(self._first, min(stop, self.inputs.total), self.inputs.total)

    @property
    def sources(self) -> Tensor | None:
        """Where there is no order."""
        if not self.format.gathered:
            return None
        places = torch.arange(self.format.gathered) + self._first - self.inputs.start
        return places.where((places >= 0) & (places < len(self.inputs)), -1).int()

    def take(self, rows: IntegerRows) -> IntegerRows:
        """From rows that have all the inputs."""
        if self.order is not None and len(self.inputs):
            return self._take_in_order(rows, self.order[self.inputs.start : self.inputs.stop])
        format, whole, columns = self.format, self.whole, self.format.columns(len(self.inputs))
        codes = rows.codes[:, self._first : self._first + columns]
        if missing := columns - codes.shape[1]:
            codes = functional.pad(codes, (0, missing))

        def pick(scales: Tensor, ours: int, theirs: int) -> Tensor:
            blocks = torch.arange(self._first, self._first + columns, ours) // theirs
            return scales.index_select(1, blocks.clamp_(max=scales.shape[1] - 1))

        superscales = rows.superscales
        if superscales is not None:
            superscales = pick(superscales, format.superblock, whole.superblock)
        scales = pick(rows.scales, format.block, whole.block)
        return IntegerRows(codes, scales, superscales, self.sources)

    def _take_in_order(self, rows: IntegerRows, order: Tensor) -> IntegerRows:
        block, columns = self.format.block, self.format.gathered
        groups, inputs = order.long().sort(stable=True)
        padding = -groups.bincount() % block
        places = torch.arange(len(groups)) + (padding.cumsum(0) - padding)[groups]
        sources, blocks = torch.full([columns], -1), groups.new_zeros(-(-columns // block))
        sources[places], blocks[places // block] = inputs, groups
        codes = rows.codes[:, self.inputs.start + sources.clamp(min=0)]
        return IntegerRows(codes, rows.scales[:, blocks], None, sources.int())

    def _within(self, block: int, columns: int) -> int:
        """Columns that start within a stored block take smaller ones, which start with them."""
        if block >= self.inputs.total:
            return max(columns, CHUNK)
        return math.gcd(block, self._first)


def _chunks(columns: int) -> int:
    return columns + -columns % CHUNK
