"""Any decoder that transformers has, run by its own code."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from shardline_shard.errors import StartError
from shardline_shard.layers.caches import Cache, CacheSpec
from shardline_shard.layers.context import Context
from shardline_shard.layers.embedding import Embedding, Output
from shardline_shard.layers.experts import Experts
from shardline_shard.layers.routing import Choice
from shardline_shard.models.interface import Config, Model, Origin
from shardline_shard.models.wrapped.attention import PagedAttention
from shardline_shard.models.wrapped.layers import GatheredLinear, run_experts
from shardline_shard.models.wrapped.skeleton import PREFIX, Skeleton, shortened
from shardline_shard.models.wrapped.survey import Survey, survey
from shardline_shard.weights.checkpoint import Stored
from shardline_shard.weights.partitions import Slice, split_padded, whole
from shardline_shard.weights.retrained import Tie

_CPU, _META = torch.device("cpu"), torch.device("meta")
_STALE = r"inv_freq", r"position_ids", r"(attn|attention)\.(masked_)?bias"  # once saved as buffers


class TransformersModel(Model):
    prefix, recordable = PREFIX, False

    kind: ClassVar[Any]  # its class in transformers, and its config there
    own_config: ClassVar[Any]
    found: ClassVar[Survey]

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        rank, found = self.rank, self.found
        skeleton = self._skeleton = self.skeleton(rank.dtype, rank.place)
        self.width = skeleton.tokens.embedding_dim
        self._attention = [PagedAttention(rank, call) for call in found.calls]
        self._replace_ends()
        for name, linear in skeleton.linears.items():
            ours = GatheredLinear(context, name, linear, name in found.by_token)
            skeleton.replace(linear.module, ours)
        for name, (module, count, hidden, inner, activation) in skeleton.stacks.items():
            experts = Experts(
                context, name, Choice(count, found.active[name]), hidden, inner, activation
            )
            skeleton.replace(module, partial(run_experts, context, experts))
        skeleton.fill_the_rest(self._copied)
        ignored = getattr(skeleton.net, "_keys_to_ignore_on_load_unexpected", None) or ()
        patterns = (each.removeprefix("^").removeprefix(r"model\.") for each in (*_STALE, *ignored))
        self.ignorable = "|".join(f".*(?:{each.removeprefix('model.')}).*" for each in patterns)

    @classmethod
    def skeleton(cls, dtype: torch.dtype, place: torch.device) -> Skeleton:
        return Skeleton(cls.kind, deepcopy(cls.own_config), dtype, place)

    @classmethod
    def arrange(cls, checkpoint: Stored, config: Config) -> None:
        """Where transformers would rename or fuse tensors as it loads them, it is left to."""
        checkpoint.unstack(cls.stacking)
        skeleton = cls.skeleton(torch.float32, _META)
        matrices = {*skeleton.linears, skeleton.names[skeleton.tokens]}
        matrices |= {f"{name}.0.gate_proj" for name in skeleton.stacks}
        matrices |= set() if skeleton.tied else {skeleton.head_name}
        rest = {
            name
            for name in map(shortened, skeleton.net.state_dict())
            if name.rpartition(".")[0] not in (*matrices, *skeleton.stacks)
        }
        # A quantized matrix's tensors have other endings.
        stored = {*checkpoint.names, *(name.rpartition(".")[0] for name in checkpoint.names)}
        if not matrices | rest <= stored:
            checkpoint.convert(cls._converted)
            checkpoint.unstack(cls.stacking)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [each.cache_spec for each in self._attention]

    def embed(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        return self._tokens(ids.flatten().int()).view(*ids.shape, -1), None

    def __call__(self, ids: Tensor, positions: Tensor, caches: list[Cache]) -> Tensor:
        layers = zip(self._attention, caches, strict=True)

        def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **options: Any) -> Tensor:
            attention, cache = next(layers)
            return attention(q, k, v, cache, options).to(q.dtype)

        hidden = self._skeleton.hidden(attend, ids, positions)
        return (hidden * self.found.logit_scale).to(self.rank.dtype).contiguous()

    def _replace_ends(self) -> None:
        context, rank, skeleton, head = self.context, self.rank, self._skeleton, self._skeleton.head
        names = skeleton.names[skeleton.tokens], skeleton.head_name
        own, scale = split_padded(head.outputs, rank.index, rank.size), self.found.logit_scale
        tied = skeleton.tied and context.weights.tie(
            *(Slice(n, own, whole(self.width)) for n in names)
        )
        entries, tie = skeleton.tokens.num_embeddings, Tie(*names) if tied else None
        self._tokens = Embedding(context, names[0], entries, self.width, role="vocabulary", tie=tie)
        skeleton.replace(skeleton.tokens, lambda ids: self.embed(ids, ids)[0])

        bias = None
        if head.bias:
            name = f"{names[1]}.bias"
            bias = context.weights.tensor(
                lambda stored: stored.read(name, own).float() * scale, len(own)
            )
        table, cap = self._tokens if tied else None, self.found.logit_cap
        self.output = Output(context, names[1], head.outputs, head.inputs, table, cap, bias)

    def _copied(self, name: str, like: Tensor) -> Tensor:
        """A small weight, which every rank holds whole."""
        partitions = [*map(whole, like.shape)]
        return self.context.weights.tensor(
            lambda stored: stored.read(name, *partitions), *like.shape, dtype=like.dtype
        )

    @classmethod
    def _converted(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        dtype = max(tensors.values(), key=Tensor.numel).dtype
        if not dtype.is_floating_point or dtype.itemsize == 1:
            return tensors  # Loading will name the first that it lacks.
        transformers.logging.disable_progress_bar()
        net, report = cls.kind.from_pretrained(
            None,
            config=deepcopy(cls.own_config),
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        made = {n: t for n, t in net.state_dict().items() if n not in report["missing_keys"]}
        for name, stored_shape, _ in report["mismatched_keys"]:
            made[name] = torch.empty(stored_shape, device=_META)
        return made | dict.fromkeys(report["unexpected_keys"], torch.empty(0))


def family_for(config: Config, origin: Origin) -> type[Model]:
    """Refuses a model that it cannot show to run rightly, with none of its weights at hand."""
    try:
        kind, own_config = _classes(config, origin)
        stated, *_ = config.architectures or [kind.__name__]
        if stated.lower() != kind.__name__.lower():
            raise TypeError(f"its architecture is {stated}, and not {kind.__name__}")
        if not kind._can_set_attn_implementation():
            raise TypeError("it does not use the attention interface")
        found = survey(Skeleton(kind, deepcopy(own_config), torch.float32, _CPU), origin.longest)
    except StartError:
        raise
    except Exception as error:  # Code that meets what it cannot work with raises anything.
        why = str(error) if type(error) is TypeError else f"{type(error).__name__}: {error}"
        why = "it makes masks of its own" if "'Mask'" in why else why
        raise StartError(
            f"the model_type {config.model_type!r} is not supported: on the transformers back end, "
            f"{why:.300}"
        ) from None
    members = {"kind": kind, "own_config": own_config, "found": found}
    return type(kind.__name__, (TransformersModel,), members)


def _classes(config: Config, origin: Origin) -> tuple[Any, Any]:
    fields = transformers.PreTrainedConfig._decode_special_floats(deepcopy(vars(config)))
    for ours in "quantization_config", "wrapper_type":
        fields.pop(ours, None)
    if config.model_type in transformers.CONFIG_MAPPING:
        own = transformers.AutoConfig.for_model(**fields)
        if type(own) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise TypeError("it is no causal language model")
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(own)], own
    references = fields.get("auto_map", {})
    if not {"AutoConfig", "AutoModelForCausalLM"} <= references.keys():
        raise TypeError("neither transformers nor the repository has code for it")
    if not origin.trusted:
        raise StartError(
            f"{origin.source} needs its own code, {references['AutoModelForCausalLM']!r:.200}: "
            "read it, then pass --trust-remote-code to the shards too"
        )
    load: Callable[[str], Any] = partial(
        get_class_from_dynamic_module,
        pretrained_model_name_or_path=origin.source,
        revision=origin.revision,
    )
    return load(references["AutoModelForCausalLM"]), load(references["AutoConfig"])(**fields)
