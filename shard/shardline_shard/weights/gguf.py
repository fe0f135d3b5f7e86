"""A GGUF file, or a split set of them, under the names and in the order that transformers has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from shardline_kernels import Format, IntegerRows
from shardline_protos.gguf_header import GgufError, TensorInfo, read_header
from shardline_shard.errors import StartError
from shardline_shard.weights.checkpoint import Checkpoint, check_finite, fingerprint_of
from shardline_shard.weights.identity import WeightFile
from shardline_shard.weights.partitions import Partition, Slice
from shardline_shard.weights.quantized import ggml
from shardline_shard.weights.quantized.columns import Columns
from shardline_shard.weights.quantized.encoding import AnyFormat, Rows

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)(\..*)")
_READ_BY_THE_ROUTER = "rope_freqs.weight"


@dataclass(frozen=True)
class _Stored:
    file: WeightFile
    info: TensorInfo
    expert: int = 0  # of a stack

    def __str__(self) -> str:
        return f"{self.info.name} in {self.file.name}"


class Gguf(Checkpoint):
    def __init__(self, files: list[WeightFile], config: Any) -> None:
        self.fingerprint, self._title = fingerprint_of(files), files[0].name
        try:
            headers = [read_header(file.path, str(file.name), arrays=False) for file in files]
        except GgufError as error:
            raise StartError(str(error)) from None
        self._tensors = {
            name: (file, info)
            for file, header in zip(files, headers, strict=True)
            for name, info in header.tensors.items()
        }
        self._unread = self._tensors.keys() - {_READ_BY_THE_ROUTER}
        self._architecture = headers[0].metadata["general.architecture"]
        [kind] = [k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == self._architecture]
        self._names = gguf.TensorNameMap(
            kind, headers[0].metadata[f"{self._architecture}.block_count"]
        )
        self._head_size = getattr(config, "head_dim", 0)

    def read(self, name: str, *partitions: Partition) -> Tensor:
        stored = self._find(name, [partition.total for partition in partitions])
        if stored.info.type not in _FLOATS:
            raise StartError(f"{stored} is {stored.info.type}, which is not supported there")
        first, *rest = partitions
        values = self._bytes(stored, first).view(_FLOATS[stored.info.type])
        values = values[:, rest[0].start : rest[0].stop] if rest else values[:, 0]
        # Gemma's norms multiply by one more than their weights, and the file has added it.
        is_raised = self._architecture.startswith("gemma") and name.endswith("norm.weight")
        return values.float() - 1 if is_raised else values

    def format(self, piece: Slice) -> AnyFormat:
        kind = self._matrix(piece).info.type
        if kind in _FLOATS:
            return Format(_FLOATS[kind])
        return Columns(ggml.TYPES[kind][0], piece.inputs).format

    def rows(self, piece: Slice) -> Rows | IntegerRows:
        """The file has every matrix as `[outputs, inputs]`."""
        stored = self._matrix(piece)
        if (kind := stored.info.type) in _FLOATS:
            return Rows(self.read(f"{piece.name}.weight", piece.outputs, piece.inputs))
        rows = ggml.decode(kind, self._bytes(stored, piece.outputs), piece.inputs.total)
        return check_finite(Columns(ggml.TYPES[kind][0], piece.inputs).take(rows), str(stored))

    def tie(self, table: Slice, head: Slice) -> bool:
        self._tensors.setdefault("output.weight", self._tensors["token_embd.weight"])
        return True

    def skip(self, modules: Sequence[str]) -> None:
        """A module is one of the two ends, or a numbered layer."""
        lasts = [module.rpartition(".")[2] for module in modules]
        ends = {"lm_head": "output."}
        starts = tuple(f"blk.{n}." if n.isdecimal() else ends.get(n, "token_embd.") for n in lasts)
        self._unread = {name for name in self._unread if not name.startswith(starts)}

    def check_all_read(self, ignorable: str) -> None:
        if extra := sorted(self._unread):
            raise StartError(
                f"{self._title} has {len(extra)} tensors that its architecture has no use for, "
                f"such as {', '.join(extra[:3])}"
            )

    def _matrix(self, piece: Slice) -> _Stored:
        return self._find(f"{piece.name}.weight", [piece.outputs.total, piece.inputs.total])

    def _find(self, name: str, shape: list[int]) -> _Stored:
        expert = _EXPERT.fullmatch(name)
        plain = expert[1] + expert[3] if expert else name
        spellings = plain, f"model.{plain}", f"transformer.{plain}"
        found = (
            self._names.get_name(each, try_suffixes=(".weight", ".bias")) for each in spellings
        )
        theirs = next(filter(None, found), name)
        if expert and (apart := theirs.replace("_exps.", f".{expert[2]}.")) in self._tensors:
            theirs, expert = apart, None  # as in the first files of Mixtral
        if theirs not in self._tensors:
            raise StartError(f"{self._title} has no tensor {theirs}, which its metadata calls for")
        stored = _Stored(*self._tensors[theirs], int(expert[2]) if expert else 0)
        actual = list(stored.info.shape)
        expected = [max(actual[0], stored.expert + 1), *shape] if expert else shape
        if actual != expected:
            raise StartError(f"{stored} has shape {actual}; the metadata calls for {expected}")
        self._unread.discard(theirs)
        return stored

    def _bytes(self, stored: _Stored, rows: Partition) -> Tensor:
        """uint8 `[rows, bytes]`. They are read, since mapped pages would stay resident."""
        info, wanted = stored.info, torch.arange(rows.start, rows.stop)
        stacked = info.shape[0] if len(info.shape) == 3 else 1
        size, first, last = info.bytes // stacked // rows.total, rows.start, rows.stop
        # Llama's files have each of RoPE's pairs side by side, where transformers has two halves.
        paired = self._architecture == "llama" and re.search(r"\.attn_[qk]\.", info.name)
        if paired:
            head, half = self._head_size, self._head_size // 2
            wanted = wanted // head * head + wanted % half * 2 + wanted % head // half
            first, last = first // head * head, last + -last % head
        offset, count = info.offset + (stored.expert * rows.total + first) * size, last - first
        data = np.fromfile(stored.file.path, np.uint8, count * size, offset=offset)
        if len(data) != count * size:
            raise StartError(f"the weight file {stored.file.name} is truncated; fetch it again")
        read = torch.from_numpy(data).view(count, size) if count else torch.empty(0, size).byte()
        return read[wanted - first] if paired else read
