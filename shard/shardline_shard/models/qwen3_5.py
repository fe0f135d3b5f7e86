"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the rest."""

from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.block import Feed, Mixer
from shardline_shard.layers.caches import Cache
from shardline_shard.layers.delta_net import DeltaHeads, GatedDeltaNet
from shardline_shard.layers.experts import Experts, SharedExpert
from shardline_shard.layers.linear import ColumnLinear, Part
from shardline_shard.layers.routing import SoftmaxRouter
from shardline_shard.models.llama import Llama
from shardline_shard.weights.partitions import Partition, split, whole


class GatedAttention(Attention):
    def __call__(self, x: Tensor, cache: Cache) -> Tensor:
        q, gate, k, v = self.qkv(x)
        self.write(q, k, v, cache)
        self.context.rank.kernels.activate("sigmoid", gate, self.read(q, cache), gate)
        return self.out(gate)


class Qwen3_5(Llama):
    ignorable = r"mtp\..*"
    norm_offset, rotates_part = 1, True
    attention_type, head_norms = GatedAttention, Llama.query_and_key_norms

    def projections(self, name: str, index: int) -> list[Part]:
        heads, (_, *kv) = self.heads(index), super().projections(name, index)
        return [*_by_head(f"{name}.q_proj", heads.queries // heads.size, [heads.size] * 2), *kv]

    def mixer(self, layer: str, index: int) -> Mixer:
        config, context, name = self.config, self.context, f"{layer}.linear_attn"
        if (kind := config.layer_types[index]) == "full_attention":
            return super().mixer(layer, index)
        sharing, spare = divmod(config.linear_num_value_heads, config.linear_num_key_heads)
        if kind != "linear_attention" or config.hidden_act != "silu" or spare:
            raise StartError(
                f"layer_types has {kind!r}; only linear_attention is supported, with silu and "
                "equally many value heads to each key head"
            )
        keys = split(config.linear_num_key_heads, self.rank.index, self.rank.size)
        heads = DeltaHeads(keys, sharing, config.linear_key_head_dim, config.linear_value_head_dim)
        inputs, strengths = self.delta_projections(name, heads)
        projections = (
            ColumnLinear(context, inputs, self.width, False),
            ColumnLinear(context, strengths, self.width, False, role="delicate", scores=True),
        )
        taps, eps = config.linear_conv_kernel_dim, config.rms_norm_eps
        return GatedDeltaNet(context, name, heads, projections, self.width, taps, eps)

    def delta_projections(self, name: str, heads: DeltaHeads) -> tuple[list[Part], list[Part]]:
        gate = f"{name}.in_proj_z", heads.values * heads.value_size
        strengths: list[Part] = [(f"{name}.in_proj_{part}", heads.values) for part in "ba"]
        return [(f"{name}.in_proj_qkv", *heads.channels()), gate], strengths


class Qwen3_5Moe(Qwen3_5):
    def mlp(self, layer: str, index: int) -> Feed:
        config, context, name = self.config, self.context, f"{layer}.mlp"
        normalize = config.model_type != "qwen3_next" or config.norm_topk_prob
        choice = config.num_experts, config.num_experts_per_tok, normalize
        router = SoftmaxRouter(context, f"{name}.gate", self.width, *choice)
        sizes, gate = (self.width, config.moe_intermediate_size), f"{name}.shared_expert_gate"
        return SharedExpert(
            Experts(context, f"{name}.experts", router, *sizes, self.activation),
            self.dense(f"{name}.shared_expert", config.shared_expert_intermediate_size),
            ColumnLinear(
                context, [(gate, whole(1))], self.width, False, role="delicate", scores=True
            ),
        )


class Qwen3Next(Qwen3_5Moe):
    """It stores the same projections fused, head by head."""

    def delta_projections(self, name: str, heads: DeltaHeads) -> tuple[list[Part], list[Part]]:
        inputs = _by_head(f"{name}.in_proj_qkvz", heads.keys, [sum(heads.sizes), heads.sizes[2]])
        return inputs, _by_head(f"{name}.in_proj_ba", heads.keys, [heads.sharing] * 2)

    def mlp(self, layer: str, index: int) -> Feed:
        config = self.config
        is_dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        return (Llama if is_dense or not config.num_experts else Qwen3_5Moe).mlp(self, layer, index)


def _by_head(name: str, heads: Partition, sizes: list[int]) -> list[Part]:
    """The results of a projection that stores, for each head in turn, a stretch of each."""
    step, total = sum(sizes), heads.total * sum(sizes)
    return [
        (
            name,
            *(
                whole(len(h) * size).within(h.start * step + sum(sizes[:n]) * len(h), total)
                for h in heads.each()
            ),
        )
        for n, size in enumerate(sizes)
    ]
