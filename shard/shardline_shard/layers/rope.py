"""Rotary position embeddings. Each kind of scaling slows some of the frequencies by a factor."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline_kernels import Batch, Kernels
from shardline_shard.errors import StartError

Parameters = dict[str, Any]  # a config's `rope_parameters`


@dataclass(frozen=True)
class Rope:
    """It turns as much of each head as its table is wide."""

    table: Tensor
    interleaved: bool = False
    separate: bool = False  # whether the kernel that fills the cache cannot do it on its way

    def fuses(self, head_size: int) -> bool:
        return self.table.shape[1] == head_size and not (self.interleaved or self.separate)

    def __call__(self, kernels: Kernels, x: Tensor, head_size: int, batch: Batch) -> None:
        turned = x.unflatten(1, (x.shape[1] // head_size, head_size))[..., : self.table.shape[1]]
        kernels.rotate(turned, self.table, batch, self.interleaved, turned)


@dataclass(frozen=True)
class Temperature:
    """Llama 4 sharpens attention far into a context, by scaling each query."""

    table: Tensor  # of rotations by no angle, so that RoPE's kernel can apply it

    @classmethod
    def of(cls, beta: float, steps: Tensor, head_size: int) -> "Temperature":
        """`steps` has, for each position, how many times the original context lies before it."""
        scales = (1 + beta * steps.float().log1p())[:, None].expand(-1, math.gcd(head_size // 2, 8))
        return cls(torch.cat([scales, torch.zeros_like(scales)], dim=1))

    def __call__(self, kernels: Kernels, q: Tensor, batch: Batch) -> None:
        Rope(self.table)(kernels, q, self.table.shape[1], batch)


def rope_table(
    rope: Parameters,
    head_size: int,
    positions: int,
    stated_length: int,
    factors: list[float] | None = None,
) -> Tensor:
    """`[positions, rotated size]`: cosines, then sines. In float32, as the models were trained.

    LongRoPE, and a GGUF file's Llama 3, give their scaling as `factors`, one for each frequency.
    """
    turned = int(head_size * (rope.get("partial_rotary_factor") or 1))
    if rope["rope_type"] != "proportional":  # which keeps the whole head's frequencies and pairs
        head_size = turned
    frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size)
    frequencies[-(-turned // 2) :] = 0
    if factors:
        frequencies = frequencies / torch.tensor(factors)
    factor, magnitude = rope.get("factor") or 1, 1.0
    slowed: Tensor | float  # how far each frequency moves towards its scaled value, from 0 to 1
    match rope["rope_type"]:
        case "default" | "dynamic":  # Dynamic scaling only starts past the length that is served.
            slowed = 0
        case "linear" | "proportional":
            slowed = 1
        case "llama3":
            turns = frequencies * rope["original_max_position_embeddings"] / math.tau
            slowed = 1 - _ramp(turns, rope["low_freq_factor"], rope["high_freq_factor"])
        case "yarn":
            factor = rope["factor"] or stated_length / rope["original_max_position_embeddings"]
            slowed, magnitude = _yarn_ramp(rope, head_size), _yarn_magnitude(rope, factor)
        case "longrope" if factors:
            slowed, magnitude = 0, _longrope_magnitude(rope, stated_length)
        case other:
            raise StartError(f"RoPE scaling {other!r} is not supported for this model")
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


def _longrope_magnitude(rope: Parameters, stated_length: int) -> float:
    original = rope["original_max_position_embeddings"]
    factor = max(rope.get("factor") or stated_length / original, 1)
    return float(rope.get("attention_factor") or math.sqrt(1 + math.log(factor, original)))
