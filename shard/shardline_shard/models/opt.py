"""OPT. Its norms come before each half of a layer or after, and its embeddings may be narrower."""

from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.block import Block
from shardline_shard.layers.caches import Cache
from shardline_shard.layers.context import Context
from shardline_shard.layers.embedding import Embedding, ends
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.layers.mlp import MLP
from shardline_shard.layers.norm import LayerNorm, NoNorm
from shardline_shard.models.interface import Config, Model
from shardline_shard.weights.partitions import split_heads, whole

_EPS = 1e-5
_FIRST_POSITION = 2


class NormsAfter(Block):
    """Its norms work in place."""

    def __call__(self, residual: Tensor, _: Tensor | None, cache: Cache) -> None:
        self.attention_norm(residual, self.attention(residual, cache))
        self.mlp_norm(residual, self.mlp(residual))


class OPT(Model):
    prefix = r"(model\.)?decoder\."

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        if not config.layer_norm_elementwise_affine:
            raise StartError("layer_norm_elementwise_affine must be true")
        self.width, narrow = config.hidden_size, config.word_embed_proj_dim
        count, positions = config.num_attention_heads, config.max_position_embeddings
        self.heads = split_heads(count, count, self.width // count, self.rank.index, self.rank.size)

        self.tokens, self.output = ends(
            context,
            ("embed_tokens", "lm_head"),
            config.vocab_size,
            narrow,
            config.tie_word_embeddings,
        )
        self.positions = Embedding(
            context,
            "embed_positions",
            positions + _FIRST_POSITION,
            self.width,
            offset=_FIRST_POSITION,
        )
        self.widen = self.narrow = None
        if narrow != self.width:  # These are small, so each rank holds them whole.
            self.widen = ColumnLinear(context, [("project_in", whole(self.width))], narrow, False)
            self.narrow = ColumnLinear(context, [("project_out", whole(narrow))], self.width, False)
        own = self.own_layers("layers", config.num_hidden_layers)
        self.layers = [self.layer(f"layers.{index}") for index in own]
        self.sum = self.norm = NoNorm(context)
        if config.do_layer_norm_before and not config._remove_final_layer_norm:
            self.norm = LayerNorm(context, "final_layer_norm", self.width, _EPS)

    def layer(self, name: str) -> Block:
        config, context = self.config, self.context
        width, heads, bias = self.width, self.heads, config.enable_bias
        after = not config.do_layer_norm_before
        parts = [(f"{name}.self_attn.{letter}_proj", heads.queries) for letter in "qkv"]
        qkv = ColumnLinear(context, parts, width, bias)
        out = RowLinear(context, f"{name}.self_attn.out_proj", heads.queries, width, bias)
        names = f"{name}.fc1", f"{name}.fc2"
        return (NormsAfter if after else Block)(
            LayerNorm(context, f"{name}.self_attn_layer_norm", width, _EPS, in_place=after),
            Attention(context, heads, qkv, out),
            LayerNorm(context, f"{name}.final_layer_norm", width, _EPS, in_place=after),
            MLP(context, names, width, config.ffn_dim, config.activation_function, bias),
        )

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        partial = self.tokens.partial(ids)
        partial = self.widen(partial)[0] if self.widen else partial
        return self.sum(self.positions(positions), partial), None

    def finish(self, residual: Tensor, partial: Tensor | None) -> Tensor:
        hidden = super().finish(residual, partial)
        return self.narrow(hidden)[0] if self.narrow else hidden
