"""Where a model's tensors come from: files, or thin air."""

import hashlib
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from shardline_kernels import Format, IntegerFormat, IntegerRows
from shardline_kernels.integers import dequantize
from shardline_shard.errors import StartError
from shardline_shard.weights.identity import WeightFile
from shardline_shard.weights.mapping import MappedFiles
from shardline_shard.weights.partitions import Partition, Slice, whole
from shardline_shard.weights.quantized.encoding import FLOATS, AnyFormat, Encoding, Rows
from shardline_shard.weights.stacks import Stacking

# Activations are scaled token by token, if at all, and only an FP8 cache takes scales.
_SCALED = "input|output|act|activation|q|k|v|kv|prob"
_OPTIONAL = rf".*\.(({_SCALED})_(global_)?(scale(_ub)?|zero_point)|weight_shape)"
# Where a layer's attention may have the scale of its keys or values.
_KV_SCALES = "{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale", "kv_scale"


class Checkpoint(ABC):
    """What it returns may be a view of a file: copy what is kept, and let go of the view."""

    fingerprint = ""
    made_up = False
    has_integers = True  # unless it is known to have none

    @abstractmethod
    def read(self, name: str, *partitions: Partition) -> Tensor:
        """One partition for each dimension."""

    @abstractmethod
    def format(self, piece: Slice) -> AnyFormat:
        """How it stores a matrix. This reads none of the values."""

    @abstractmethod
    def rows(self, piece: Slice) -> Rows | IntegerRows: ...

    def floats(self, piece: Slice) -> Tensor:
        """A matrix's values in float32, however it is stored."""
        format, rows, inputs = self.format(piece), self.rows(piece), len(piece.inputs)
        if isinstance(rows, IntegerRows):
            assert isinstance(format, IntegerFormat)
            return dequantize(format, rows, inputs)
        if rows.scales is None:
            return rows.values.float()
        return rows.values.float() * rows.scales.repeat_interleave(format.block, 1)[:, :inputs]

    def has(self, name: str) -> bool:
        """For a tensor that only some checkpoints have."""
        return False

    def indices(self, name: str, count: int) -> Tensor:
        """A vector of integers."""
        return torch.zeros(count, dtype=torch.int64)

    def order(self, piece: Slice) -> Tensor | None:
        """See `Encoding.order`."""
        return None

    def kv_scales(self, attention: str) -> Tensor | None:
        """Of keys and of values, if a layer was calibrated for an FP8 cache."""
        return None

    def tie(self, table: Slice, head: Slice) -> bool:
        """For two matrices that the config says are one. Whether they are."""
        return True

    def skip(self, modules: Sequence[str]) -> None:  # noqa: B027
        """Counts all of their tensors as read."""

    def check_all_read(self, ignorable: str) -> None:  # noqa: B027
        """Refuses tensors that nothing has asked for, but for those that match a pattern."""


