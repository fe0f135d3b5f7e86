"""Mixtral: Mistral with a mixture of experts for each MLP."""

from shardline_shard.layers.experts import Experts
from shardline_shard.models.mistral import Mistral


class Mixtral(Mistral):
    def mlp(self, layer: str, index: int) -> Experts:
        config = self.config
        return Experts(
            self.context,
            f"{layer}.block_sparse_moe",
            ("w1", "w3", "w2"),
            self.width,
            config.intermediate_size,
            config.hidden_act,
            count=config.num_local_experts,
            active=config.num_experts_per_tok,
            normalize=True,
        )
