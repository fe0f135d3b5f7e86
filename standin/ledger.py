"""What this process has asked of the stand-in driver."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields

try:
    _driver = ctypes.CDLL(None)
    _driver.standin_launch_name.restype = ctypes.c_char_p
except AttributeError:
    raise SystemExit("This needs the stand-in driver: run it with standin/python.") from None


@dataclass
class Counts:
    """The fields are `Kind` in driver/standin.h."""

    kernels: int = 0
    graphs: int = 0  # replays
    copies: int = 0
    memsets: int = 0
    captured: int = 0  # kernels, copies and memsets that went into a graph, and so did not run
    captures: int = 0
    modules: int = 0  # kernels loaded, each just compiled or read from Triton's cache
    waits: int = 0  # of the host, for the GPU

    @property
    def launches(self) -> int:
        return self.kernels + self.graphs + self.copies + self.memsets


_totals = (ctypes.c_long * len(fields(Counts))).in_dll(_driver, "standin_counts")


@contextmanager
def counting() -> Iterator[Counts]:
    """Filled in as the block ends."""
    counts, before = Counts(), _totals[:]
    try:
        yield counts
    finally:
        for field, old, new in zip(fields(Counts), before, _totals[:], strict=True):
            setattr(counts, field.name, new - old)


def last_launches(count: int) -> list[str]:
    """Their names, oldest first. The driver remembers 4,096."""
    end = Counts(*_totals).launches
    return [_driver.standin_launch_name(n).decode() for n in range(end - count, end)]
