"""Norms, with the sums that come before them: `residual += all_reduce(partial)`, then its norm."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardline_shard.layers.context import Context
from shardline_shard.layers.retrained import TokenVectors, read_vector
from shardline_shard.weights.loader import Source
from shardline_shard.weights.partitions import whole

Norm = Callable[[Tensor, Tensor | None], Tensor]


class RMSNorm:
    def __init__(
        self, context: Context, name: str | Tensor, width: int, eps: float, offset: float = 0
    ) -> None:
        self._rank, self._eps = context.rank, eps
        self._affine = _Affine(context, name, width, offset)
        self._out = context.workspace.normed(width)

    def __call__(self, residual: Tensor, partial: Tensor | None) -> Tensor:
        rank, gain, out = self._rank, self._affine.gain, self._out[: len(residual)]
        if partial is None:
            rank.kernels.rms_norm(residual, None, gain, self._eps, out)
        else:
            rank.collective.reduce_and_norm(rank.kernels, residual, partial, gain, self._eps, out)
        return self._affine.finish(out)


class LayerNorm:
    def __init__(
        self, context: Context, name: str, width: int, eps: float, in_place: bool = False
    ) -> None:
        self._rank, self._eps = context.rank, eps
        self._affine = _Affine(context, name, width, bias=True)
        self._out = None if in_place else context.workspace.normed(width)

    def __call__(self, residual: Tensor, partial: Tensor | None) -> Tensor:
        out = residual if self._out is None else self._out[: len(residual)]
        if partial is not None:
            self._rank.collective.all_reduce(partial)
        affine = self._affine
        self._rank.kernels.layer_norm(residual, partial, affine.gain, affine.bias, self._eps, out)
        return affine.finish(out)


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
        self,
        context: Context,
        name: str | None,
        head_size: int,
        eps: float,
        offset: float = 0,
        heads: int = 1,
    ) -> None:
        self._kernels, self._eps = context.rank.kernels, eps
        self._affine = _Affine(context, name, head_size, offset, heads)

    def __call__(self, x: Tensor) -> None:
        self._kernels.norm_heads(x, self._affine.gain, self._eps)
        self._affine.finish(x)


class _Affine:
    """A norm's gain and bias, for its kernel. Where an adapter has its own, the kernel gets neutral
    ones, and `finish` applies each token's."""

    def __init__(
        self,
        context: Context,
        name: str | Tensor | None,
        width: int,
        offset: float = 0,
        heads: int = 1,
        bias: bool = False,
    ) -> None:
        """Its gain is a stored one plus `offset`, one that is given, or none."""

        def by_token(name: str, kind: str, offset: float = 0) -> TokenVectors:
            def vector(source: Source, index: int | None) -> Tensor:
                return read_vector(source, index, name, kind, whole(width)).repeat(heads) + offset

            dtype = torch.float32 if offset else rank.dtype
            return TokenVectors(context, vector, heads * width, dtype)

        rank, weights = context.rank, context.weights
        self._kernels = rank.kernels
        self._gains: TokenVectors | None = None
        self._biases: TokenVectors | None = None
        if not isinstance(name, str):
            self.gain = torch.ones(width, device=rank.place) if name is None else name
        elif [each for each in weights.source.adapters if each.retrained.copy_of(name)]:
            self.gain = torch.ones(width, dtype=rank.dtype, device=rank.place)
            self.bias = torch.zeros_like(self.gain)
            self._gains = by_token(name, "weight", offset)
            self._biases = by_token(name, "bias") if bias else None
        else:
            self.gain = weights.vector((f"{name}.weight", whole(width)), offset=offset)
            if bias:
                self.bias = weights.vector((f"{name}.bias", whole(width)))

    def finish(self, normed: Tensor) -> Tensor:
        if self._gains:
            self._kernels.activate("identity", normed, self._gains(len(normed)), normed)
        if self._biases:
            self._kernels.add(normed, self._biases(len(normed)))
        return normed
