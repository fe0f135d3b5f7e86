"""Causal self-attention over one layer's paged cache, split by heads."""

from dataclasses import dataclass

from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.layers.caches import Cache, KeysAndValues, PagedCache
from shardline_shard.layers.context import Context
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.layers.norm import HeadNorm
from shardline_shard.weights.partitions import Heads


@dataclass
class Attention:
    context: Context
    heads: Heads
    qkv: ColumnLinear
    out: RowLinear
    rope: Tensor | None = None
    scale: float | None = None  # of scores; by default, one over the root of the head size
    window: int | None = None
    softcap: float | None = None
    norms: tuple[HeadNorm, HeadNorm] | None = None  # of queries and of keys
    kv_scales: Tensor | None = None

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise StartError(f"the config's sliding_window is {self.window}; it must be positive")
        self._attended = self.context.workspace.attended(len(self.heads.queries))

    @property
    def cache_spec(self) -> PagedCache:
        size = self.heads.size
        return PagedCache(KeysAndValues(self.heads.kv // size, size), self.window)

    def __call__(self, x: Tensor, cache: Cache) -> Tensor:
        kernels, attended = self.context.rank.kernels, self._attended[: len(x)]
        q, k, v = self.qkv(x)
        if self.norms:
            self.norms[0](q)
            self.norms[1](k)
        kernels.rotate_and_cache(q, k, v, self.rope, cache.batch, cache.data, self.kv_scales)
        scale = self.scale or self.heads.size**-0.5
        kernels.paged_attention(
            q,
            cache.data,
            cache.batch,
            scale,
            attended,
            window=self.window,
            softcap=self.softcap,
            kv_scales=self.kv_scales,
        )
        return self.out(attended)
