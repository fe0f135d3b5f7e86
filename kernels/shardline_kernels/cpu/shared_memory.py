"""Collectives between the ranks of one host."""

from torch import Tensor

from shardline_kernels.cpu import _native
from shardline_kernels.cpu.operands import array, rows, shape


class SharedMemoryGroup:
    """One rank's end of a group. Every rank must issue the same collectives in the same order.

    A collective raises `ConnectionError` after `abort`, or after sleeping for `timeout` seconds on
    one peer. So does every later one.
    """

    def __init__(self, fd: int, rank: int, size: int, timeout: float) -> None:
        """Maps `fd`, a zero-filled file of `bytes_needed(size)`, which may then be closed."""
        self._group = _native.Group(fd, rank, size, timeout)
        self._size = size

    @staticmethod
    def bytes_needed(size: int) -> int:
        return _native.Group.bytes_needed(size)

    @property
    def waited(self) -> int:
        """Nanoseconds spent waiting for peers so far."""
        return self._group.waited()

    @property
    def blocked(self) -> bool:
        """Whether it has been waiting for one peer for a quarter of a second."""
        return self._group.blocked()

    def all_reduce(self, x: Tensor) -> None:
        """Sums `x` in place, in rank order, so that every rank gets the same bits."""
        self._group.all_reduce(array("x", x, *x.shape), (x.numel(),))

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        """Sets the ranks' `[n, w]` tensors side by side in `out`, which is `[n, size * w]`."""
        count, width = shape("x", x)
        dense = array("x", x, count, width), count, width, width
        self._group.all_gather(dense, rows("out", out, count, self._size * width))

    def abort(self) -> None:
        """Fails this rank's collectives from now on. Any thread may call it."""
        self._group.abort()
