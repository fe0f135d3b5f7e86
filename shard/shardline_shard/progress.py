"""What the compute thread is doing, for the thread that reports it and watches it."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from shardline_protos import wire_pb2 as wire


@dataclass
class Progress:
    phase: wire.Phase.ValueType = wire.PHASE_STARTING
    fraction: float = 0
    ticks: int = 0  # grows for as long as the thread works, or waits as it should
    # What is being aborted, on any thread. A list, since an abort may outlast its epoch.
    aborts: list[str] = field(default_factory=list)
    # When it entered each recent phase, in nanoseconds since 1970.
    history: deque[tuple[wire.Phase.ValueType, int]] = field(
        default_factory=lambda: deque([(wire.PHASE_STARTING, time.time_ns())], maxlen=64)
    )

    def enter(self, phase: wire.Phase.ValueType) -> None:
        if phase != self.phase:
            self.history.append((phase, time.time_ns()))
        self.phase = phase
        self.advance(0)

    def advance(self, fraction: float) -> None:
        self.fraction = fraction
        self.ticks += 1

    @contextmanager
    def aborting(self, what: str) -> Iterator[None]:
        """Meanwhile any call to the device may block, so the watchdog allows the thread longer."""
        self.aborts.append(what)
        try:
            yield
        finally:
            self.ticks += 1  # first, or the wait so far would count against the usual deadline
            self.aborts.remove(what)
