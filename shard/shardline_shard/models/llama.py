"""Llama, and the models that share its shape, such as SmolLM2. Most families override one part."""

from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.block import Block, Feed
from shardline_shard.layers.context import Context
from shardline_shard.layers.embedding import Embedding, Output, ends
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.layers.mlp import MLP
from shardline_shard.layers.norm import RMSNorm
from shardline_shard.layers.rope import rope_table
from shardline_shard.models.interface import Config, Model
from shardline_shard.weights.partitions import split_heads

GATED = "gate_proj", "up_proj", "down_proj"


class Llama(Model):
    ignorable = r".*rotary_emb\.inv_freq"
    end_names = "embed_tokens", "lm_head"

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        rank, self.width = context.rank, config.hidden_size
        queries, kv = config.num_attention_heads, config.num_key_value_heads
        head_size = getattr(config, "head_dim", None) or self.width // queries
        self.heads = split_heads(queries, kv, head_size, rank.index, rank.size)
        self.rope = rope_table(
            config.rope_parameters,
            head_size,
            context.sequence_tokens,
            config.max_position_embeddings,
            getattr(config, "rope_frequency_factors", None),
        ).to(rank.place)

        self.tokens, self.output = self.ends()
        self.layers = [self.layer(f"layers.{n}", n) for n in range(config.num_hidden_layers)]
        self.norm = self.rms_norm("norm")

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        return self.tokens(ids), None

    def ends(self) -> tuple[Embedding, Output]:
        entries, tied = self.config.vocab_size, self.config.tie_word_embeddings
        return ends(self.context, self.end_names, entries, self.width, tied)

    def layer(self, name: str, index: int) -> Block:
        return Block(
            self.rms_norm(f"{name}.input_layernorm"),
            self.attention(f"{name}.self_attn", index),
            self.rms_norm(f"{name}.post_attention_layernorm"),
            self.mlp(name, index),
        )

    def attention(self, name: str, index: int) -> Attention:
        context, heads = self.context, self.heads
        qkv_bias, out_bias = self.attention_biases()
        partitions = {"q_proj": heads.queries, "k_proj": heads.kv, "v_proj": heads.kv}
        parts = [(f"{name}.{part}", partition) for part, partition in partitions.items()]
        qkv = ColumnLinear(context, parts, self.width, qkv_bias)
        out = RowLinear(context, f"{name}.o_proj", heads.queries, self.width, out_bias)
        window, scales = self.window(index), context.weights.kv_scales(name)
        return Attention(context, heads, qkv, out, self.rope, window=window, kv_scales=scales)

    def attention_biases(self) -> tuple[bool, bool]:
        """Whether q, k and v have them, and whether the output does."""
        return self.config.attention_bias, self.config.attention_bias

    def window(self, index: int) -> int | None:
        return None

    def mlp(self, layer: str, index: int) -> Feed:
        config, names = self.config, [f"{layer}.mlp.{part}" for part in GATED]
        bias = getattr(config, "mlp_bias", False)
        return MLP(
            self.context, names, self.width, config.intermediate_size, config.hidden_act, bias
        )

    def rms_norm(self, name: str) -> RMSNorm:
        return RMSNorm(self.context, name, self.width, self.config.rms_norm_eps)


def window_by_layer_type(config: Config, index: int) -> int | None:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    if (kind := config.layer_types[index]) not in windows:
        raise StartError(f"layer_types has {kind!r}, which is not supported")
    if kind == "sliding_attention" and config.sliding_window is None:
        raise StartError(f"layer_types has {kind!r}, but no sliding_window is in use")
    return windows[kind]
