"""All that a layer knows of where it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardline_kernels import Groups, Kernels, Matrix
from shardline_shard.collectives.interface import Alone, Collective
from shardline_shard.errors import StartError
from shardline_shard.weights.adapters import Adapter
from shardline_shard.weights.checkpoint import Checkpoint, Rows
from shardline_shard.weights.partitions import Heads, Partition, Slice

_CONVERT_AT_ONCE = 1 << 20  # elements, so that changing a weight's type needs no copy of it


@dataclass(kw_only=True)
class Rank:
    index: int
    size: int
    kernels: Kernels
    checkpoint: Checkpoint
    adapters: Sequence[Adapter] = ()
    step_tokens: int
    logit_rows: int  # the most tokens whose logits are wanted at once
    sequence_tokens: int
    weight_dtype: torch.dtype | None  # None keeps each tensor's own; FP8 ones always do
    dtype: torch.dtype  # of activations
    cache_dtype: torch.dtype
    place: torch.device
    collective: Collective = field(default_factory=Alone)  # replaced in each epoch
    _buffers: dict[tuple[str, int, int], Tensor] = field(default_factory=dict, init=False)

    def buffer(
        self, role: str, width: int, per_token: int = 1, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Room for one step's activations. Layers take turns, so those with one role share it."""
        return self._shared(role, self.step_tokens * per_token, width, dtype or self.dtype)

    def groups(self, role: str, count: int, per_token: int = 1) -> Groups:
        """Room to sort a step's slots among `count` weights."""
        order = self.buffer(f"{role} order", 1, per_token, torch.int32)[:, 0]
        return Groups(order, self._shared(f"{role} bounds", 1, count + 1, torch.int32)[0])

    def logit_buffer(self, width: int) -> Tensor:
        return torch.empty(self.logit_rows, width, dtype=torch.float32, device=self.place)

    def cache(self, pages: int, page_tokens: int, heads: Heads) -> Tensor:
        kv_heads = len(heads.kv) // heads.size
        return self.kernels.new_cache(
            pages, page_tokens, kv_heads, heads.size, self.cache_dtype, self.place
        )

    def matrix(self, *stack: Sequence[Slice]) -> Matrix:
        """One weight for each argument, made of its slices' outputs end to end."""
        leader = stack[0][0]
        rows = self.checkpoint.rows(leader)
        dtype = rows.values.dtype if rows.block else self.weight_dtype or rows.values.dtype
        shape = len(stack), sum(len(piece.outputs) for piece in stack[0]), len(leader.inputs)
        matrix = self.kernels.new_matrix(*shape, dtype, self.place, rows.block)
        for index, pieces in enumerate(stack):
            first = 0
            for piece in pieces:
                if piece is not leader:
                    del rows  # and with it the file's pages, before the next are read
                    rows = self.checkpoint.rows(piece)
                if rows.block != matrix.block:
                    raise StartError(
                        f"{leader.name} and {piece.name} are fused, so both or neither must be FP8"
                    )
                self._fill(matrix, index, first, rows, dtype)
                first += len(piece.outputs)
        return matrix

    def vector(self, *parts: tuple[str, Partition], dtype: torch.dtype | None = None) -> Tensor:
        # Not torch.cat: on the meta device it imports torch's compiler, which takes seconds.
        sizes = [len(partition) for _, partition in parts]
        joined = torch.empty(sum(sizes), dtype=dtype or self.dtype, device=self.place)
        for target, part in zip(joined.split_with_sizes(sizes), parts, strict=True):
            target.copy_(self.checkpoint.read(*part))
        return joined

    def _fill(self, matrix: Matrix, index: int, first: int, rows: Rows, dtype: torch.dtype) -> None:
        if rows.values.dtype == dtype:
            self.kernels.fill(matrix, index, first, rows.values, rows.scales)
            return
        step = max(1, _CONVERT_AT_ONCE // max(1, matrix.inputs))
        for start in range(0, len(rows.values), step):
            converted = rows.values[start : start + step].to(dtype)
            self.kernels.fill(matrix, index, first + start, converted, None)

    def _shared(self, role: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        if (key := (role, rows, width)) not in self._buffers:
            self._buffers[key] = torch.empty(rows, width, dtype=dtype, device=self.place)
        return self._buffers[key]
