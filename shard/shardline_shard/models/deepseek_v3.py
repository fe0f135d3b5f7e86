"""DeepSeek-V3, and Kimi K2: latent attention, and many small experts beside a shared one."""

import math
from dataclasses import replace

from shardline_kernels import SigmoidRouting
from shardline_shard.errors import StartError
from shardline_shard.layers.block import Feed, Mixer
from shardline_shard.layers.context import Context
from shardline_shard.layers.experts import Experts, SharedExpert
from shardline_shard.layers.latent_attention import Expansion, LatentAttention, LatentHeads
from shardline_shard.layers.linear import ColumnLinear, Part, RowLinear
from shardline_shard.layers.norm import HeadNorm, RMSNorm
from shardline_shard.layers.routing import SigmoidRouter
from shardline_shard.models.interface import Config
from shardline_shard.models.llama import Llama
from shardline_shard.weights.partitions import split, whole

_LATENT_EPS = 1e-6  # whatever the config's


class DeepSeekMoe(Llama):
    """Its experts, with ordinary attention."""

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        # Layers past the last are for multi-token prediction.
        first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 1) or 1
        self.ignorable += rf"|layers\.({'|'.join(map(str, range(first, first + count)))})\..*"

    def mlp(self, layer: str, index: int) -> Feed:
        config, context, name = self.config, self.context, f"{layer}.mlp"
        if index < config.first_k_dense_replace:
            return super().mlp(layer, index)
        for field, only in ("scoring_func", "sigmoid"), ("moe_layer_freq", 1):
            if getattr(config, field, only) != only:
                raise StartError(f"a {field} other than {only} is not supported")
        count, inner = config.n_routed_experts, config.moe_intermediate_size
        bias = f"{name}.gate.e_score_correction_bias", whole(count)
        rule = SigmoidRouting(
            context.weights.tensor(lambda checkpoint: checkpoint.read(*bias), count),
            groups=config.n_group,
            kept=config.topk_group,
            normalize=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
        )
        active = config.num_experts_per_tok
        router = SigmoidRouter(context, f"{name}.gate", self.width, count, active, rule)
        return SharedExpert(
            Experts(context, f"{name}.experts", router, self.width, inner, self.activation),
            self.dense(f"{name}.shared_experts", inner * config.n_shared_experts),
        )


class DeepSeekV3(DeepSeekMoe):
    def mixer(self, layer: str, index: int) -> Mixer:
        config, context, name = self.config, self.context, f"{layer}.self_attn"
        own = split(config.num_attention_heads, self.rank.index, self.rank.size)
        sizes = config.qk_nope_head_dim, config.qk_rope_head_dim
        heads = LatentHeads(own, config.kv_lora_rank, *sizes, config.v_head_dim)
        compressed: list[Part] = [
            (f"{name}.kv_a_proj_with_mqa", whole(heads.latent + heads.rotated))
        ]
        if rank := config.q_lora_rank:
            compressed.append((f"{name}.q_a_proj", whole(rank)))
        queries = f"{name}.q_b_proj" if rank else f"{name}.q_proj", own * sum(sizes)
        rope, bias = self.rope_for(config.rope_parameters, heads.rotated), config.attention_bias
        return LatentAttention(
            context,
            heads,
            ColumnLinear(context, compressed, self.width, bias),
            HeadNorm(context, f"{name}.kv_a_layernorm", heads.latent, _LATENT_EPS),
            RMSNorm(context, f"{name}.q_a_layernorm", rank, _LATENT_EPS) if rank else None,
            ColumnLinear(context, [queries], rank or self.width, bias=False),
            Expansion(context, f"{name}.kv_b_proj", heads),
            RowLinear(context, f"{name}.o_proj", own * heads.value, self.width, bias),
            replace(rope, interleaved=bool(config.rope_interleave)),
            scale=sum(sizes) ** -0.5 * self._yarn_gain() ** 2,
        )

    def _yarn_gain(self) -> float:
        rope = self.config.rope_parameters
        if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
            return 1
        return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1)))
