"""The two halves of a tensor-parallel matmul: split the outputs, then split the inputs.

The sum over ranks is left to the norm that follows, which a GPU fuses with it.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from torch import Tensor

from shardline_shard.layers.context import Context
from shardline_shard.layers.fused import Fused
from shardline_shard.layers.lora import Lora
from shardline_shard.layers.retrained import RetrainedLinear
from shardline_shard.weights.partitions import MatrixRole, Partition, Slice, whole

Part = tuple[str, *tuple[Partition, ...]]
"""A stored projection's name, and the stretches of its outputs that make up one result."""


class _Linear:
    def __init__(self, context: Context, pieces: Sequence[Slice], bias: bool, out: Tensor) -> None:
        self._weight, self._lora, self._out = Fused(context, pieces), Lora(context, pieces), out
        biases = [(f"{piece.name}.bias", piece.outputs) for piece in pieces]
        self._bias = context.weights.vector(*biases) if bias else None
        spans = pairwise(accumulate((len(piece.outputs) for piece in pieces), initial=0))
        self._retrained = [
            (slice(*span), retrained)
            for piece, span in zip(pieces, spans, strict=True)
            if (retrained := RetrainedLinear(context, piece, bias)).weights
        ]

    def _project(self, x: Tensor) -> Tensor:
        out = self._out[: len(x)]
        self._weight.linear(x, self._bias, out)
        for columns, retrained in self._retrained:
            retrained(x, out[:, columns], bias=self._bias is not None)
        self._lora(x, out)
        return out


class ColumnLinear(_Linear):
    """This rank's outputs of several projections of one input, as a single matmul."""

    def __init__(
        self,
        context: Context,
        parts: Sequence[Part],
        inputs: int,
        bias: bool,
        transposed: bool = False,
        role: MatrixRole = "projection",
        scores: bool = False,
    ) -> None:
        """`scores` are float32, in a buffer of their own."""
        pieces = [
            Slice(p[0], outputs, whole(inputs), transposed, role)
            for p in parts
            for outputs in p[1:]
        ]
        self._widths = [sum(map(len, part[1:])) for part in parts]
        room = context.workspace.scores if scores else context.workspace.projected
        super().__init__(context, pieces, bias, room(sum(self._widths)))

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        return self._project(x).split_with_sizes(self._widths, dim=1)


class RowLinear(_Linear):
    """A projection of inputs that are split over the ranks. It gives this rank's term of a sum."""

    def __init__(
        self,
        context: Context,
        name: str,
        inputs: Partition,
        outputs: int,
        bias: bool,
        transposed: bool = False,
    ) -> None:
        pieces = [Slice(name, whole(outputs), inputs, transposed)]
        super().__init__(context, pieces, bias, context.workspace.partial(outputs))
        if context.rank.index != 0:
            self._bias = None  # or the sum would hold it once for each rank

    def __call__(self, x: Tensor) -> Tensor:
        return self._project(x)
