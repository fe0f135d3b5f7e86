"""GPT-2. Its checkpoints store each matrix as `[inputs, outputs]`, and q, k and v as one."""

from torch import Tensor

from shardline_kernels import Placement
from shardline_shard.layers.activation import Activation
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.embedding import Embedding
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.layers.norm import LayerNorm
from shardline_shard.layers.rank import Rank
from shardline_shard.models.interface import Config
from shardline_shard.weights.shares import Heads, split, split_heads


class Layer:
    def __init__(self, config: Config, rank: Rank, index: int, heads: Heads) -> None:
        name, hidden, eps = f"h.{index}", config.n_embd, config.layer_norm_epsilon
        inner = split(config.n_inner or 4 * hidden, rank.index, rank.size)
        qkv = [(f"{name}.attn.c_attn", heads.queries.in_block(block, 3)) for block in range(3)]
        stored = {"bias": True, "transposed": True}
        scale = heads.size**-0.5 if config.scale_attn_weights else 1
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1

        self.attention_norm = LayerNorm(rank, f"{name}.ln_1", hidden, eps)
        self.qkv = ColumnLinear(rank, qkv, hidden, **stored)
        self.attention = Attention(rank, heads, scale)
        self.out = RowLinear(rank, f"{name}.attn.c_proj", heads.queries, hidden, **stored)

        self.mlp_norm = LayerNorm(rank, f"{name}.ln_2", hidden, eps)
        self.up = ColumnLinear(rank, [(f"{name}.mlp.c_fc", inner)], hidden, **stored)
        self.activation = Activation(rank, config.activation_function, len(inner))
        self.down = RowLinear(rank, f"{name}.mlp.c_proj", inner, hidden, **stored)

    def __call__(self, residual: Tensor, partial: Tensor, at: Placement, cache: Tensor) -> Tensor:
        x = self.attention_norm(residual, partial)
        partial = self.out(self.attention(self.qkv(x), at, cache))
        x = self.mlp_norm(residual, partial)
        return self.down(self.activation(*self.up(x)))


class GPT2:
    prefix = "transformer."
    ignorable = r"lm_head\.weight|h\.\d+\.attn\.(masked_)?bias"  # the latter are causal masks

    def __init__(self, config: Config, rank: Rank) -> None:
        vocabulary, hidden, heads = config.vocab_size, config.n_embd, config.n_head
        self.heads = split_heads(heads, heads, hidden // heads, rank.index, rank.size)

        self.tokens = self.output = Embedding(rank, "wte", vocabulary, hidden)
        if not config.tie_word_embeddings:
            self.output = Embedding(rank, "lm_head", vocabulary, hidden)
        self.positions = Embedding(rank, "wpe", config.n_positions, hidden)
        self.layers = [Layer(config, rank, index, self.heads) for index in range(config.n_layer)]
        self.norm = LayerNorm(rank, "ln_f", hidden, config.layer_norm_epsilon)

    def __call__(self, ids: Tensor, at: Placement, caches: list[Tensor]) -> Tensor:
        residual, partial = self.tokens(ids), self.positions.partial(at.positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            partial = layer(residual, partial, at, cache)
        return self.norm(residual, partial)
