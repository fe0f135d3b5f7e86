"""A rank's weights. Layers allocate them as the model is built, and they are filled afterwards.

Filling again, from other files of the same shapes, keeps every address and so every recording.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_kernels import Format, IntegerMatrix, IntegerRows, Kernels, Matrix, Weight
from shardline_shard.errors import StartError
from shardline_shard.precision import Precision
from shardline_shard.weights.adapters import Adapter
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.partitions import Partition, Slice
from shardline_shard.weights.quantized.encoding import AnyFormat, Rows

_CONVERT_AT_ONCE = 1 << 20  # elements, so that changing a weight's type needs no copy of it


class Source(NamedTuple):
    checkpoint: Checkpoint
    adapters: Sequence[Adapter] = ()
    spare_slots: int = 0  # for adapters that are filled in later, after those
    spare_rank: int = 0  # the highest that one of them may have

    @property
    def slots(self) -> int:
        return len(self.adapters) + self.spare_slots


class WeightLoader:
    def __init__(
        self, source: Source, kernels: Kernels, place: torch.device, precision: Precision
    ) -> None:
        """`source` gives formats and adapters' ranks."""
        self.source, self.precision, self.bytes = source, precision, 0
        self._kernels, self._place = kernels, place
        self._fillers: list[Callable[[Source], None]] = []
        self._skipped: list[str] = []
        self._slot_fillers: list[Callable[[Source, int, Adapter], None]] = []

    def fill(self, source: Source, ignorable: str, on_progress: Callable[[float], None]) -> None:
        """Refuses a tensor that no layer takes, unless its name matches `ignorable`."""
        for done, filler in enumerate(self._fillers, 1):
            filler(source)
            on_progress(done / len(self._fillers))
        source.checkpoint.skip(self._skipped)
        source.checkpoint.check_all_read(ignorable)
        for adapter in source.adapters:
            adapter.check_all_read(self._skipped, ignorable)
        self.source = source

    def fill_slot(self, index: int, adapter: Adapter, ignorable: str) -> Iterator[None]:
        """One of the spare slots. It pauses after each matrix, so that steps can come between."""
        adapter.check_fits_a_slot(self.source.spare_rank)
        for filler in self._slot_fillers:
            filler(self.source, len(self.source.adapters) + index, adapter)
            yield
        adapter.check_all_read(self._skipped, ignorable)

    def on_fill_slot(self, filler: Callable[[Source, int, Adapter], None]) -> None:
        self._slot_fillers.append(filler)

    def skip(self, module: str) -> None:
        """Its tensors are for another pipeline stage to read."""
        self._skipped.append(module)

    def on_fill(self, filler: Callable[[Source], None]) -> None:
        self._fillers.append(filler)

    def allocate(self, count: int, outputs: int, inputs: int, format: Format) -> Matrix:
        """For a layer that fills it in a way of its own."""
        self.bytes += count * outputs * format.row_bytes(inputs)
        return self._kernels.new_matrix(count, outputs, inputs, format, self._place)

    def matrix(self, *stack: Slice) -> Weight:
        """One weight for each argument."""
        return self._fuse([[piece] for piece in stack])

    def matrices(self, *stack: Sequence[Slice]) -> list[Weight]:
        """The same, with each weight made of its slices' outputs end to end. Where the slices are
        stored in different ways, they make several matrices, whose outputs lie end to end."""
        checkpoint = self.source.checkpoint

        def joins(n: int) -> bool:
            same_format = self._format_of(stack[0][n - 1]) == self._format_of(stack[0][n])
            return same_format and all(
                _same_order(checkpoint, *row[n - 1 : n + 1]) for row in stack
            )

        ends = [0, *(n for n in range(1, len(stack[0])) if not joins(n)), len(stack[0])]
        return [self._fuse([row[first:last] for row in stack]) for first, last in pairwise(ends)]

    def kv_scales(self, attention: str) -> Tensor | None:
        if self.precision.cache.itemsize > 1 or self.source.checkpoint.kv_scales(attention) is None:
            return None
        scales = torch.empty(2, dtype=torch.float32, device=self._place)

        def fill(source: Source) -> None:
            given = source.checkpoint.kv_scales(attention)
            scales.copy_(torch.ones(2) if given is None else given)

        self.on_fill(fill)
        return scales

    def vector(self, *parts: tuple[str, Partition], offset: float = 0) -> Tensor:
        """`offset` is added to the stored values, in float32: 16 bits would round them away."""
        sizes = [len(partition) for _, partition in parts]
        dtype = torch.float32 if offset else self.precision.activations
        vector = torch.empty(sum(sizes), dtype=dtype, device=self._place)
        self.bytes += vector.nbytes

        def fill(source: Source) -> None:
            for target, part in zip(vector.split_with_sizes(sizes), parts, strict=True):
                values = source.checkpoint.read(*part)
                target.copy_(values.float() + offset if offset else values)

        self.on_fill(fill)
        return vector

    def tensor(
        self, read: Callable[[Checkpoint], Tensor], *shape: int, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """A small one, which `read` works out from the checkpoint."""
        tensor = torch.empty(shape, dtype=dtype, device=self._place)
        self.bytes += tensor.nbytes

        def fill(source: Source) -> None:
            tensor.copy_(read(source.checkpoint))

        self.on_fill(fill)
        return tensor

    def floats(self, read: Callable[[Source], Tensor], dtype: torch.dtype, *shape: int) -> Matrix:
        """The same, as a matrix of `[count, outputs, inputs]`."""
        count, outputs, inputs = shape
        matrix = self.allocate(count, outputs, inputs, Format(dtype))

        def fill(source: Source) -> None:
            for index, weight in enumerate(read(source).to(dtype)):
                self._kernels.fill(matrix, index, 0, weight, None)

        self.on_fill(fill)
        return matrix

    def float_type(self, piece: Slice) -> torch.dtype:
        """The narrowest that the kernels take and that holds a matrix's values."""
        format = self._format_of(piece)
        if isinstance(format, Format) and not format.block:
            return format.dtype
        return self.precision.activations

    def tie(self, table: Slice, head: Slice) -> bool:
        """For two matrices that the config says are one. Whether they are."""
        first = self.source.checkpoint
        tied = first.tie(table, head)

        def check(source: Source) -> None:
            if source.checkpoint is not first and not source.checkpoint.tie(table, head) and tied:
                raise StartError(f"{head.name} differs from {table.name}, which it was tied to")

        self.on_fill(check)
        return tied

    def _format_of(self, piece: Slice) -> AnyFormat:
        format, wanted = self.source.checkpoint.format(piece), self.precision.matrices
        return Format(wanted) if wanted and not format.block else format

    def _fuse(self, stack: Sequence[Sequence[Slice]]) -> Weight:
        leader, precision = stack[0][0], self.precision
        format = self._format_of(leader)
        sizes = len(stack), sum(len(piece.outputs) for piece in stack[0]), len(leader.inputs)
        matrix: Weight
        if isinstance(format, Format):
            matrix = self._kernels.new_matrix(
                *sizes, format, self._place, precision.float_arithmetic
            )
        else:
            arithmetic = precision.integer_arithmetic
            matrix = self._kernels.new_integer_matrix(*sizes, format, self._place, arithmetic)
        self.bytes += sizes[0] * sizes[1] * format.row_bytes(sizes[2])

        def fill(source: Source) -> None:
            checkpoint = source.checkpoint
            for index, pieces in enumerate(stack):
                first = 0
                for piece in pieces:
                    alike = _alike(checkpoint.format(piece), format)
                    if not (alike and _same_order(checkpoint, pieces[0], piece)):
                        raise StartError(
                            f"{piece.name} shares a matrix with {leader.name}, so it must be "
                            "quantized as that was when it was loaded"
                        )
                    for part in piece.in_parts() if isinstance(matrix, IntegerMatrix) else [piece]:
                        self._fill(matrix, index, first, checkpoint.rows(part))
                        first += len(part.outputs)

        self.on_fill(fill)
        return matrix

    def _fill(self, matrix: Weight, index: int, first: int, rows: Rows | IntegerRows) -> None:
        if isinstance(rows, IntegerRows):
            assert isinstance(matrix, IntegerMatrix)
            return self._kernels.fill_integers(matrix, index, first, rows)
        assert isinstance(matrix, Matrix)
        dtype = matrix.format.dtype
        if rows.values.dtype == dtype:
            return self._kernels.fill(matrix, index, first, *rows)
        step = max(1, _CONVERT_AT_ONCE // max(1, matrix.inputs))
        for start in range(0, len(rows.values), step):
            converted = rows.values[start : start + step].to(dtype)
            self._kernels.fill(matrix, index, first + start, converted, None)
        return None


def _alike(one: AnyFormat, other: AnyFormat) -> bool:
    """Plain floats of any type are, since they can be converted."""
    return one == other or not (one.block or other.block)


def _same_order(checkpoint: Checkpoint, one: Slice, other: Slice) -> bool:
    if one.name == other.name:
        return True
    first, second = checkpoint.order(one), checkpoint.order(other)
    return first is second if first is None or second is None else torch.equal(first, second)
