"""Llama, and the models that share its shape, such as SmolLM2."""

from torch import Tensor

from shardline_kernels import Placement
from shardline_shard.layers.activation import Activation
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.embedding import Embedding
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.layers.norm import RMSNorm
from shardline_shard.layers.rank import Rank
from shardline_shard.layers.rope import rope_table
from shardline_shard.models.interface import Config
from shardline_shard.weights.shares import Heads, split, split_heads


class Layer:
    def __init__(self, config: Config, rank: Rank, name: str, heads: Heads, rope: Tensor) -> None:
        hidden, eps = config.hidden_size, config.rms_norm_eps
        inner = split(config.intermediate_size, rank.index, rank.size)
        qkv = [
            (f"{name}.self_attn.q_proj", heads.queries),
            (f"{name}.self_attn.k_proj", heads.kv),
            (f"{name}.self_attn.v_proj", heads.kv),
        ]
        gate_up = [(f"{name}.mlp.gate_proj", inner), (f"{name}.mlp.up_proj", inner)]

        bias = config.attention_bias
        self.attention_norm = RMSNorm(rank, f"{name}.input_layernorm", hidden, eps)
        self.qkv = ColumnLinear(rank, qkv, hidden, bias)
        self.attention = Attention(rank, heads, heads.size**-0.5, rope)
        self.out = RowLinear(rank, f"{name}.self_attn.o_proj", heads.queries, hidden, bias)

        bias = config.mlp_bias
        self.mlp_norm = RMSNorm(rank, f"{name}.post_attention_layernorm", hidden, eps)
        self.gate_up = ColumnLinear(rank, gate_up, hidden, bias)
        self.activation = Activation(rank, config.hidden_act, len(inner))
        self.down = RowLinear(rank, f"{name}.mlp.down_proj", inner, hidden, bias)

    def __call__(
        self, residual: Tensor, partial: Tensor | None, at: Placement, cache: Tensor
    ) -> Tensor:
        x = self.attention_norm(residual, partial)
        partial = self.out(self.attention(self.qkv(x), at, cache))
        x = self.mlp_norm(residual, partial)
        return self.down(self.activation(*self.gate_up(x)))


class Llama:
    prefix = "model."
    ignorable = r"lm_head\.weight|.*rotary_emb\.inv_freq"

    def __init__(self, config: Config, rank: Rank) -> None:
        vocabulary, hidden, head_size = config.vocab_size, config.hidden_size, config.head_dim
        self.heads = split_heads(
            config.num_attention_heads, config.num_key_value_heads, head_size, rank.index, rank.size
        )
        rope = rope_table(
            config.rope_parameters, head_size, rank.sequence_tokens, config.max_position_embeddings
        ).to(rank.place)

        self.tokens = self.output = Embedding(rank, "embed_tokens", vocabulary, hidden)
        if not config.tie_word_embeddings:
            self.output = Embedding(rank, "lm_head", vocabulary, hidden)
        self.layers = [
            Layer(config, rank, f"layers.{index}", self.heads, rope)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = RMSNorm(rank, "norm", hidden, config.rms_norm_eps)

    def __call__(self, ids: Tensor, at: Placement, caches: list[Tensor]) -> Tensor:
        residual, partial = self.tokens(ids), None
        for layer, cache in zip(self.layers, caches, strict=True):
            partial = layer(residual, partial, at, cache)
        return self.norm(residual, partial)
