"""The supported architectures, by the name in a config's `architectures`."""

from shardline_shard.errors import StartError
from shardline_shard.models.gpt2 import GPT2
from shardline_shard.models.interface import Config, Model
from shardline_shard.models.llama import Llama

ARCHITECTURES: dict[str, type[Model]] = {"GPT2LMHeadModel": GPT2, "LlamaForCausalLM": Llama}

# For a config that was saved apart from its model, and so names no architecture.
_BY_MODEL_TYPE = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM"}


def architecture_of(config: Config) -> type[Model]:
    name, *_ = config.architectures or [_BY_MODEL_TYPE.get(config.model_type, config.model_type)]
    if name not in ARCHITECTURES:
        raise StartError(
            f"the architecture {name} is not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    if quantization := getattr(config, "quantization_config", None):
        raise StartError(f"quantization {quantization.get('quant_method')!r} is not supported")
    return ARCHITECTURES[name]
