"""Where a model's tensors come from: files, or thin air."""

import hashlib
import re
import zlib
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_kernels import Format
from shardline_shard.errors import StartError
from shardline_shard.weights.fp8 import FP8, Fp8
from shardline_shard.weights.identity import WeightFile
from shardline_shard.weights.mapping import MappedFiles
from shardline_shard.weights.partitions import Partition, Slice, whole

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Rows(NamedTuple):
    """`[outputs, inputs]` of a matrix. FP8 ones have a scale for each row and block of inputs."""

    values: Tensor
    scales: Tensor | None = None


class Checkpoint(ABC):
    """What it returns may be a view of a file: copy what is kept, and let go of the view."""

    fingerprint = ""

    @abstractmethod
    def read(self, name: str, *partitions: Partition) -> Tensor:
        """One partition for each dimension."""

    @abstractmethod
    def format(self, piece: Slice) -> Format:
        """How it stores a matrix. This reads none of the values."""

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
        files: list[WeightFile],
        prefix: str,
        fp8: Fp8 | None = None,
        title: str = "the checkpoint",
    ) -> None:
        """`prefix`, a pattern, is dropped from names: files come with and without it."""
        self._fp8, self._title = fp8, title
        self._files = MappedFiles(files)
        self.names = {re.sub(f"^(?:{prefix})", "", name): name for name in self._files.shapes}
        self._unread = set(self.names)
        self.fingerprint = hashlib.sha256(
            " ".join(file.digest for file in files).encode()
        ).hexdigest()

    def shape(self, name: str) -> list[int]:
        if name not in self.names:
            raise StartError(f"{self._title} has no tensor {name}, which its config calls for")
        return self._files.shapes[self.names[name]]

    def read(
        self, name: str, *partitions: Partition, dtypes: tuple[torch.dtype, ...] = _FLOATS
    ) -> Tensor:
        shape, expected = self.shape(name), [partition.total for partition in partitions]
        if shape != expected:
            raise StartError(
                f"{self._where(name)} has shape {shape}; the config calls for {expected}"
            )
        self._unread.discard(name)
        return self._view(name, [slice(each.start, each.stop) for each in partitions], dtypes)

    def format(self, piece: Slice) -> Format:
        name = f"{piece.name}.weight"
        dtype = self._view(name, [slice(0, 0) for _ in self.shape(name)], self._dtypes(piece)).dtype
        return Format(dtype, self._fp8.block_of(piece.inputs) if self._fp8 and dtype == FP8 else 0)

    def rows(self, piece: Slice) -> Rows:
        name = f"{piece.name}.weight"
        if piece.transposed:
            return Rows(self.read(name, piece.inputs, piece.outputs).T)
        values = self.read(name, piece.outputs, piece.inputs, dtypes=self._dtypes(piece))
        if not (self._fp8 and values.dtype == FP8):
            return Rows(values)
        # Despite its name, weight_scale_inv multiplies too.
        name += "_scale_inv" if f"{name}_scale_inv" in self.names else "_scale"
        stored = self.read(name, *map(whole, self.shape(name)))
        return Rows(values, self._fp8.scales(name, stored, piece))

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

    def _dtypes(self, piece: Slice) -> tuple[torch.dtype, ...]:
        return (*_FLOATS, FP8) if self._fp8 and not piece.transposed else _FLOATS

    def _view(self, name: str, slices: list[slice], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        tensor = self._files.view(self.names[name], slices)
        if tensor.dtype not in dtypes:
            raise StartError(f"{self._where(name)} is {tensor.dtype}, which is not supported there")
        return tensor

    def _where(self, name: str) -> str:
        return f"{self.names[name]} in {self._files.sources[self.names[name]].name}"


class RandomWeights(Checkpoint):
    """What the config alone implies. The numbers are the same at every start, so that a restarted
    shard carries on as it was."""

    fingerprint = "random"

    def __init__(self, dtype: torch.dtype, fp8: Fp8 | None, place: torch.device) -> None:
        self._dtype, self._fp8, self._place = dtype, fp8, place

    def read(self, name: str, *partitions: Partition) -> Tensor:
        ranges = repr(partitions).replace("Partition", "Share")  # Another text is other weights.
        generator = torch.Generator(self._place).manual_seed(zlib.crc32(f"{name}{ranges}".encode()))
        tensor = torch.empty([*map(len, partitions)], dtype=self._dtype, device=self._place)
        return tensor.uniform_(-0.05, 0.05, generator=generator)

    def format(self, piece: Slice) -> Format:
        # Published FP8 models keep what lies outside their numbered layers in 16 bits.
        if self._fp8 and re.search(r"\.\d+\.", piece.name):
            return Format(FP8, self._fp8.block_of(piece.inputs))
        return Format(self._dtype)

    def rows(self, piece: Slice) -> Rows:
        format = self.format(piece)
        values = self.read(piece.name, piece.outputs, piece.inputs).to(format.dtype)
        scales = values.new_ones(len(values), format.blocks(values.shape[1]), dtype=torch.float32)
        return Rows(values, scales if format.block else None)
