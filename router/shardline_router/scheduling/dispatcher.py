"""Places sequences on groups, and moves them when groups come and go."""

import logging
from dataclasses import dataclass

from grpc import StatusCode

from shardline_protos import HEARTBEAT_SECONDS, PAGE_TOKENS
from shardline_protos import wire_pb2 as wire
from shardline_router.errors import RequestError
from shardline_router.limits import overlong
from shardline_router.scheduling.scheduler import Output, Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.tiers import Stores, open_stores

log = logging.getLogger(__name__)

# How many cached tokens make up for one more sequence on a group. Without such a price, a shared
# system prompt would herd every request onto the group that saw it first.
_TOKENS_PER_SEQUENCE = 64
# Crashes in a row, each of which hit a sequence that had got no further on a kept cache.
_RELAPSES_TO_DISTRUST = 2


@dataclass
class _Missing:
    """A group that may come back."""

    stores: Stores | None  # its cache, if that can be trusted
    lingering: dict[Sequence, float]  # that wait for the cache, and until how long it has been gone
    seconds: float = 0


class Dispatcher:
    def __init__(self, recovery_timeout: float) -> None:
        self.schedulers: dict[str, Scheduler] = {}  # of the groups that are ready
        self.failures: list[tuple[Sequence, RequestError]] = []  # for the caller to drain
        self._recovery_timeout = recovery_timeout
        self._held: dict[Sequence, float] = {}  # that no group can take, and for how long
        self._missing: dict[str, _Missing] = {}
        self._relapses: dict[str, int] = {}  # of the groups that resumed on a kept cache
        self._outage = 0.0  # for how long no group has been ready

    @property
    def waiting(self) -> int:
        lingering = sum(len(missing.lingering) for missing in self._missing.values())
        return len(self._held) + lingering + sum(len(s.waiting) for s in self.schedulers.values())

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
            complaint = (
                f"has {length:,} tokens; the KV cache holds {longest:,} "
                "(--kv-cache-tokens), with at least one for output"
            )
            self.failures.append((sequence, overlong("prompt", complaint, longest)))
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
        for missing in self._missing.values():
            missing.lingering.pop(sequence, None)
        for scheduler in self.schedulers.values():
            scheduler.remove(sequence)

    def open(
        self,
        group: str,
        capacity: wire.Capacity,
        weights: tuple[str, ...],
        kept_pages: bool = False,
        kept_swap: bool = False,
    ) -> None:
        """`kept_pages` and `kept_swap` say which tiers of its last cache every rank still has."""
        missing, stores = self._missing.pop(group, _Missing(None, {})), None
        if missing.stores and (kept_pages or kept_swap):
            stores = open_stores(capacity, missing.stores, kept_pages, kept_swap)
            self._relapses.setdefault(group, 0)
        else:
            self._relapses.pop(group, None)
        self.schedulers[group] = Scheduler(capacity, weights, stores)
        self._outage = 0
        held, self._held = self._held, {}
        for sequence in [*missing.lingering, *held]:
            self.add(sequence)
        self._rebalance()

    def close(self, group: str, crashed: bool) -> None:
        """Finds a group's sequences another place, unless its cache is worth waiting for."""
        scheduler = self.schedulers.pop(group)
        rows = {row for step in scheduler.in_flight for row in step.rows} if crashed else set()
        trusted = self._still_trusts(group, any(row.sequence.crashes for row in rows))
        for row in rows:
            row.sequence.count_crash(row.scheduled)
        missing = self._missing[group] = _Missing(scheduler.cache.stores if trusted else None, {})
        # Streams that have begun go ahead of those that have not, wherever they land.
        queued = self._take_unstarted()
        for sequence in [*scheduler.interrupt(), *queued]:
            if sequence.blamed:
                message = (
                    "shards failed repeatedly while running this request alone; see their logs"
                )
                self.failures.append((sequence, RequestError(message, StatusCode.INTERNAL)))
            elif trusted and (patience := self._patience(scheduler, sequence)):
                missing.lingering[sequence] = patience
            else:
                self.add(sequence)

    def heartbeat(self) -> None:
        timeout = self._recovery_timeout
        for group, missing in list(self._missing.items()):
            missing.seconds += HEARTBEAT_SECONDS
            for sequence in [s for s, most in missing.lingering.items() if missing.seconds > most]:
                del missing.lingering[sequence]
                self.add(sequence)
            if missing.seconds > timeout:
                del self._missing[group]
                self._relapses.pop(group, None)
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

    def _still_trusts(self, group: str, relapsed: bool) -> bool:
        """The kept cache may be what crashes the group's shards."""
        if group in self._relapses:
            self._relapses[group] = self._relapses[group] + 1 if relapsed else 0
        if self._relapses.get(group, 0) < _RELAPSES_TO_DISTRUST:
            return True
        log.warning("group %s has failed twice on its kept KV cache, which is dropped", group)
        return False

    def _patience(self, lost: Scheduler, sequence: Sequence) -> float:
        """It waits for a lost group about as long as another would take to compute it again:
        a heartbeat for each full step."""
        if not sequence.high_water_mark:
            return 0
        elsewhere = [s.cache.cached_pages(sequence) for s in self.schedulers.values()]
        pages = lost.cache.cached_pages(sequence) - max(elsewhere, default=0)
        steps = max(pages, 0) * PAGE_TOKENS // lost.budget
        return min(steps * HEARTBEAT_SECONDS, self._recovery_timeout / 4)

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
