"""Tells a slow compute thread from a stuck one: a slow one still has a pulse."""

from shardline_protos import BEAT_SECONDS
from shardline_protos import wire_pb2 as wire

# Seconds without a pulse. A rank has none while another on its host downloads a file for both.
_START_DEADLINES = {
    wire.PHASE_STARTING: 60,
    wire.PHASE_PROBING: 180,
    wire.PHASE_DOWNLOADING: 3600,
    wire.PHASE_LOADING: 120,
    wire.PHASE_WARMING_UP: 600,
}


class Watchdog:
    def __init__(self) -> None:
        self.stalled_for = 0.0
        self._pulse: int | None = None

    def is_stuck(self, pulse: int | None, phase: wire.Phase.ValueType, timeout: float) -> bool:
        """Call it once a beat."""
        stalled = pulse is not None and pulse == self._pulse
        self._pulse, self.stalled_for = pulse, self.stalled_for + BEAT_SECONDS if stalled else 0
        # A GPU's queue backs up behind a frozen peer, so the router's word on that must come first.
        return self.stalled_for > _START_DEADLINES.get(phase, timeout + 2 * BEAT_SECONDS)
