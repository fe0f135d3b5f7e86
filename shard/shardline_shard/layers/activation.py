"""An MLP's nonlinearity, with its gate if it has one."""

from torch import Tensor

import shardline_kernels
from shardline_shard.errors import StartError
from shardline_shard.layers.rank import Rank

_KINDS: dict[str, shardline_kernels.Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Activation:
    def __init__(self, rank: Rank, name: str, width: int) -> None:
        if name not in _KINDS:
            raise StartError(f"the activation {name!r} is not supported; these are: {[*_KINDS]}")
        self._kernels, self._kind = rank.kernels, _KINDS[name]
        self._out = rank.buffer("activated", width)

    def __call__(self, x: Tensor, up: Tensor | None = None) -> Tensor:
        out = self._out[: len(x)]
        self._kernels.activate(self._kind, x, up, out)
        return out
