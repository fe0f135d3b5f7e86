"""All that a layer knows of where it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardline_kernels import Kernels, Matrix
from shardline_shard.collectives.interface import Alone, Collective
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.shares import Heads, Share


@dataclass(kw_only=True)
class Rank:
    index: int
    size: int
    kernels: Kernels
    checkpoint: Checkpoint
    step_tokens: int
    logit_rows: int  # the most tokens whose logits are wanted at once
    sequence_tokens: int
    weight_dtype: torch.dtype | None  # None keeps each tensor's own
    dtype: torch.dtype  # of activations and the cache
    place: torch.device
    collective: Collective = field(default_factory=Alone)  # replaced in each epoch
    _buffers: dict[tuple[str, int], Tensor] = field(default_factory=dict, init=False)

    def buffer(self, role: str, width: int) -> Tensor:
        """Room for one step's activations. Layers take turns, so those with one role share it."""
        if (role, width) not in self._buffers:
            shape = self.step_tokens, width
            self._buffers[role, width] = torch.empty(shape, dtype=self.dtype, device=self.place)
        return self._buffers[role, width]

    def logit_buffer(self, width: int) -> Tensor:
        return torch.empty(self.logit_rows, width, dtype=torch.float32, device=self.place)

    def cache(self, pages: int, page_tokens: int, heads: Heads) -> Tensor:
        kv_heads = len(heads.kv) // heads.size
        return self.kernels.new_cache(
            pages, page_tokens, kv_heads, heads.size, self.dtype, self.place
        )

    def matrix(self, *parts: Tensor) -> Matrix:
        dtype = self.weight_dtype or parts[0].dtype
        weight = self._join(parts, dtype) if len(parts) > 1 else parts[0].to(self.place, dtype)
        return self.kernels.pack(weight)

    def vector(self, *parts: tuple[str, Share]) -> Tensor:
        return self._join([self.checkpoint.read(name, share) for name, share in parts], self.dtype)

    def _join(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        # Not torch.cat: on the meta device it imports torch's compiler, which takes seconds.
        sizes = [len(part) for part in parts]
        joined = torch.empty(sum(sizes), *parts[0].shape[1:], dtype=dtype, device=self.place)
        for target, part in zip(joined.split_with_sizes(sizes), parts, strict=True):
            target.copy_(part)
        return joined
