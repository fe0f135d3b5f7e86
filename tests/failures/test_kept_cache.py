"""The KV cache outlives its shard, and the swap space brings back what was evicted."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from shardline.outputs import join
from shardline_protos import PAGE_TOKENS
from tests.rig.families import FAMILIES, save_adapter
from tests.rig.faults import GLOO, VOLATILE, FaultyServer, Unsupervised, frozen, outcome
from tests.rig.oracle import random_prompt
from tests.rig.processes import Process, Router, wait_for

STEADY = {"seed": 1, "max_tokens": 40, "ignore_eos": True, "logprobs": 1}
SMALL = "--kv-cache-tokens", 512, "--swap-space", 0.01, "--max-num-batched-tokens", 64
FULL = pytest.mark.full
GROUPS = {
    "one rank": (1, None),
    "ranks that share a head": (4, None),
    "volatile": (2, VOLATILE),
    "gloo": pytest.param((2, None, GLOO), marks=FULL),
    "volatile ranks that share a head": pytest.param((4, VOLATILE), marks=FULL),
}


@pytest.fixture(scope="module", params=GROUPS.values(), ids=GROUPS)
def server(request, llama):
    ranks, env, *flags = request.param
    with FaultyServer(llama, "--tp", ranks, *SMALL, *flags, env=env) as server:
        server.last, server.volatile = ranks - 1, bool(env)
        yield server


def count(server, name, *labels):
    return server.metrics()[f"{name}_total", *labels]


def answer(server, prompt, **options):
    return outcome(server.client.generate(prompt, **STEADY | options))


def uncached(server, prompt, **options):
    """Scoring a prompt bypasses the cache."""
    whole = answer(server, prompt, prompt_logprobs=0, **options)
    whole.ClearField("prompt_logprobs")
    return whole


def cached_tokens(server, prompt):
    return join(server.client.generate(prompt, max_tokens=1)).usage.cached_tokens


def evict_everything(server):
    for seed in range(2):
        answer(
            server, random_prompt(400, seed=(seed, count(server, "prompt_tokens"))), max_tokens=1
        )


def test_a_stream_goes_on_from_its_cache_and_an_idle_prefix_stays(server):
    idle, prompt = random_prompt(100, seed="idle"), random_prompt(300, seed="stream")
    answer(server, idle)
    before, tripwire = count(server, "recomputed_tokens"), server.arm(325, server.last)
    whole = answer(server, prompt)
    assert not tripwire.exists()
    assert count(server, "recomputed_tokens") - before <= 2 * PAGE_TOKENS * server.volatile
    assert cached_tokens(server, idle) == 96
    assert whole == uncached(server, prompt)


def test_the_cache_outlives_all_of_its_shards_at_once(server):
    prompt, group = random_prompt(200, seed="all"), server.wait_until_ready()
    expected = answer(server, prompt)
    for shard in group.shards:
        os.kill(shard.pid, signal.SIGKILL)
    server.wait_until_ready(after_epoch=group.epoch)
    assert cached_tokens(server, prompt) == 192
    assert answer(server, prompt) == expected


def test_an_evicted_prefix_comes_back_by_a_copy(server):
    prompt = random_prompt(200, seed="evicted")
    expected = answer(server, prompt)
    evict_everything(server)
    before = count(server, "swapped_pages", "in")
    assert cached_tokens(server, prompt) == 192
    assert count(server, "swapped_pages", "in") - before == 12
    assert answer(server, prompt) == expected


def test_a_preempted_sequence_comes_back_by_a_copy(server):
    prompts = [random_prompt(100, seed=("preempted", n)) for n in range(2)]
    before = server.metrics()
    with ThreadPoolExecutor(2) as pool:
        wholes = list(pool.map(lambda prompt: answer(server, prompt, max_tokens=380), prompts))
    preemptions, recomputed = (
        count(server, name) - before[f"{name}_total",]
        for name in ("preemptions", "recomputed_tokens")
    )
    assert recomputed < 2 * PAGE_TOKENS * preemptions
    assert wholes == [uncached(server, prompt, max_tokens=380) for prompt in prompts]


@pytest.mark.parametrize("copy", ["swap_out", "swap_in"])
def test_a_death_in_the_middle_of_a_copy_leaves_no_wrong_page(server, copy):
    prompt = random_prompt(200, seed=copy)
    evict_everything(server)
    early = copy == "swap_out" and server.volatile and server.arm(copy, server.last)
    expected = answer(server, prompt)
    answer(server, random_prompt(250, seed=copy), max_tokens=1)  # so that it is next to be evicted
    tripwire = early or server.arm(copy, server.last)
    evict_everything(server)
    assert answer(server, prompt) == expected
    assert not tripwire.exists()


def test_a_shard_that_dies_twice_on_a_kept_cache_gets_a_fresh_one(llama):
    prompt = random_prompt(300)
    with FaultyServer(llama) as server:
        expected = answer(server, prompt)
        tripwire = server.arm(320, 0, "always kill")
        with ThreadPoolExecutor(1) as pool:
            whole = pool.submit(answer, server, prompt)
            server.expect("failed twice on its kept KV cache")
            tripwire.unlink()
        assert (whole.result(), count(server, "recomputed_tokens")) == (expected, 320)


@pytest.mark.parametrize("family", ["gemma2", pytest.param("mixtral", marks=FULL)])
def test_windows_and_adapters_keep_their_cache_too(tmp_path, family):
    folder, prompt = FAMILIES[family](tmp_path / "model"), random_prompt(300)
    adapter = save_adapter(tmp_path / "adapter", folder, target_modules=["k_proj", "v_proj"])
    with FaultyServer(folder, "--tp", 2, "--lora", f"a={adapter}", *SMALL) as server:
        tripwire = server.arm(325, 0)
        whole = answer(server, prompt, model="a")
        assert (tripwire.exists(), count(server, "recomputed_tokens")) == (False, 0)
        assert whole == uncached(server, prompt, model="a") != answer(server, prompt)


def test_without_a_supervisor_peers_keep_it_unless_a_dropped_rank_could_still_write(llama):
    prompt = random_prompt(300)
    with Unsupervised(llama, 2, "--shard-timeout", 2) as server:
        expected = answer(server, prompt)
        for rank in (0, 1):
            server.kill(rank)
            server.start(rank)
            server.wait_for_ranks(0, 1)
            assert cached_tokens(server, prompt) == 288

        tripwire, sleeper = server.arm(310, 1, "freeze"), server.shards[1]
        with ThreadPoolExecutor(1) as pool:
            whole = pool.submit(answer, server, prompt)
            wait_for(lambda: not tripwire.exists(), "the rank to freeze")
            server.start(1)
        assert (whole.result(), count(server, "recomputed_tokens")) == (expected, 310)
        assert "a shard that was dropped is still alive" in server.shards[0].output
        os.kill(sleeper.pid, signal.SIGCONT)
        assert sleeper.wait() == 2
        assert answer(server, prompt) == expected


@pytest.mark.parametrize("env", [None, VOLATILE], ids=["cpu", "volatile"])
def test_a_rank_that_thaws_in_its_own_place_has_kept_its_pages(llama, env):
    prompt, flags = random_prompt(300), ("--swap-space", 0)
    with Unsupervised(llama, 2, "--shard-timeout", 1.5, shard_flags=flags, env=env) as server:
        expected = answer(server, prompt)
        with frozen(server.shards[1].pid):
            server.expect("has been silent")
        server.wait_for_ranks(0, 1)
        assert cached_tokens(server, prompt) == 288
        assert answer(server, prompt) == expected


def test_a_rank_whose_host_has_gone_is_replayed(llama):
    prompt = random_prompt(300)
    with Unsupervised(llama, 1) as server:
        expected = answer(server, prompt)
        server.kill(0)  # It was the only process that held the cache.
        server.start(0)
        server.wait_for_ranks(0)
        assert cached_tokens(server, prompt) == 0
        assert answer(server, prompt) == expected


def test_a_hosts_supervisor_holds_one_copy_of_the_cache_and_kills_a_frozen_rank(llama):
    prompt, flags = random_prompt(300), ("--group", "g0", "--local-ranks", 2)
    with Router(llama) as router, Process("shard", "--router", router.endpoint, *flags) as host:
        expected = answer(router, prompt)
        with frozen(router.wait_until_ready().shards[1].pid):
            assert answer(router, prompt) == expected
        assert "has been silent for 2" in router.output
        assert count(router, "recomputed_tokens") == 0
        fds = [
            fd for pid in (host.pid, *host.descendants) for fd in Path(f"/proc/{pid}/fd").iterdir()
        ]
        memories = {fd.stat().st_ino for fd in fds if "kv-cache" in str(fd.resolve())}
        assert len(memories) == 1
        assert psutil.Process(host.pid).num_threads() == 1


def test_a_swap_space_beyond_the_hosts_memory_is_refused_by_name(llama):
    with Process("serve", llama, "--port", 0, "--http-port", 0, "--swap-space", 9999) as server:
        assert server.wait() == 1
        assert "for its part of --swap-space 9999" in server.output
