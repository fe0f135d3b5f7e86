"""The two halves of a tensor-parallel matmul: split the outputs, then split the inputs.

The sum over ranks is left to the norm that follows, which a GPU fuses with it.
"""

from collections.abc import Sequence

from torch import Tensor

from shardline_shard.layers.lora import Lora
from shardline_shard.layers.rank import Rank
from shardline_shard.weights.partitions import Partition, Slice, whole

Part = tuple[str, *tuple[Partition, ...]]
"""A stored projection's name, and the stretches of its outputs that make up one result."""


class ColumnLinear:
    """This rank's outputs of several projections of one input, as a single matmul."""

    def __init__(
        self, rank: Rank, parts: Sequence[Part], inputs: int, bias: bool, transposed: bool = False
    ) -> None:
        pieces = [
            Slice(p[0], partition, whole(inputs), transposed) for p in parts for partition in p[1:]
        ]
        self._kernels, self._weight, self._lora = (
            rank.kernels,
            rank.matrix(pieces),
            Lora(rank, pieces),
        )
        self._bias = rank.vector(*((f"{c.name}.bias", c.outputs) for c in pieces)) if bias else None
        self.widths = [sum(map(len, part[1:])) for part in parts]
        self._out = rank.buffer("projections", sum(self.widths))

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        out = self._out[: len(x)]
        self._kernels.linear(x, self._weight, self._bias, out)
        self._lora(x, out)
        return out.split_with_sizes(self.widths, dim=1)


class RowLinear:
    """A projection of inputs that are split over the ranks. It gives this rank's term of a sum."""

    def __init__(
        self,
        rank: Rank,
        name: str,
        inputs: Partition,
        outputs: int,
        bias: bool,
        transposed: bool = False,
    ) -> None:
        pieces = [Slice(name, whole(outputs), inputs, transposed)]
        self._kernels, self._weight, self._lora = (
            rank.kernels,
            rank.matrix(pieces),
            Lora(rank, pieces),
        )
        self._bias = rank.vector((f"{name}.bias", whole(outputs))) if bias else None
        if rank.index != 0:
            self._bias = None  # or the sum would hold it once for each rank
        self._out = rank.buffer("partial", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        out = self._out[: len(x)]
        self._kernels.linear(x, self._weight, self._bias, out)
        self._lora(x, out)
        return out
