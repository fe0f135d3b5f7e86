"""Gemma 4. Its global layers have wider heads, and its last layers may read earlier ones' caches.

Its small models feed each layer an embedding of its own, and one has experts beside each MLP.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from shardline_shard.layers.attention import Attention
from shardline_shard.layers.block import Feed
from shardline_shard.layers.caches import Cache, SharedCache
from shardline_shard.layers.context import Context
from shardline_shard.layers.linear import Part
from shardline_shard.layers.norm import HeadNorm
from shardline_shard.models.gemma2 import Sandwich
from shardline_shard.models.gemma3 import Gemma3
from shardline_shard.models.gemma4_parts import LayerInput, PerLayerInputs, SideExperts
from shardline_shard.models.interface import Config
from shardline_shard.models.llama import Llama
from shardline_shard.weights.partitions import Heads, split_heads, whole


@dataclass
class SharedAttention(Attention):
    """It has queries alone."""

    source: int = 0  # the layer whose keys and values it reads

    @property
    def cache_spec(self) -> SharedCache:
        return SharedCache(self.source)

    def __call__(self, x: Tensor, cache: Cache) -> Tensor:
        assert self.rope
        [q] = self.qkv(x)
        self.norms[0](q)
        self.rope(self.context.rank.kernels, q, self.heads.size, cache.batch)
        return self.out(self.read(q, cache))


@dataclass
class Layer(Sandwich):
    experts: SideExperts | None
    own_input: LayerInput | None
    scalar: Tensor

    def __call__(self, residual: Tensor, _: Tensor | None, cache: Cache) -> None:
        partial = self.attention(self.attention_norm(residual, None), cache)
        self.add(residual, partial, self.attention_result_norm)
        self.rank.collective.all_reduce(update := self.mlp(self.mlp_norm(residual, None)))
        if self.experts:
            self.experts.add_to(residual, update)
        self.rank.kernels.add(residual, self.mlp_result_norm(update, None))
        if self.own_input:
            self.add(residual, self.own_input(residual), self.own_input.norm)
        self.rank.kernels.activate("identity", residual, self.scalar.expand_as(residual), residual)


class Gemma4(Gemma3):
    norm_offset, rotates_part = 0, True

    def __init__(self, config: Config, context: Context) -> None:
        self._first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
        self._inputs = (
            PerLayerInputs(config, context) if config.hidden_size_per_layer_input else None
        )
        if self._inputs:
            self.embeds_in_every_stage = True
            context = replace(context, stage=context.stage._replace(embeds=True))
        super().__init__(config, context)
        sharing = "|".join(map(str, range(self._first_sharing, config.num_hidden_layers)))
        self.ignorable = rf"layers\.({sharing})\.self_attn\.(k_proj|v_proj|k_norm)\..*"

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        embedded = self.tokens(ids)
        if self._inputs:
            self._inputs.compute(ids, embedded)
        return embedded, None

    def layer(self, name: str, index: int) -> Layer:
        config, context, scalar = self.config, self.context, (f"{name}.layer_scalar", whole(1))
        inputs = self._inputs
        return Layer(
            **vars(super().layer(name, index)),
            experts=SideExperts(config, context, name) if config.enable_moe_block else None,
            own_input=LayerInput(config, context, name, index, inputs) if inputs else None,
            scalar=context.weights.tensor(lambda checkpoint: checkpoint.read(*scalar), self.width),
        )

    def attention(self, name: str, index: int) -> Attention:
        attention, kinds = (
            replace(Llama.attention(self, name, index), scale=1),
            self.config.layer_types,
        )
        if index < self._first_sharing:
            return attention
        source = max(n for n in range(self._first_sharing) if kinds[n] == kinds[index])
        fields = {key: value for key, value in vars(attention).items() if not key.startswith("_")}
        fields["kv_scales"] = self.context.weights.kv_scales(f"layers.{source}.self_attn")
        return SharedAttention(**fields, source=source)

    def heads(self, index: int) -> Heads:
        layers = {int(n): own for n, own in (self.config.per_layer_config or {}).items()}
        own, rank = Config(**vars(self.config) | layers.get(index, {})), self.rank
        sizes = own.num_attention_heads, own.num_key_value_heads, own.head_dim
        return split_heads(*sizes, rank.index, rank.size)

    def projections(self, name: str, index: int) -> list[Part]:
        q, k, v = super().projections(name, index)
        keys_are_values = self.config.attention_k_eq_v and not self.window(index)
        return [q] if index >= self._first_sharing else [q, k, k if keys_are_values else v]

    def head_norms(self, name: str, index: int) -> tuple[HeadNorm, ...]:
        names = f"{name}.q_norm", f"{name}.k_norm", None
        size, eps = self.heads(index).size, self.config.rms_norm_eps
        return tuple(
            HeadNorm(self.context, each, size, eps, heads=sum(map(len, own)) // size)
            for each, (_, *own) in zip(names, self.projections(name, index), strict=False)
        )

    def mlp(self, layer: str, index: int) -> Feed:
        is_wide = self.config.use_double_wide_mlp and index >= self._first_sharing
        return self.dense(f"{layer}.mlp", self.config.intermediate_size * (1 + is_wide))
