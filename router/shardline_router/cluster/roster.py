"""Which of a group's ranks should divide the model: all of them, unless some stay away too long."""

from collections.abc import Collection
from dataclasses import dataclass

from shardline_protos import HEARTBEAT_SECONDS

_LEAST_RETRY_SECONDS = 2

Lineup = tuple[int, ...]
"""The ranks that serve in an epoch, by the numbers that they claimed, in order."""


@dataclass
class Absence:
    """It lasts until the rank is part of a ready group again."""

    cause: str = "has not connected"
    pid: int = 0
    unresponsive: bool = False
    seconds: float = 0
    given_up: bool = False  # The group no longer waits for it.


class Roster:
    def __init__(self, tp: int, stages: int, shrink_after: float) -> None:
        self.tp, self.stages, self.size = tp, stages, tp * stages
        self.absent: dict[int, Absence] = {}
        self._shrink_after = shrink_after
        self._barred: dict[Lineup, float] = {}  # that have just failed, and for how much longer

    def lose(self, rank: int, cause: str, pid: int, unresponsive: bool) -> None:
        absence = self.absent.setdefault(rank, Absence())
        absence.cause, absence.pid, absence.unresponsive = cause, pid, unresponsive

    def resume(self, loaded: Collection[int], already_shrunk: bool) -> None:
        """For a group that served under an earlier router, and so has lost what it lacks."""
        for rank in range(self.size):
            if rank not in loaded:
                absence = self.absent.setdefault(rank, Absence())
                absence.given_up |= already_shrunk and self._shrink_after > 0

    def serve(self, lineup: Lineup) -> None:
        for rank in lineup:
            self.absent.pop(rank, None)

    def bar(self, lineup: Lineup) -> None:
        self._barred[lineup] = max(self._shrink_after, _LEAST_RETRY_SECONDS)

    def heartbeat(self, present: Collection[int], loaded: Collection[int]) -> None:
        self._barred = {each: t - HEARTBEAT_SECONDS for each, t in self._barred.items() if t > 0}
        for rank, absence in self.absent.items():
            # With no survivor to keep waiting, the first rank back should wait for the others.
            if rank in loaded or not loaded:
                continue
            absence.seconds += HEARTBEAT_SECONDS
            # Shrinking would take about as long as a replacement that is loading still needs.
            patience = self._shrink_after * (2 if rank in present else 1)
            absence.given_up |= 0 < patience <= absence.seconds

    def gave_up_on(self, rank: int) -> bool:
        return rank in self.absent and self.absent[rank].given_up

    def expected(self, present: Collection[int]) -> Lineup:
        """Once those that are present have loaded."""
        return tuple(r for r in range(self.size) if r in present or not self.gave_up_on(r))

    def lineup(self, loaded: Collection[int]) -> Lineup:
        """The largest that could serve now. It is empty while the group must wait."""
        for lineup in self.expected(loaded), self.expected(()):
            if lineup not in self._barred and all(rank in loaded for rank in lineup):
                return lineup
        return ()
