"""Rotary position tables. Each kind of scaling slows some of the frequencies by a factor."""

import math
from typing import Any

import torch
from torch import Tensor

from shardline_shard.errors import StartError

Parameters = dict[str, Any]  # a config's `rope_parameters`


def rope_table(
    rope: Parameters,
    head_size: int,
    positions: int,
    stated_length: int,
    factors: list[float] | None = None,
) -> Tensor:
    """`[positions, head_size]`: cosines, then sines. In float32, as the models were trained.

    A GGUF file gives Llama 3's scaling as `factors`, one for each frequency.
    """
    if rope.get("partial_rotary_factor", 1) != 1:
        raise StartError("a partial_rotary_factor other than 1 is not supported")
    frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size)
    if factors:
        frequencies = frequencies / torch.tensor(factors)
    factor, magnitude = rope.get("factor") or 1, 1.0
    slowed: Tensor | float  # how far each frequency moves towards its scaled value, from 0 to 1
    match rope["rope_type"]:
        case "default" | "dynamic":  # Dynamic scaling only starts past the length that is served.
            slowed = 0
        case "linear":
            slowed = 1
        case "llama3":
            turns = frequencies * rope["original_max_position_embeddings"] / math.tau
            slowed = 1 - _ramp(turns, rope["low_freq_factor"], rope["high_freq_factor"])
        case "yarn":
            factor = rope["factor"] or stated_length / rope["original_max_position_embeddings"]
            slowed, magnitude = _yarn_ramp(rope, head_size), _yarn_magnitude(rope, factor)
        case other:
            raise StartError(
                f"RoPE scaling {other!r} is not supported; linear, dynamic, llama3 and yarn are"
            )
    frequencies = frequencies * (1 - slowed) + frequencies / factor * slowed
    angles = torch.arange(positions)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * magnitude


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    return ((x - start) / (end - start or 1e-3)).clamp(0, 1)


def _yarn_ramp(rope: Parameters, head_size: int) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return head_size / 2 * math.log(wavelength / math.tau, rope["rope_theta"])

    start = pair_that_makes(rope.get("beta_fast") or 32)
    end = pair_that_makes(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    return _ramp(torch.arange(head_size // 2), max(start, 0), min(end, head_size - 1))


def _yarn_magnitude(rope: Parameters, factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    gain = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + gain * rope["mscale"]) / (1 + gain * rope["mscale_all_dim"]))
    return 1 + gain
