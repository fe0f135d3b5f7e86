"""Mistral: Llama with a sliding window. Ministral 3 also has Llama 4's temperature."""

from dataclasses import replace
from functools import cached_property

import torch

from shardline_shard.errors import StartError
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.rope import Temperature
from shardline_shard.models.llama import Llama


class Mistral(Llama):
    def attention_biases(self) -> tuple[bool, bool]:
        return False, False

    def window(self, index: int) -> int | None:
        if getattr(self.config, "layer_types", None):
            raise StartError("layer_types is not supported for Mistral")
        window: int | None = self.config.sliding_window
        return window


class Ministral3(Mistral):
    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), temperature=self.temperature)

    @cached_property
    def temperature(self) -> Temperature | None:
        rope = self.config.rope_parameters
        if not (beta := rope.get("llama_4_scaling_beta")):
            return None
        positions = torch.arange(self.context.sequence_tokens, device=self.rank.place)
        steps = positions // rope["original_max_position_embeddings"]
        return Temperature.of(beta, steps, self.heads(0).size)
