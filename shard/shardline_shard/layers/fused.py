"""Projections of one input, with their outputs end to end: one matmul, if they are stored alike."""

from collections.abc import Sequence

from torch import Tensor

from shardline_kernels import Groups
from shardline_shard.layers.context import Context
from shardline_shard.weights.partitions import Slice


class Fused:
    def __init__(self, context: Context, *stack: Sequence[Slice]) -> None:
        self._kernels, self._weights = context.rank.kernels, context.weights.matrices(*stack)
        self._widths = [weight.outputs for weight in self._weights]

    def linear(self, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
        biases = [None] * len(self._weights) if bias is None else self._split(bias)
        for parts in zip(self._weights, biases, self._split(out), strict=True):
            self._kernels.linear(x, *parts)

    def grouped_linear(self, x: Tensor, groups: Groups, out: Tensor) -> None:
        for weights, part in zip(self._weights, self._split(out), strict=True):
            self._kernels.grouped_linear(x, weights, groups, part)

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        return x.split_with_sizes(self._widths, dim=-1) if self._widths[1:] else [x]
