"""All that a layer knows of where it runs."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardline_kernels import Kernels, Matrix
from shardline_shard.collectives.interface import Alone, Collective
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.shares import Share


@dataclass(kw_only=True)
class Rank:
    index: int
    size: int
    kernels: Kernels
    checkpoint: Checkpoint
    step_tokens: int
    sequence_tokens: int
    weight_dtype: torch.dtype | None = None  # None keeps the checkpoint's
    dtype: torch.dtype = torch.float32  # of activations
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    collective: Collective = field(default_factory=Alone)  # replaced in each epoch
    _buffers: dict[tuple[str, int], Tensor] = field(default_factory=dict)

    def buffer(self, role: str, width: int) -> Tensor:
        """Room for one step's activations. Layers take turns, so those with one role share it."""
        if (role, width) not in self._buffers:
            shape = self.step_tokens, width
            self._buffers[role, width] = torch.empty(shape, dtype=self.dtype, device=self.device)
        return self._buffers[role, width]

    def matrix(self, *parts: Tensor) -> Matrix:
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self.kernels.pack(weight.to(self.device, self.weight_dtype))

    def vector(self, *parts: tuple[str, Share]) -> Tensor:
        joined = torch.cat([self.checkpoint.read(name, share) for name, share in parts])
        return joined.to(self.device, self.dtype)
