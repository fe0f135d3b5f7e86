"""What a reader of one way of storing a quantized matrix must do."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardline_kernels import Format, IntegerFormat, IntegerRows
from shardline_shard.errors import StartError
from shardline_shard.weights.partitions import Partition, Slice
from shardline_shard.weights.quantized.columns import Columns

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

AnyFormat = Format | IntegerFormat


class Rows(NamedTuple):
    """`[outputs, inputs]` of a matrix. FP8 ones have a scale for each row and block of inputs."""

    values: Tensor
    scales: Tensor | None = None


class Tensors(Protocol):
    def dtype(self, name: str) -> torch.dtype | None:
        """None if there is no such tensor."""

    def shape(self, name: str) -> list[int]: ...

    def read(
        self, name: str, *partitions: Partition, dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> Tensor: ...

    def where(self, name: str) -> str:
        """With its file, for messages."""


class Encoding(ABC):
    @abstractmethod
    def typical(self, piece: Slice) -> AnyFormat:
        """Its likely format, from the config alone."""

    @abstractmethod
    def holds(self, tensors: Tensors, name: str) -> bool:
        """Configs list exceptions in many ways, so the files are left to say."""

    @abstractmethod
    def format(self, tensors: Tensors, piece: Slice) -> AnyFormat: ...

    @abstractmethod
    def rows(self, tensors: Tensors, piece: Slice) -> Rows | IntegerRows: ...

    def order(self, tensors: Tensors, piece: Slice) -> Tensor | None:
        """Each input's block, where blocks are not runs of inputs (act-order)."""
        return None


class IntegerEncoding(Encoding):
    """A subclass reads whole rows, and this takes a rank's inputs from them."""

    def __init__(self, stated: IntegerFormat) -> None:
        self.stated = stated

    @abstractmethod
    def whole_format(self, tensors: Tensors, piece: Slice) -> IntegerFormat: ...

    @abstractmethod
    def whole_rows(self, tensors: Tensors, piece: Slice, format: IntegerFormat) -> IntegerRows: ...

    def typical(self, piece: Slice) -> IntegerFormat:
        return Columns(self.stated, piece.inputs).format

    def format(self, tensors: Tensors, piece: Slice) -> IntegerFormat:
        return self._columns(tensors, piece).format

    def rows(self, tensors: Tensors, piece: Slice) -> IntegerRows:
        columns = self._columns(tensors, piece)
        return columns.take(self.whole_rows(tensors, piece, columns.whole))

    def group_size(self, tensors: Tensors, scales: str, dimension: int, inputs: int) -> int:
        """By the number of scales, since layers may differ from what the config states."""
        shape = tensors.shape(scales)
        groups = shape[dimension] if len(shape) == 2 else 1
        for size in WHOLE_ROW, self.stated.block, inputs // max(groups, 1):
            if size and size % 16 == 0 and -(-inputs // size) == groups:
                return size
        raise StartError(
            f"{tensors.where(scales)} has {groups} groups for {inputs} inputs; the size of a group "
            "must be a multiple of 16"
        )

    def _columns(self, tensors: Tensors, piece: Slice) -> Columns:
        whole = self.whole_format(tensors, piece)
        return Columns(whole, piece.inputs, self.order(tensors, piece))


WHOLE_ROW = 1 << 30
"""The block of a weight that has one scale for each output."""


def unpack(words: Tensor, bits: int) -> Tensor:
    """Each integer's fields of 4 or 8 bits, lowest first, end to end along the last dimension."""
    fields = words.reshape(-1).contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 0xF, fields >> 4], dim=1)
    return fields.view(*words.shape[:-1], words.shape[-1] * words.itemsize * 8 // bits)


def words_of(fields: Partition, bits: int) -> tuple[Partition, slice]:
    """The int32s that hold these fields, and where they are among all that those hold."""
    each = 32 // bits
    words = Partition(fields.start // each, -(-fields.stop // each), -(-fields.total // each))
    return words, slice(fields.start % each, fields.start % each + len(fields))


def with_zero_points(scales: Tensor, zeros: Tensor | None, format: IntegerFormat) -> Tensor:
    """`[outputs, blocks, planes]`. A 16-bit scale times a zero point is exact in float32."""
    scales = scales.to(format.scale_dtype)
    return scales[..., None] if zeros is None else torch.stack([scales, -scales * zeros], dim=2)


def scale_dtype(stored: torch.dtype | None, offsets: bool) -> torch.dtype:
    return torch.float16 if stored == torch.float16 and not offsets else torch.float32
