"""The usual transformer layer: a norm before attention, and another before the MLP."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from shardline_kernels import Batch
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.norm import Norm

Feed = Callable[[Tensor], Tensor]  # an MLP or a mixture of them


@dataclass
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Feed

    def __call__(
        self, residual: Tensor, partial: Tensor | None, batch: Batch, cache: Tensor
    ) -> Tensor | None:
        """Takes and returns this rank's term of what is still to be added to the residual."""
        partial = self.attention(self.attention_norm(residual, partial), batch, cache)
        return self.mlp(self.mlp_norm(residual, partial))
