"""Applies --hf-overrides to a config.json, whichever spelling of RoPE each of them uses."""

import math
from typing import Any

from shardline_router.errors import StartError

Fields = dict[str, Any]

_SCALING = "rope_scaling", "rope_parameters"
# What a model keeps under any scaling. Older configs have these beside the scaling, not in it.
_UNSCALED = "rope_theta", "partial_rotary_factor"
_NUMBERS = *_UNSCALED, "factor", "original_max_position_embeddings"


def overridden(raw: Fields, overrides: Fields) -> Fields:
    """A part, such as `text_config`, is changed field by field. Any other value is replaced."""
    parts = {name for name, value in raw.items() if _is_part(name, value)}
    if "text_config" in overrides and "text_config" not in parts:  # All of this model is text.
        rest = {name: value for name, value in overrides.items() if name != "text_config"}
        return overridden(raw, rest | _object("text_config", overrides["text_config"]))
    own = {name: value for name, value in overrides.items() if name not in parts}
    changes = {name: _object(name, overrides[name]) for name in parts & overrides.keys()}
    if "text_config" in parts:
        # Nothing would read these at the top of a multimodal config.
        lowered = {n: v for n, v in own.items() if n not in raw or n in raw["text_config"]}
        lowered.pop("model_type", None)
        changes["text_config"] = lowered | changes.get("text_config", {})
        own = {name: value for name, value in own.items() if name in raw}
    return _changed(raw, own) | {name: overridden(raw[name], changes[name]) for name in changes}


def _is_part(name: str, value: Any) -> bool:
    return name.endswith("_config") and name != "quantization_config" and isinstance(value, dict)


def _changed(raw: Fields, changes: Fields) -> Fields:
    _check_numbers(changes)
    result = raw | changes
    if not changes.keys() & {*_SCALING, *_UNSCALED}:
        return result
    stated, wanted = (each.get(_SCALING[0]) or each.get(_SCALING[1]) for each in (raw, changes))
    if changes.keys() & _SCALING:
        wanted = _object("the RoPE scaling", wanted or {"rope_type": "default"})
    wanted = {name: changes[name] for name in _UNSCALED if name in changes} | (wanted or {})
    unscaled = _unscaled(raw.get("rope_parameters") or {})
    rope = _rope(unscaled | (stated or {}), wanted)
    # Gemma 3 takes only the older name to mean "of the layers that have no window".
    is_older = "rope_parameters" not in raw and not _by_layer(rope)
    return {n: v for n, v in result.items() if n not in _SCALING} | {_SCALING[not is_older]: rope}


def _rope(stated: Fields, wanted: Fields) -> Fields:
    """To name a kind of scaling is to replace the model's. Other parameters only adjust it."""
    if _by_layer(wanted):
        layers = stated if _by_layer(stated) else {}
        return layers | {kind: _rope(layers.get(kind) or {}, wanted[kind]) for kind in wanted}
    if _by_layer(stated):  # A window never sees far enough to need scaling.
        return _rope(stated, {"full_attention": wanted})
    _check_numbers(wanted)
    return (_unscaled(stated) if wanted.keys() & {"rope_type", "type"} else stated) | wanted


def _by_layer(rope: Fields) -> bool:
    return bool(rope) and all(isinstance(value, dict) for value in rope.values())


def _unscaled(rope: Fields) -> Fields:
    return {name: rope[name] for name in _UNSCALED if name in rope}


def _object(name: str, value: Any) -> Fields:
    if not isinstance(value, dict):
        raise StartError(f"--hf-overrides: {name} is {value!r:.80}; it must be an object")
    return value


def _check_numbers(fields: Fields) -> None:
    """Transformers only warns of these."""
    for name in _NUMBERS:
        value = fields.get(name, 1)
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise StartError(f"--hf-overrides: {name} is {value!r:.80}; it must be above 0")
