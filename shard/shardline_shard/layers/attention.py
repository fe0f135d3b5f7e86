"""Causal attention over one layer's paged cache."""

from torch import Tensor

from shardline_kernels import Placement
from shardline_shard.layers.rank import Rank
from shardline_shard.weights.shares import Heads


class Attention:
    def __init__(self, rank: Rank, heads: Heads, scale: float, rope: Tensor | None = None) -> None:
        self._kernels, self._scale, self._rope = rank.kernels, scale, rope
        self._out = rank.buffer("attended", len(heads.queries))

    def __call__(self, qkv: tuple[Tensor, ...], at: Placement, cache: Tensor) -> Tensor:
        q, k, v = qkv
        out = self._out[: len(q)]
        self._kernels.rotate_and_cache(q, k, v, self._rope, at, cache)
        self._kernels.attend(q, cache, at, self._scale, out)
        return out
