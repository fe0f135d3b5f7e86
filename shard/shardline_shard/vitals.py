"""What the compute thread is doing, for the thread that reports it and watches it."""

from dataclasses import dataclass

from shardline_protos import wire_pb2 as wire


@dataclass
class Vitals:
    phase: wire.Phase.ValueType = wire.PHASE_STARTING
    progress: float = 0
    pulse: int = 0  # grows for as long as the thread works, or waits as it should

    def enter(self, phase: wire.Phase.ValueType) -> None:
        self.phase = phase
        self.advance(0)

    def advance(self, progress: float) -> None:
        self.progress = progress
        self.pulse += 1
