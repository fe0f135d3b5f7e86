"""Llama 4. Most layers attend within chunks; the rest see everything, and have no RoPE."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from shardline_kernels import SigmoidRouting
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.block import Feed
from shardline_shard.layers.experts import Experts, SharedExpert
from shardline_shard.layers.norm import HeadNorm
from shardline_shard.layers.rope import Rope, Temperature
from shardline_shard.layers.routing import SigmoidRouter
from shardline_shard.models.llama import Llama
from shardline_shard.weights.stacks import Stacking


class InputWeightedExperts(Experts):
    """A choice's weight scales the expert's input, and so its first projections."""

    def activate(self, projected: Tensor, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        self.kernels.combine(projected, weights.view(-1, 1), projected)
        super().activate(projected, choices, weights, out)

    def combine(self, results: Tensor, choices: Tensor, weights: Tensor, out: Tensor) -> None:
        first, *rest = results.unflatten(0, weights.shape).unbind(1)
        self.kernels.activate("identity", first, None, out)
        for each in rest:
            self.kernels.add(out, each)


class Llama4(Llama):
    stacking = Stacking(transposed=True)

    def attention(self, name: str, index: int) -> Attention:
        tuned = self.config.attn_temperature_tuning and not self.rope(index)
        temperature = self.temperature if tuned else None
        return replace(
            super().attention(name, index),
            chunked=bool(self.window(index)),
            temperature=temperature,
        )

    def window(self, index: int) -> int | None:
        is_chunked = self.config.layer_types[index] == "chunked_attention"
        return self.config.attention_chunk_size if is_chunked else None

    def rope(self, index: int) -> Rope | None:
        if not self.config.no_rope_layers[index]:  # Despite its name, 1 means that it has RoPE.
            return None
        rope = self.rope_for(self.config.rope_parameters, self.heads(index).size)
        return replace(rope, interleaved=True)

    def head_norms(self, name: str, index: int) -> tuple[HeadNorm, ...]:
        """They have no weights, so it is all one that they come before RoPE here."""
        norm = HeadNorm(self.context, None, self.heads(index).size, self.config.rms_norm_eps)
        return (norm, norm) if self.config.use_qk_norm and self.rope(index) else ()

    @cached_property
    def temperature(self) -> Temperature:
        positions = torch.arange(self.context.sequence_tokens, device=self.rank.place)
        steps = (positions + 1) // self.config.floor_scale
        return Temperature.of(self.config.attn_scale, steps, self.heads(0).size)

    def mlp(self, layer: str, index: int) -> Feed:
        config, context, name = self.config, self.context, f"{layer}.feed_forward"
        if index not in config.moe_layers:
            return self.dense(name, config.intermediate_size_mlp)
        choice = config.num_local_experts, config.num_experts_per_tok, SigmoidRouting()
        router = SigmoidRouter(context, f"{name}.router", self.width, *choice)
        sizes = self.width, config.intermediate_size
        return SharedExpert(
            InputWeightedExperts(context, f"{name}.experts", router, *sizes, self.activation),
            self.dense(f"{name}.shared_expert", config.intermediate_size),
        )
