"""Phi-3 and Phi-4: Mistral with its projections stored fused, and with LongRoPE."""

from functools import cached_property

import torch

from shardline_shard.layers.linear import Part
from shardline_shard.layers.mlp import MLP
from shardline_shard.layers.rope import Rope, rope_table
from shardline_shard.models.mistral import Mistral


class Phi3(Mistral):
    rotates_part = True

    def projections(self, name: str, index: int) -> list[Part]:
        heads = self.heads(index)
        queries, kv = heads.queries.total, heads.kv.total
        stretches = (heads.queries, 0), (heads.kv, queries), (heads.kv, queries + kv)
        return [(f"{name}.qkv_proj", own.within(at, queries + 2 * kv)) for own, at in stretches]

    def dense(self, name: str, inner: int) -> MLP:
        names = [f"{name}.{part}_proj" for part in ("gate_up", "gate_up", "down")]
        return MLP(self.context, names, self.width, inner, self.activation)

    def rope(self, index: int) -> Rope | None:
        is_long = self.config.rope_parameters["rope_type"] == "longrope"
        return self.long_rope if is_long else super().rope(index)

    @cached_property
    def long_rope(self) -> Rope:
        """A sequence that outgrows the original context takes other angles at every position."""
        config, longest = self.config, self.context.sequence_tokens
        rope, size, stated = (
            config.rope_parameters,
            self.heads(0).size,
            config.max_position_embeddings,
        )
        original = rope["original_max_position_embeddings"]
        tables = [rope_table(rope, size, min(original, longest), stated, rope["short_factor"])]
        if longest > original:
            self.short_tokens = original
            tables.append(rope_table(rope, size, longest, stated, rope["long_factor"]))
        return Rope(torch.cat(tables).to(self.rank.place), separate=True)
