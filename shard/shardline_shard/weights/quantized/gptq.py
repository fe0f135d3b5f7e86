"""GPTQ and AWQ. Both store a matrix as `[inputs, outputs]`, with zero points packed by output."""

from abc import abstractmethod

import torch
from torch import Tensor

from shardline_kernels import IntegerFormat, IntegerRows
from shardline_shard.errors import StartError
from shardline_shard.weights.partitions import Partition, Slice, whole
from shardline_shard.weights.quantized.encoding import (
    IntegerEncoding,
    Tensors,
    scale_dtype,
    unpack,
    with_zero_points,
    words_of,
)

_WORDS = (torch.int32,)


class _ZeroPoints(IntegerEncoding):
    def holds(self, tensors: Tensors, name: str) -> bool:
        return bool(tensors.dtype(f"{name}.qweight"))

    def whole_format(self, tensors: Tensors, piece: Slice) -> IntegerFormat:
        scales, outputs = f"{piece.name}.scales", whole(piece.outputs.total)
        block = self.group_size(tensors, scales, 0, piece.inputs.total)
        bits, groups = self.bits(tensors, piece), whole(-(-piece.inputs.total // block))
        offsets = self.stated.offsets
        if not offsets:  # Some tools say so of any file.
            zeros = self.zeros(tensors, piece.name, groups, outputs, bits)
            offsets = bool((zeros != 1 << bits - 1).any())
        return IntegerFormat(bits, block, scale_dtype(tensors.dtype(scales), offsets), offsets)

    def whole_rows(self, tensors: Tensors, piece: Slice, format: IntegerFormat) -> IntegerRows:
        name, groups = piece.name, whole(-(-piece.inputs.total // format.block))
        scales = tensors.read(f"{name}.scales", groups, piece.outputs).T
        zeros = self.zeros(tensors, name, groups, piece.outputs, format.bits).T
        planes = with_zero_points(scales, zeros if format.offsets else None, format)
        return IntegerRows(self.codes(tensors, piece, format.bits), planes)

    def bits(self, tensors: Tensors, piece: Slice) -> int:
        return self.stated.bits

    @abstractmethod
    def codes(self, tensors: Tensors, piece: Slice, bits: int) -> Tensor:
        """`[outputs, all inputs]`."""

    @abstractmethod
    def zeros(
        self, tensors: Tensors, name: str, groups: Partition, outputs: Partition, bits: int
    ) -> Tensor:
        """`[groups, outputs]`."""


class Awq(_ZeroPoints):
    def codes(self, tensors: Tensors, piece: Slice, bits: int) -> Tensor:
        return self._read(
            tensors, f"{piece.name}.qweight", whole(piece.inputs.total), piece.outputs
        ).T

    def zeros(
        self, tensors: Tensors, name: str, groups: Partition, outputs: Partition, bits: int
    ) -> Tensor:
        return self._read(tensors, f"{name}.qzeros", groups, outputs)

    def _read(self, tensors: Tensors, name: str, rows: Partition, outputs: Partition) -> Tensor:
        """A word holds its four even outputs, and then its four odd ones."""
        words, wanted = words_of(outputs, 4)
        fields = unpack(tensors.read(name, rows, words, dtypes=_WORDS), 4)
        return fields.view(len(rows), len(words), 2, 4).mT.flatten(1)[:, wanted]


class Gptq(_ZeroPoints):
    def __init__(self, stated: IntegerFormat, zeros_less_one: bool, borrows: bool) -> None:
        super().__init__(stated)
        self._zeros_less_one, self._borrows = zeros_less_one, borrows

    def bits(self, tensors: Tensors, piece: Slice) -> int:
        """A config's `dynamic` may give a layer another width."""
        words, inputs = tensors.shape(f"{piece.name}.qweight")[:1], piece.inputs.total
        return next((b for b in (4, 8) if words == [-(-inputs * b // 32)]), self.stated.bits)

    def codes(self, tensors: Tensors, piece: Slice, bits: int) -> Tensor:
        words, wanted = words_of(whole(piece.inputs.total), bits)
        stored = tensors.read(f"{piece.name}.qweight", words, piece.outputs, dtypes=_WORDS)
        return unpack(stored.T, bits)[:, wanted]

    def zeros(
        self, tensors: Tensors, name: str, groups: Partition, outputs: Partition, bits: int
    ) -> Tensor:
        words, wanted = words_of(outputs, bits)
        stored = tensors.read(f"{name}.qzeros", groups, words, dtypes=_WORDS)
        if self._zeros_less_one and self._borrows:
            return unpack(stored + (0x11111111 if bits == 4 else 0x01010101), bits)[:, wanted]
        return (unpack(stored, bits)[:, wanted] + int(self._zeros_less_one)) & (1 << bits) - 1

    def order(self, tensors: Tensors, piece: Slice) -> Tensor | None:
        inputs = piece.inputs.total
        block = self.group_size(tensors, f"{piece.name}.scales", 0, inputs)
        return read_order(tensors, f"{piece.name}.g_idx", inputs, block)


def read_order(tensors: Tensors, name: str, inputs: int, block: int) -> Tensor | None:
    if not tensors.dtype(name):
        return None
    order = tensors.read(name, whole(inputs), dtypes=(torch.int32, torch.int64)).long()
    if (order == -1).all():  # as compressed-tensors once wrote none
        return None
    in_runs = torch.arange(inputs) // block
    if not torch.equal(order.sort().values, in_runs):
        raise StartError(f"{tensors.where(name)} is damaged: its groups are not of {block} inputs")
    return None if torch.equal(order, in_runs) else order
