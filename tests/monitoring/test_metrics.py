"""/metrics, read by Prometheus's own parser and compared with what clients saw."""

from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import grpc
import pytest

from shardline.errors import RequestError
from shardline.outputs import join
from shardline_protos.inference_pb2 import GenerateRequest
from shardline_protos.inference_pb2_grpc import InferenceServiceStub
from tests.rig.faults import FaultyServer, frozen
from tests.rig.oracle import random_prompt
from tests.rig.processes import Process, Router, wait_for


def test_counts_equal_what_clients_saw(server):
    before, prompt = server.metrics(), random_prompt(50, seed="metrics")
    wholes = [join(server.client.generate(prompt, max_tokens=n, ignore_eos=True)) for n in (5, 1)]
    with pytest.raises(RequestError):
        join(server.client.generate([10**6]))
    with pytest.raises(HTTPError):
        server.http("/v1/completions", "not an object")
    after = server.metrics()
    expected = {
        ("prompt_tokens_total",): 100,
        ("cached_tokens_total",): wholes[1].usage.cached_tokens,
        ("output_tokens_total",): 6,
        ("requests_total", "length"): 2,
        ("refusals_total", "INVALID_ARGUMENT"): 2,
        ("time_to_first_token_seconds_count",): 2,
        ("time_per_output_token_seconds_count",): 1,
        ("queue_seconds_count",): 2,
        ("request_seconds_count",): 2,
    }
    assert {key: after[key] - before[key] for key in expected} == expected
    assert wholes[1].usage.cached_tokens == 48

    steps = server.groups()["g0"].steps
    for rank in "01":
        wait_for(lambda: server.metrics()["step_seconds_count", "g0", rank] == steps)  # noqa: B023
        now = server.metrics()
        waited = now["collective_wait_seconds_total", "g0", rank]
        assert 0 < waited < now["step_seconds_sum", "g0", rank]


def test_a_departure_is_counted_and_the_gauges_follow_it(server):
    before = server.metrics()
    with frozen(server.groups()["g0"].shards[0].pid):  # so that it cannot finish first
        with grpc.insecure_channel(server.address) as channel:
            call = InferenceServiceStub(channel).Generate(GenerateRequest(prompt_token_ids=[5]))
            wait_for(lambda: server.client.status().running)
            during = server.metrics()
            call.cancel()
        server.wait_until_idle()
    after = server.metrics()
    assert [m["vllm:num_requests_running", "tiny"] for m in (during, after)] == [1, 0]
    assert [m["vllm:kv_cache_usage_perc", "tiny"] > 0 for m in (during, after)] == [True, False]
    for key in ("cancellations_total",), ("requests_total", "cancelled"):
        assert after[key] == before[key] + 1


@pytest.mark.full
def test_preemptions_and_recoveries_are_counted_and_a_name_stays_text(llama):
    name = 'a "name"\\ with} signs'
    flags = "--kv-cache-tokens", 208, "--served-model-name", name
    with FaultyServer(llama, *flags, armed=[(20, 0)]) as server:

        def complete(seed):
            join(server.client.generate(random_prompt(10, seed), max_tokens=190, ignore_eos=True))

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(complete, range(3)))
        metrics = server.metrics()
    assert metrics["preemptions_total",] >= 1
    assert metrics["recoveries_total",] == metrics["recovery_seconds_count",] == 1
    assert metrics["output_tokens_total",] == 3 * 190
    assert (metrics["groups", "ready"], metrics["vllm:num_requests_waiting", name]) == (1, 0)


@pytest.mark.full
def test_a_group_that_is_scaled_away_leaves_no_series_and_no_recovery(llama):
    with Router(llama) as router:
        before = router.metrics()
        flags = "--router", router.endpoint, "--group", "pod", "--local-ranks", 2
        with Process("shard", *flags) as pod:
            router.wait_until_ready("pod")
            assert ("step_seconds_count", "pod", "1") in router.metrics()
            assert pod.stop() == 0
        wait_for(lambda: router.metrics().keys() == before.keys(), "its series to go")
        after = router.metrics()
    assert after["groups", "recovering"] == after["recoveries_total",] == 0
