"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434), split by heads.

A token's keys and values are all projections of one latent, and only that is cached. They are never
made: each head's query is taken into the latent's space, and its result is brought back out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_kernels import Groups, Matrix
from shardline_shard.layers.caches import Cache, Latent, PagedCache
from shardline_shard.layers.context import Context
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.layers.norm import HeadNorm, RMSNorm
from shardline_shard.layers.rope import Rope
from shardline_shard.weights.loader import Source
from shardline_shard.weights.partitions import Partition, Slice, whole


@dataclass(frozen=True)
class LatentHeads:
    own: Partition
    latent: int  # the sizes of the latent, and of a head's parts
    unrotated: int
    rotated: int
    value: int


class Expansion:
    """`kv_b_proj`, as a matrix for each head and direction. A slot is a token's head."""

    def __init__(self, context: Context, name: str, heads: LatentHeads) -> None:
        self._kernels, self._workspace, self._heads = context.rank.kernels, context.workspace, heads
        self._piece = piece = Slice(
            name, heads.own * (heads.unrotated + heads.value), whole(heads.latent), role="delicate"
        )
        weights, count = context.weights, len(heads.own)
        self._numbers = context.workspace.head_numbers(count)
        self._by_head = context.workspace.groups("heads", count, count)

        def by_head(
            read: Callable[[Source], Tensor], dtype: torch.dtype, width: int
        ) -> list[Matrix]:
            def parts(source: Source) -> list[Tensor]:
                each = read(source).unflatten(0, (count, heads.unrotated + heads.value))
                return [*each.split_with_sizes([heads.unrotated, heads.value], dim=1)]

            return [
                weights.floats(lambda s: parts(s)[0].mT, dtype, count, width, heads.unrotated),
                weights.floats(lambda s: parts(s)[1], dtype, count, heads.value, width),
            ]

        dtype = weights.float_type(piece)
        self._keys, self._values = by_head(
            lambda s: s.checkpoint.floats(piece), dtype, heads.latent
        )

        # All adapters' second factors stand side by side, and each first factor meets only its own.
        adapters, dtype = weights.source.adapters, context.rank.dtype
        self._rank = sum(adapter.width(name, "projection") for adapter in adapters)
        self._rank += -self._rank % 16
        if self._rank:
            self._low_keys, self._low_values = by_head(
                lambda s: self._factors(s)[1], dtype, self._rank
            )
            slots = weights.source.slots
            shape = slots, self._rank, heads.latent
            self._down = weights.floats(lambda s: self._factors(s)[0], dtype, *shape)
            shape = slots, heads.latent, self._rank
            self._up = weights.floats(lambda s: self._factors(s)[0].mT, dtype, *shape)
            self._by_adapter = context.workspace.groups("adapters", slots, count)
            self._low = context.workspace.scratch("low rank", self._rank, count)
            self._zeros = self._low.new_zeros(self._rank)

    def into_latent(self, queries: Tensor, out: Tensor) -> None:
        kernels, slots = self._kernels, len(queries)
        kernels.group(self._numbers[:slots], by_head := self._by_head.of(slots))
        kernels.grouped_linear(queries, self._keys, by_head, out)
        if self._rank:
            kernels.group(self._workspace.adapters, by_adapter := self._by_adapter.of(slots))
            self._add((queries, self._low_keys, by_head), self._up, by_adapter, out)

    def out_of_latent(self, latents: Tensor, out: Tensor) -> None:
        kernels, slots = self._kernels, len(latents)
        kernels.grouped_linear(latents, self._values, by_head := self._by_head.of(slots), out)
        if self._rank:  # A slot with no adapter is in no group, so it must start as zero.
            kernels.activate("identity", self._zeros.expand(slots, -1), None, self._low[:slots])
            self._add(
                (latents, self._down, self._by_adapter.of(slots)), self._low_values, by_head, out
            )

    def _add(
        self, first: tuple[Tensor, Matrix, Groups], second: Matrix, by: Groups, out: Tensor
    ) -> None:
        self._kernels.grouped_linear(*first, low := self._low[: len(out)])
        self._kernels.grouped_linear(low, second, by, out, accumulate=True)

    def _factors(self, source: Source) -> tuple[Tensor, Tensor]:
        downs = torch.zeros(source.slots, self._rank, self._heads.latent)
        ups, first = torch.zeros(len(self._piece.outputs), self._rank), 0
        for down, adapter in zip(downs, source.adapters, strict=False):
            if factors := adapter.factors(self._piece, "projection"):
                own = slice(first, first := first + len(factors[0]))
                down[own], ups[:, own] = factors
        return downs, ups


@dataclass
class LatentAttention:
    context: Context
    heads: LatentHeads
    compress: ColumnLinear  # to the latent with its rotated key, and perhaps to the queries' own
    latent_norm: HeadNorm
    query_norm: RMSNorm | None
    queries: ColumnLinear
    expansion: Expansion
    out: RowLinear
    rope: Rope
    scale: float

    def __post_init__(self) -> None:
        heads, room = self.heads, self.context.workspace.scratch
        self.cache_spec = PagedCache(Latent(heads.latent + heads.rotated))
        self._absorbed = room("absorbed", len(heads.own) * (heads.latent + heads.rotated))
        self._attended = room("latents", len(heads.own) * heads.latent)
        self._values = room("values", len(heads.own) * heads.value)

    def __call__(self, x: Tensor, cache: Cache) -> Tensor:
        kernels, heads, batch = self.context.rank.kernels, self.heads, cache.batch
        absorbed, attended, values = (
            b[: len(x)] for b in (self._absorbed, self._attended, self._values)
        )
        compressed = self.remember(x, cache)
        if count := len(heads.own):
            [q] = self.queries(self.query_norm(compressed[0], None) if self.query_norm else x)
            q, wide = q.unflatten(1, (count, -1)), absorbed.unflatten(1, (count, -1))
            rotated = q[..., heads.unrotated :], wide[..., heads.latent :]
            kernels.rotate(rotated[0], self.rope.table, batch, self.rope.interleaved, rotated[1])
            q, wide = q.flatten(0, 1), wide.flatten(0, 1)
            self.expansion.into_latent(q[:, : heads.unrotated], wide[:, : heads.latent])
            kernels.latent_attention(absorbed, cache.data, batch, self.scale, attended)
            self.expansion.out_of_latent(attended.view(len(q), -1), values.view(len(q), -1))
        return self.out(values)

    def remember(self, x: Tensor, cache: Cache) -> list[Tensor]:
        """Fills its cache. Returns the compressed queries, if it has any."""
        kernels, heads = self.context.rank.kernels, self.heads
        latents, *compressed = self.compress(x)
        self.latent_norm(latents[:, : heads.latent])
        self.rope(kernels, latents[:, heads.latent :], heads.rotated, cache.batch)
        kernels.cache_latents(latents, cache.batch, cache.data)
        return compressed
