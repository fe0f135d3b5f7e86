"""EAGLE-3 (Li, Wei, Zhang and Zhang, arXiv 2503.01840).

It mixes the residual from three depths of its target. Its first layer attends over that and the
next token's embedding side by side, and it may predict only the commonest tokens.
"""

import torch
from torch import Tensor

from shardline_shard.drafters.head import Head, tap
from shardline_shard.drafters.vocabulary import Remapped
from shardline_shard.errors import StartError
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.block import Block
from shardline_shard.layers.context import Context
from shardline_shard.layers.embedding import Embedding, Output
from shardline_shard.layers.linear import ColumnLinear, RowLinear
from shardline_shard.layers.norm import HeadNorm
from shardline_shard.models.interface import Config, Model
from shardline_shard.models.llama import Llama
from shardline_shard.weights.checkpoint import Checkpoint, Stored
from shardline_shard.weights.partitions import whole


def tap_layers(target: Model, config: Config) -> Tensor:
    """Has the target, or the stage of it that is here, leave the residuals that a head reads."""
    if not isinstance(target, Llama):
        raise StartError(
            f"an EAGLE-3 head cannot read this {target.config.model_type} model's hidden states: "
            "it needs a native family built like Llama"
        )
    tapped, count = target.carry(len(config.taps) * target.width), target.config.num_hidden_layers
    layers = dict(zip(range(count)[target.context.stage.layers], target.layers, strict=True))
    for boundary, part in zip(config.taps, tapped.split(target.width, dim=1), strict=False):
        if boundary == count:
            target.norm = tap(target, target.norm, part, normed=False)
        elif layer := layers.get(boundary):
            layer.attention_norm = tap(target, layer.attention_norm, part, normed=False)
    return tapped


class Eagle3(Head, Llama):
    """The router has put its config in one form, whichever it was published in."""

    ignorable = r"t2d|.*rotary_emb\.inv_freq"

    def __init__(self, config: Config, context: Context, target: Model, tapped: Tensor) -> None:
        """`tapped` is from `tap_layers`."""
        assert isinstance(target, Llama)
        self.target, self._borrowed = target, target.tokens
        self.recycles_normed, self._tapped = config.norm_output, tapped
        super().__init__(config, context)
        room, taps = context.workspace.private, config.taps
        self.features, self._residual, self._joined = (room(n * self.width) for n in (1, 1, 2))
        self._token_norm = self.rms_norm("layers.0.input_layernorm")
        self._state_norm = self.rms_norm("layers.0.hidden_norm")
        if not taps:  # It reads the last state alone, as it is.
            target.norm = tap(target, target.norm, self.features, normed=True)
            return
        width, eps = len(taps) * target.width, config.rms_norm_eps
        self._joint_norm = (
            HeadNorm(context, "input_norm", width, eps) if config.joint_norm else None
        )
        self._tap_norms = [
            HeadNorm(context, f"fc_norm.{n}", target.width, eps)
            for n in range(len(taps) * config.fc_norm)
        ]
        self._mix = ColumnLinear(context, [("fc", whole(self.width))], width, bias=False)

    @classmethod
    def arrange(cls, checkpoint: Stored, config: Config) -> None:
        checkpoint.rename("midlayer.", "layers.0.")

    def gather(self, tokens: int) -> None:
        if not (taps := self.config.taps):
            return
        tapped = self._tapped[:tokens]
        if self._joint_norm:
            self._joint_norm(tapped)
        for norm, part in zip(self._tap_norms, tapped.chunk(len(taps), dim=1), strict=False):
            norm(part)
        self.copy(self._mix(tapped)[0], self.features)

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        features, (first, second) = self.features[: len(ids)], self._joined.chunk(2, dim=1)
        self.copy(self._token_norm(self.tokens(ids), None), first)
        self.copy(normed := self._state_norm(features, None), second)
        start = normed if self.config.norm_before_residual else features
        return self.copy(start, self._residual), None

    def ends(self) -> tuple[Embedding, Output]:
        """Where it has none of its own, it uses its target's."""
        config, context, target = self.config, self.context, self.target
        has, entries = context.weights.source.checkpoint.has, config.draft_vocab_size
        vocabulary, can_borrow = target.output.partition.total, self.width == target.width
        tokens = self._borrowed.unscaled()
        if has("embed_tokens.weight") or not can_borrow:
            tokens = Embedding(context, "embed_tokens", vocabulary, self.width, role="vocabulary")
        if entries == vocabulary and can_borrow and not has("lm_head.weight"):
            return tokens, target.output
        output = Output(context, "lm_head", entries, self.width)
        if entries == vocabulary and not has("d2t"):
            return tokens, output

        def target_ids(checkpoint: Checkpoint) -> Tensor:
            ids = torch.arange(entries) + checkpoint.indices("d2t", entries)
            if ids.min() < 0 or ids.max() >= vocabulary:
                raise StartError(f"d2t leads outside the model's {vocabulary:,} tokens")
            return ids

        ids = context.weights.tensor(target_ids, entries, dtype=torch.int64)
        return tokens, Remapped(context, output, ids, vocabulary)

    def layer(self, name: str, index: int) -> Block:
        if index:
            return super().layer(name, index)
        context, heads, part = self.context, self.heads(0), f"{name}.self_attn"
        qkv_bias, out_bias = self.attention_biases()
        qkv = ColumnLinear(context, self.projections(part, 0), 2 * self.width, qkv_bias)
        out = RowLinear(context, f"{part}.o_proj", heads.queries, self.width, out_bias)
        return Block(
            lambda residual, _: self._joined[: len(residual)],  # `embed` has normed both halves.
            Attention(context, heads, qkv, out, self.rope(0), norms=self.head_norms(part, 0)),
            self.rms_norm(f"{name}.post_attention_layernorm"),
            self.mlp(name, 0),
        )

    def head_norms(self, name: str, index: int) -> tuple[HeadNorm, ...]:
        return self.query_and_key_norms(name, index) if self.config.model_type == "qwen3" else ()
