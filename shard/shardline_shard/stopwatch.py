"""Where a step's time goes, by the device's own clock."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from shardline_shard.collectives.interface import Collective
from shardline_shard.devices.interface import Device, Mark

_LAPS = 3


class Durations(NamedTuple):
    """In nanoseconds. The waits that a collective can count are under `wait`, and no other."""

    prepare: int
    forward: int
    wait: int
    sample: int


class Stopwatch:
    """It times from outside the forward pass, so a traced step replays the same graph as any."""

    def __init__(self, device: Device, collective: Collective, traced: bool) -> None:
        self.launched = time.time_ns()
        self._device, self._collective, self._traced = device, collective, traced
        self._laps = 0
        self._readings: list[tuple[Mark, Callable[[], int]]] = []
        self._take_reading()

    def lap(self) -> None:
        """After preparing, after the forward pass and after sampling."""
        self._laps += 1
        if self._traced or self._laps == _LAPS:
            self._take_reading()

    def read(self) -> Durations:
        """Only once the step is done. An untraced step's own time is all under `forward`."""
        own, waits = [], 0
        for (start, waited), (end, waited_more) in pairwise(self._readings):
            elapsed = self._device.between(start, end)
            wait = min(waited_more() - waited(), elapsed)  # Two clocks, so they may disagree.
            own.append(elapsed - wait)
            waits += wait
        prepare, forward, sample = own if self._traced else (0, own[0], 0)
        return Durations(prepare, forward, waits, sample)

    def _take_reading(self) -> None:
        self._readings.append((self._device.mark(), self._collective.read_waited(self._traced)))
