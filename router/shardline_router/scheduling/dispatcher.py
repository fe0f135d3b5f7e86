"""Places sequences on groups, and moves them when groups come and go."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain

from grpc import StatusCode

from shardline_protos import HEARTBEAT_SECONDS, PAGE_TOKENS
from shardline_protos import wire_pb2 as wire
from shardline_router.adapters import LiveAdapter
from shardline_router.errors import RequestError
from shardline_router.limits import overlong
from shardline_router.scheduling.residency import Residency
from shardline_router.scheduling.scheduler import Output, Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.tiers import Stores, open_stores

log = logging.getLogger(__name__)

# How many cached tokens make up for one more sequence on a group. Without such a price, a shared
# system prompt would herd every request onto the group that saw it first.
_TOKENS_PER_SEQUENCE = 64
_SEQUENCES_PER_LOAD = 4  # and how many sequences make up for having to load an adapter
# Crashes in a row, each of which hit a sequence that had got no further on a kept cache.
_RELAPSES_TO_DISTRUST = 2


@dataclass
class _Missing:
    """A group that may come back."""

    stores: Stores | None  # its cache, if that can be trusted
    lingering: dict[Sequence, float]  # that wait for the cache, and until how long it has been gone
    seconds: float = 0


class Dispatcher:
    def __init__(self, recovery_timeout: float, fixed_adapters: int = 0, slots: int = 0) -> None:
        """Groups have so many `slots` for adapters that are loaded at run time."""
        self.schedulers: dict[str, Scheduler] = {}  # of the groups that are ready
        self.failures: list[tuple[Sequence, RequestError]] = []  # for the caller to drain
        self.residencies = defaultdict[str, Residency](lambda: Residency(fixed_adapters + 1, slots))
        self.reloading: str | None = None  # the group that is finishing its streams, or loading
        self._checkpoints: dict[str, str] = {}  # that each group had when it was last ready
        self._recovery_timeout = recovery_timeout
        self._held: dict[Sequence, float] = {}  # that no group can take, and for how long
        self._missing: dict[str, _Missing] = {}
        self._relapses: dict[str, int] = {}  # of the groups that resumed on a kept cache
        self._outage = 0.0  # for how long no group has been ready

    @property
    def waiting(self) -> int:
        lingering = sum(len(missing.lingering) for missing in self._missing.values())
        parked = sum(len(residency.parked) for residency in self.residencies.values())
        return (
            len(self._held)
            + lingering
            + parked
            + sum(len(s.waiting) for s in self.schedulers.values())
        )

    @property
    def running(self) -> int:
        return sum(len(s.running) for s in self.schedulers.values())

    @property
    def kv_cache_usage(self) -> float:
        pools = [s.cache.pool for s in self.schedulers.values()]
        return 1 - sum(p.available for p in pools) / sum(p.size for p in pools) if pools else 0

    def add(self, sequence: Sequence) -> None:
        length = len(sequence.tokens)
        groups = self._open_to(sequence)
        longest = max((s.limit for s in groups.values()), default=0)
        if length < longest:
            reach = min(sequence.max_length, longest)
            able = (name for name, scheduler in groups.items() if scheduler.limit >= reach)
            self._place(sequence, min(able, key=lambda name: self._cost(name, sequence)))
        elif longest and not (
            sequence.high_water_mark or sequence.request.resumed or self._missing or self.reloading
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
        for residency in self.residencies.values() if sequence.request.live_adapter else ():
            residency.parked.pop(sequence, None)

    def settle_adapters(
        self, group: str, reports: list[wire.Report], trials: list[LiveAdapter]
    ) -> None:
        """Moves on those that wait for adapters."""
        residency, scheduler = self.residencies[group], self.schedulers[group]
        failed = residency.hear(reports)
        for sequence, adapter in list(residency.parked.items()):
            if adapter in failed:
                message = f"the adapter can no longer be loaded: {adapter.error:.1000}"
                self.failures.append((sequence, RequestError(message, StatusCode.INTERNAL)))
                del residency.parked[sequence]
            elif residency.admit(sequence):
                scheduler.add(sequence)
        untried = [each for each in trials if not (each.files or each.error)]
        placed = chain(scheduler.running, scheduler.waiting)
        residency.make_room(untried, placed)

    def set_reloading(self, group: str | None) -> None:
        """That group gets no new sequence. If it is the only one, they wait for it."""
        self.reloading = group
        held, self._held = self._held, {}
        for sequence in [*self._take_unstarted(), *held]:
            self.add(sequence)

    def has_drained(self, group: str) -> bool:
        """Whether no sequence is in it, or may yet need it for the weights that it began with."""
        scheduler, parked = self.schedulers[group], self.residencies[group].parked
        return not (scheduler.running or scheduler.waiting or parked or self.is_needed(group))

    def is_needed(self, group: str) -> bool:
        """Whether a sequence that has no group began on the weights that this one last had."""
        stranded = chain(self._held, *(missing.lingering for missing in self._missing.values()))
        checkpoint = self._checkpoints.get(group)
        return any(each.high_water_mark and each.checkpoint == checkpoint for each in stranded)

    def open(
        self,
        group: str,
        capacity: wire.Capacity,
        weights: tuple[str, ...],
        kept_pages: bool = False,
        kept_swap: bool = False,
        checkpoint: str = "",
    ) -> None:
        """`kept_pages` and `kept_swap` say which tiers of its last cache every rank still has."""
        missing, stores = self._missing.pop(group, _Missing(None, {})), None
        if missing.stores and (kept_pages or kept_swap):
            stores = open_stores(capacity, missing.stores, kept_pages, kept_swap)
            self._relapses.setdefault(group, 0)
        else:
            self._relapses.pop(group, None)
        self.schedulers[group] = Scheduler(capacity, weights, stores)
        self._checkpoints[group], self._outage = checkpoint, 0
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
        parked = self.residencies[group].interrupt()
        for sequence in [*scheduler.interrupt(), *parked, *queued]:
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
                self.residencies.pop(group, None)
                self._checkpoints.pop(group, None)
        if not (self.schedulers or self.reloading):
            self._outage += HEARTBEAT_SECONDS
        # The wait for a reload is planned, and that has its own limits.
        for sequence in [s for s in self._held if s.high_water_mark or not self.reloading]:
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

    def _open_to(self, sequence: Sequence) -> dict[str, Scheduler]:
        if sequence.high_water_mark:
            names = [n for n in self.schedulers if self._checkpoints[n] == sequence.checkpoint]
        else:
            names = [name for name in self.schedulers if name != self.reloading]
        return {name: self.schedulers[name] for name in names}

    def _cost(self, group: str, sequence: Sequence) -> int:
        scheduler, residency = self.schedulers[group], self.residencies[group]
        others = len(scheduler.running) + len(scheduler.waiting) + len(residency.parked)
        if (adapter := sequence.request.live_adapter) and not residency.holds(adapter):
            others += _SEQUENCES_PER_LOAD
        return others * _TOKENS_PER_SEQUENCE - scheduler.cache.cached_pages(sequence) * PAGE_TOKENS

    def _place(self, sequence: Sequence, group: str) -> None:
        sequence.checkpoint = self._checkpoints[group]
        if self.residencies[group].admit(sequence):
            self.schedulers[group].add(sequence)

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
        elsewhere = [s.cache.cached_pages(sequence) for s in self._open_to(sequence).values()]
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
