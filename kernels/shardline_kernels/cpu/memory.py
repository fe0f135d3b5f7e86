"""Memory straight from the operating system, which commits it only as it is first written."""

import math
import mmap
import threading
import weakref
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CHUNK = 64 << 20
_CACHE_LINE = 64


def lazy(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor that costs nothing until it is used."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(_map(dtype.itemsize * math.prod(shape)), dtype=dtype).view(shape)


class HugePages:
    """Lays tensors end to end on huge pages: most weights are too small to fill their own.

    No byte is handed out twice, so a tensor starts as zeros. A chunk goes back to the operating
    system with the last of its tensors.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chunk: weakref.ref[mmap.mmap] | None = None
        self._offset = 0

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        count = math.prod(shape)
        size = count * dtype.itemsize
        with self._lock:
            chunk = self._chunk() if self._chunk else None
            if chunk is None or self._offset + size > len(chunk):
                chunk, self._offset = _map_chunk(max(size, _CHUNK))
                self._chunk = weakref.ref(chunk)
            tensor = torch.frombuffer(chunk, dtype=dtype, count=count, offset=self._offset)
            self._offset += size + -size % _CACHE_LINE
        return tensor.view(shape)


def _map_chunk(size: int) -> tuple[mmap.mmap, int]:
    """Returns a mapping, and the offset of a huge page in it that has `size` bytes after it."""
    chunk = _map(size + _HUGE_PAGE)
    return chunk, -torch.frombuffer(chunk, dtype=torch.uint8).data_ptr() % _HUGE_PAGE


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Linux can be built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
