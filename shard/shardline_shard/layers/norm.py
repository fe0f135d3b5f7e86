"""Norms, fused with the residual sum before them: `residual += update`, then the norm of that."""

from torch import Tensor

from shardline_shard.layers.rank import Rank
from shardline_shard.weights.shares import whole


class RMSNorm:
    def __init__(self, rank: Rank, name: str, width: int, eps: float) -> None:
        self._kernels, self._eps = rank.kernels, eps
        self._weight = rank.vector((f"{name}.weight", whole(width)))
        self._out = rank.buffer("normed", width)

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        out = self._out[: len(residual)]
        self._kernels.rms_norm(residual, update, self._weight, self._eps, out)
        return out


class LayerNorm:
    def __init__(self, rank: Rank, name: str, width: int, eps: float) -> None:
        self._kernels, self._eps = rank.kernels, eps
        self._weight = rank.vector((f"{name}.weight", whole(width)))
        self._bias = rank.vector((f"{name}.bias", whole(width)))
        self._out = rank.buffer("normed", width)

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        out = self._out[: len(residual)]
        self._kernels.layer_norm(residual, update, self._weight, self._bias, self._eps, out)
        return out
