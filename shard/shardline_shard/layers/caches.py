"""What a layer keeps of a sequence between steps. The layer declares it, and the runner has it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_kernels import Batch, Kernels
from shardline_protos import PAGE_TOKENS
from shardline_shard.weights.partitions import Partition, whole

_STATE_ALIGNMENT = 1024  # so that a GPU copies a state in whole blocks


@dataclass(frozen=True)
class KeysAndValues:
    heads: Partition  # the rank's, of the model's KV heads
    head_size: int

    @property
    def width(self) -> int:
        """Of one head."""
        return 2 * self.head_size

    def allocate(
        self, pages: int, kernels: Kernels, dtype: torch.dtype, place: torch.device
    ) -> Tensor:
        return kernels.new_cache(pages, PAGE_TOKENS, len(self.heads), self.head_size, dtype, place)


@dataclass(frozen=True)
class Latent:
    """One vector for each token. It is cached as a single head, which every rank has."""

    width: int
    heads = whole(1)

    def allocate(
        self, pages: int, kernels: Kernels, dtype: torch.dtype, place: torch.device
    ) -> Tensor:
        return torch.empty(pages, 1, PAGE_TOKENS, self.width, dtype=dtype, device=place)


@dataclass(frozen=True)
class PagedCache:
    """An entry for each token, in pages. With a `window`, pages behind it are given up."""

    entry: KeysAndValues | Latent
    window: int | None = None


@dataclass(frozen=True)
class RecurrentState:
    """So many float32s for each head, in a slot. A step reads one slot and writes one."""

    heads: Partition
    used: int

    @property
    def width(self) -> int:
        return self.used + -self.used % _STATE_ALIGNMENT

    def allocate(
        self, slots: int, kernels: Kernels, dtype: torch.dtype, place: torch.device
    ) -> Tensor:
        return torch.empty(slots, len(self.heads), self.width, dtype=torch.float32, device=place)


@dataclass(frozen=True)
class SharedCache:
    """None of its own: it reads an earlier layer's."""

    layer: int


Entry = KeysAndValues | Latent | RecurrentState
CacheSpec = PagedCache | RecurrentState | SharedCache


class Cache(NamedTuple):
    """A layer's own tensor, and where this step's tokens stand in it."""

    data: Tensor
    batch: Batch
