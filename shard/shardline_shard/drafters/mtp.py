"""Multi-token prediction (DeepSeek-V3, arXiv 2412.19437): a layer that a model was trained with.

It is one more of its target's layers, in the same checkpoint, and shares its embedding and output.
Where a checkpoint has several, the first makes every draft.
"""

from copy import copy
from typing import NamedTuple

from torch import Tensor

from shardline_shard.drafters.head import Head, tap
from shardline_shard.errors import StartError
from shardline_shard.layers.context import Context
from shardline_shard.layers.linear import ColumnLinear
from shardline_shard.models.deepseek_v3 import DeepSeekMoe
from shardline_shard.models.interface import Config, Model
from shardline_shard.models.qwen3_5 import Qwen3_5
from shardline_shard.weights.partitions import whole


class _Names(NamedTuple):
    layer: str
    token_norm: str
    state_norm: str
    projection: str
    norm: str


class Mtp(Head):
    ignorable = ".*"  # The rest of the checkpoint is its target's.

    def __init__(self, context: Context, target: Model) -> None:
        super().__init__(config := target.config, context)
        if isinstance(target, Qwen3_5):
            parts = "layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
            names = _Names(*(f"mtp.{part}" for part in parts))
        elif isinstance(target, DeepSeekMoe):
            parts = "", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm"
            names = _Names(*(f"layers.{config.num_hidden_layers}{part}" for part in parts))
        else:
            raise StartError(
                f"mtp needs a native Qwen3.5, Qwen3-Next, DeepSeek-V3 or GLM-4.5, and the model is "
                f"{config.model_type}"
            )
        checkpoint = context.weights.source.checkpoint
        if not (checkpoint.made_up or checkpoint.has(f"{names.state_norm}.weight")):
            raise StartError(f"the checkpoint has no MTP layer: it lacks {names.state_norm}.weight")

        self.target, self.width, self.output = target, target.width, target.output
        (longer := copy(target)).context = context
        kinds = [*(getattr(config, "layer_types", None) or ()), "full_attention"]
        longer.config = Config(**vars(config) | {"layer_types": kinds})
        self.layers = [longer.layer(names.layer, config.num_hidden_layers)]
        self._tokens, self.norm = target.tokens, longer.rms_norm(names.norm)
        self._token_norm, self._state_norm = map(longer.rms_norm, names[1:3])
        outputs = [(names.projection, whole(self.width))]
        self._project = ColumnLinear(context, outputs, 2 * self.width, bias=False)
        room = context.workspace.private
        self.features, self._residual, self._joined = (room(n * self.width) for n in (1, 1, 2))
        target.norm = tap(target, target.norm, self.features, normed=True)

    def gather(self, tokens: int) -> None:
        """Its target's last norm has done that."""

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        first, second = (joined := self._joined[: len(ids)]).chunk(2, dim=1)
        self.copy(self._token_norm(self._tokens(ids), None), first)
        self.copy(self._state_norm(self.features[: len(ids)], None), second)
        return self.copy(self._project(joined)[0], self._residual), None
