"""Gemma 2: Llama with norms after each half of a layer, alternating windows and soft caps."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.block import Block
from shardline_shard.layers.caches import Cache
from shardline_shard.layers.context import Rank
from shardline_shard.layers.embedding import Embedding, Output, ends
from shardline_shard.layers.norm import RMSNorm
from shardline_shard.models.llama import Llama, window_by_layer_type


@dataclass
class Sandwich(Block):
    attention_result_norm: RMSNorm
    mlp_result_norm: RMSNorm
    rank: Rank

    def __call__(self, residual: Tensor, _: Tensor | None, cache: Cache) -> None:
        partial = self.attention(self.attention_norm(residual, None), cache)
        self.add(residual, partial, self.attention_result_norm)
        self.add(residual, self.mlp(self.mlp_norm(residual, None)), self.mlp_result_norm)

    def add(self, residual: Tensor, partial: Tensor, norm: RMSNorm) -> None:
        self.rank.collective.all_reduce(partial)
        self.rank.kernels.add(residual, norm(partial, None))


class Gemma2(Llama):
    norm_offset = 1

    def ends(self) -> tuple[Embedding, Output]:
        config, context = self.config, self.context
        scale = self.embedding_scale(self.width)
        tied, cap = config.tie_word_embeddings, config.final_logit_softcapping
        return ends(context, self.end_names, config.vocab_size, self.width, tied, scale, cap)

    def layer(self, name: str, index: int) -> Sandwich:
        return Sandwich(
            self.rms_norm(f"{name}.input_layernorm"),
            self.attention(f"{name}.self_attn", index),
            self.rms_norm(f"{name}.pre_feedforward_layernorm"),
            self.mlp(name, index),
            self.rms_norm(f"{name}.post_attention_layernorm"),
            self.rms_norm(f"{name}.post_feedforward_layernorm"),
            self.rank,
        )

    def attention(self, name: str, index: int) -> Attention:
        if getattr(self.config, "use_bidirectional_attention", False):
            raise StartError("use_bidirectional_attention is not supported")
        scale, cap = self.config.query_pre_attn_scalar**-0.5, self.config.attn_logit_softcapping
        return replace(super().attention(name, index), scale=scale, softcap=cap)

    def window(self, index: int) -> int | None:
        return window_by_layer_type(self.config, index)

    @property
    def activation(self) -> str:
        return str(self.config.hidden_activation)

    def embedding_scale(self, width: int) -> float:
        """Rounded as in training."""
        return torch.tensor(width**0.5, dtype=self.rank.dtype).item()
