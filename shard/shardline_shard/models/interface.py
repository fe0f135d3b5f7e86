"""What the runner needs of a model, and the loop that every model runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace

from torch import Tensor

from shardline_kernels import Batch
from shardline_shard.layers.block import Block
from shardline_shard.layers.embedding import Output
from shardline_shard.layers.norm import Norm
from shardline_shard.layers.rank import Rank
from shardline_shard.weights.partitions import Heads

Config = SimpleNamespace
"""A transformers config, as the router resolved it: every default is filled in."""


class Model(ABC):
    prefix = r"model\."  # a pattern that a checkpoint's names may or may not start with
    ignorable = ""  # a pattern for tensors that it may hold to no purpose

    width: int  # of the residual
    heads: Heads
    layers: Sequence[Block]
    norm: Norm
    output: Output

    @abstractmethod
    def __init__(self, config: Config, rank: Rank) -> None:
        """Reads the rank's partition of the weights."""

    @abstractmethod
    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        """The residual, and this rank's term of anything still to be added to it."""

    def __call__(self, ids: Tensor, batch: Batch, caches: list[Tensor]) -> Tensor:
        """Each token's last hidden state. It calls nothing but kernels, so it can be recorded."""
        residual, partial = self.embed(ids, batch.positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            partial = layer(residual, partial, batch, cache)
        return self.norm(residual, partial)
