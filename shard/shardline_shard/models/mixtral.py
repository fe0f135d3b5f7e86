"""Mixtral: Mistral with a mixture of experts for each MLP."""

from shardline_shard.layers.experts import Experts
from shardline_shard.layers.routing import SoftmaxRouter
from shardline_shard.models.mistral import Mistral


class Mixtral(Mistral):
    def mlp(self, layer: str, index: int) -> Experts:
        config, name = self.config, f"{layer}.block_sparse_moe"
        count, active = config.num_local_experts, config.num_experts_per_tok
        router = SoftmaxRouter(self.context, f"{name}.gate", self.width, count, active)
        sizes, names = (self.width, config.intermediate_size), ("w1", "w3", "w2")
        return Experts(self.context, f"{name}.experts", router, *sizes, self.activation, names)
