"""Qwen3: Llama with a norm on each head's query and key. Qwen3-MoE adds experts to that."""

from shardline_shard.layers.block import Feed
from shardline_shard.layers.experts import Experts
from shardline_shard.layers.routing import SoftmaxRouter
from shardline_shard.models.llama import Llama, window_by_layer_type


class Qwen3(Llama):
    head_norms = Llama.query_and_key_norms

    def window(self, index: int) -> int | None:
        return window_by_layer_type(self.config, index)


class Qwen3Moe(Qwen3):
    def window(self, index: int) -> int | None:
        window: int | None = self.config.sliding_window
        return window

    def mlp(self, layer: str, index: int) -> Feed:
        config, count = self.config, self.config.num_local_experts
        if not count or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return super().mlp(layer, index)
        name, active, normalize = f"{layer}.mlp", config.num_experts_per_tok, config.norm_topk_prob
        router = SoftmaxRouter(self.context, f"{name}.gate", self.width, count, active, normalize)
        sizes = self.width, config.moe_intermediate_size
        return Experts(self.context, f"{name}.experts", router, *sizes, self.activation)
