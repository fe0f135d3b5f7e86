"""Dense FP8 matmuls through torch's `_scaled_mm`, which is cuBLAS or CUTLASS on the FP8 units."""

import torch
from torch import Tensor

from shardline_kernels.gpu import fp8
from shardline_kernels.interface import Matrix

# Up to here one tile of ours holds every token, and its split of the inputs has the whole GPU read
# the weights. Past it, arithmetic decides. `make gpu-check` times both ways.
_MOST_TOKENS_IN_TRITON = 32
_ALIGNMENT = 16


def wins(x: Tensor, weight: Matrix) -> bool:
    """It takes a scale for each token and each output, and writes only bfloat16."""
    return (
        len(x) > _MOST_TOKENS_IN_TRITON
        and weight.format.block >= weight.inputs > 0
        and weight.outputs > 0
        and weight.inputs % _ALIGNMENT == weight.outputs % _ALIGNMENT == 0
        and x.dtype == torch.bfloat16
        and fp8.has_units(x.device)
    )


def scaled_mm(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor) -> None:
    """`out` is dense."""
    assert weight.scales is not None
    values, scales = fp8.quantize(x, weight.inputs)
    torch._scaled_mm(
        values, weight.data[0].T, scales, weight.scales[0], bias, out_dtype=out.dtype, out=out
    )
