"""Places sequences on groups, and moves them when groups come and go."""

from grpc import StatusCode

from shardline_protos import HEARTBEAT_SECONDS, PAGE_TOKENS
from shardline_protos import wire_pb2 as wire
from shardline_router.errors import RequestError
from shardline_router.scheduling.scheduler import Output, Scheduler
from shardline_router.scheduling.sequence import Sequence

# How many cached tokens make up for one more sequence on a group. Without such a price, a shared
# system prompt would herd every request onto the group that saw it first.
_TOKENS_PER_SEQUENCE = 64


class Dispatcher:
    def __init__(self, recovery_timeout: float) -> None:
        self.schedulers: dict[str, Scheduler] = {}  # of the groups that are ready
        self.failures: list[tuple[Sequence, RequestError]] = []  # for the caller to drain
        self._recovery_timeout = recovery_timeout
        self._held: dict[Sequence, float] = {}  # that no group can take, and for how long
        self._missing: dict[str, float] = {}  # groups that may come back, and for how long
        self._outage = 0.0  # for how long no group has been ready

    @property
    def waiting(self) -> int:
        return len(self._held) + sum(len(s.waiting) for s in self.schedulers.values())

    @property
    def running(self) -> int:
        return sum(len(s.running) for s in self.schedulers.values())

    @property
    def kv_cache_usage(self) -> float:
        pools = [s.cache.pool for s in self.schedulers.values()]
        return 1 - sum(p.available for p in pools) / sum(p.size for p in pools) if pools else 0

    def add(self, sequence: Sequence) -> None:
        length = len(sequence.tokens)
        longest = max((s.limit for s in self.schedulers.values()), default=0)
        if length < longest:
            reach = min(sequence.max_length, longest)
            able = (s for s in self.schedulers.values() if s.limit >= reach)
            min(able, key=lambda scheduler: _cost(scheduler, sequence)).add(sequence)
        elif longest and not (
            sequence.high_water_mark or sequence.request.resumed or self._missing
        ):
            message = (
                f"prompt has {length:,} tokens; the KV cache holds {longest:,} "
                "(--kv-cache-tokens), with at least one for output"
            )
            self.failures.append((sequence, RequestError(message)))
        else:
            self._held[sequence] = self._outage

    def apply(self, group: str, result: wire.StepResult) -> list[Output]:
        scheduler = self.schedulers[group]
        outputs = scheduler.apply(result)
        while scheduler.outgrown:
            self.add(scheduler.outgrown.pop())
        return outputs

    def remove(self, sequence: Sequence) -> None:
        self._held.pop(sequence, None)
        for scheduler in self.schedulers.values():
            scheduler.remove(sequence)

    def open(self, group: str, capacity: wire.Capacity, weights: tuple[str, ...]) -> None:
        self.schedulers[group] = Scheduler(capacity, weights)
        self._missing.pop(group, None)
        self._outage = 0
        held, self._held = self._held, {}
        for sequence in held:
            self.add(sequence)
        self._rebalance()

    def close(self, group: str, crashed: bool) -> None:
        """Forgets a group's cache, and finds its sequences another place."""
        scheduler = self.schedulers.pop(group)
        self._missing[group] = 0
        if crashed:
            for row in {row for step in scheduler.in_flight for row in step.rows}:
                row.sequence.count_crash(row.scheduled)
        # Streams that have begun go ahead of those that have not, wherever they land.
        queued = self._take_unstarted()
        for sequence in [*scheduler.running, *scheduler.waiting, *queued]:
            if sequence.blamed:
                message = (
                    "shards failed repeatedly while running this request alone; see their logs"
                )
                self.failures.append((sequence, RequestError(message, StatusCode.INTERNAL)))
            else:
                self.add(sequence)

    def heartbeat(self) -> None:
        timeout = self._recovery_timeout
        self._missing = {
            name: t + HEARTBEAT_SECONDS for name, t in self._missing.items() if t < timeout
        }
        if not self.schedulers:
            self._outage += HEARTBEAT_SECONDS
        for sequence in list(self._held):
            self._held[sequence] += HEARTBEAT_SECONDS
            if self._held[sequence] > timeout:
                del self._held[sequence]
                message = (
                    f"no group of shards could take this request within {timeout:g} s "
                    "(--recovery-timeout)"
                )
                self.failures.append((sequence, RequestError(message, StatusCode.UNAVAILABLE)))
        if not all(s.waiting for s in self.schedulers.values()):
            self._rebalance()

    def _rebalance(self) -> None:
        for sequence in self._take_unstarted():
            self.add(sequence)

    def _take_unstarted(self) -> list[Sequence]:
        taken = []
        for scheduler in self.schedulers.values():
            for sequence in [s for s in scheduler.waiting if not s.high_water_mark]:
                scheduler.remove(sequence)
                taken.append(sequence)
        return taken


def _cost(scheduler: Scheduler, sequence: Sequence) -> int:
    cached = scheduler.cache.cached_pages(sequence) * PAGE_TOKENS
    return (len(scheduler.running) + len(scheduler.waiting)) * _TOKENS_PER_SEQUENCE - cached
