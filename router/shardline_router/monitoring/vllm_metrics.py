"""vLLM's metrics, for the dashboards, autoscalers and gateways that were written against it."""

import collections
import time
from collections.abc import Iterator
from itertools import compress

from prometheus_client import Counter, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from shardline_protos import PAGE_TOKENS, cache_tokens
from shardline_router.cluster.membership import Membership
from shardline_router.model import ServedModel
from shardline_router.monitoring.calls import Call
from shardline_router.monitoring.distribution import Distribution
from shardline_router.scheduling.dispatcher import Dispatcher
from shardline_router.scheduling.sequence import Sequence
from shardline_router.stream import Stream

# The bounds are vLLM's, so that one query can add up the buckets of both servers.
_UP_TO_80 = 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80
_FIRST = 0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, *_UP_TO_80, 160, 640, 2560
_GAP = 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, *_UP_TO_80
_MINUTES = 60, 120, 240, 480, 960, 1920, 7680
_STAGE = 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, *_MINUTES
_REASONS = {
    "stop": "stop",
    "tool_calls": "stop",
    "length": "length",
    "cancelled": "abort",
    "failed": "error",
}


class VllmMetrics(Collector):
    """`counters` are those of ours that vLLM has too, by its names."""

    def __init__(
        self,
        model: ServedModel,
        membership: Membership,
        dispatcher: Dispatcher,
        counters: dict[str, Counter],
    ) -> None:
        self.calls: set[Call] = set()  # that are open
        self.accepted_runs = collections.Counter[int]()  # of a sequence's drafts, by length
        self._model, self._membership, self._dispatcher = model, membership, dispatcher
        self._counters = counters
        self._reasons = dict.fromkeys(_REASONS.values(), 0)
        self._last_token: dict[Sequence, float] = {}
        self._histograms: dict[str, Distribution] = {}

        rounds = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
        tokens = [count for count in rounds if count <= model.spec.max_model_len]
        add = self._histogram
        self._first_token = add("time_to_first_token_seconds", "From arrival.", *_FIRST)
        self._gap = add("inter_token_latency_seconds", "Between a request's outputs.", *_GAP)
        self._histograms["time_per_output_token_seconds"] = self._gap  # its older name
        self._mean_gap = add("request_time_per_output_token_seconds", "A request's mean.", *_GAP)
        self._whole = add("e2e_request_latency_seconds", "From arrival to the end.", *_STAGE)
        self._inference = add("request_inference_time_seconds", "Prefill and decode.", *_STAGE)
        self._stages = {
            name: add(f"request_{name}_time_seconds", f"A request's {name} stage.", *_STAGE)
            for name in ("queue", "prefill", "decode")
        }
        self._prompt = add("request_prompt_tokens", "A request's prompt.", *tokens)
        self._output = add("request_generation_tokens", "A request's output.", *tokens)
        self._longest = add(
            "request_max_num_generation_tokens", "A call's longest output.", *tokens
        )
        self._max_tokens = add("request_params_max_tokens", "A request's max_tokens.", *tokens)
        self._choices = add("request_params_n", "A call's choices.", 1, 2, 5, 10, 20)
        self._step = add(
            "iteration_tokens_total", "A step's tokens.", 1, *(2**power for power in range(3, 15))
        )

    def first_token(self, sequence: Sequence, seconds: float) -> None:
        self._first_token.observe(seconds)
        self._last_token[sequence] = time.monotonic()

    def step_returned(self, group: str) -> None:
        """Before its result is applied. Most rows waited equally long, and are counted at once."""
        step, last = self._dispatcher.schedulers[group].in_flight[0], self._last_token
        self._step.observe(sum(step.counts))
        drew = compress(step.rows, step.draws)
        decoded = [row.sequence for row in drew if not row.released and row.sequence in last]
        now = time.monotonic()
        for then, count in collections.Counter(map(last.__getitem__, decoded)).items():
            self._gap.observe(now - then, count)
        last.update(dict.fromkeys(decoded, now))

    def stream_ended(self, stream: Stream, call: Call) -> None:
        self._last_token.pop(stream.sequence, None)
        self._reasons[_REASONS[stream.outcome]] += 1
        if not _is_complete(stream):
            return
        request, stages = stream.sequence.request, stream.times.stages()
        seconds = {name: (end - start) / 1e9 for name, (start, end) in stages.items()}
        for name, histogram in self._stages.items():
            histogram.observe(seconds.get(name, 0))
        decode, later = seconds.get("decode", 0), stream.new_tokens - 1
        self._whole.observe((stream.times.ended - call.arrived) / 1e9)
        self._inference.observe(seconds.get("prefill", 0) + decode)
        self._mean_gap.observe(decode / later if later > 0 else 0)
        self._prompt.observe(len(request.prompt))
        self._output.observe(stream.new_tokens)
        self._max_tokens.observe(request.max_tokens)

    def call_ended(self, call: Call) -> None:
        self.calls.remove(call)
        if call.streams and all(map(_is_complete, call.streams)):
            self._choices.observe(len(call.streams))
            self._longest.observe(max(stream.new_tokens for stream in call.streams))

    def collect(self) -> Iterator[Metric]:
        dispatcher, model = self._dispatcher, self._model.name
        usage = dispatcher.kv_cache_usage
        for name, meaning, value in [
            ("num_requests_waiting", "Requests in the queue.", dispatcher.waiting),
            ("num_requests_running", "Requests that hold a row.", dispatcher.running),
            ("kv_cache_usage_perc", "Pages in use, from 0 to 1.", usage),
            ("gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc.", usage),
        ]:
            yield _gauge(name, meaning, value, model_name=model)
        yield self._cache_config()
        yield self._adapters()

        for name, counter in self._counters.items():
            (ours,) = counter.collect()
            same = CounterMetricFamily(f"vllm:{name}", ours.documentation, labels=["model_name"])
            same.add_metric([model], ours.samples[0].value)
            yield same
        ended = CounterMetricFamily(
            "vllm:request_success", "Requests that ended.", labels=["finished_reason", "model_name"]
        )
        for reason, count in self._reasons.items():
            ended.add_metric([reason, model], count)
        yield ended
        yield from self._drafts()
        for name, histogram in self._histograms.items():
            yield histogram.family(f"vllm:{name}", model_name=model)

    def _histogram(self, name: str, meaning: str, *bounds: float) -> Distribution:
        self._histograms[name] = Distribution(meaning, bounds)
        return self._histograms[name]

    def _drafts(self) -> Iterator[Metric]:
        runs, model, speculation = self.accepted_runs, self._model.name, self._model.speculation
        name = "vllm:spec_decode_num_drafts"
        drafts = CounterMetricFamily(name, "Times a sequence had drafts.", labels=["model_name"])
        drafts.add_metric([model], runs.total())
        by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Accepted drafts, by their place among their sequence's in a step.",
            labels=["model_name", "position"],
        )
        for position in range(speculation.depth if speculation else 0):
            count = sum(times for length, times in runs.items() if length > position)
            by_position.add_metric([model, str(position)], count)
        yield from (drafts, by_position) if speculation else (drafts,)

    def _cache_config(self) -> Metric:
        ready = [group for group in self._membership.groups.values() if group.ready]
        return _gauge(
            "cache_config_info",
            "The KV cache of all ready groups.",
            1,
            block_size=str(PAGE_TOKENS),
            enable_prefix_caching=str(self._model.prefix_caching),
            num_gpu_blocks=str(sum(cache_tokens(g.capacity) for g in ready) // PAGE_TOKENS),
        )

    def _adapters(self) -> Metric:
        """Gateways take the series with the latest time as its value. There is only ever one."""
        model, schedulers = self._model, self._dispatcher.schedulers.values()
        room = len(model.spec.adapters) + model.spec.adapter_slots
        running, waiting = set[str](), set[str]()
        for call in self.calls if room else ():
            for sequence in (stream.sequence for stream in call.streams if not stream.times.ended):
                is_running = any(sequence in scheduler.running for scheduler in schedulers)
                (running if is_running else waiting).add(model.name_of(sequence.request))

        def named(names: set[str]) -> str:
            return ",".join(name for name in model.adapters.by_name if name in names)

        return _gauge(
            "lora_requests_info",
            "The adapters of running and of waiting requests.",
            time.time(),
            max_lora=str(room),
            running_lora_adapters=named(running),
            waiting_lora_adapters=named(waiting),
        )


def _is_complete(stream: Stream) -> bool:
    return stream.outcome not in ("cancelled", "failed")


def _gauge(name: str, meaning: str, value: float, **labels: str) -> Metric:
    gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=[*labels])
    gauge.add_metric([*labels.values()], value)
    return gauge
