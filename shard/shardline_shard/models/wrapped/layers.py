"""Our layers, as they stand in for a transformers model's modules.

Its code knows nothing of ranks, so each takes whole inputs and gives whole outputs.
"""

import torch
from torch import Tensor

from shardline_shard.layers.context import Context
from shardline_shard.layers.experts import Experts
from shardline_shard.layers.lora import Lora
from shardline_shard.models.wrapped.skeleton import Linear
from shardline_shard.weights.partitions import MatrixRole, Slice, split_padded, whole

_ROUTERS = "gate", "router", "shared_expert_gate"


class GatheredLinear:
    """Each rank computes some of the outputs."""

    def __init__(self, context: Context, name: str, linear: Linear, by_token: bool) -> None:
        rank, self._outputs = context.rank, linear.outputs
        self._rank, self._own = rank, split_padded(linear.outputs, rank.index, rank.size)
        role: MatrixRole = "delicate" if name.endswith(_ROUTERS) else "projection"
        piece = Slice(name, self._own, whole(linear.inputs), linear.transposed, role)
        self._weight = context.weights.matrix(piece)
        self._bias = context.weights.vector((f"{name}.bias", self._own)) if linear.bias else None
        self._lora = (
            Lora(context, [piece]) if by_token and context.weights.source.adapters else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        rank, rows = self._rank, x.reshape(-1, x.shape[-1]).to(self._rank.dtype).contiguous()
        if rank.size == 1:
            self._project(rows, out := rows.new_empty(len(rows), self._outputs))
        else:
            padded = -(-self._outputs // rank.size)
            own = rows.new_empty(len(rows), padded, dtype=torch.float32)
            self._project(rows, own[:, : len(self._own)])
            rank.collective.all_gather(own, out := own.new_empty(len(rows), padded * rank.size))
            out = out[:, : self._outputs].contiguous()
        return out.to(x.dtype).view(*x.shape[:-1], self._outputs)

    def _project(self, x: Tensor, out: Tensor) -> None:
        self._rank.kernels.linear(x, self._weight, self._bias, out)
        if self._lora:
            self._lora(x, out)


def run_experts(
    context: Context, experts: Experts, x: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    given = x.to(context.rank.dtype), choices.int(), weights.float()
    out = experts.run(*(each.contiguous() for each in given))
    context.rank.collective.all_reduce(out)
    return out.to(x.dtype, copy=True)
