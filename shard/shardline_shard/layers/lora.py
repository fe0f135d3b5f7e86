"""What adapters add to a matmul: each token goes down and up through its own adapter's factors.

The factor that meets a split dimension is split with it, so adapters need no collective of their
own. Narrower adapters are padded with zeros, which change no bit of a sum.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline_kernels import Groups, Matrix
from shardline_shard.layers.rank import Rank
from shardline_shard.weights.adapters import Role
from shardline_shard.weights.partitions import Slice

_ALIGNMENT = 16  # of the inner width, for a GPU's sake


def choose_adapters(rank: Rank, choices: Tensor) -> None:
    """Says whose each row is in the matmuls that follow: an adapter's index, or -1."""
    rank.kernels.group(choices, _groups(rank).of(len(choices)))


class Lora:
    """For the slices of one fused matmul. Their factors stand side by side in one pair."""

    def __init__(self, rank: Rank, pieces: Sequence[Slice], role: Role = "projection") -> None:
        self._rank, self._groups = rank, _groups(rank)
        downs, ups = [], []
        for adapter in rank.adapters:
            down, blocks, columns = torch.empty(0, len(pieces[0].inputs)), [], {}
            for piece in pieces:
                factors = adapter.factors(piece, rank.checkpoint, role)
                if factors and piece.name not in columns:  # Slices of one tensor share it.
                    columns[piece.name], down = len(down), torch.cat([down, factors[0]])
                up = factors[1] if factors else torch.empty(len(piece.outputs), 0)
                blocks.append((columns.get(piece.name, 0), up))
            downs.append(down)
            ups.append(blocks)
        self._width = _aligned(max(map(len, downs), default=0))
        if self._width:
            self._down = _stack(
                rank, [[(0, down)] for down in downs], self._width, downs[0].shape[1]
            )
            self._up = _stack(rank, ups, sum(len(piece.outputs) for piece in pieces), self._width)
            self._low = rank.buffer("low rank", self._width)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        if self._width:
            low, groups = self._low[: len(x)], self._groups.of(len(x))
            self._rank.kernels.grouped_linear(x, self._down, groups, low)
            self._rank.kernels.grouped_linear(low, self._up, groups, out, accumulate=True)


class EmbeddingLora:
    """One table holds every adapter's first factor, and each second factor picks out its own."""

    def __init__(self, rank: Rank, piece: Slice) -> None:
        self._rank, self._groups = rank, _groups(rank)
        table, ups = torch.empty(len(piece.inputs), 0), []
        for adapter in rank.adapters:
            factors = adapter.factors(piece, rank.checkpoint, "embedding")
            ups.append([(table.shape[1], factors[1])] if factors else [])
            table = torch.cat([table, factors[0].T], dim=1) if factors else table
        self._width = _aligned(table.shape[1])
        if self._width:
            self._table = _stack(rank, [[(0, table)]], len(table), self._width)
            self._up = _stack(rank, ups, len(piece.outputs), self._width)
            self._low = rank.buffer("low rank", self._width)

    def __call__(self, ids: Tensor, first_id: int, scale: float, out: Tensor) -> None:
        if self._width:
            low, groups = self._low[: len(ids)], self._groups.of(len(ids))
            self._rank.kernels.embed(ids, self._table, first_id, low, scale)
            self._rank.kernels.grouped_linear(low, self._up, groups, out, accumulate=True)


def _groups(rank: Rank) -> Groups:
    return rank.groups("adapter", len(rank.adapters))


def _aligned(width: int) -> int:
    return width + -width % _ALIGNMENT


def _stack(
    rank: Rank, weights: list[list[tuple[int, Tensor]]], outputs: int, inputs: int
) -> Matrix:
    """Each weight is some blocks, one below another, each at its own first column."""
    matrix = rank.kernels.new_matrix(len(weights), outputs, inputs, rank.dtype, rank.place)
    for index, blocks in enumerate(weights):
        first = 0
        for column, block in blocks:
            rows = torch.zeros(len(block), inputs, dtype=rank.dtype)
            rows[:, column : column + block.shape[1]] = block
            rank.kernels.fill(matrix, index, first, rows, None)
            first += len(rows)
    return matrix
