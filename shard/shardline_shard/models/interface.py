"""What the runner needs of a model, and the loop that every model runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import NamedTuple

from torch import Tensor

from shardline_shard.layers.block import Block
from shardline_shard.layers.caches import Cache, CacheSpec
from shardline_shard.layers.context import Context
from shardline_shard.layers.embedding import Output
from shardline_shard.layers.norm import NoNorm, Norm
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
    embeds_in_every_stage = False  # whether `embed` works out more than the first layer needs
    short_tokens = 0  # If set, longer sequences take their RoPE from so far into its table.

    width: int  # of the residual
    layers: Sequence[Block]
    norm: Norm
    output: Output

    def __init__(self, config: Config, context: Context) -> None:
        """A family goes on to allocate the rank's weights, which are filled later."""
        self.config, self.context, self.rank = config, context, context.rank
        adapters = context.weights.source.slots
        self._adapter_groups = context.workspace.adapter_groups(adapters) if adapters else None
        self._riders = 0

    @cached_property
    def carried(self) -> Tensor:
        """What goes from stage to stage with each token: the residual, and then any riders.

        Ask for it before recording, which can allocate nothing.
        """
        self._arrived = self.context.workspace.private(self.width)
        return self.context.workspace.private(self.width + self._riders)

    def carry(self, width: int) -> Tensor:
        """Room for riders: values that one stage leaves for a later one."""
        self._riders = width
        return self.carried[:, self.width :]

    def own_layers(self, name: str, count: int) -> range:
        """The numbers of this stage's, of those that are stored as `name.number`."""
        own = range(count)[self.context.stage.layers]
        for other in sorted({*range(count)} - {*own}):
            self.context.weights.skip(f"{name}.{other}")
        return own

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
        """Each token's last hidden state. A stage with another after it fills `carried` instead."""
        stage, copy = self.context.stage, self.rank.kernels.activate
        if stage.is_first or self.embeds_in_every_stage:
            residual, partial = self.embed(ids, positions)
        if not stage.is_first:  # Collectives and fused norms need a residual that is dense.
            residual, partial = self._arrived[: len(ids)], None
            copy("identity", self.carried[: len(ids), : self.width], None, residual)
        for layer, cache in zip(self.layers, caches, strict=True):
            partial = layer(residual, partial, cache)
        if stage.is_last:
            return self.finish(residual, partial)
        # The next stage's first norm would have made the same sum, so no bit changes.
        whole = NoNorm(self.context)(residual, partial)
        copy("identity", whole, None, self.carried[: len(ids), : self.width])
        return whole

    def finish(self, residual: Tensor, partial: Tensor | None) -> Tensor:
        return self.norm(residual, partial)
