"""What a shard needs of the thing that it computes on."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels import Kernels
from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.interface import Collective
from shardline_shard.collectives.pipeline import Link
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.precision import Precision

Array = NDArray[Any]

Column = Array | list[Array]
"""A one-dimensional array, or several of one type that are to be laid end to end."""

Mark = Any
"""A point in a device's queue of work."""

Replay = Callable[[int], Tensor]
"""Runs a recording again, for a step of so many tokens."""


def pieces_of(column: Column) -> list[Array]:
    return column if isinstance(column, list) else [column]


class Bucket(NamedTuple):
    """The shape of a step, as far as the host need know it."""

    tokens: int
    sequences: int
    decode_only: bool

    def holds(self, step: "Bucket") -> bool:
        fits = step.tokens <= self.tokens and step.sequences <= self.sequences
        return fits and (step.decode_only or not self.decode_only)


class Device(ABC):
    """Used from the compute thread alone, but for `ticks`. Nothing in a step waits for it."""

    place: torch.device
    kernels: Kernels
    pads = False  # whether a replay computes its whole bucket, and so sums that with its peers
    volatile = False  # whether its pages must be its own, and so die with the process
    # Defaults, for settings that are not given.
    step_tokens: int
    rows: int
    cache_tokens: int | None  # None takes all the room there is
    swap_bytes: int  # of a group

    @abstractmethod
    def precision(self, stored: torch.dtype, integers: bool) -> Precision:
        """For a checkpoint whose floats are mostly `stored`, and which may have integer weights."""

    @abstractmethod
    def weight_room(self, ranks: int, held: int) -> int:
        """Bytes that weights may take, once it has let go of the `held` bytes of its last ones."""

    def prepare(self, dtype: torch.dtype, width: int, ranks: int) -> None:  # noqa: B027
        """Checks, before any weights are fetched, all else that can be checked."""

    @abstractmethod
    def cache_room(self, warm_up: Callable[[], None]) -> int:
        """Bytes that the KV cache may take. `warm_up` runs the largest steps, for measuring."""

    @abstractmethod
    def lacks_room(self, what: str, needed: int, available: int) -> Exception:
        """An error that says which flags to change."""

    @abstractmethod
    def form(self, epoch: Epoch) -> Collective: ...

    @abstractmethod
    def link(self, pair: Epoch, carried: Tensor, in_flight: int) -> Link:
        """From the pair's first rank to its second, for so many steps' worth of `carried`."""

    def buckets(self, capacity: wire.Capacity) -> list[Bucket]:
        """The shapes to record, in order of preference. A step that none holds runs from Python."""
        return []

    def draw_buckets(self, most: int) -> list[int]:
        """The numbers of draws to record the sampler for, if a recording can hold torch's ops."""
        return []

    def record(self, forward: Callable[[], Tensor], tokens: int) -> Replay:
        """Captures the kernels that `forward` calls for a bucket of so many tokens."""
        raise NotImplementedError

    def upload(self, *columns: Column) -> list[Tensor]:
        return [torch.from_numpy(np.concatenate(pieces_of(column))) for column in columns]

    def write(self, target: Tensor, array: Array) -> None:
        target.copy_(torch.from_numpy(array))

    def download(self, x: Tensor) -> Tensor:
        """A copy on the host, which may be read once a later `fence` has been passed."""
        return x

    def pinned(self, memory: Tensor) -> AbstractContextManager[None]:
        """Lets kernels reach these bytes of host memory."""
        return nullcontext()

    def beside(self, work: Callable[[], None]) -> Callable[[], None]:
        """Queues work that need not hold up what follows, until the returned function is called."""
        work()
        return lambda: None

    def fence(self) -> Callable[[], bool]:
        """Returns a function that says whether all the work queued so far is done."""
        return lambda: True

    def mark(self) -> Mark:
        return time.perf_counter_ns()

    def between(self, start: Mark, end: Mark) -> int:
        """Nanoseconds, which may be asked for once a later `fence` has been passed."""
        return int(end - start)

    def use_threads(self, count: int) -> None:  # noqa: B027
        """This shard's share of the CPUs."""

    def ticks(self) -> int:
        """Grows as kernels work, on a device where they keep the compute thread busy."""
        return 0
