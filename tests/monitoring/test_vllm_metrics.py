"""The vllm:* series, against what vLLM's dashboards ask for and what clients saw."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import Histogram
from prometheus_client.parser import text_string_to_metric_families

from shardline.outputs import join
from shardline_router.monitoring.distribution import Distribution
from tests.rig.faults import frozen
from tests.rig.oracle import random_prompt
from tests.rig.processes import wait_for

# From vLLM's examples/observability, llm-d's example queries, and the endpoint picker's protocol.
READ = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc gpu_cache_usage_perc",
    "counter": """prompt_tokens generation_tokens request_success num_preemptions
        prefix_cache_hits prefix_cache_queries""",
    "histogram": """e2e_request_latency_seconds inter_token_latency_seconds iteration_tokens_total
        request_time_per_output_token_seconds time_per_output_token_seconds
        time_to_first_token_seconds request_prompt_tokens request_generation_tokens
        request_queue_time_seconds request_prefill_time_seconds request_decode_time_seconds
        request_max_num_generation_tokens""",
}


def families(server):
    return {each.name: each for each in text_string_to_metric_families(server.http("/metrics"))}


def growth(server, before):
    """By name, less its prefix, and the labels besides the model's."""
    return {
        " ".join(part for part in key if part != "tiny").removeprefix("vllm:"): value - before[key]
        for key, value in server.metrics().items()
        if key[0].startswith("vllm:")
    }


def test_every_series_that_is_read_has_its_type_and_the_models_name(server):
    exposed = families(server)
    for kind, names in READ.items():
        for family in (exposed[f"vllm:{name}"] for name in names.split()):
            assert family.type == kind, family.name
            assert {sample.labels["model_name"] for sample in family.samples} == {"tiny"}


def test_the_cache_config_is_what_the_status_says(server):
    (sample,) = families(server)["vllm:cache_config_info"].samples
    tokens = int(sample.labels["block_size"]) * int(sample.labels["num_gpu_blocks"])
    assert (sample.value, tokens) == (1, server.groups()["g0"].kv_cache_tokens)


def test_counts_equal_what_clients_saw(server):
    before, prompt, start = server.metrics(), random_prompt(40, seed="vllm"), time.time()
    join(server.client.generate(prompt, max_tokens=7, ignore_eos=True))
    server.http("/v1/completions", {"prompt": prompt, "n": 2, "max_tokens": 3, "ignore_eos": True})
    join(server.client.generate([5], logit_bias={9: 100}, stop_token_ids=[9], max_tokens=50))
    seconds, grown = time.time() - start, growth(server, before)
    expected = {
        "prompt_tokens_total": 121,
        "prefix_cache_queries_total": 121,
        "prefix_cache_hits_total": 2 * 32,
        "generation_tokens_total": 14,
        "request_success_total length": 3,
        "request_success_total stop": 1,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 14 - 4,
        "e2e_request_latency_seconds_count": 4,
        "request_prompt_tokens_sum": 121,
        "request_prompt_tokens_bucket 20.0": 1,
        "request_prompt_tokens_bucket 50.0": 4,
        "request_generation_tokens_sum": 14,
        "request_max_num_generation_tokens_sum": 7 + 3 + 1,
        "request_params_n_sum": 4,
        "request_params_n_count": 3,
        "request_params_max_tokens_sum": 7 + 3 + 3 + 50,
    }
    assert {name: grown[name] for name in expected} == expected
    queue, prefill, decode, inference = (
        grown[f"request_{stage}_time_seconds_sum"]
        for stage in ("queue", "prefill", "decode", "inference")
    )
    assert inference == pytest.approx(prefill + decode)
    assert 0 < queue + inference < grown["e2e_request_latency_seconds_sum"] < 2 * seconds


def test_a_stall_is_one_long_gap_between_tokens_and_a_departure_is_an_abort(server):
    before, stall = server.metrics(), 0.35
    responses = server.client.generate([5], max_tokens=2000, ignore_eos=True)
    next(responses)
    with frozen(server.groups()["g0"].shards[0].pid):
        time.sleep(stall)
        stalled_at = growth(server, before)["generation_tokens_total"]
    wait_for(lambda: growth(server, before)["generation_tokens_total"] > stalled_at)
    responses.close()
    server.wait_until_idle()
    grown = growth(server, before)
    gaps = grown["inter_token_latency_seconds_count"]
    assert gaps == grown["generation_tokens_total"] - 1
    assert grown["inter_token_latency_seconds_bucket 0.2"] < gaps
    assert grown["request_success_total abort"] == 1
    assert grown["e2e_request_latency_seconds_count"] == 0


@given(st.lists(st.tuples(st.sampled_from([0, 0.5, 1, 1.5, 2, 1e7]), st.integers(1, 3))))
def test_a_distribution_shows_as_prometheuss_own_histogram(observed):
    ours = Distribution("", [0.5, 2, 10**6])
    theirs = Histogram("h", "", buckets=[0.5, 2, 10**6], registry=None)
    for value, times in observed:
        ours.observe(value, times)
        for _ in range(times):
            theirs.observe(value)
    expected = [each for each in theirs.collect()[0].samples if each.name != "h_created"]
    assert ours.family("h").samples == expected
