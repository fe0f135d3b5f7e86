"""GPT-2. Its checkpoints store each matrix as `[inputs, outputs]`, and q, k and v as one."""

from torch import Tensor

from shardline_shard.layers.attention import Attention
from shardline_shard.layers.block import Block
from shardline_shard.layers.context import Context
from shardline_shard.layers.embedding import Embedding, ends
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.layers.mlp import MLP
from shardline_shard.layers.norm import LayerNorm
from shardline_shard.models.interface import Config, Model
from shardline_shard.weights.partitions import split_heads


class GPT2(Model):
    prefix = r"transformer\."
    ignorable = r"h\.\d+\.attn\.(masked_)?bias"  # causal masks

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.width, count = config.n_embd, config.n_head
        self.heads = split_heads(count, count, self.width // count, self.rank.index, self.rank.size)

        self.tokens, self.output = ends(
            context, ("wte", "lm_head"), config.vocab_size, self.width, config.tie_word_embeddings
        )
        self.positions = Embedding(context, "wpe", config.n_positions, self.width)
        self.layers = [self.layer(index) for index in self.own_layers("h", config.n_layer)]
        self.norm = LayerNorm(context, "ln_f", self.width, config.layer_norm_epsilon)

    def layer(self, index: int) -> Block:
        config, context = self.config, self.context
        name, width, heads = f"h.{index}", self.width, self.heads
        parts = [(f"{name}.attn.c_attn", heads.queries.in_block(block, 3)) for block in range(3)]
        qkv = ColumnLinear(context, parts, width, bias=True, transposed=True)
        out = RowLinear(
            context, f"{name}.attn.c_proj", heads.queries, width, bias=True, transposed=True
        )
        scale = heads.size**-0.5 if config.scale_attn_weights else 1
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        names, inner = (f"{name}.mlp.c_fc", f"{name}.mlp.c_proj"), config.n_inner or 4 * width
        return Block(
            LayerNorm(context, f"{name}.ln_1", width, config.layer_norm_epsilon),
            Attention(context, heads, qkv, out, scale=scale),
            LayerNorm(context, f"{name}.ln_2", width, config.layer_norm_epsilon),
            MLP(
                context, names, width, inner, config.activation_function, bias=True, transposed=True
            ),
        )

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.tokens(ids), self.positions.partial(positions)
