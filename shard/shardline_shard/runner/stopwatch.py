"""Where a step's time goes, by the device's own clock."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.interface import Collective
from shardline_shard.devices.interface import Device, Mark

_LAPS = 3


class Durations(NamedTuple):
    """In nanoseconds. The waits that a collective can count are under `wait`, and no other."""

    prepare: int
    forward: int
    wait: int
    sample: int
    draft: int = 0  # which comes first


class Stopwatch:
    """It times from outside the forward pass, so a traced step replays the same graph as any.

    A step that is not traced gets a mark at each end, and all of its time is under `forward`.
    """

    def __init__(self, device: Device, collective: Collective, traced: bool) -> None:
        self.launched = time.time_ns()
        self._device, self._collective, self._traced = device, collective, traced
        self._marks: list[Mark] = []
        self._waited: list[Callable[[], int]] = []
        self._drafts = False
        self._mark()

    def drafted(self) -> None:
        """After a drafter's passes, which come before all else. They are timed in any step."""
        self._drafts = True
        self._mark()

    def lap(self) -> None:
        """After preparing, and after the forward pass."""
        if self._traced:
            self._mark()

    def stop(self) -> None:
        """Laps that the step has skipped take no time."""
        self._mark()
        while self._traced and len(self._marks) <= _LAPS + self._drafts:
            self._mark()

    def read(self) -> Durations:
        """Only once the step is done."""
        laps = [self._device.between(*marks) for marks in pairwise(self._marks)]
        if not self._traced:
            return Durations(0, laps[-1], 0, 0, laps[0] * self._drafts)
        waits = [after() - before() for before, after in pairwise(self._waited)]
        own = [max(0, lap - wait) for lap, wait in zip(laps, waits, strict=True)]
        return Durations(own[-3], own[-2], sum(waits), own[-1], own[0] * self._drafts)

    def timing(self, previous: "Stopwatch") -> wire.Timing:
        """Likewise."""
        marks, between = self._marks, self._device.between
        return wire.Timing(
            idle=between(previous._marks[-1], marks[0]) / 1e9 if previous is not self else 0,
            drafting=between(*marks[:2]) / 1e9 if self._drafts else 0,
            verifying=between(marks[self._drafts], marks[-1]) / 1e9,
        )

    def _mark(self) -> None:
        self._marks.append(self._device.mark())
        if self._traced:
            self._waited.append(self._collective.read_waited())
