"""A mixture of experts. Each rank holds a partition of every expert, so all have the same work."""

from collections.abc import Sequence

from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.layers.context import Context
from shardline_shard.layers.fused import Fused
from shardline_shard.layers.linear import ColumnLinear
from shardline_shard.layers.mlp import activation_named
from shardline_shard.weights.partitions import Slice, split_aligned, whole


class Experts:
    def __init__(
        self,
        context: Context,
        name: str,
        projections: Sequence[str],
        hidden: int,
        inner: int,
        activation: str,
        *,
        count: int,
        active: int,
        normalize: bool,
    ) -> None:
        """`projections` are what each expert calls its gate, up and down."""
        if not 0 < active <= count:
            raise StartError(f"num_experts_per_tok is {active}, and there are {count} experts")
        rank = context.rank
        self._kernels, self._activation = rank.kernels, activation_named(activation)
        self._active, self._normalize = active, normalize
        partition, width = split_aligned(inner, rank.index, rank.size), whole(hidden)
        *gate_up, down = projections
        experts = [f"{name}.experts.{index}" for index in range(count)]

        gate = f"{name}.gate", whole(count)
        self._router = ColumnLinear(context, [gate], hidden, bias=False, role="delicate")
        self._up = Fused(
            context, *([Slice(f"{e}.{p}", partition, width) for p in gate_up] for e in experts)
        )
        self._down = context.weights.matrix(
            *(Slice(f"{e}.{down}", width, partition) for e in experts)
        )

        self._buffers = context.workspace.experts(count, active, len(partition), hidden)
        self._out = context.workspace.partial(hidden)

    def __call__(self, x: Tensor) -> Tensor:
        kernels, room, tokens, slots = self._kernels, self._buffers, len(x), len(x) * self._active
        choices, topk_weights = room.choices[:tokens], room.topk_weights[:tokens]
        projected, activated = room.projected[:slots], room.activated[:slots]
        groups, results, out = room.groups.of(slots), room.results[:slots], self._out[:tokens]
        gate, up = projected.split_with_sizes([activated.shape[1]] * 2, dim=1)

        kernels.topk_softmax(self._router(x)[0], self._normalize, choices, topk_weights)
        kernels.group(choices.view(slots), groups)
        self._up.grouped_linear(x, groups, projected)
        kernels.activate(self._activation, gate, up, activated)
        kernels.grouped_linear(activated, self._down, groups, results)
        kernels.combine(results, topk_weights, out)
        return out
