"""The integer weights of compressed-tensors: signed, and either packed or a byte each."""

import torch
from torch import Tensor

from shardline_kernels import IntegerFormat, IntegerRows
from shardline_shard.weights.partitions import Partition, Slice, whole
from shardline_shard.weights.quantized.encoding import (
    FLOATS,
    IntegerEncoding,
    Tensors,
    scale_dtype,
    unpack,
    with_zero_points,
    words_of,
)
from shardline_shard.weights.quantized.gptq import read_order


class CompressedIntegers(IntegerEncoding):
    """Packing has already added the format's zero to codes and zero points."""

    def holds(self, tensors: Tensors, name: str) -> bool:
        packed = tensors.dtype(f"{name}.weight_packed") == torch.int32
        return packed or tensors.dtype(f"{name}.weight") == torch.int8

    def whole_format(self, tensors: Tensors, piece: Slice) -> IntegerFormat:
        name, inputs, bits = f"{piece.name}.weight", piece.inputs.total, 8
        if tensors.dtype(f"{name}_packed"):
            bits = 8 if tensors.shape(f"{name}_packed")[1:] == [-(-inputs // 4)] else 4
        block = self.group_size(tensors, f"{name}_scale", 1, inputs)
        offsets = bool(tensors.dtype(f"{name}_zero_point"))
        dtype = scale_dtype(tensors.dtype(f"{name}_scale"), offsets)
        return IntegerFormat(bits, block, dtype, offsets)

    def whole_rows(self, tensors: Tensors, piece: Slice, format: IntegerFormat) -> IntegerRows:
        name, outputs, inputs = f"{piece.name}.weight", piece.outputs, whole(piece.inputs.total)
        groups = whole(-(-inputs.total // format.block))
        if tensors.dtype(f"{name}_packed"):
            words, wanted = words_of(inputs, format.bits)
            stored = tensors.read(f"{name}_packed", outputs, words, dtypes=(torch.int32,))
            codes = unpack(stored, format.bits)[:, wanted]
        else:
            codes = (
                tensors.read(name, outputs, inputs, dtypes=(torch.int8,)).view(torch.uint8) ^ 128
            )
        scales = _by_group(tensors, f"{name}_scale", outputs, groups, FLOATS)
        zeros = self._zeros(tensors, name, outputs, groups, format) if format.offsets else None
        return IntegerRows(codes, with_zero_points(scales, zeros, format))

    def order(self, tensors: Tensors, piece: Slice) -> Tensor | None:
        name, inputs = f"{piece.name}.weight", piece.inputs.total
        block = self.group_size(tensors, f"{name}_scale", 1, inputs)
        return read_order(tensors, f"{name}_g_idx", inputs, block)

    def _zeros(
        self,
        tensors: Tensors,
        name: str,
        outputs: Partition,
        groups: Partition,
        format: IntegerFormat,
    ) -> Tensor:
        if tensors.dtype(name := f"{name}_zero_point") != torch.int32:
            return _by_group(tensors, name, outputs, groups, (torch.int8,)).int() + format.zero
        words, wanted = words_of(outputs, format.bits)
        stored = tensors.read(name, words, groups, dtypes=(torch.int32,))
        return unpack(stored.T, format.bits)[:, wanted].T


def _by_group(
    tensors: Tensors,
    name: str,
    outputs: Partition,
    groups: Partition,
    dtypes: tuple[torch.dtype, ...],
) -> Tensor:
    if (shape := tensors.shape(name)) in ([], [1], [1, 1]):  # one for the whole tensor
        return tensors.read(name, *map(whole, shape), dtypes=dtypes).expand(len(outputs), 1)
    return tensors.read(name, outputs, groups, dtypes=dtypes)
