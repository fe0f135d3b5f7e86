"""What the runner needs of a model, and the loop that every model runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

from torch import Tensor

from shardline_shard.layers.block import Block
from shardline_shard.layers.caches import Cache, CacheSpec
from shardline_shard.layers.context import Context
from shardline_shard.layers.embedding import Output
from shardline_shard.layers.norm import Norm
from shardline_shard.weights.checkpoint import Stored
from shardline_shard.weights.stacks import Stacking

Config = SimpleNamespace
"""A transformers config, as the router resolved it: every default is filled in."""


class Origin(NamedTuple):
    """What the transformers back end needs, to find a model's code and to try it out."""

    source: str
    revision: str
    trusted: bool  # whether the repository's own code may run
    longest: int  # of its sequences


class Model(ABC):
    # A pattern that a checkpoint's names may or may not start with, and one for tensors that it may
    # hold to no purpose.
    prefix, ignorable = r"(?:model\.)?(?:language_model\.)?(?:model\.)?", ""
    stacking = Stacking()  # of its experts, where a checkpoint has one tensor for all
    recordable = True  # whether a step calls nothing but kernels
    short_tokens = 0  # If set, longer sequences take their RoPE from so far into its table.

    width: int  # of the residual
    layers: Sequence[Block]
    norm: Norm
    output: Output

    def __init__(self, config: Config, context: Context) -> None:
        """A family goes on to allocate the rank's weights, which are filled later."""
        self.config, self.context, self.rank = config, context, context.rank
        adapters = len(context.weights.source.adapters)
        self._adapter_groups = context.workspace.adapter_groups(adapters) if adapters else None

    @classmethod
    def arrange(cls, checkpoint: Stored, config: Config) -> None:
        """Gives tensors the names that its layers will ask for."""
        checkpoint.unstack(cls.stacking)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [layer.attention.cache_spec for layer in self.layers]

    @abstractmethod
    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        """The residual, and this rank's term of anything still to be added to it."""

    def choose_adapters(self, choices: Tensor) -> None:
        """Says whose each row is in the matmuls that follow: an adapter's index, or -1."""
        if self._adapter_groups:
            self.context.workspace.adapters = choices
            self.rank.kernels.group(choices, self._adapter_groups.of(len(choices)))

    def __call__(self, ids: Tensor, positions: Tensor, caches: list[Cache]) -> Tensor:
        """Each token's last hidden state."""
        residual, partial = self.embed(ids, positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            partial = layer(residual, partial, cache)
        return self.norm(residual, partial)
