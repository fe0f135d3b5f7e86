"""Where a model's tensors come from: files, or thin air."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_shard.errors import StartError
from shardline_shard.weights.files import fingerprint
from shardline_shard.weights.fp8 import FP8, Fp8
from shardline_shard.weights.mapping import MappedFiles
from shardline_shard.weights.partitions import Partition, Slice

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Rows(NamedTuple):
    """`[outputs, inputs]` of a matrix. FP8 ones have a scale for each row and `block` inputs."""

    values: Tensor
    scales: Tensor | None = None
    block: int = 0


class Checkpoint(ABC):
    """What it returns may be a view of a file: copy what is kept, and let go of the view."""

    fingerprint = ""

    @abstractmethod
    def read(self, name: str, *partitions: Partition) -> Tensor:
        """One partition for each dimension."""

    @abstractmethod
    def rows(self, piece: Slice) -> Rows: ...

    def tie(self, table: Slice, head: Slice) -> bool:
        """For two matrices that the config says are one. Whether they are."""
        return True

    def check_all_read(self, ignorable: str) -> None:  # noqa: B027
        """Refuses tensors that nothing has asked for, but for those that match a pattern."""


class Stored(Checkpoint):
    """Refuses files that do not match their config."""

    def __init__(
        self,
        paths: list[Path],
        prefix: str,
        on_progress: Callable[[float], None],
        fp8: Fp8 | None = None,
        title: str = "the checkpoint",
    ) -> None:
        """`prefix`, a pattern, is dropped from names: files come with and without it."""
        self._on_progress, self._fp8, self._title = on_progress, fp8, title
        self._files = MappedFiles(paths)
        self.names = {re.sub(f"^(?:{prefix})", "", name): name for name in self._files.shapes}
        self._unread = set(self.names)
        self.fingerprint = fingerprint(paths)

    def shape(self, name: str) -> list[int]:
        if name not in self.names:
            raise StartError(f"{self._title} has no tensor {name}, which its config calls for")
        return self._files.shapes[self.names[name]]

    def read(
        self, name: str, *partitions: Partition, dtypes: tuple[torch.dtype, ...] = _FLOATS
    ) -> Tensor:
        shape, expected = self.shape(name), [partition.total for partition in partitions]
        where = f"{self.names[name]} in {self._files.paths[self.names[name]]}"
        if shape != expected:
            raise StartError(f"{where} has shape {shape}; the config calls for {expected}")
        tensor = self._files.view(self.names[name], [slice(s.start, s.stop) for s in partitions])
        if tensor.dtype not in dtypes:
            raise StartError(f"{where} is {tensor.dtype}, which is not supported there")
        self._unread.discard(name)
        self._on_progress(1 - len(self._unread) / len(self.names))
        return tensor

    def rows(self, piece: Slice) -> Rows:
        name, dtypes = f"{piece.name}.weight", (*_FLOATS, FP8) if self._fp8 else _FLOATS
        if piece.transposed:
            return Rows(self.read(name, piece.inputs, piece.outputs).T)
        values = self.read(name, piece.outputs, piece.inputs, dtypes=dtypes)
        if not (self._fp8 and values.dtype == FP8):
            return Rows(values)
        # Despite its name, weight_scale_inv multiplies too.
        name += "_scale_inv" if f"{name}_scale_inv" in self.names else "_scale"
        stored = self.read(name, *(Partition(0, size, size) for size in self.shape(name)))
        return Rows(values, *self._fp8.scales(name, stored, piece))

    def tie(self, table: Slice, head: Slice) -> bool:
        """As in transformers, either stands in for the other, and two that differ stay apart."""
        names = {f"{piece.name}.weight" for piece in (table, head)}
        if names <= self.names.keys():
            ours, theirs = self.rows(table).values, self.rows(head).values
            return ours.dtype == theirs.dtype != FP8 and torch.equal(ours, theirs)
        for stored in names & self.names.keys():
            self.names |= dict.fromkeys(names, self.names[stored])
            self._unread -= names
        return True

    def check_all_read(self, ignorable: str) -> None:
        patterns = f"{ignorable}|{Fp8.ignorable}" if self._fp8 else ignorable
        if extra := sorted(name for name in self._unread if not re.fullmatch(patterns, name)):
            raise StartError(
                f"{self._title} has {len(extra)} tensors that its config has no use for, "
                f"such as {', '.join(extra[:3])}"
            )


class Tally(Checkpoint):
    """Counts the bytes that a model asks for, and gives it shapes with no data."""

    def __init__(self, dtype: torch.dtype, fp8: Fp8 | None) -> None:
        self.bytes = 0
        self._dtype, self._fp8 = dtype, fp8

    def read(self, name: str, *partitions: Partition) -> Tensor:
        return self._make(name, partitions, self._dtype)

    def rows(self, piece: Slice) -> Rows:
        partitions = piece.outputs, piece.inputs
        # Published FP8 models keep what lies outside their numbered layers in 16 bits.
        if not (self._fp8 and re.search(r"\.\d+\.", piece.name)):
            return Rows(self._make(piece.name, partitions, self._dtype))
        values, block = self._make(piece.name, partitions, FP8), self._fp8.block_of(piece.inputs)
        scales = values.new_ones(len(values), -(-len(piece.inputs) // block), dtype=torch.float32)
        return Rows(values, scales, block)

    def _make(self, name: str, partitions: tuple[Partition, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(
            [len(partition) for partition in partitions], dtype=dtype, device="meta"
        )
        self.bytes += tensor.nbytes
        return tensor


class RandomWeights(Tally):
    """The same numbers at every start, so that a restarted shard carries on as it was."""

    fingerprint = "random"

    def __init__(
        self,
        dtype: torch.dtype,
        fp8: Fp8 | None,
        place: torch.device,
        on_progress: Callable[[float], None],
    ) -> None:
        super().__init__(dtype, fp8)
        self._place, self._on_progress = place, on_progress

    def _make(self, name: str, partitions: tuple[Partition, ...], dtype: torch.dtype) -> Tensor:
        self._on_progress(0)
        generator = torch.Generator(self._place).manual_seed(
            zlib.crc32(f"{name}{partitions}".encode())
        )
        tensor = torch.empty([len(s) for s in partitions], dtype=self._dtype, device=self._place)
        return tensor.uniform_(-0.05, 0.05, generator=generator).to(dtype)
