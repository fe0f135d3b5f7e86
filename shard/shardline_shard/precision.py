"""The types that a rank computes in."""

from typing import NamedTuple

import torch

from shardline_shard.errors import StartError
from shardline_shard.settings import ComputeSettings


class Precision(NamedTuple):
    matrices: torch.dtype | None  # None keeps each as it is stored, as a quantized one always is
    activations: torch.dtype
    cache: torch.dtype
    # What a CPU's matmuls round their activations to, with weights of floats and of integers.
    float_arithmetic: torch.dtype = torch.float32
    integer_arithmetic: torch.dtype = torch.float32


def uniform(dtype: torch.dtype, settings: ComputeSettings) -> Precision:
    """For the GPU's kernels, which have one type for all but a cache of FP8."""
    name = str(dtype).removeprefix("torch.")
    for flag, given, others in [
        ("--activation-dtype", settings.activation_dtype, ["auto"]),
        ("--kv-cache-dtype", settings.kv_cache_dtype, ["auto", "fp8"]),
    ]:
        if given not in (name, *others):
            raise StartError(
                f"{flag} is {given}; the GPU's kernels compute in {name} here (--dtype), so use "
                f"{' or '.join(others)}"
            )
    return Precision(
        dtype, dtype, torch.float8_e4m3fn if settings.kv_cache_dtype == "fp8" else dtype
    )
