"""Gated DeltaNet, split by key head. It keeps a state of fixed size, and no keys or values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_kernels import DeltaGates
from shardline_shard.layers.caches import Cache, RecurrentState
from shardline_shard.layers.context import Context
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.layers.norm import HeadNorm
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.partitions import Partition, whole


@dataclass(frozen=True)
class DeltaHeads:
    keys: Partition  # the rank's, of the key heads
    sharing: int  # value heads to each of those
    key_size: int
    value_size: int

    @property
    def values(self) -> Partition:
        return self.keys * self.sharing

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Of a key head's query, key and values."""
        return self.key_size, self.key_size, self.sharing * self.value_size

    def channels(self) -> list[Partition]:
        """The rank's, head by head, of all queries, then all keys, then all values."""
        heads, sizes = self.keys.total, self.sizes
        return [
            (head * size).within(heads * sum(sizes[:n]), heads * sum(sizes))
            for head in self.keys.each()
            for n, size in enumerate(sizes)
        ]


class GatedDeltaNet:
    def __init__(
        self,
        context: Context,
        name: str,
        heads: DeltaHeads,
        projections: tuple[ColumnLinear, ColumnLinear],
        hidden: int,
        taps: int,
        eps: float,
    ) -> None:
        """The projections give the channels and the output's gate, then how strongly to write and
        to forget."""

        def read_taps(checkpoint: Checkpoint) -> Tensor:
            stored = f"{name}.conv1d.weight"
            parts = [checkpoint.read(stored, c, whole(1), whole(taps)) for c in heads.channels()]
            return torch.cat(parts)[:, 0].T

        weights, values, channels = context.weights, heads.values, sum(heads.sizes)
        self._kernels, (self._inputs, self._strengths) = context.rank.kernels, projections
        self._taps = weights.tensor(read_taps, taps, len(heads.keys) * channels)
        self._rate = weights.tensor(
            lambda c: c.read(f"{name}.A_log", values).float().exp(), len(values)
        )
        self._bias = weights.tensor(lambda c: c.read(f"{name}.dt_bias", values), len(values))
        self._norm = HeadNorm(context, f"{name}.norm", heads.value_size, eps, heads=len(values))
        self._out = RowLinear(context, f"{name}.out_proj", values * heads.value_size, hidden, False)

        self._sizes = heads.sharing * heads.key_size * heads.value_size, (taps - 1) * channels
        self.cache_spec = RecurrentState(heads.keys, sum(self._sizes))
        self._mixed = context.workspace.scratch("convolution", len(heads.keys) * channels)
        self._recalled = context.workspace.scratch("delta rule", len(values) * heads.value_size)

    def __call__(self, x: Tensor, cache: Cache) -> Tensor:
        kernels, mixed, recalled = self._kernels, self._mixed[: len(x)], self._recalled[: len(x)]
        memory, recent = cache.data[..., : sum(self._sizes)].split_with_sizes(self._sizes, dim=2)
        (qkv, gate), (write, forget) = self._inputs(x), self._strengths(x)
        kernels.causal_conv(qkv, self._taps, recent, cache.batch, mixed)
        gates = DeltaGates(forget, write, self._rate, self._bias)
        kernels.gated_delta_rule(mixed, gates, memory, cache.batch, recalled)
        self._norm(recalled)
        kernels.activate("silu", gate, recalled, recalled)
        return self._out(recalled)
