"""The usual transformer layer: a norm before attention, and another before the MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from shardline_shard.layers.caches import Cache, CacheSpec
from shardline_shard.layers.norm import Norm

Feed = Callable[[Tensor], Tensor]  # an MLP or a mixture of them


class Mixer(Protocol):
    """Attention, or whatever else lets a token see those before it."""

    @property
    def cache_spec(self) -> CacheSpec: ...

    def __call__(self, x: Tensor, cache: Cache) -> Tensor: ...


@dataclass
class Block:
    attention_norm: Norm
    attention: Mixer
    mlp_norm: Norm
    mlp: Feed

    def __call__(self, residual: Tensor, partial: Tensor | None, cache: Cache) -> Tensor | None:
        """Takes and returns this rank's term of what is still to be added to the residual."""
        partial = self.attention(self.attention_norm(residual, partial), cache)
        return self.mlp(self.mlp_norm(residual, partial))
