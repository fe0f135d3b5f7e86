"""Causal self-attention over one layer's paged cache, split by heads."""

from dataclasses import dataclass

from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.layers.caches import Cache, CacheSpec, KeysAndValues, PagedCache
from shardline_shard.layers.context import Context
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.layers.norm import HeadNorm
from shardline_shard.layers.rope import Rope, Temperature
from shardline_shard.weights.partitions import Heads


@dataclass
class Attention:
    context: Context
    heads: Heads
    qkv: ColumnLinear
    out: RowLinear
    rope: Rope | None = None
    scale: float | None = None  # of scores; by default, one over the root of the head size
    window: int | None = None
    chunked: bool = False  # whether the window starts afresh at each multiple of its size
    softcap: float | None = None
    norms: tuple[HeadNorm, ...] = ()  # of queries, of keys, and perhaps of values
    temperature: Temperature | None = None
    sinks: Tensor | None = None
    kv_scales: Tensor | None = None

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise StartError(f"the config's sliding_window is {self.window}; it must be positive")
        self._attended = self.context.workspace.attended(len(self.heads.queries))

    @property
    def cache_spec(self) -> CacheSpec:
        size = self.heads.size
        return PagedCache(KeysAndValues(self.heads.kv // size, size), self.window)

    def __call__(self, x: Tensor, cache: Cache) -> Tensor:
        q, k, v = self.qkv(x)
        self.write(q, k, v, cache)
        return self.out(self.read(q, cache))

    def remember(self, x: Tensor, cache: Cache) -> None:
        """Fills its cache, and no more."""
        q, *_, k, v = self.qkv(x)
        self.write(q, k, v, cache)

    def write(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache) -> None:
        """Readies the queries in place, and caches the keys and values."""
        kernels, rope, size = self.context.rank.kernels, self.rope, self.heads.size
        for norm, each in zip(self.norms, (q, k, v), strict=False):
            norm(each)
        fused = rope.table if rope and rope.fuses(size) else None
        if rope and fused is None:
            rope(kernels, q, size, cache.batch)
            rope(kernels, k, size, cache.batch)
        kernels.rotate_and_cache(q, k, v, fused, cache.batch, cache.data, self.kv_scales)
        if self.temperature:
            self.temperature(kernels, q, cache.batch)

    def read(self, q: Tensor, cache: Cache) -> Tensor:
        attended = self._attended[: len(q)]
        self.context.rank.kernels.paged_attention(
            q,
            cache.data,
            cache.batch,
            self.scale or self.heads.size**-0.5,
            attended,
            window=self.window,
            softcap=self.softcap,
            kv_scales=self.kv_scales,
            chunked=self.chunked,
            sinks=self.sinks,
        )
        return attended
