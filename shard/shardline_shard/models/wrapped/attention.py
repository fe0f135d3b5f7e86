"""What transformers' attention interface calls, in place of its own attention and masks."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from shardline_shard.layers.caches import Cache, KeysAndValues, PagedCache
from shardline_shard.layers.context import Rank
from shardline_shard.weights.partitions import split_heads

IMPLEMENTATION = "shardline"

handler: ContextVar[Callable[..., Tensor]] = ContextVar("attention")
"""Takes the calls of the forward pass that is under way."""


@dataclass(frozen=True)
class Mask:
    """A rule, and no tensor, so that a model which would change its mask fails."""

    allows: Callable[..., Tensor]

    def dense(self, queries: Tensor, keys: int) -> Tensor:
        """Whether the query at each of these positions sees each key."""
        zero = torch.tensor(0)
        return self.allows(zero, zero, queries[:, None], torch.arange(keys)[None])


transformers.AttentionInterface.register(
    IMPLEMENTATION, lambda *given, **named: (handler.get()(*given, **named), None)
)
transformers.AttentionMaskInterface.register(
    IMPLEMENTATION, lambda mask_function, **_: Mask(mask_function)
)


@dataclass(frozen=True)
class Call:
    """What one call of the interface asks for, in every forward pass."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    softcap: float | None
    window: int | None
    chunked: bool


class PagedAttention:
    """Each rank attends with its own heads. Keys and values are padded to the same size."""

    def __init__(self, rank: Rank, call: Call) -> None:
        self._rank, self._call, self._size = rank, call, max(call.key_size, call.value_size)
        heads = split_heads(call.heads, call.kv_heads, 1, rank.index, rank.size)
        self._queries, self._kv = (slice(own.start, own.stop) for own in (heads.queries, heads.kv))
        self.cache_spec = PagedCache(KeysAndValues(heads.kv, self._size), call.window)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, options: Any) -> Tensor:
        """From `[1, heads, tokens, size]` to `[1, tokens, heads, size]`."""
        rank, call, size, own = self._rank, self._call, self._size, self._queries
        q, k, v = self._rows(q, own), self._rows(k, self._kv), self._rows(v, self._kv)
        out = (q.new_zeros if rank.size > 1 else q.new_empty)(len(q), call.heads * size)
        sinks = options.get("s_aux")
        rank.kernels.rotate_and_cache(q, k, v, None, cache.batch, cache.data)
        rank.kernels.paged_attention(
            q,
            cache.data,
            cache.batch,
            call.scale,
            out[:, own.start * size : own.stop * size] if rank.size > 1 else out,
            window=call.window,
            softcap=call.softcap,
            chunked=call.chunked,
            sinks=None if sinks is None else sinks[own].float(),
        )
        rank.collective.all_reduce(out)
        out = out.view(1, -1, call.heads, size)
        return out[..., : call.value_size].contiguous() if call.value_size < size else out

    def _rows(self, x: Tensor, heads: slice) -> Tensor:
        x = x[:, heads] if self._rank.size > 1 else x
        if missing := self._size - x.shape[3]:
            x = pad(x, (0, missing))
        rows = x.transpose(1, 2).reshape(x.shape[2], x.shape[1] * self._size)
        return rows.to(self._rank.dtype).contiguous()
