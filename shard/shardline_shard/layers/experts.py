"""A mixture of experts. Each rank holds a partition of every expert, so all have the same work."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shardline_shard.layers.context import Context
from shardline_shard.layers.fused import Fused
from shardline_shard.layers.linear import ColumnLinear
from shardline_shard.layers.mlp import GATED, MLP, activation_named
from shardline_shard.layers.routing import Choice, Router
from shardline_shard.weights.partitions import Slice, split_aligned, whole


class Experts:
    """A slot is one of a token's choices. A family may override what happens around the matmuls."""

    def __init__(
        self,
        context: Context,
        name: str,
        router: Router | Choice,
        hidden: int,
        inner: int,
        activation: str,
        projections: Sequence[str] = GATED,
    ) -> None:
        """`projections` are what each expert calls its gate, up and down. With no router but a
        `Choice`, it is for its caller to choose, and to call `run`."""
        rank, self._router = context.rank, router
        self.choice = router.choice if isinstance(router, Router) else router
        self.kernels, self._activation = rank.kernels, activation_named(activation)
        self.names = [f"{name}.{index}" for index in range(self.choice.total)]
        self.inner, width = split_aligned(inner, rank.index, rank.size), whole(hidden)
        *gate_up, down = projections
        self._up = Fused(
            context, *([Slice(f"{e}.{p}", self.inner, width) for p in gate_up] for e in self.names)
        )
        self._down = context.weights.matrix(
            *(Slice(f"{e}.{down}", width, self.inner) for e in self.names)
        )
        self._room = context.workspace.experts(*self.choice, len(self.inner), hidden)
        self._out = context.workspace.scratch("experts", hidden)

    def __call__(self, x: Tensor) -> Tensor:
        return self.run(x, *self.route(x))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(self._router, Router)
        return self._router(x)

    def run(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        room, slots, out = self._room, choices.numel(), self._out[: len(x)]
        projected, activated = room.projected[:slots], room.activated[:slots]
        groups, results, choices = room.groups.of(slots), room.results[:slots], choices.view(slots)

        self.kernels.group(choices, groups)
        self._up.grouped_linear(x, groups, projected)
        self.activate(projected, choices, weights, activated)
        self.kernels.grouped_linear(activated, self._down, groups, results)
        self.combine(results, choices, weights, out)
        return out

    def activate(self, projected: Tensor, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        gate, up = projected.split_with_sizes([out.shape[1]] * 2, dim=1)
        self.kernels.activate(self._activation, gate, up, out)

    def combine(self, results: Tensor, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        self.kernels.combine(results, weights, out)


@dataclass
class SharedExpert:
    """Routed experts, and beside them one that every token takes, perhaps through a gate."""

    routed: Experts
    shared: MLP
    gate: ColumnLinear | None = None

    def __call__(self, x: Tensor) -> Tensor:
        kernels, out, shared = self.routed.kernels, self.routed(x), self.shared(x)
        if self.gate:
            [opening] = self.gate(x)
            kernels.activate("sigmoid", opening, None, opening)
            kernels.combine(shared, opening, shared)
        kernels.add(out, shared)
        return out
