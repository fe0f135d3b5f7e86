"""A rank's weights. Layers allocate them as the model is built, and they are filled afterwards.

Filling again, from other files of the same shapes, keeps every address and so every recording.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_kernels import Format, Kernels, Matrix
from shardline_shard.errors import StartError
from shardline_shard.weights.adapters import Adapter
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.partitions import Partition, Slice

_CONVERT_AT_ONCE = 1 << 20  # elements, so that changing a weight's type needs no copy of it


class Source(NamedTuple):
    checkpoint: Checkpoint
    adapters: Sequence[Adapter] = ()


class WeightLoader:
    def __init__(
        self,
        source: Source,
        kernels: Kernels,
        place: torch.device,
        matrix_dtype: torch.dtype | None,
        vector_dtype: torch.dtype,
    ) -> None:
        """`source` gives formats and adapters' ranks. With no `matrix_dtype`, a matrix keeps the
        type that it is stored in, as a quantized one always does."""
        self.source, self.bytes = source, 0
        self._kernels, self._place = kernels, place
        self.matrix_dtype, self._vector_dtype = matrix_dtype, vector_dtype
        self._fillers: list[Callable[[Source], None]] = []

    def fill(self, source: Source, ignorable: str, on_progress: Callable[[float], None]) -> None:
        """Refuses a tensor that no layer takes, unless its name matches `ignorable`."""
        for done, filler in enumerate(self._fillers, 1):
            filler(source)
            on_progress(done / len(self._fillers))
        source.checkpoint.check_all_read(ignorable)
        for adapter in source.adapters:
            adapter.checkpoint.check_all_read("")
        self.source = source

    def on_fill(self, filler: Callable[[Source], None]) -> None:
        self._fillers.append(filler)

    def allocate(self, count: int, outputs: int, inputs: int, format: Format) -> Matrix:
        """For a layer that fills it in a way of its own."""
        self.bytes += count * outputs * (inputs * format.dtype.itemsize + 4 * format.blocks(inputs))
        return self._kernels.new_matrix(count, outputs, inputs, format, self._place)

    def matrix(self, *stack: Sequence[Slice]) -> Matrix:
        """One weight for each argument, made of its slices' outputs end to end."""
        leader = stack[0][0]
        format = self.source.checkpoint.format(leader)
        if self.matrix_dtype and not format.block:
            format = Format(self.matrix_dtype)
        outputs = sum(len(piece.outputs) for piece in stack[0])
        matrix = self.allocate(len(stack), outputs, len(leader.inputs), format)

        def fill(source: Source) -> None:
            for index, pieces in enumerate(stack):
                first = 0
                for piece in pieces:
                    if source.checkpoint.format(piece).block != format.block:
                        raise StartError(
                            f"{leader.name} and {piece.name} are fused, so both or neither must "
                            "be FP8"
                        )
                    self._fill(matrix, index, first, *source.checkpoint.rows(piece))
                    first += len(piece.outputs)

        self.on_fill(fill)
        return matrix

    def vector(self, *parts: tuple[str, Partition], offset: float = 0) -> Tensor:
        """`offset` is added to the stored values, in float32: 16 bits would round them away."""
        sizes = [len(partition) for _, partition in parts]
        dtype = torch.float32 if offset else self._vector_dtype
        vector = torch.empty(sum(sizes), dtype=dtype, device=self._place)
        self.bytes += vector.nbytes

        def fill(source: Source) -> None:
            for target, part in zip(vector.split_with_sizes(sizes), parts, strict=True):
                values = source.checkpoint.read(*part)
                target.copy_(values.float() + offset if offset else values)

        self.on_fill(fill)
        return vector

    def tie(self, table: Slice, head: Slice) -> bool:
        """For two matrices that the config says are one. Whether they are."""
        first = self.source.checkpoint
        tied = first.tie(table, head)

        def check(source: Source) -> None:
            if source.checkpoint is not first and not source.checkpoint.tie(table, head) and tied:
                raise StartError(f"{head.name} differs from {table.name}, which it was tied to")

        self.on_fill(check)
        return tied

    def _fill(
        self, matrix: Matrix, index: int, first: int, values: Tensor, scales: Tensor | None
    ) -> None:
        dtype = matrix.format.dtype
        if values.dtype == dtype:
            self._kernels.fill(matrix, index, first, values, scales)
            return
        step = max(1, _CONVERT_AT_ONCE // max(1, matrix.inputs))
        for start in range(0, len(values), step):
            converted = values[start : start + step].to(dtype)
            self._kernels.fill(matrix, index, first + start, converted, None)
