"""Gemma 3: Gemma 2 with norms on heads in place of a cap, and a RoPE for each kind of layer."""

from dataclasses import replace

from shardline_shard.layers.attention import Attention
from shardline_shard.layers.rope import Rope
from shardline_shard.models.gemma2 import Gemma2


class Gemma3(Gemma2):
    head_norms = Gemma2.query_and_key_norms

    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), softcap=None)

    def rope(self, index: int) -> Rope:
        parameters = self.config.rope_parameters[self.config.layer_types[index]]
        return self.rope_for(parameters, self.heads(index).size)
