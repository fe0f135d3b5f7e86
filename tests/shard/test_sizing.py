"""The caches of all of a host's shards must fit in its memory together."""

import re
from contextlib import closing

import psutil
import pytest

from shardline_protos import cache_tokens, rank_among
from shardline_shard import host
from shardline_shard.devices import open_device
from shardline_shard.errors import StartError
from shardline_shard.holdings import Holdings
from shardline_shard.progress import Progress
from shardline_shard.runner import host_memory
from shardline_shard.runner.loading import Loading
from shardline_shard.settings import ShardSettings
from tests.rig.faults import FaultyServer
from tests.rig.local import served_model
from tests.rig.processes import run

FREE = 16 << 30
TOKEN_BYTES = 2 * 2 * 3 * 8 * 4  # layers, key and value, heads, their size, float32


@pytest.fixture(autouse=True)
def _known_memory(monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: FREE)


@pytest.fixture
def holdings():
    with closing(Holdings()) as holdings:
        yield holdings


@pytest.fixture
def start(llama, holdings):
    def start(**flags):
        settings = ShardSettings(device="cpu", **flags)
        rank = rank_among(settings.rank, settings.ranks, settings.pipeline_parallel_size)
        context = settings, open_device(settings), Progress(), holdings
        return Loading(served_model(llama).spec, rank, *context)

    return start


def most_that_fits(message):
    return int(re.search(r"the most that fits is --kv-cache-tokens (\d+)", str(message))[1])


@pytest.mark.parametrize(
    ("flags", "caches"),
    [
        ({}, 1),
        ({"tp": 3, "local_shards": 3}, 1),
        ({"tp": 2, "local_shards": 2}, 1),  # The ranks have one head and two.
        ({"tp": 4, "rank": 3, "local_shards": 4}, 1),  # Two ranks share a head.
        ({"pipeline_parallel_size": 2, "rank": 1, "local_shards": 2}, 1),
        ({"tp": 2, "local_shards": 4}, 2),
        ({"tp": 3}, 1 / 3),
        ({"swap_space": 8}, 2),
    ],
    ids=str,
)
def test_a_cache_too_large_for_the_host_is_refused_with_the_most_that_fits(start, flags, caches):
    filling = int(FREE / caches / TOKEN_BYTES)
    with pytest.raises(StartError, match=f"a KV cache of {filling:,} tokens") as refusal:
        start(kv_cache_tokens=filling, **flags)
    most = most_that_fits(refusal.value)
    assert 0.95 * filling < most < filling
    assert cache_tokens(start(kv_cache_tokens=most, **flags).finish().capacity) == most
    with pytest.raises(StartError, match=f"--kv-cache-tokens {most}"):
        start(kv_cache_tokens=int(most * 1.02), **flags)


def test_a_replacement_in_a_group_that_has_run_no_step_is_not_refused(start, holdings, monkeypatch):
    flags = {"tp": 3, "local_shards": 3}
    with pytest.raises(StartError) as refusal:
        start(kv_cache_tokens=FREE, **flags)
    holdings.hold_memory(host_memory.create())
    monkeypatch.setattr(host, "free_memory", lambda: FREE - (1 << 30))  # Its peers have loaded.
    most = most_that_fits(refusal.value)
    assert cache_tokens(start(kv_cache_tokens=most, **flags).finish().capacity) == most


def test_the_default_caches_of_many_groups_take_half_of_the_memory_between_them(start):
    capacity = start(local_shards=1024).finish().capacity
    assert 1024 * cache_tokens(capacity) * TOKEN_BYTES == pytest.approx(FREE / 2, rel=0.01)


@pytest.mark.full
def test_a_server_refuses_what_only_each_rank_could_hold(llama):
    tokens = 2 * psutil.virtual_memory().total // TOKEN_BYTES
    refused = run("serve", llama, "--tp", 3, "--port", 0, "--kv-cache-tokens", tokens)
    assert refused.returncode
    assert "Traceback" not in refused.stderr
    assert most_that_fits(refused.stderr) < tokens / 2


@pytest.mark.full
def test_a_replacement_is_not_refused_for_the_memory_that_caches_have_taken(llama):
    with FaultyServer(llama, "--tp", 2, "--kv-cache-tokens", 4096) as server:
        list(server.client.generate([1, 2], max_tokens=1))
        server.set_free_memory(64 << 20)
        server.arm(5, 1)
        list(server.client.generate([1, 2], max_tokens=9, ignore_eos=True))
        assert len(server.wait_until_ready(after_epoch=1).shards) == 2
