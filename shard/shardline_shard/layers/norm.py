"""Norms, with the sums that come before them: `residual += all_reduce(partial)`, then its norm."""

from torch import Tensor

from shardline_shard.layers.rank import Rank
from shardline_shard.weights.shares import whole


class RMSNorm:
    def __init__(self, rank: Rank, name: str, width: int, eps: float) -> None:
        self._rank, self._eps = rank, eps
        self._weight = rank.vector((f"{name}.weight", whole(width)))
        self._out = rank.buffer("normed", width)

    def __call__(self, residual: Tensor, partial: Tensor | None) -> Tensor:
        kernels, collective, out = (
            self._rank.kernels,
            self._rank.collective,
            self._out[: len(residual)],
        )
        if partial is None:
            kernels.rms_norm(residual, None, self._weight, self._eps, out)
        else:
            collective.reduce_and_norm(kernels, residual, partial, self._weight, self._eps, out)
        return out


class LayerNorm:
    def __init__(self, rank: Rank, name: str, width: int, eps: float) -> None:
        self._rank, self._eps = rank, eps
        self._weight = rank.vector((f"{name}.weight", whole(width)))
        self._bias = rank.vector((f"{name}.bias", whole(width)))
        self._out = rank.buffer("normed", width)

    def __call__(self, residual: Tensor, partial: Tensor) -> Tensor:
        out = self._out[: len(residual)]
        self._rank.collective.all_reduce(partial)
        self._rank.kernels.layer_norm(residual, partial, self._weight, self._bias, self._eps, out)
        return out
