"""The MLP, split by its inner width."""

from collections.abc import Sequence

from torch import Tensor

from shardline_kernels import Activation
from shardline_shard.errors import StartError
from shardline_shard.layers.context import Context
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.weights.partitions import split_aligned

GATED = "gate_proj", "up_proj", "down_proj"

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartError(f"the activation {name!r} is not supported; these are: {[*_ACTIVATIONS]}")
    return _ACTIVATIONS[name]


class MLP:
    def __init__(
        self,
        context: Context,
        names: Sequence[str],
        hidden: int,
        inner: int,
        activation: str,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        """`names` are those of the gate, if it has one, then of the up and down projections.

        Gate and up may be the two halves of one tensor.
        """
        rank, (*gate_up, down) = context.rank, names
        partition = split_aligned(inner, rank.index, rank.size)
        self._kernels, self._activation = rank.kernels, activation_named(activation)
        parts = [
            (name, partition.in_block(n, 2) if gate_up.count(name) == 2 else partition)
            for n, name in enumerate(gate_up)
        ]
        self._up = ColumnLinear(context, parts, hidden, bias, transposed)
        self._down = RowLinear(context, down, partition, hidden, bias, transposed)
        self._activated = context.workspace.activated(len(partition))

    def __call__(self, x: Tensor) -> Tensor:
        activated = self._activated[: len(x)]
        gate, *up = self._up(x)
        self._kernels.activate(self._activation, gate, up[0] if up else None, activated)
        return self._down(activated)
