"""Room for a step's activations, allocated beforehand so that the step can be replayed.

Layers take turns, so all that ask for one kind of buffer at one width get the same memory. Each
kind says how long its contents last.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from shardline_kernels import Groups

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _shared(
    allocate: Callable[Concatenate["Workspace", _P], _T],
) -> Callable[Concatenate["Workspace", _P], _T]:
    @wraps(allocate)
    def once(self: "Workspace", /, *sizes: _P.args, **named: _P.kwargs) -> _T:
        if (key := (allocate, *sizes, *named.items())) not in self._buffers:
            self._buffers[key] = allocate(self, *sizes, **named)
        buffer: _T = self._buffers[key]
        return buffer

    return once


class ExpertBuffers(NamedTuple):
    """A slot is one of a token's choices of expert."""

    groups: Groups
    projected: Tensor  # [slots, width], like the rest
    activated: Tensor
    results: Tensor


class Workspace:
    def __init__(self, tokens: int, draws: int, dtype: torch.dtype, place: torch.device) -> None:
        """For steps of so many tokens, of which `draws` may have logits at once."""
        self.draws = draws
        self.adapters = torch.empty(0)  # each row's, as they were last chosen
        self._tokens, self._dtype, self._place = tokens, dtype, place
        self._buffers: dict[object, Any] = {}

    def private(self, width: int) -> Tensor:
        """Shared with nothing, so it lasts for the whole step."""
        return self._empty(self._tokens, width)

    def logits(self, width: int) -> Tensor:
        """Also shared with nothing."""
        return self._empty(self.draws, width, dtype=torch.float32)

    @_shared
    def normed(self, width: int) -> Tensor:
        """Lasts until the next norm."""
        return self.private(width)

    @_shared
    def projected(self, width: int) -> Tensor:
        """Lasts until the next `ColumnLinear`."""
        return self.private(width)

    @_shared
    def scores(self, width: int) -> Tensor:
        """Float32. Lasts until the next `ColumnLinear` of scores."""
        return self._empty(self._tokens, width, dtype=torch.float32)

    @_shared
    def scratch(self, purpose: str, width: int, each: int = 1) -> Tensor:
        """So many rows for `each` token. Lasts until the next layer with the same purpose."""
        return self._empty(self._tokens * each, width)

    @_shared
    def choices(self, active: int) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights. Lasts until the next routing."""
        choices = self._empty(self._tokens, active, dtype=torch.int32)
        return choices, torch.empty_like(choices, dtype=torch.float32)

    @_shared
    def head_numbers(self, heads: int) -> Tensor:
        """Constant. With a slot for each token and head, it has each slot's head."""
        return torch.arange(heads, dtype=torch.int32, device=self._place).repeat(self._tokens)

    @_shared
    def groups(self, purpose: str, count: int, each: int) -> Groups:
        """For so many slots to `each` token. Lasts as `scratch` does."""
        return self._groups(self._tokens * each, count)

    @_shared
    def attended(self, width: int) -> Tensor:
        """Lasts until the next attention. Its padding stays as the step's first one left it."""
        return self.private(width)

    @_shared
    def activated(self, width: int) -> Tensor:
        """Lasts until the next MLP."""
        return self.private(width)

    @_shared
    def partial(self, width: int) -> Tensor:
        """A rank's term of a sum. Lasts until the next `RowLinear`."""
        return self.private(width)

    @_shared
    def low_rank(self, width: int) -> Tensor:
        """Between an adapter's two factors."""
        return self.private(width)

    @_shared
    def by_adapter(self, width: int, dtype: torch.dtype) -> Tensor:
        """Lasts until the next `TokenVectors`."""
        return self._empty(self._tokens, width, dtype=dtype)

    @_shared
    def adapter_groups(self, adapters: int) -> Groups:
        """Lasts until adapters are next chosen."""
        return self._groups(self._tokens, adapters)

    @_shared
    def experts(self, count: int, active: int, inner: int, hidden: int) -> ExpertBuffers:
        """Within one mixture of experts."""
        slots = self._tokens * active
        return ExpertBuffers(
            self._groups(slots, count),
            *(self._empty(slots, width) for width in (2 * inner, inner, hidden)),
        )

    def _groups(self, slots: int, count: int) -> Groups:
        return Groups(*(self._empty(size, dtype=torch.int32) for size in (slots, count + 1)))

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self._dtype, device=self._place)
