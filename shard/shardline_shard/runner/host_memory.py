"""A group's KV cache in one host's memory, laid out by KV head and not by rank.

So any rank can map any heads: a replacement maps its predecessor's, and after a shrink a survivor
maps more of them. The file starts with a stamp for each head. Each head then has a run of its own,
with the pages and then the swap space's slots of one layer after another. In a pipeline, each stage
has all that in a stretch of its own. The file is sparse, so the gaps take no memory.
"""

import fcntl
import mmap
import os
import struct
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_protos import wire_pb2 as wire
from shardline_shard.holdings import describe, host_file, path_of
from shardline_shard.runner.caches import CacheLayout, Counts, Pool

_HEADER_BYTES = _ALIGNMENT = 1 << 16
_BYTES_PER_LAYER = 1 << 40  # A stage's stretch has so many for each of its layers.
_STAMP = struct.Struct("16sQqqqqq")
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


class Stamp(NamedTuple):
    """What last wrote to a head."""

    format: bytes  # a digest of all that decides what its bytes mean, but for the sizes
    router: int
    epoch: int
    pages: int
    states: int
    slots: int
    state_slots: int


def create() -> wire.OpenFile:
    return describe(host_file("shardline-kv-cache"))


def read_stamps(fd: int, layout: CacheLayout) -> list[Stamp]:
    size = _STAMP.size * sum(entry.heads.total for entry in layout.depths)
    return [
        *map(Stamp._make, _STAMP.iter_unpack(os.pread(fd, size, _base(layout)).ljust(size, b"\0")))
    ]


def write_stamps(fd: int, layout: CacheLayout, stamp: Stamp) -> None:
    for head in own_heads(layout):
        os.pwrite(fd, _STAMP.pack(*stamp), _base(layout) + head * _STAMP.size)


def own_heads(layout: CacheLayout) -> list[int]:
    """The rank's, numbered through all kinds of entry."""
    heads: list[int] = []
    first = 0
    for entry in layout.depths:
        heads += range(first + entry.heads.start, first + entry.heads.stop)
        first += entry.heads.total
    return heads


def claim(memory: wire.OpenFile) -> int:
    """Says that this process may write to it, until it dies or closes the returned descriptor."""
    fd = os.open(path_of(memory), os.O_RDONLY)
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
    return fd


def is_claimed(memory: wire.OpenFile) -> bool:
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    kind: int = _FLOCK.unpack(fcntl.fcntl(memory.fd, fcntl.F_OFD_GETLK, query))[0]
    return kind != fcntl.F_UNLCK


class Mapping:
    """A rank's heads. The host commits memory to them only as they are written."""

    def __init__(self, fd: int, layout: CacheLayout, resident: Counts, swapped: Counts) -> None:
        self.runs: list[Tensor] = []  # all of its memory, as bytes
        self.pages: Pool = {}
        self.slots: Pool = {}
        start = _base(layout) + _HEADER_BYTES
        for entry, empty in layout.allocate(Counts(0)).items():
            count = sum(counts := [resident.of(entry), swapped.of(entry)])
            depth, _, heads, *rest = empty.shape
            used = count * layout.head_bytes(entry)
            stride = used + -used % _ALIGNMENT
            first, start = start + entry.heads.start * stride, start + entry.heads.total * stride
            if not (heads and count):
                continue
            self.runs.append(run := _map(fd, first, heads * stride))
            by_head = run.view(heads, stride)[:, :used].view(empty.dtype)
            tensor = by_head.view(heads, depth, count, *rest).movedim(0, 2)
            self.pages[entry], self.slots[entry] = tensor.split_with_sizes(counts, dim=1)


def _base(layout: CacheLayout) -> int:
    return layout.layers.start * _BYTES_PER_LAYER


def _map(fd: int, start: int, size: int) -> Tensor:
    # A peer may be growing it too. Unlike `ftruncate`, this can never shrink it.
    os.posix_fallocate(fd, start + size - 1, 1)
    memory = mmap.mmap(fd, size, offset=start)
    with suppress(OSError):  # Linux can be built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
