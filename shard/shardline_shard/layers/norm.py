"""Norms, with the sums that come before them: `residual += all_reduce(partial)`, then its norm."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardline_shard.layers.context import Context
from shardline_shard.weights.partitions import whole

Norm = Callable[[Tensor, Tensor | None], Tensor]


class RMSNorm:
    def __init__(
        self, context: Context, name: str | Tensor, width: int, eps: float, offset: float = 0
    ) -> None:
        self._rank, self._eps = context.rank, eps
        self._weight = _gain(context, name, width, offset)
        self._out = context.workspace.normed(width)

    def __call__(self, residual: Tensor, partial: Tensor | None) -> Tensor:
        rank, out = self._rank, self._out[: len(residual)]
        if partial is None:
            rank.kernels.rms_norm(residual, None, self._weight, self._eps, out)
        else:
            rank.collective.reduce_and_norm(
                rank.kernels, residual, partial, self._weight, self._eps, out
            )
        return out


class LayerNorm:
    def __init__(
        self, context: Context, name: str, width: int, eps: float, in_place: bool = False
    ) -> None:
        self._rank, self._eps = context.rank, eps
        self._weight = context.weights.vector((f"{name}.weight", whole(width)))
        self._bias = context.weights.vector((f"{name}.bias", whole(width)))
        self._out = None if in_place else context.workspace.normed(width)

    def __call__(self, residual: Tensor, partial: Tensor | None) -> Tensor:
        out = residual if self._out is None else self._out[: len(residual)]
        if partial is not None:
            self._rank.collective.all_reduce(partial)
        self._rank.kernels.layer_norm(residual, partial, self._weight, self._bias, self._eps, out)
        return out


class NoNorm:
    """The sum alone."""

    def __init__(self, context: Context) -> None:
        self._rank = context.rank

    def __call__(self, residual: Tensor, partial: Tensor | None) -> Tensor:
        if partial is not None:
            self._rank.collective.all_reduce(partial)
            self._rank.kernels.add(residual, partial)
        return residual


class HeadNorm:
    """An RMS norm of each head by itself, in place."""

    def __init__(
        self, context: Context, name: str | None, head_size: int, eps: float, offset: float = 0
    ) -> None:
        self._kernels, self._eps = context.rank.kernels, eps
        self._weight = _gain(context, name, head_size, offset)

    def __call__(self, x: Tensor) -> None:
        self._kernels.norm_heads(x, self._weight, self._eps)


def _gain(context: Context, name: str | Tensor | None, width: int, offset: float) -> Tensor:
    """A stored one, one that is given, or none."""
    if isinstance(name, str):
        return context.weights.vector((f"{name}.weight", whole(width)), offset=offset)
    return torch.ones(width, device=context.rank.place) if name is None else name
