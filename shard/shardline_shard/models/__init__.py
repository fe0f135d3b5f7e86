"""The supported architectures."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardline_shard.errors import StartError
from shardline_shard.models.deepseek_v3 import DeepSeekV3
from shardline_shard.models.gemma2 import Gemma2
from shardline_shard.models.gemma3 import Gemma3
from shardline_shard.models.gemma4 import Gemma4
from shardline_shard.models.glm4_moe import Glm4Moe
from shardline_shard.models.gpt2 import GPT2
from shardline_shard.models.gpt_oss import GptOss
from shardline_shard.models.interface import Config, Model, Origin
from shardline_shard.models.internlm2 import InternLM2
from shardline_shard.models.llama import Llama
from shardline_shard.models.llama4 import Llama4
from shardline_shard.models.mistral import Ministral3, Mistral
from shardline_shard.models.mixtral import Mixtral
from shardline_shard.models.opt import OPT
from shardline_shard.models.phi3 import Phi3
from shardline_shard.models.qwen2 import Qwen2
from shardline_shard.models.qwen3 import Qwen3, Qwen3Moe
from shardline_shard.models.qwen3_5 import Qwen3_5, Qwen3_5Moe, Qwen3Next

log = logging.getLogger(__name__)

# By a config's `model_type`, with the name that its `architectures` has, if it has any.
FAMILIES: dict[str, tuple[str, type[Model]]] = {
    "deepseek_v3": ("DeepseekV3ForCausalLM", DeepSeekV3),
    "gemma2": ("Gemma2ForCausalLM", Gemma2),
    "gemma3_text": ("Gemma3ForCausalLM", Gemma3),
    "gemma4_text": ("Gemma4ForCausalLM", Gemma4),
    "glm4_moe": ("Glm4MoeForCausalLM", Glm4Moe),
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "gpt_oss": ("GptOssForCausalLM", GptOss),
    "internlm2": ("InternLM2ForCausalLM", InternLM2),
    "llama": ("LlamaForCausalLM", Llama),
    "llama4_text": ("Llama4ForCausalLM", Llama4),
    "ministral3": ("Ministral3ForCausalLM", Ministral3),
    "mistral": ("MistralForCausalLM", Mistral),
    "mixtral": ("MixtralForCausalLM", Mixtral),
    "opt": ("OPTForCausalLM", OPT),
    "phi3": ("Phi3ForCausalLM", Phi3),
    "qwen2": ("Qwen2ForCausalLM", Qwen2),
    "qwen3": ("Qwen3ForCausalLM", Qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", Qwen3Moe),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", Qwen3_5),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", Qwen3_5Moe),
    "qwen3_next": ("Qwen3NextForCausalLM", Qwen3Next),
}
# Multimodal models that, given text alone, do just what their text model does.
WRAPPERS = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "llama4",
    "llava",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
)
TOWERS = r"(vision|visual|audio|multi_modal|embed_vision|embed_audio).*"
# Transformers checks their types alone.
_POSITIVE = (
    "hidden_size",
    "num_attention_heads",
    "n_head",
    "num_key_value_heads",
    "decoder_sparse_step",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_conv_kernel_dim",
    "floor_scale",
)
_SIZE = re.compile(r"^(n|num)_|_(size|dim|rank)$")
_BAD_VALUE = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError


def architecture_of(config: Config, implementation: str, origin: Origin) -> type[Model]:
    wrapper = getattr(config, "wrapper_type", None)
    if wrapper and wrapper not in WRAPPERS:
        raise StartError(
            f"the multimodal model_type {wrapper!r} is not supported; these are, for text: "
            f"{', '.join(WRAPPERS)}"
        )
    _check_common_fields(config)
    name, family = FAMILIES.get(config.model_type, (config.model_type, None))
    stated, *_ = config.architectures or [name]
    # The first Llamas were LLaMAs.
    if family and stated.lower() == name.lower() and implementation != "transformers":
        return family
    if implementation == "native" or (family and implementation == "auto"):
        supported = ", ".join(name for name, _ in FAMILIES.values())
        raise StartError(
            f"the architecture {stated} is not supported for model_type {config.model_type!r}; "
            f"these are: {supported}"
        )
    from shardline_shard.models.wrapped.model import family_for  # It imports transformers.

    family = family_for(config, origin)
    if implementation == "auto":
        log.info("%s has no native family, so it runs on transformers' own code", config.model_type)
    return family


@contextmanager
def blaming(config: Config) -> Iterator[None]:
    """For building a model with no memory and no files, where only its config can be at fault."""
    try:
        yield
    except _BAD_VALUE as error:
        log.debug("cannot build the model", exc_info=True)
        sizes = {name: value for name, value in vars(config).items() if _SIZE.search(name)}
        odd = [f"{n} is {v!r:.40}" for n, v in sizes.items() if not (type(v) is int and v > 0)]
        raise StartError(
            f"no {config.model_type} model can be built from this config ({error!r:.200})"
            + (f", in which {', '.join(odd):.400}" if odd else "")
        ) from None


def _check_common_fields(config: Config) -> None:
    if not getattr(config, "is_causal", True):
        raise StartError("is_causal is false, and only causal attention is supported")
    for field in _POSITIVE:
        value = getattr(config, field, None)
        if not (value is None or (isinstance(value, int | float) and value > 0)):
            raise StartError(f"the config's {field} is {value!r:.80}; it must be positive")
    dtype = getattr(torch, str(config.dtype or "float32"), None)
    if not isinstance(dtype, torch.dtype):
        raise StartError(f"the config's dtype is {config.dtype!r:.80}, which torch does not have")
