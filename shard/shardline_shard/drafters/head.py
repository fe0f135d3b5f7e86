"""A drafter of a layer or so that reads its target's hidden states, as EAGLE-3 and MTP do.

Its entry at each position is made from the target's state there and the token that comes next. Past
the target's last state, its own last one stands in.
"""

from abc import abstractmethod

from torch import Tensor

from shardline_shard.layers.attention import Attention
from shardline_shard.layers.caches import Cache
from shardline_shard.layers.latent_attention import LatentAttention
from shardline_shard.layers.norm import Norm
from shardline_shard.models.interface import Model


class Head(Model):
    target: Model
    features: Tensor  # the hidden state that goes with each token of a pass
    recycles_normed = True  # whether the state that it leaves there has been through its last norm

    @abstractmethod
    def gather(self, tokens: int) -> None:
        """Fills `features` from the step that its target has just run."""

    def absorb(self, ids: Tensor, positions: Tensor, caches: list[Cache]) -> Tensor:
        """Fills its cache for that step, which needs little of its last layer."""
        self.gather(len(ids))
        (*earlier, last), (residual, partial) = self.layers, self.embed(ids, positions)
        for layer, cache in zip(earlier, caches, strict=False):
            partial = layer(residual, partial, cache)
        assert isinstance(last.attention, Attention | LatentAttention)
        last.attention.remember(last.attention_norm(residual, partial), caches[-1])
        return residual

    def __call__(self, ids: Tensor, positions: Tensor, caches: list[Cache]) -> Tensor:
        residual, partial = self.embed(ids, positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            partial = layer(residual, partial, cache)
        hidden = self.norm(residual, partial)
        self.copy(hidden if self.recycles_normed else residual, self.features)
        return hidden

    def choose_adapters(self, choices: Tensor) -> None:
        """For the embedding and the output, where it borrows its target's."""
        self.target.choose_adapters(choices)

    def copy(self, x: Tensor, buffer: Tensor) -> Tensor:
        self.rank.kernels.activate("identity", x, None, out := buffer[: len(x)])
        return out


def tap(target: Model, norm: Norm, buffer: Tensor, normed: bool) -> Norm:
    """One of a target's norms, which now leaves a copy of its input or of its output."""

    def tapped(residual: Tensor, partial: Tensor | None) -> Tensor:
        out = norm(residual, partial)
        target.rank.kernels.activate(
            "identity", out if normed else residual, None, buffer[: len(out)]
        )
        return out

    return tapped
