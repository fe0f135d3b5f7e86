"""Weights of which some adapters have a version of their own. Each token takes its adapter's.

A version is split over the ranks as the base model's is, and takes as much memory.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardline_kernels import Format, Groups, Matrix
from shardline_shard.layers.context import Context
from shardline_shard.weights.adapters import Adapter
from shardline_shard.weights.loader import Source
from shardline_shard.weights.partitions import Partition, Slice
from shardline_shard.weights.retrained import Tie


class TokenVectors:
    """A vector for each token, chosen by its adapter."""

    def __init__(
        self,
        context: Context,
        vector: Callable[[Source, int | None], Tensor],
        width: int,
        dtype: torch.dtype,
    ) -> None:
        """`vector` takes an adapter's index, or None for the base model."""

        def read(source: Source) -> Tensor:
            owners = None, *range(len(source.adapters)), *[None] * source.spare_slots
            return torch.stack([vector(source, each).cpu() for each in owners])[None]

        self._kernels, self._workspace = context.rank.kernels, context.workspace
        self._table = context.weights.floats(
            read, dtype, 1, 1 + context.weights.source.slots, width
        )
        self._out = context.workspace.by_adapter(width, dtype)

    def __call__(self, tokens: int) -> Tensor:
        out = self._out[:tokens]
        self._kernels.embed(self._workspace.adapters[:tokens], self._table, -1, out)
        return out


def read_vector(
    source: Source, index: int | None, module: str, kind: str, partition: Partition
) -> Tensor:
    """An adapter's version of a weight or bias, or else the base model's."""
    adapter: Adapter | None = None if index is None else source.adapters[index]
    if adapter and (copy := adapter.retrained.copy_of(module, kind)):
        return adapter.checkpoint.read(copy, partition).float()
    return source.checkpoint.read(f"{module}.{kind}", partition).float()


class RetrainedLinear:
    """Overwrites a matmul's results for the tokens whose adapters have their own weight."""

    def __init__(
        self, context: Context, piece: Slice, bias: bool = False, tie: Tie | None = None
    ) -> None:
        def own_bias(source: Source, index: int | None) -> Tensor:
            if index not in self.weights:
                return torch.zeros(len(piece.outputs))
            return read_vector(source, index, piece.name, "bias", piece.outputs)

        self._kernels, self.weights = context.rank.kernels, _versions(context, piece, tie)
        if self.weights:
            self._groups = context.workspace.adapter_groups(context.weights.source.slots)
        if self.weights and bias:
            self._biases = TokenVectors(context, own_bias, len(piece.outputs), context.rank.dtype)

    def __call__(self, x: Tensor, out: Tensor, bias: bool = False) -> None:
        for index, weight in self.weights.items():
            own = Groups(self._groups.order[: len(x)], self._groups.bounds[index : index + 2])
            self._kernels.grouped_linear(x, weight, own, out)
        if self.weights and bias:
            self._kernels.add(out, self._biases(len(x)))


class RetrainedEmbedding:
    """Each token is looked up in every version of the table, and keeps its own adapter's."""

    def __init__(self, context: Context, piece: Slice, tie: Tie | None) -> None:
        def choice(_: Source, index: int | None) -> Tensor:
            owners: Sequence[int | None] = [*self._tables]
            return torch.tensor([index not in owners, *(index == each for each in owners)])

        self._kernels, self._tables = context.rank.kernels, _versions(context, piece, tie)
        if self._tables:
            count = 1 + len(self._tables)
            self._choices = TokenVectors(context, choice, count, torch.float32)
            self._found = context.workspace.scratch("versions", len(piece.inputs), count)

    def __call__(self, ids: Tensor, first_id: int, scale: float, out: Tensor) -> None:
        if self._tables:
            kernels, count = self._kernels, 1 + len(self._tables)
            found = self._found[: len(ids) * count]
            kernels.activate("identity", out, None, found[::count])
            for place, table in enumerate(self._tables.values(), 1):
                kernels.embed(ids, table, first_id, found[place::count], scale)
            kernels.combine(found, self._choices(len(ids)), out)


def _versions(context: Context, piece: Slice, tie: Tie | None) -> dict[int, Matrix]:
    """By the index of each adapter that has one."""
    weights, versions = context.weights, dict[int, Matrix]()
    for index, adapter in enumerate(weights.source.adapters):
        if stored := adapter.retrained.float_type(piece, weights.source.checkpoint, tie):
            format = Format(weights.precision.matrices or stored)
            versions[index] = weights.allocate(1, len(piece.outputs), len(piece.inputs), format)

    def fill(source: Source) -> None:
        for index, matrix in versions.items():
            read = source.adapters[index].retrained.matrix
            for part in piece.in_parts():
                rows = read(part, source.checkpoint, tie, matrix.format.dtype)
                first = part.outputs.start - piece.outputs.start
                context.rank.kernels.fill(matrix, 0, first, rows, None)

    if versions:
        weights.on_fill(fill)
    return versions
