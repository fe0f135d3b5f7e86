"""MXFP4 and NVFP4, as compressed-tensors and ModelOpt store them: two values to a byte.

The kernels double FP4's values to make them integers, so the scales are halved.
"""

import torch
from torch import Tensor

from shardline_kernels import IntegerFormat, IntegerRows
from shardline_shard.weights.partitions import Slice, whole
from shardline_shard.weights.quantized.encoding import WHOLE_ROW, IntegerEncoding, Tensors, unpack
from shardline_shard.weights.quantized.fp8 import FP8

MXFP4 = IntegerFormat(4, 32, torch.float32, e2m1=True)
NVFP4 = IntegerFormat(4, 16, torch.float16, superblock=WHOLE_ROW, e2m1=True)


def half_of_e8m0(exponents: Tensor) -> Tensor:
    """255 stands for NaN."""
    return torch.exp2(exponents.double() - 128).float().where(exponents != 255, torch.nan)


class Fp4(IntegerEncoding):
    def holds(self, tensors: Tensors, name: str) -> bool:
        return tensors.dtype(_packed(tensors, name)) == torch.uint8

    def whole_format(self, tensors: Tensors, piece: Slice) -> IntegerFormat:
        return NVFP4 if tensors.dtype(f"{piece.name}.weight_scale") == FP8 else MXFP4

    def whole_rows(self, tensors: Tensors, piece: Slice, format: IntegerFormat) -> IntegerRows:
        name, outputs, inputs = f"{piece.name}.weight", piece.outputs, piece.inputs.total
        pairs, blocks = whole(-(-inputs // 2)), whole(-(-inputs // format.block))
        stored = tensors.read(_packed(tensors, piece.name), outputs, pairs, dtypes=(torch.uint8,))
        codes = unpack(stored, 4)[:, :inputs]
        scales = tensors.read(f"{name}_scale", outputs, blocks, dtypes=(FP8, torch.uint8))[
            ..., None
        ]
        if format == MXFP4:
            return IntegerRows(codes, half_of_e8m0(scales))
        divides = bool(tensors.dtype(f"{name}_global_scale"))
        name += "_global_scale" if divides else "_scale_2"
        factor = tensors.read(name, *(whole(1) for _ in tensors.shape(name))).float()
        factor = 0.5 / factor if divides else 0.5 * factor
        return IntegerRows(codes, scales.half(), factor.expand(len(outputs), 1, 1))


def _packed(tensors: Tensors, name: str) -> str:
    return f"{name}.weight_packed" if tensors.dtype(f"{name}.weight_packed") else f"{name}.weight"