class Stored(Checkpoint):
    """Refuses files that do not match their config."""

    names: dict[str, str]  # as they are stored, by those that layers ask for

    def __init__(
        self,
        files: list[WeightFile],
        prefix: str,
        encodings: Sequence[Encoding] = (),
        title: str = "the checkpoint",
    ) -> None:
        """`prefix`, a pattern, is dropped from names: files come with and without it."""
        self._encodings, self._title, self._prefix = encodings, title, prefix
        self._files = MappedFiles(files)
        self._name(self._files.shapes)
        self.has_integers = not all(each.is_floating_point for each in self._files.dtypes.values())
        self.fingerprint = fingerprint_of(files)

    def unstack(self, stacking: Stacking) -> None:
        for short, stack in list(self.names.items()):
            for names, view in stacking.views(short, self._files.shapes[stack]):
                self._files.unstack(stack, names, view)
                self.names.pop(short, None)
                self.names.update(zip(names, names, strict=True))
                self._unread.discard(short)
                self._unread.update(names)

    def convert(self, change: Callable[[dict[str, Tensor]], dict[str, Tensor]]) -> None:
        """Replaces its tensors by what `change` makes of them, given their names as stored."""
        files = self._files
        made = change({n: files.view(n, [*map(slice, s)]) for n, s in files.shapes.items()})
        for name, tensor in made.items():
            files.add(name, tensor)
        self._name(made)

    def rename(self, old: str, new: str) -> None:
        """Of the names that start so."""
        self.names = {re.sub(f"^{re.escape(old)}", new, k): v for k, v in self.names.items()}
        self._unread = set(self.names)

    def has(self, name: str) -> bool:
        return name in self.names

    def indices(self, name: str, count: int) -> Tensor:
        return self.read(name, whole(count), dtypes=(torch.int64, torch.int32))

    def _name(self, stored: Iterable[str]) -> None:
        self.names = {re.sub(f"^(?:{self._prefix})", "", name): name for name in stored}
        self._unread = set(self.names)

    def dtype(self, name: str) -> torch.dtype | None:
        return self._files.dtypes[self.names[name]] if name in self.names else None

    def where(self, name: str) -> str:
        return f"{self.names[name]} in {self._files.sources[self.names[name]].name}"

    def shape(self, name: str) -> list[int]:
        if name not in self.names:
            raise StartError(f"{self._title} has no tensor {name}, which its config calls for")
        return self._files.shapes[self.names[name]]

    def read(
        self, name: str, *partitions: Partition, dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> Tensor:
        shape, expected = self.shape(name), [partition.total for partition in partitions]
        if shape != expected:
            raise StartError(
                f"{self.where(name)} has shape {shape}; the config calls for {expected}"
            )
        self._unread.discard(name)
        self._check_dtype(name, dtypes)
        return self._files.view(self.names[name], [slice(p.start, p.stop) for p in partitions])

    def format(self, piece: Slice) -> AnyFormat:
        if encoding := self._encoding_of(piece):
            return encoding.format(self, piece)
        return Format(self._check_dtype(f"{piece.name}.weight", FLOATS))

    def rows(self, piece: Slice) -> Rows | IntegerRows:
        name = f"{piece.name}.weight"
        if encoding := self._encoding_of(piece):
            rows = encoding.rows(self, piece)
            if isinstance(rows, IntegerRows):
                stored = next(filter(self.dtype, [f"{name}_scale", f"{piece.name}.scales"]))
                check_finite(rows, self.where(stored))
            return rows
        if piece.transposed:
            return Rows(self.read(name, piece.inputs, piece.outputs).T)
        return Rows(self.read(name, piece.outputs, piece.inputs))

    def order(self, piece: Slice) -> Tensor | None:
        return encoding.order(self, piece) if (encoding := self._encoding_of(piece)) else None

    def kv_scales(self, attention: str) -> Tensor | None:
        """Where each head has its own, the largest serves them all."""
        scales = []
        for kind in "kv":
            names = [f"{attention}.{pattern.format(kind)}" for pattern in _KV_SCALES]
            if not (name := next(filter(self.dtype, names), None)):
                return None
            scales.append(scale := self.read(name, *map(whole, self.shape(name))).float().max())
            if not 0 < scale < torch.inf:
                raise StartError(f"{self.where(name)} is {scale:g}; it must be positive and finite")
        return torch.stack(scales)

    def tie(self, table: Slice, head: Slice) -> bool:
        """As in transformers, either stands in for the other, and two that differ stay apart."""
        names = {f"{piece.name}.weight" for piece in (table, head)}
        if self._encoding_of(table) or self._encoding_of(head):
            return not any(name.startswith(f"{head.name}.") for name in self.names)
        if names <= self.names.keys():
            ours, theirs = self.rows(table)[0], self.rows(head)[0]
            return ours.dtype == theirs.dtype and torch.equal(ours, theirs)
        for stored in names & self.names.keys():
            self.names |= dict.fromkeys(names, self.names[stored])
            self._unread -= names
        return True

    def skip(self, modules: Sequence[str]) -> None:
        starts = tuple(f"{module}." for module in modules)
        self._unread = {name for name in self._unread if not name.startswith(starts)}

    def check_all_read(self, ignorable: str) -> None:
        for name in sorted(
            self._unread
        ):  # GPTQ's tools give every layer a bias, of zeros if need be.
            packed = name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in self.names
            if packed and self.read(name, *map(whole, self.shape(name))).any():
                self._unread.add(name)
        patterns = f"{ignorable}|{_OPTIONAL}" if self._encodings else ignorable
        if extra := sorted(name for name in self._unread if not re.fullmatch(patterns, name)):
            raise StartError(
                f"{self._title} has {len(extra)} tensors that its config has no use for, "
                f"such as {', '.join(extra[:3])}"
            )

    def _encoding_of(self, piece: Slice) -> Encoding | None:
        found = next((each for each in self._encodings if each.holds(self, piece.name)), None)
        # Only the packed ones are known to have turned such a matrix round.
        return found if not piece.transposed or not self.dtype(f"{piece.name}.weight") else None

    def _check_dtype(self, name: str, dtypes: tuple[torch.dtype, ...]) -> torch.dtype:
        self.shape(name)
        if (dtype := self._files.dtypes[self.names[name]]) not in dtypes:
            raise StartError(f"{self.where(name)} is {dtype}, which is not supported there")
        return dtype


class RandomWeights(Checkpoint):
    """What the config alone implies. The numbers are the same at every start, so that a restarted
    shard carries on as it was."""

    fingerprint, made_up = "random", True

    def __init__(
        self, dtype: torch.dtype, typical: Callable[[Slice], AnyFormat | None], place: torch.device
    ) -> None:
        """`typical` gives a matrix's format, if it is quantized."""
        self._dtype, self._typical, self._place = dtype, typical, place

    def read(self, name: str, *partitions: Partition) -> Tensor:
        ranges = repr(partitions).replace("Partition", "Share")  # Another text is other weights.
        generator = torch.Generator(self._place).manual_seed(zlib.crc32(f"{name}{ranges}".encode()))
        tensor = torch.empty([*map(len, partitions)], dtype=self._dtype, device=self._place)
        return tensor.uniform_(-0.05, 0.05, generator=generator)

    def format(self, piece: Slice) -> AnyFormat:
        return self._typical(piece) or Format(self._dtype)

    def rows(self, piece: Slice) -> Rows | IntegerRows:
        format, inputs = self.format(piece), len(piece.inputs)
        if isinstance(format, IntegerFormat):
            return self._integers(piece, format)
        values = self.read(piece.name, piece.outputs, piece.inputs).to(format.dtype)
        scales = values.new_ones(len(values), format.blocks(inputs), dtype=torch.float32)
        return Rows(values, scales if format.block else None)

    def _integers(self, piece: Slice, format: IntegerFormat) -> IntegerRows:
        inputs, columns = len(piece.inputs), format.columns(len(piece.inputs))
        values = self.read(piece.name, piece.outputs, whole(columns)).float()
        codes = ((values + 0.05) * (10 << format.bits)).clamp(0, (1 << format.bits) - 1).byte()
        planes = values.new_tensor([0.05 / format.zero, -0.05][: format.planes])
        scales = planes.expand(len(codes), format.blocks(inputs), -1)
        factors = planes.expand(len(codes), format.superblocks(inputs), -1)
        scales = (torch.ones_like(scales) if format.superblock else scales).to(format.scale_dtype)
        sources = torch.arange(format.gathered, dtype=torch.int32)
        return IntegerRows(codes, scales, factors, sources.where(sources < inputs, -1))


def fingerprint_of(files: list[WeightFile]) -> str:
    return hashlib.sha256(" ".join(file.digest for file in files).encode()).hexdigest()


def check_finite(rows: IntegerRows, where: str) -> IntegerRows:
    """Any bytes make valid codes, so only scales can show damage."""
    for scales in rows.scales, rows.superscales:
        if scales is not None and not scales.is_meta and not scales.float().sum().isfinite():
            raise StartError(f"{where} is damaged: its scales are not all finite")
    return rows
