"""When a dead child is started again, and when that is given up."""

MAX_FAILED_STARTS = 6
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 8.0


class RestartPolicy:
    def __init__(self) -> None:
        self._deaths = 0  # since it last did any good
        self._failed_starts = 0  # deaths since it was last ready

    def ready(self) -> None:
        self._failed_starts = 0

    def progressed(self) -> None:
        """Without this, a shard that is merely unlucky would wait longer each time."""
        self._deaths = 0

    @property
    def crash_looping(self) -> bool:
        return self._failed_starts > MAX_FAILED_STARTS

    def died(self) -> float:
        """Seconds to wait before the next start."""
        self._deaths += 1
        self._failed_starts += 1
        if self._deaths == 1:
            return 0
        return float(min(_FIRST_DELAY * 2 ** min(self._deaths - 2, 10), _LONGEST_DELAY))
