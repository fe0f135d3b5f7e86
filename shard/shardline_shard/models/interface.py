"""What the runner needs of a model."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Protocol

from torch import Tensor

from shardline_kernels import Placement
from shardline_shard.layers.embedding import Embedding
from shardline_shard.layers.rank import Rank
from shardline_shard.weights.shares import Heads

Config = SimpleNamespace
"""A transformers config, as the router resolved it: every default is filled in."""


class Model(Protocol):
    prefix: str  # that a checkpoint's names may or may not start with
    ignorable: str  # a pattern for tensors that a checkpoint may hold to no purpose
    heads: Heads
    output: Embedding

    def __init__(self, config: Config, rank: Rank) -> None:
        """Reads the rank's share of the weights."""

    @property
    def layers(self) -> Sequence[object]: ...

    def __call__(self, ids: Tensor, at: Placement, caches: list[Tensor]) -> Tensor:
        """Each token's last hidden state. It calls nothing but kernels, so it can be recorded."""
