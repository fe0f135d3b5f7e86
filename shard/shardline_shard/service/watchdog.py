"""Tells a slow compute thread from a stuck one: a slow one still makes progress."""

from shardline_protos import HEARTBEAT_SECONDS, phase_name
from shardline_protos import wire_pb2 as wire

# Seconds without progress. A rank makes none while another on its host downloads a file for both.
_START_DEADLINES = {
    wire.PHASE_STARTING: 60,
    wire.PHASE_PROBING: 180,
    wire.PHASE_DOWNLOADING: 3600,
    wire.PHASE_LOADING: 120,
    wire.PHASE_WARMING_UP: 600,
}
# Half of the default --recovery-timeout, which leaves the rest for a restart.
_ABORT_DEADLINE = 60


class Watchdog:
    def __init__(self) -> None:
        self._stalled_for = 0.0
        self._ticks: int | None = None

    def complaint(
        self, aborts: list[str], ticks: int | None, phase: wire.Phase.ValueType, timeout: float
    ) -> str:
        """Why the thread counts as stuck, or "" if it does not. Call it at each heartbeat."""
        stalled = ticks is not None and ticks == self._ticks
        self._ticks = ticks
        self._stalled_for = self._stalled_for + HEARTBEAT_SECONDS if stalled else 0
        # A GPU's queue backs up behind a frozen peer, so the router's word on that must come first.
        deadline = _START_DEADLINES.get(phase, timeout + 2 * HEARTBEAT_SECONDS)
        doing = phase_name(phase)
        if aborts:
            deadline, doing = max(deadline, _ABORT_DEADLINE), f"aborting {aborts[0]}"
        if self._stalled_for <= deadline:
            return ""
        return f"stuck for {self._stalled_for:.0f} s while {doing}"
