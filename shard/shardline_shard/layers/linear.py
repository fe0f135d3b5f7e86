"""The two halves of a tensor-parallel product: split the outputs, then split the inputs.

The sum over ranks is left to the norm that follows, which a GPU fuses with it.
"""

from torch import Tensor

from shardline_shard.layers.rank import Rank
from shardline_shard.weights.shares import Share, whole


class ColumnLinear:
    """This rank's outputs of several projections of one input, as a single product."""

    def __init__(
        self,
        rank: Rank,
        parts: list[tuple[str, Share]],
        inputs: int,
        bias: bool,
        transposed: bool = False,
    ) -> None:
        self._kernels = rank.kernels
        self._weight = rank.matrix(
            *(_read(rank, name, share, whole(inputs), transposed) for name, share in parts)
        )
        biases = [(f"{name}.bias", share) for name, share in parts]
        self._bias = rank.vector(*biases) if bias else None
        self._widths = [len(share) for _, share in parts]
        self._out = rank.buffer("projections", sum(self._widths))

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        out = self._out[: len(x)]
        self._kernels.linear(x, self._weight, self._bias, out)
        return out.split_with_sizes(self._widths, dim=1)


class RowLinear:
    """A projection of inputs that are split over the ranks. It gives this rank's term of a sum."""

    def __init__(
        self,
        rank: Rank,
        name: str,
        inputs: Share,
        outputs: int,
        bias: bool,
        transposed: bool = False,
    ) -> None:
        self._kernels = rank.kernels
        self._weight = rank.matrix(_read(rank, name, whole(outputs), inputs, transposed))
        self._bias = rank.vector((f"{name}.bias", whole(outputs))) if bias else None
        if rank.index != 0:
            self._bias = None  # or the sum would hold it once for each rank
        self._out = rank.buffer("partial", outputs)

    def __call__(self, x: Tensor) -> Tensor:
        out = self._out[: len(x)]
        self._kernels.linear(x, self._weight, self._bias, out)
        return out


def _read(rank: Rank, name: str, outputs: Share, inputs: Share, transposed: bool) -> Tensor:
    if transposed:
        return rank.checkpoint.read(f"{name}.weight", inputs, outputs).T
    return rank.checkpoint.read(f"{name}.weight", outputs, inputs)
