"""A model's config.json, in transformers' current spellings and with its defaults filled in."""

import json
import math
from typing import Any

from shardline_router.checkpoint.overrides import overridden
from shardline_router.checkpoint.remote_code import fetch_code
from shardline_router.checkpoint.repository import Repository
from shardline_router.checkpoint.sizes import MOST_POSITIONS, check_sizes
from shardline_router.errors import StartError

# Transformers has no InternLM2. Its config is Llama's, but for these defaults.
_INTERNLM2 = {"vocab_size": 103168, "pad_token_id": 0, "bias": True}
# With each one's method, and a key that tells it from another tool's file of the same name.
_QUANTIZATION_FILES = {
    "hf_quant_config.json": ("modelopt", "quant_algo"),
    "quantize_config.json": ("gptq", "bits"),
    "quant_config.json": ("awq", "bits"),
}
_STATED_ONCE = "quantization_config", "tie_word_embeddings", "eos_token_id"
_ROPE_NUMBERS = "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"
_AWQ_SPELLINGS = {"w_bit": "bits", "q_group_size": "group_size"}


def read_config(repository: Repository) -> dict[str, Any]:
    return repository.read_settings("config.json")


def load_config(
    repository: Repository, trust_remote_code: bool, overrides: dict[str, Any] | None = None
) -> Any:
    if not repository.has("config.json"):
        raise StartError(
            f"{repository.name} has no config.json, so it is not a transformers model; for a GGUF "
            f"one, name its file or its type, as in {repository.name}:Q4_K_M"
        )
    raw = read_config(repository)
    if quantization := _quantization(raw, repository):
        raw["quantization_config"] = quantization
    if overrides:
        raw = overridden(raw, overrides)
    unsupported = StartError(
        f"{repository.name} has an unsupported architecture: {raw.get('architectures')}, "
        f"model_type {raw.get('model_type')!r}"
    )
    if raw.get("is_encoder_decoder"):
        raise unsupported
    try:
        check_sizes(raw)
        config = _text_model(_build(raw, repository, trust_remote_code), raw)
        _check_rope(getattr(config, "rope_parameters", None) or {})
    except StartError:
        raise
    except Exception as error:
        where = repository.where("config.json") + (" with --hf-overrides" if overrides else "")
        raise StartError(f"{where} is not valid: {error}") from None
    for name in ("vocab_size", "max_position_embeddings"):
        if not (isinstance(size := getattr(config, name, None), int) and size > 0):
            raise StartError(f"{unsupported}, with {name} {size!r:.80}; it must be at least 1")
    return config


def to_json(config: Any) -> str:
    """The same wherever the model is kept, and whichever release of transformers saved it."""
    fields = json.loads(config.to_json_string(use_diff=False))
    for incidental in ("_name_or_path", "transformers_version"):
        fields.pop(incidental, None)
    return json.dumps(fields | {"model_type": config.model_type}, sort_keys=True)


def context_length(config: Any, wanted: int | None) -> int:
    stated: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    # Some configs state the length before scaling, so the scaled one may be asked for. Dynamic
    # scaling gets no such room: past the stated length it would change every cached key.
    longest = stated
    if rope.get("rope_type") in ("linear", "yarn") and rope.get("factor"):
        original = rope.get("original_max_position_embeddings", stated)
        longest = max(stated, int(original * rope["factor"]))
    if wanted and wanted > longest:
        raise StartError(f"--max-model-len is {wanted:,}; the model's limit is {longest:,}")
    if not wanted and stated > MOST_POSITIONS:
        raise StartError(
            f"the model's context has {stated:,} tokens; past {MOST_POSITIONS:,}, give the length "
            "to serve as --max-model-len"
        )
    return wanted or stated


def _check_rope(rope: dict[str, Any]) -> None:
    """Transformers only warns of these, and a shard would crash on them."""
    for name, value in rope.items():
        if isinstance(value, dict):  # for one kind of layer
            _check_rope(value)
        is_needed = name == "rope_theta" or (name in _ROPE_NUMBERS and value is not None)
        if is_needed and not (type(value) in (int, float) and 0 < value < math.inf):
            raise ValueError(f"RoPE's {name} is {value!r:.80}; it must be a number above 0")


def _quantization(raw: dict[str, Any], repository: Repository) -> Any:
    """Older tools use other keys, or a file of their own."""
    if stated := raw.get("quantization_config") or raw.get("compression_config"):
        library = isinstance(stated, dict) and stated.get("quant_library")
        return {"quant_method": library} | stated if library else stated
    repository.fetch("config.json", *_QUANTIZATION_FILES)  # The hub warns where none matches.
    for file, (method, key) in _QUANTIZATION_FILES.items():
        given = repository.read_settings(file)
        given = given["quantization"] if isinstance(given.get("quantization"), dict) else given
        spelled = {_AWQ_SPELLINGS.get(name, name): value for name, value in given.items()}
        if key in spelled:
            return {"quant_method": method} | spelled
    return None


def known_config(raw: dict[str, Any]) -> Any:
    """Of a `model_type` that transformers has."""
    from transformers import AutoConfig, PreTrainedConfig

    return AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(raw))


def _text_model(whole: Any, raw: dict[str, Any]) -> Any:
    """A multimodal config states some things once, for all of its parts."""
    text = whole.get_text_config()
    if text is whole or type(text) is type(whole):
        return text
    text.wrapper_type, text.architectures = whole.model_type, None
    text.dtype = text.dtype or whole.dtype
    for name in _STATED_ONCE:
        if raw.get(name) is not None:
            setattr(text, name, raw[name])
    if "tie_word_embeddings" not in raw and getattr(whole, "tie_word_embeddings", False):
        text.tie_word_embeddings = True
    return text


def _build(raw: dict[str, Any], repository: Repository, trust_remote_code: bool) -> Any:
    # This takes seconds, so it waits until the ports are bound and the model is found.
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if not isinstance(raw.get("quantization_config") or {}, dict):
        raise TypeError("quantization_config must be an object")
    names = raw.get("architectures") or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise TypeError("architectures must be a list of strings")
    if not all(isinstance(raw.get(key), str | dict | None) for key in ("dtype", "torch_dtype")):
        raise TypeError("dtype must be a string")
    if not isinstance(raw.get("model_type") or "", str):
        raise TypeError("model_type must be a string")
    if raw.get("model_type") == "internlm2":
        return transformers.LlamaConfig(**_INTERNLM2 | raw)
    if raw.get("model_type") == "kimi_k2":  # whose own code is a copy of DeepSeek's
        raw = raw | {"model_type": "deepseek_v3"}
    if raw.get("model_type") == "mistral" and raw.get("layer_types"):  # as transformers has it
        raw = raw | {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
    if raw.get("model_type") in transformers.CONFIG_MAPPING:
        return known_config(raw)
    if reference := (raw.get("auto_map") or {}).get("AutoConfig"):
        fetch_code(repository, reference, trust_remote_code)
        own: Any = get_class_from_dynamic_module(reference, repository.folder)
        return own.from_dict(transformers.PreTrainedConfig._decode_special_floats(raw))
    raise StartError(
        f"{repository.name} has an unknown architecture: {raw.get('architectures')}, "
        f"model_type {raw.get('model_type')!r}"
    )
