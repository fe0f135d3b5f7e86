"""What adapters add to a matmul: each token goes down and up through its own adapter's factors.

The factor that meets a split dimension is split with it, so adapters need no collective of their
own. Narrower adapters are padded with zeros, which change no bit of a sum.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from shardline_kernels import Format, Matrix
from shardline_shard.errors import StartError
from shardline_shard.layers.context import Context
from shardline_shard.weights.adapters import Adapter, Role
from shardline_shard.weights.loader import Source
from shardline_shard.weights.partitions import Slice

_ALIGNMENT = 16  # of the inner width, for a GPU's sake


class _Factors:
    """Two stacks of factors, with the inner width that the widest adapter needs."""

    def __init__(self, context: Context, pieces: Sequence[Slice], width: int) -> None:
        self._kernels, self._pieces = context.rank.kernels, pieces
        self._format, self._count = Format(context.rank.dtype), context.weights.source.slots
        self._width = width + -width % _ALIGNMENT
        self._outputs = [0, *accumulate(len(piece.outputs) for piece in pieces)]
        if self._width:
            self._up = context.weights.allocate(
                self._count, self._outputs[-1], self._width, self._format
            )
            self._groups = context.workspace.adapter_groups(self._count)
            self._low = context.workspace.low_rank(self._width)

    def _add_up(self, low: Tensor, out: Tensor) -> None:
        self._kernels.grouped_linear(low, self._up, self._groups.of(len(low)), out, accumulate=True)

    def _fill(self, matrix: Matrix, index: int, blocks: list[tuple[int, int, Tensor]]) -> None:
        """Each block has its first row and column, and the rest of the weight is zero."""
        weight = torch.zeros(matrix.outputs, matrix.inputs, dtype=self._format.dtype)
        for row, column, block in blocks:
            weight[row : row + len(block), column : column + block.shape[1]] = block
        self._kernels.fill(matrix, index, 0, weight, None)

    def _check_room(self, source: Source, width: int) -> None:
        if width > self._width or len(source.adapters) > self._count:
            raise StartError(f"the adapters need more room at {self._pieces[0].name} than it has")


class Lora(_Factors):
    """For the slices of one fused matmul. Their factors stand side by side in one pair."""

    def __init__(
        self, context: Context, pieces: Sequence[Slice], role: Role = "projection"
    ) -> None:
        weights, names, self._role = context.weights, {piece.name for piece in pieces}, role
        widths = [sum(each.width(name, role) for name in names) for each in weights.source.adapters]
        if role == "projection" and weights.source.spare_slots:
            widths.append(weights.source.spare_rank * len(names))
            weights.on_fill_slot(self._read_one)
        super().__init__(context, pieces, max(widths, default=0))
        if self._width:
            inputs = len(pieces[0].inputs)
            self._down = weights.allocate(self._count, self._width, inputs, self._format)
        weights.on_fill(self._read)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        if self._width:
            low = self._low[: len(x)]
            self._kernels.grouped_linear(x, self._down, self._groups.of(len(x)), low)
            self._add_up(low, out)

    def _read(self, source: Source) -> None:
        for index, adapter in enumerate(source.adapters):
            self._read_one(source, index, adapter)

    def _read_one(self, source: Source, index: int, adapter: Adapter) -> None:
        downs, ups, columns, width = [], [], dict[str, int](), 0
        for piece, first in zip(self._pieces, self._outputs, strict=False):
            if factors := adapter.factors(piece, self._role):
                if piece.name not in columns:  # Slices of one tensor share its first factor.
                    downs.append((width, 0, factors[0]))
                    columns[piece.name], width = width, width + len(factors[0])
                ups.append((first, columns[piece.name], factors[1]))
        self._check_room(source, width)
        if self._width:
            self._fill(self._down, index, downs)
            self._fill(self._up, index, ups)


class EmbeddingLora(_Factors):
    """One table holds every adapter's first factor, and each second factor picks out its own."""

    def __init__(self, context: Context, piece: Slice) -> None:
        weights = context.weights
        width = sum(adapter.width(piece.name, "embedding") for adapter in weights.source.adapters)
        super().__init__(context, [piece], width)
        if self._width:
            self._table = weights.allocate(1, len(piece.inputs), self._width, self._format)
        weights.on_fill(self._read)

    def __call__(self, ids: Tensor, first_id: int, scale: float, out: Tensor) -> None:
        if self._width:
            low = self._low[: len(ids)]
            self._kernels.embed(ids, self._table, first_id, low, scale)
            self._add_up(low, out)

    def _read(self, source: Source) -> None:
        downs, ups, width = [], [], 0
        for adapter in source.adapters:
            factors = adapter.factors(self._pieces[0], "embedding")
            ups.append([(0, width, factors[1])] if factors else [])
            if factors:
                downs.append((0, width, factors[0].T))
                width += len(factors[0])
        self._check_room(source, width)
        if self._width:
            self._fill(self._table, 0, downs)
            for index, blocks in enumerate(ups):
                self._fill(self._up, index, blocks)
