"""gpt-oss: attention with sinks and alternating windows, and experts with biases."""

from dataclasses import replace

import torch
from torch import Tensor

from shardline_kernels import Matrix
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.context import Context
from shardline_shard.layers.experts import Experts
from shardline_shard.layers.routing import SoftmaxRouter
from shardline_shard.models.interface import Config
from shardline_shard.models.llama import Llama, window_by_layer_type
from shardline_shard.weights.loader import Source
from shardline_shard.weights.partitions import Partition, whole
from shardline_shard.weights.stacks import Stacking


class BiasedExperts(Experts):
    def __init__(self, config: Config, context: Context, name: str) -> None:
        hidden, choice = config.hidden_size, (config.num_local_experts, config.num_experts_per_tok)
        router = SoftmaxRouter(context, f"{name}.router", hidden, *choice, bias=True)
        super().__init__(
            context, f"{name}.experts", router, hidden, config.intermediate_size, "silu"
        )
        self._form = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
        self._context = context
        self._up_biases = self._biases(self.inner, "gate_proj", "up_proj")
        self._down_biases = self._biases(whole(hidden), "down_proj")

    def activate(self, projected: Tensor, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        self._add(*self._up_biases, choices, projected)
        gate, up = projected.split_with_sizes([out.shape[1]] * 2, dim=1)
        self.kernels.clamped_swiglu(gate, up, *self._form, out)

    def combine(self, results: Tensor, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        if self._context.rank.index == 0:  # or the sum would hold them once for each rank
            self._add(*self._down_biases, choices, results)
        super().combine(results, choices, weights, out)

    def _biases(self, own: Partition, *projections: str) -> tuple[Matrix, Tensor]:
        """A table with an entry for each expert, and room for those of a step's slots."""

        def read(source: Source) -> Tensor:
            names = [f"{expert}.{part}.bias" for expert in self.names for part in projections]
            return torch.cat([source.checkpoint.read(name, own) for name in names]).view(shape)

        context, shape = self._context, (1, len(self.names), len(own) * len(projections))
        room = context.workspace.scratch("biases", shape[2], self.choice.active)
        return context.weights.floats(read, context.rank.dtype, *shape), room

    def _add(self, table: Matrix, room: Tensor, choices: Tensor, x: Tensor) -> None:
        self.kernels.embed(choices, table, 0, biases := room[: len(x)])
        self.kernels.add(x, biases)


class GptOss(Llama):
    stacking = Stacking(transposed=True, interleaved=True)

    def attention(self, name: str, index: int) -> Attention:
        attention = super().attention(name, index)
        own = attention.heads.queries // attention.heads.size
        sinks = self.context.weights.tensor(
            lambda stored: stored.read(f"{name}.sinks", own), len(own)
        )
        return replace(attention, sinks=sinks)

    def window(self, index: int) -> int | None:
        return window_by_layer_type(self.config, index)

    def mlp(self, layer: str, index: int) -> Experts:
        return BiasedExperts(self.config, self.context, f"{layer}.mlp")
