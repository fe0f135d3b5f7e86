"""Weights that are small integers times a scale. Every such file format is one of these, exactly.

The arithmetic here is plain torch. It defines what the tuned kernels must do.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 32
"""Columns are stored so many at a time."""

E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""FP4's values, doubled."""


@dataclass(frozen=True)
class IntegerFormat:
    """An unsigned code for each weight, and a scale for each `block` of an output's columns.

    A weight is `scale * (code - zero)`, or with `offsets`, `scale * code + offset`, or with `e2m1`,
    `scale * E2M1[code]`. A `superblock` of columns has a further float32 factor for its scales, and
    one for its offsets.

    Column i multiplies input i, unless the weight is `gathered`: then it has that many columns, and
    says which input each one takes.
    """

    bits: int  # 4, 5, 6 or 8
    block: int  # a multiple of 16
    scale_dtype: torch.dtype = torch.float16  # or float32, or int8
    offsets: bool = False
    superblock: int = 0  # a multiple of the block
    e2m1: bool = False
    gathered: int = 0

    @property
    def zero(self) -> int:
        return 1 << self.bits - 1

    @property
    def planes(self) -> int:
        """Scales, and perhaps offsets."""
        return 1 + self.offsets

    def columns(self, inputs: int) -> int:
        return self.gathered or inputs + -inputs % CHUNK

    def blocks(self, inputs: int) -> int:
        return -(-self.columns(inputs) // self.block)

    def superblocks(self, inputs: int) -> int:
        return -(-self.columns(inputs) // self.superblock) if self.superblock else 0

    def row_bytes(self, inputs: int) -> int:
        scales = self.blocks(inputs) * self.scale_dtype.itemsize + 4 * self.superblocks(inputs)
        return self.columns(inputs) * self.bits // 8 + self.planes * scales


class IntegerRows(NamedTuple):
    """Some outputs of a weight. Each tensor may have any strides."""

    codes: Tensor  # uint8 [outputs, columns]
    scales: Tensor  # [outputs, blocks, planes]
    superscales: Tensor | None = None  # [outputs, superblocks, planes]
    sources: Tensor | None = None  # int32 [columns]: each one's input, or -1 for none


@dataclass(frozen=True)
class IntegerMatrix:
    """`count` weights of `[outputs, inputs]`, in the layout of the backend that made them."""

    format: IntegerFormat
    outputs: int
    inputs: int
    count: int
    codes: Tensor
    scales: Tensor
    superscales: Tensor  # empty if the format has none, like the next
    sources: Tensor  # [count, columns]
    arithmetic: torch.dtype = torch.float32  # what a CPU rounds activations to


def dequantize(format: IntegerFormat, rows: IntegerRows, inputs: int) -> Tensor:
    """Float32 `[outputs, inputs]`."""
    columns = torch.arange(rows.codes.shape[1], device=rows.codes.device)
    scales = rows.scales.float()[:, columns // format.block]
    if format.superblock and rows.superscales is not None:
        scales = scales * rows.superscales[:, columns // format.superblock]
    if format.offsets:
        values = scales[..., 0] * rows.codes + scales[..., 1]
    elif format.e2m1:
        values = scales[..., 0] * columns.new_tensor(E2M1)[rows.codes.long()]
    else:
        values = scales[..., 0] * (rows.codes.float() - format.zero)
    if not format.gathered or rows.sources is None:
        return values[:, :inputs]
    spread = values.new_zeros(len(values), inputs + 1)  # The last takes those with no input.
    spread[:, rows.sources.long()] = values
    return spread[:, :inputs]


def quantize(rows: Tensor, bits: int) -> IntegerRows:
    """Float32 `[outputs, columns]`, in `IntegerFormat(bits, CHUNK)`, of 4 or 8 bits.

    A block's largest weight, with its sign, sets the scale. At 4 bits, several scales near that are
    tried, and the one with the least error is kept. Large weights count for more in the error.
    """
    blocks, zero = rows.unflatten(1, (-1, CHUNK)), 1 << bits - 1

    def levels(scales: Tensor) -> Tensor:
        return torch.nan_to_num(blocks / scales, 0, 0, 0).round().clamp(-zero, zero - 1)

    peaks = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))
    scales = peaks / -zero
    if bits == 4:
        best = torch.zeros_like(peaks)
        importance = blocks.square() + blocks.square().mean(2, keepdim=True)
        for trial in range(16):
            tried = levels(peaks / -(7 + trial / 8))
            along = (importance * tried * blocks).sum(2, keepdim=True)
            fitted = along / (importance * tried * tried).sum(2, keepdim=True)
            better = fitted * along > best
            scales, best = fitted.where(better, scales), (fitted * along).where(better, best)
    scales = scales.half()
    return IntegerRows((levels(scales.float()) + zero).flatten(1).to(torch.uint8), scales)
