"""`--quantization`: a checkpoint's matrices, quantized as they are read.

Blocks and scales are those of whole rows, so a weight has the same value at any rank count.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from shardline_kernels import Format, IntegerFormat, IntegerRows, Kernels
from shardline_kernels.integers import CHUNK
from shardline_shard.weights.checkpoint import Checkpoint, check_finite
from shardline_shard.weights.partitions import Partition, Slice, whole
from shardline_shard.weights.quantized.columns import Columns
from shardline_shard.weights.quantized.encoding import AnyFormat, Rows
from shardline_shard.weights.quantized.fp8 import FP8, Fp8

Method = Literal["int8", "int4", "fp8"]


class Quantizing(Checkpoint):
    """Small matrices that much depends on stay as they are. The vocabulary's keep 8 bits."""

    def __init__(
        self, plain: Checkpoint, method: Method, kernels: Kernels, place: torch.device
    ) -> None:
        self._plain, self._method, self._kernels, self._place = plain, method, kernels, place
        self.fingerprint, self.made_up = f"{plain.fingerprint} as {method}", plain.made_up

    def read(self, name: str, *partitions: Partition) -> Tensor:
        return self._plain.read(name, *partitions)

    def format(self, piece: Slice) -> AnyFormat:
        if self._leaves(piece):
            return self._plain.format(piece)
        return Fp8().typical(piece) if self._method == "fp8" else self._columns(piece).format

    def rows(self, piece: Slice) -> Rows | IntegerRows:
        format = self.format(piece)
        if self._leaves(piece):
            return self._plain.rows(piece)
        if isinstance(format, Format):
            parts, scales = zip(*map(self._in_fp8, piece.in_parts()), strict=True)
            return Rows(torch.cat(parts), torch.cat(scales)[:, : format.blocks(len(piece.inputs))])
        columns = self._columns(piece)
        values = self._values(replace(piece, inputs=columns.stored))
        if missing := format.columns(len(piece.inputs)) - values.shape[1]:
            values = functional.pad(values, (0, missing))
        rows = self._kernels.quantize(values.contiguous(), format.bits)
        return check_finite(rows._replace(sources=columns.sources), f"{piece.name}.weight")

    def has(self, name: str) -> bool:
        return self._plain.has(name)

    def indices(self, name: str, count: int) -> Tensor:
        return self._plain.indices(name, count)

    def tie(self, table: Slice, head: Slice) -> bool:
        return self._plain.tie(table, head)

    def skip(self, modules: Sequence[str]) -> None:
        self._plain.skip(modules)

    def check_all_read(self, ignorable: str) -> None:
        self._plain.check_all_read(ignorable)

    def _leaves(self, piece: Slice) -> bool:
        return piece.role == "delicate" or (piece.role == "vocabulary" and self._method == "fp8")

    def _columns(self, piece: Slice) -> Columns:
        bits = 4 if self._method == "int4" and piece.role != "vocabulary" else 8
        return Columns(IntegerFormat(bits, CHUNK), piece.inputs)

    def _in_fp8(self, piece: Slice) -> tuple[Tensor, Tensor]:
        values = self._values(replace(piece, inputs=whole(piece.inputs.total)))
        scales = values.abs().amax(1, keepdim=True).clamp(min=1e-30) / torch.finfo(FP8).max
        return (values[:, piece.inputs.start : piece.inputs.stop] / scales).to(FP8), scales

    def _values(self, piece: Slice) -> Tensor:
        rows = self._plain.rows(piece)
        assert isinstance(rows, Rows)
        return rows.values.to(self._place).float()
