"""What /metrics shows. Gauges, and what shards count for themselves, are read at each scrape."""

from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from shardline_protos import inference_pb2 as api
from shardline_router.cluster.membership import Membership
from shardline_router.model import ServedModel
from shardline_router.monitoring.vllm_metrics import VllmMetrics
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.tiers import Copies

_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 1.5, 2.5, 4, 6.5)]
_OUTCOMES = "stop", "length", "tool_calls", "cancelled", "failed"
_REFUSALS = "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED", "UNAVAILABLE"
_STATES = {
    "starting": api.GROUP_STATE_STARTING,
    "ready": api.GROUP_STATE_READY,
    "recovering": api.GROUP_STATE_RECOVERING,
}


class Metrics:
    def __init__(self, model: ServedModel, membership: Membership, dispatcher: Dispatcher) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.registry.register(_Present(membership))
        ProcessCollector(registry=self.registry)

        self.queue = self._seconds("queue", "From joining the queue to the first step.")
        self.first_token = self._seconds("time_to_first_token", "From a call's arrival.")
        self.per_token = self._seconds("time_per_output_token", "A request's mean after its first.")
        self.request = self._seconds("request", "From a call's arrival to its last token.")
        self.recovery = self._seconds("recovery", "From a group's break until it is ready again.")

        self.prompt_tokens = self._count("prompt_tokens", "Prompt tokens, cached ones included.")
        self.cached_tokens = self._count("cached_tokens", "Prompt tokens found in the cache.")
        self.output_tokens = self._count("output_tokens", "Tokens generated.")
        self.draft_tokens = self._count("draft_tokens", "Drafts that steps have verified.")
        self.accepted_tokens = self._count("accepted_tokens", "Drafts that were right.")
        self.requests = self._count("requests", "Requests that ended.", outcome=_OUTCOMES)
        self.cancellations = self._count("cancellations", "Requests whose client left.")
        self.refusals = self._count(
            "refusals", "Calls that never joined the queue.", code=_REFUSALS
        )
        self.preemptions = self._count("preemptions", "Sequences that gave up their pages.")
        self.recoveries = self._count("recoveries", "Groups that broke and came back.")
        self.recomputed_tokens = self._count(
            "recomputed_tokens", "Tokens computed again, after a preemption or a recovery."
        )
        self.swapped_pages = self._count(
            "swapped_pages", "Pages copied to and from the swap space.", direction=("out", "in")
        )

        shared = {
            "prompt_tokens": self.prompt_tokens,
            "generation_tokens": self.output_tokens,
            "prefix_cache_queries": self.prompt_tokens,
            "prefix_cache_hits": self.cached_tokens,
            "num_preemptions": self.preemptions,
            "spec_decode_num_draft_tokens": self.draft_tokens,
            "spec_decode_num_accepted_tokens": self.accepted_tokens,
        }
        self.vllm = VllmMetrics(model, membership, dispatcher, shared)
        self.registry.register(self.vllm)

    def count_copies(self, copies: Copies) -> None:
        if copies.swap_out or copies.swap_in:
            self.swapped_pages.labels("out").inc(len(copies.swap_out))
            self.swapped_pages.labels("in").inc(len(copies.swap_in))

    def count_drafts(self, drafted: int, accepted: list[int]) -> None:
        """`accepted` has a number for each sequence that had any."""
        self.draft_tokens.inc(drafted)
        self.accepted_tokens.inc(sum(accepted))
        self.vllm.accepted_runs.update(accepted)

    def drain(self, scheduler: Scheduler) -> None:
        if scheduler.preemptions or scheduler.recomputed:
            self.preemptions.inc(scheduler.preemptions)
            self.recomputed_tokens.inc(scheduler.recomputed)
            scheduler.preemptions = scheduler.recomputed = 0

    def _seconds(self, name: str, meaning: str) -> Histogram:
        name = f"shardline_{name}_seconds"
        return Histogram(name, meaning, buckets=_SECONDS, registry=self.registry)

    def _count(self, name: str, meaning: str, **label: tuple[str, ...]) -> Counter:
        counter = Counter(f"shardline_{name}", meaning, label, registry=self.registry)
        for values in label.values():
            for value in values:
                counter.labels(value)  # A series that began at 1 would hide its first increase.
        return counter


class _Present(Collector):
    def __init__(self, membership: Membership) -> None:
        self._membership = membership

    def collect(self) -> Iterator[Metric]:
        groups = [group for group in self._membership.groups.values() if group.members]
        labels = "group", "rank"
        states = GaugeMetricFamily("shardline_groups", "Groups with any shard.", labels=["state"])
        steps = SummaryMetricFamily("shardline_step_seconds", "A rank's steps.", labels=labels)
        waits = CounterMetricFamily(
            "shardline_collective_wait_seconds", "Of a CPU rank's steps, for peers.", labels=labels
        )
        degraded = GaugeMetricFamily(
            "shardline_group_degraded", "1 while a group serves with fewer ranks.", labels=["group"]
        )
        missing = GaugeMetricFamily(
            "shardline_group_missing_ranks", "Ranks that a group has lost.", labels=["group"]
        )
        for name, state in _STATES.items():
            states.add_metric([name], sum(group.state == state for group in groups))
        for group in groups:
            degraded.add_metric([group.name], group.degraded)
            missing.add_metric([group.name], len(group.roster.absent))
            for rank, member in group.members.items():
                work = member.report.work
                steps.add_metric([group.name, str(rank)], work.steps, work.seconds)
                waits.add_metric([group.name, str(rank)], work.waiting_seconds)
        yield from (states, degraded, missing, steps, waits)
