"""GGUF's metadata as a config.json and a generation_config.json.

Transformers has the tables of names. Its loader needs torch, which the router does not load, and
leaves out what is added here.
"""

from collections import Counter
from typing import Any

import numpy as np

from shardline_protos.gguf_header import FLOAT_TYPES, Header
from shardline_router.checkpoint.gguf.files import GgufFile
from shardline_router.errors import StartError

Json = dict[str, Any]

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gpt2": "gpt2",
}
_MORE_NAMES = {
    "rope.dimension_count": None,
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_GPT2_NAMES = {"context_length": "n_positions", "feed_forward_length": "n_inner"}
_YARN_NAMES = {
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "attention_factor": "attn_factor",
    "truncate": "truncate",
}
_NEEDED = "block_count", "context_length", "embedding_length", "attention.head_count"
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# A file names one end token, or a few. llama.cpp also stops at these, and so files rely on it.
_ENDS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<end_of_turn>",
}
_GEMMA2_27B_LAYERS = 46
_MOST_FACTOR_BYTES = 1 << 14  # RoPE has a factor for each pair in a head.
# Those that are used here. Transformers checks the others, which only pass through.
_TYPES = {"split.count": int, "tokenizer.ggml.tokens": list, "tokenizer.ggml.token_type": list}


def check_types(metadata: Json, title: str) -> None:
    for key, kind in _TYPES.items():
        if key in metadata and not isinstance(metadata[key], kind):
            raise StartError(f"{title} is damaged: {key} is {metadata[key]!r:.80}")


def config_of(header: Header, holders: dict[str, GgufFile], title: str) -> Json:
    from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

    architecture, tensors = header.metadata.get("general.architecture"), header.tensors
    if not isinstance(architecture, str) or architecture not in _MODEL_TYPES:
        raise StartError(
            f"{title} has the architecture {architecture!r:.80}, which is not supported in a GGUF "
            f"file; these are: {', '.join(_MODEL_TYPES)}"
        )
    own = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}
    for key in _NEEDED:
        if not isinstance(own.get(key), int) or own[key] < 1:
            raise StartError(f"{title} is damaged: {architecture}.{key} is {own.get(key)!r:.80}")
    if not (table := tensors.get("token_embd.weight")):
        raise StartError(f"{title} has no tensor token_embd.weight, so it is not a language model")

    kind = _MODEL_TYPES[architecture]
    names = GGUF_CONFIG_MAPPING[kind] | (_GPT2_NAMES if kind == "gpt2" else _MORE_NAMES)
    config = {names[key]: value for key, value in own.items() if isinstance(names.get(key), str)}
    config |= {
        "model_type": "mixtral" if kind == "llama" and own.get("expert_count") else kind,
        "vocab_size": table.shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
        **_types(header),
    }
    if kind != "gpt2":
        config.pop("rope_theta", None)
        config = _defaults(kind, own, header) | config | _rope(own, header, holders)
        if own.get("rope.dimension_count", config["head_dim"]) != config["head_dim"]:
            raise StartError(f"{title} rotates only part of each head, which is not supported")
    return config


def generation_config_of(metadata: Json) -> Json:
    tokens = metadata.get("tokenizer.ggml.tokens", [])
    kinds = metadata.get("tokenizer.ggml.token_type", [])
    stated = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    ends = [
        i
        for i, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
        if token in _ENDS and kind != 1
    ]
    sampling = {ours: metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    return sampling | {"eos_token_id": [i for i in stated if isinstance(i, int)] + ends}


def _types(header: Header) -> Json:
    """By the type that takes up most of the file."""
    sizes = Counter[str]()
    for tensor in header.tensors.values():
        sizes[tensor.type] += tensor.bytes
    for kind, _ in sizes.most_common():
        if kind not in FLOAT_TYPES:
            return {
                "dtype": "bfloat16",
                "quantization_config": {"quant_method": "gguf", "type": kind},
            }
    return {
        "dtype": {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}[
            max(sizes, key=sizes.__getitem__)
        ]
    }


def _defaults(kind: str, own: Json, header: Header) -> Json:
    heads = own["attention.head_count"]
    plain_size = own["embedding_length"] // heads
    defaults = {"num_key_value_heads": heads, "head_dim": plain_size}
    if kind != "qwen2":  # which always has them
        defaults["attention_bias"] = "blk.0.attn_q.bias" in header.tensors
    if kind == "llama":
        defaults["mlp_bias"] = "blk.0.ffn_up.bias" in header.tensors
    if kind == "qwen3_moe":
        defaults["norm_topk_prob"] = True
    if kind == "gemma2":  # No file says, and llama.cpp too tells by the depth.
        is_largest = own["block_count"] == _GEMMA2_27B_LAYERS
        head_size = own.get("attention.key_length", plain_size)
        defaults["query_pre_attn_scalar"] = plain_size if is_largest else head_size
    return defaults


def _rope(own: Json, header: Header, holders: dict[str, GgufFile]) -> Json:
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10_000.0)}
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    if factor and (kind := own.get("rope.scaling.type", "linear")) != "none":
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            original = own.get("rope.scaling.original_context_length", own["context_length"])
            rope["original_max_position_embeddings"] = original
            rope |= {
                name: own[key]
                for name, theirs in _YARN_NAMES.items()
                if (key := f"rope.scaling.yarn_{theirs}") in own
            }
    if not (factors := header.tensors.get("rope_freqs.weight")):
        return {"rope_parameters": rope}
    if factors.type != "F32" or factors.bytes > _MOST_FACTOR_BYTES:
        raise StartError(
            f"{holders[factors.name].path} is damaged: {factors.name} is {factors.type} of shape "
            f"{list(factors.shape)}"
        )
    values = np.frombuffer(holders[factors.name].read(factors.offset, factors.bytes), "<f4")
    return {"rope_parameters": rope, "rope_frequency_factors": values.tolist()}
