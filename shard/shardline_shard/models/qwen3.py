"""Qwen3: Llama with a norm on each head's query and key. Qwen3-MoE adds experts to that."""

from dataclasses import replace

from shardline_shard.layers.attention import Attention
from shardline_shard.layers.block import Feed
from shardline_shard.layers.experts import Experts
from shardline_shard.layers.norm import HeadNorm
from shardline_shard.models.llama import GATED, Llama, window_by_layer_type


class Qwen3(Llama):
    def attention(self, name: str, index: int) -> Attention:
        q_norm, k_norm = (
            HeadNorm(self.context, f"{name}.{part}", self.heads.size, self.config.rms_norm_eps)
            for part in ("q_norm", "k_norm")
        )
        return replace(super().attention(name, index), norms=(q_norm, k_norm))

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
        return Experts(
            self.context,
            f"{layer}.mlp",
            GATED,
            self.width,
            config.moe_intermediate_size,
            config.hidden_act,
            count=count,
            active=config.num_experts_per_tok,
            normalize=config.norm_topk_prob,
        )
