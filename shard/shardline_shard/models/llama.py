"""Llama, and the models that share its shape, such as SmolLM2. Most families override one part."""

from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.block import Block, Feed, Mixer
from shardline_shard.layers.context import Context
from shardline_shard.layers.embedding import Embedding, Output, ends
from shardline_shard.layers.linear import ColumnLinear, Part, RowLinear
from shardline_shard.layers.mlp import GATED, MLP
from shardline_shard.layers.norm import HeadNorm, RMSNorm
from shardline_shard.layers.rope import Parameters, Rope, rope_table
from shardline_shard.models.interface import Config, Model
from shardline_shard.weights.partitions import Heads, split_heads


class Llama(Model):
    ignorable = r".*rotary_emb\.inv_freq"
    end_names = "embed_tokens", "lm_head"
    attention_type = Attention
    norm_offset = 0  # what its norms add to their stored weights
    rotates_part = False  # whether it heeds a partial_rotary_factor

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.width = config.hidden_size
        self._ropes: dict[str, Rope] = {}
        self.tokens, self.output = self.ends()
        own = self.own_layers("layers", config.num_hidden_layers)
        self.layers = [self.layer(f"layers.{index}", index) for index in own]
        self.norm = self.rms_norm("norm")

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        return self.tokens(ids), None

    def ends(self) -> tuple[Embedding, Output]:
        entries, tied = self.config.vocab_size, self.config.tie_word_embeddings
        return ends(self.context, self.end_names, entries, self.width, tied)

    def layer(self, name: str, index: int) -> Block:
        return Block(
            self.rms_norm(f"{name}.input_layernorm"),
            self.mixer(name, index),
            self.rms_norm(f"{name}.post_attention_layernorm"),
            self.mlp(name, index),
        )

    def mixer(self, layer: str, index: int) -> Mixer:
        return self.attention(f"{layer}.self_attn", index)

    def attention(self, name: str, index: int) -> Attention:
        context, heads = self.context, self.heads(index)
        qkv_bias, out_bias = self.attention_biases()
        qkv = ColumnLinear(context, self.projections(name, index), self.width, qkv_bias)
        out = RowLinear(context, f"{name}.o_proj", heads.queries, self.width, out_bias)
        window, scales = self.window(index), context.weights.kv_scales(name)
        rope, norms = self.rope(index), self.head_norms(name, index)
        return self.attention_type(
            context, heads, qkv, out, rope, window=window, norms=norms, kv_scales=scales
        )

    def heads(self, index: int) -> Heads:
        config, rank = self.config, self.rank
        queries, kv = config.num_attention_heads, config.num_key_value_heads
        size = getattr(config, "head_dim", None) or self.width // queries
        return split_heads(queries, kv, size, rank.index, rank.size)

    def projections(self, name: str, index: int) -> list[Part]:
        heads = self.heads(index)
        partitions = {"q_proj": heads.queries, "k_proj": heads.kv, "v_proj": heads.kv}
        return [(f"{name}.{part}", partition) for part, partition in partitions.items()]

    def head_norms(self, name: str, index: int) -> tuple[HeadNorm, ...]:
        return ()

    def rope(self, index: int) -> Rope | None:
        return self.rope_for(self.config.rope_parameters, self.heads(index).size)

    def rope_for(self, parameters: Parameters, head_size: int) -> Rope:
        """Layers with the same parameters share a table."""
        if parameters.get("partial_rotary_factor", 1) != 1 and not self.rotates_part:
            raise StartError("a partial_rotary_factor other than 1 is not supported")
        if (key := repr((parameters, head_size))) not in self._ropes:
            lengths = self.context.sequence_tokens, self.config.max_position_embeddings
            factors = getattr(self.config, "rope_frequency_factors", None)
            table = rope_table(parameters, head_size, *lengths, factors)
            self._ropes[key] = Rope(table.to(self.rank.place))
        return self._ropes[key]

    def attention_biases(self) -> tuple[bool, bool]:
        """Whether q, k and v have them, and whether the output does."""
        return self.config.attention_bias, self.config.attention_bias

    def window(self, index: int) -> int | None:
        return None

    def mlp(self, layer: str, index: int) -> Feed:
        return self.dense(f"{layer}.mlp", self.config.intermediate_size)

    def dense(self, name: str, inner: int) -> MLP:
        names, bias = [f"{name}.{part}" for part in GATED], getattr(self.config, "mlp_bias", False)
        return MLP(self.context, names, self.width, inner, self.activation, bias)

    @property
    def activation(self) -> str:
        return str(self.config.hidden_act)

    def rms_norm(self, name: str) -> RMSNorm:
        return RMSNorm(self.context, name, self.width, self.config.rms_norm_eps, self.norm_offset)

    def query_and_key_norms(self, name: str, index: int) -> tuple[HeadNorm, ...]:
        heads = self.heads(index)
        form = heads.size, self.config.rms_norm_eps, self.norm_offset
        return tuple(
            HeadNorm(self.context, f"{name}.{x}_norm", *form, len(own // heads.size))
            for x, own in (("q", heads.queries), ("k", heads.kv))
        )


def window_by_layer_type(config: Config, index: int) -> int | None:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    if (kind := config.layer_types[index]) not in windows:
        raise StartError(f"layer_types has {kind!r}, which is not supported")
    if kind == "sliding_attention" and config.sliding_window is None:
        raise StartError(f"layer_types has {kind!r}, but no sliding_window is in use")
    return windows[kind]
