"""An EAGLE-3 head's config, in one form whether EAGLE, SpecForge or speculators saved it."""

import json
from typing import Any

from shardline_router.checkpoint.config import known_config, read_config, to_json
from shardline_router.checkpoint.repository import Repository
from shardline_router.errors import StartError

_TAPS = "eagle_aux_hidden_state_layer_ids"
_UNSUPPORTED = "parallel_drafting", "use_sliding_window", "use_mtp_layernorm"


def is_head(raw: dict[str, Any]) -> bool:
    marks = {"speculators_model_type", "draft_vocab_size", "eagle_config"}
    return bool(marks & raw.keys()) or "eagle3" in str(raw.get("architectures")).lower()


def head_config(repository: Repository, target: Any) -> dict[str, Any]:
    raw = read_config(repository)
    if not raw:
        raise StartError(f"{repository.name} has no config.json, so it is not an EAGLE-3 head")
    try:
        fields = _in_one_form(raw, target)
        fault = _misfit(raw, fields, target)
    except Exception as error:
        raise StartError(f"{repository.where('config.json')} is not valid: {error}") from None
    if fault:
        raise StartError(f"{repository.name} does not fit the model as an EAGLE-3 head: {fault}")
    return fields


def _in_one_form(raw: dict[str, Any], target: Any) -> dict[str, Any]:
    is_speculators = "speculators_model_type" in raw
    layer = {"model_type": "llama"} | (raw["transformer_layer_config"] if is_speculators else raw)
    options = (raw.get("eagle_config") or {}) | {k: v for k, v in raw.items() if v is not None}
    fields: dict[str, Any] = {"mlp_bias": False} | json.loads(to_json(known_config(layer)))
    return fields | {
        "taps": _taps(raw, target) if options.get("use_aux_hidden_state", True) else [],
        "draft_vocab_size": int(options.get("draft_vocab_size") or fields["vocab_size"]),
        "target_hidden_size": options.get("target_hidden_size", fields["hidden_size"]),
        "norm_before_residual": bool(options.get("norm_before_residual", is_speculators)),
        "joint_norm": bool(options.get("norm_before_fc")),
        "fc_norm": bool(options.get("fc_norm")),
        "norm_output": bool(options.get("norm_output")),
        "quantization_config": raw.get("quantization_config"),
        "dtype": options.get("dtype") or options.get("torch_dtype") or fields.get("dtype"),
        "unsupported": [name for name in _UNSUPPORTED if options.get(name)],
    }


def _taps(raw: dict[str, Any], target: Any) -> list[int]:
    """The layers whose inputs it reads. One past the last means that layer's output."""
    layers = target.num_hidden_layers
    if given := raw.get(_TAPS):
        return sorted(map(int, given))
    if nested := (raw.get("eagle_config") or {}).get(_TAPS):
        # SpecForge numbers layers' outputs, and starts at 1. Other tools number their inputs.
        return sorted(int(each) + (nested[0] == 1) for each in nested)
    return sorted([2, layers // 2, layers - 3])


def _misfit(raw: dict[str, Any], head: dict[str, Any], target: Any) -> str:
    layers, taps = target.num_hidden_layers, head["taps"]
    width = head["target_hidden_size"] if taps else head["hidden_size"]
    if (kind := raw.get("speculators_model_type", "eagle3")) != "eagle3":
        return f"it is a speculator of the type {kind!r:.50}"
    if head["model_type"] not in ("llama", "qwen3"):
        return f"its layers are {head['model_type']!r:.50}, and only llama and qwen3 are supported"
    if head["unsupported"]:
        return f"{head['unsupported'][0]} is not supported"
    if width != target.hidden_size:
        return f"it reads hidden states {width} wide, and the model's are {target.hidden_size}"
    if head["vocab_size"] != target.vocab_size:
        return f"it is for {head['vocab_size']:,} tokens, and the model has {target.vocab_size:,}"
    if not 0 < head["draft_vocab_size"] <= target.vocab_size or head["num_hidden_layers"] < 1:
        return "its draft_vocab_size or num_hidden_layers is out of range"
    if taps and not 0 <= taps[0] <= taps[-1] <= layers:
        return f"it reads the layers {taps!s:.100}, and the model has {layers}"
    return ""
