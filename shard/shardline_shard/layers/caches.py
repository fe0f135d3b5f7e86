"""What a layer keeps of a sequence between steps. The layer declares it, and the runner has it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_kernels import Batch, Kernels
from shardline_protos import PAGE_TOKENS


@dataclass(frozen=True)
class KeysAndValues:
    heads: int
    head_size: int

    @property
    def width(self) -> int:
        return 2 * self.heads * self.head_size

    def allocate(
        self, pages: int, kernels: Kernels, dtype: torch.dtype, place: torch.device
    ) -> Tensor:
        return kernels.new_cache(pages, PAGE_TOKENS, self.heads, self.head_size, dtype, place)


@dataclass(frozen=True)
class Latent:
    """One vector for each token, which all heads share."""

    width: int

    def allocate(
        self, pages: int, kernels: Kernels, dtype: torch.dtype, place: torch.device
    ) -> Tensor:
        return torch.empty(pages, PAGE_TOKENS, self.width, dtype=dtype, device=place)


@dataclass(frozen=True)
class PagedCache:
    """An entry for each token, in pages. With a `window`, pages behind it are given up."""

    entry: KeysAndValues | Latent
    window: int | None = None


@dataclass(frozen=True)
class RecurrentState:
    """A float32 tensor for each row. The layer starts it afresh at a sequence's position 0."""

    shape: tuple[int, ...]


CacheSpec = PagedCache | RecurrentState


class Cache(NamedTuple):
    """A layer's own tensor, and where this step's tokens stand in it."""

    data: Tensor
    batch: Batch
