"""A group goes on without a rank that stays away, and takes it back when it returns."""

import os
import re
import signal

import pytest

from shardline.outputs import join
from shardline_protos import PAGE_TOKENS
from tests.rig import oracle
from tests.rig.families import FAMILIES, save_adapter
from tests.rig.faults import GLOO, VOLATILE, FaultyServer, Load, Unsupervised, footprint, stays_flat
from tests.rig.processes import run, wait_for

PROMPT, SOON = oracle.random_prompt(200), ("--shrink-after", 1)
GREEDY = {"temperature": 0, "max_tokens": 40, "ignore_eos": True, "logprobs": 2}
FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "tp", "lost", "env", "flags"),
    [
        ("llama", 3, 0, None, ()),
        ("gemma2", 2, 1, VOLATILE, ()),
        pytest.param("llama", 4, 1, None, [GLOO], marks=FULL),
        pytest.param("gpt2", 3, 2, None, (), marks=FULL),
        pytest.param("qwen3 moe fp8, blocks", 3, 1, VOLATILE, (), marks=FULL),
    ],
)
def test_a_stream_goes_on_as_its_group_shrinks_and_grows(tmp_path, family, tp, lost, env, flags):
    folder, survivors = FAMILIES[family](tmp_path), [n for n in range(tp) if n != lost]
    with Unsupervised(folder, tp, *SOON, shard_flags=flags, env=env) as server:
        server.arm(220, lost)
        oracle.assert_greedy_matches(
            folder, PROMPT, join(server.client.generate(PROMPT, **GREEDY)), 1e-3
        )
        group = server.wait_for_ranks(*survivors)
        assert (group.degraded, group.tp, [r.rank for r in group.missing]) == (True, tp, [lost])
        metrics = server.metrics()
        assert metrics["group_degraded", "g0"] == metrics["group_missing_ranks", "g0"] == 1
        assert metrics["recomputed_tokens_total",] <= 2 * PAGE_TOKENS * bool(env)

        with Load(server.client, streams=3, exact=False) as load:
            server.start(lost)
            group = server.wait_for_ranks(*range(tp))
            load.wait_for_progress()
        assert (group.degraded, group.missing) == (False, [])
        assert server.metrics()["group_degraded", "g0"] == 0
        whole = join(server.client.generate(PROMPT, **GREEDY))
        oracle.assert_greedy_matches(folder, PROMPT, whole, 1e-3)
        assert whole.usage.cached_tokens == 192


def test_serve_goes_on_without_a_rank_that_cannot_start_and_says_so(llama, tmp_path):
    adapter = save_adapter(tmp_path, llama)
    with FaultyServer(llama, "--tp", 2, *SOON, "--lora", f"a={adapter}") as server:
        survivor = server.wait_until_ready().shards[0].pid
        broken = server.arm("load", 1, "always raise")
        server.arm(220, 1)
        whole = join(server.client.generate(PROMPT, model="a", **GREEDY))
        oracle.assert_greedy_matches(adapter, PROMPT, whole, 1e-3)
        assert "g0 is degraded: it serves with 1 of its 2 ranks, without rank 1" in server.output
        status = run("status", "--address", server.address).stdout
        assert re.search(r"g0 +degraded.*g0 has been without rank 1 for \d+ s", status, re.DOTALL)

        os.kill(server.client.status().router_pid, signal.SIGKILL)
        assert (
            join(server.client.generate(PROMPT, model="a", **GREEDY)).token_ids == whole.token_ids
        )
        broken.unlink()
        wait_for(lambda: not server.wait_until_ready().degraded, "the group to grow back")
        assert server.wait_until_ready().shards[0].pid == survivor


def test_survivors_with_no_room_say_how_much_they_lack_and_keep_their_weights(llama):
    with Unsupervised(llama, 2, *SOON) as server:
        server.set_free_memory(1000)
        server.kill(1)
        server.expect(
            r"cannot go on with 1 of its 2 ranks: .*for the weights.* is 0\.\d+ MiB short"
        )
        assert "short" in server.groups()["g0"].resize_error
        assert "g0 cannot resize: rank 0 needs" in run("status", "--address", server.address).stdout
        assert server.shards[0].output.count("loaded on") == 1

        server.set_free_memory(1 << 30)
        assert not server.wait_for_ranks(0).resize_error


def test_a_load_that_fails_late_leaves_the_survivor_its_old_partition(llama):
    with Unsupervised(llama, 2, *SOON) as server:
        server.arm("load", 0, "refuse")
        server.kill(1)
        server.expect("cannot go on with 1 of its 2 ranks: 'no room'")
        server.start(1)
        server.wait_for_ranks(0, 1)
        oracle.assert_greedy_matches(
            llama, PROMPT, join(server.client.generate(PROMPT, **GREEDY)), 1e-3
        )


@FULL
def test_a_rank_that_cannot_take_the_shrunken_size_loads_for_the_whole_group(llama):
    with Unsupervised(llama, 3, *SOON) as server:
        server.kill(1)
        server.kill(2)
        server.wait_for_ranks(0)
        server.arm("load", 1, "refuse")
        server.start(1)
        server.wait_for_ranks(0, 1)


@FULL
def test_serve_shrinks_again_after_losing_every_process_and_gives_up_once_it_cannot(llama):
    with FaultyServer(llama, "--tp", 2, *SOON, "--recovery-timeout", 5) as server:
        server.arm("load", 1, "always raise")
        for pid in server.descendants:
            os.kill(pid, signal.SIGKILL)
        server.expect("g0 is degraded")
        server.set_free_memory(1000)
        os.kill(server.wait_until_ready().shards[0].pid, signal.SIGKILL)
        assert server.wait() == 1


@FULL
def test_a_survivor_leaks_nothing_over_many_resizes(llama):
    with Unsupervised(llama, 2, *SOON) as server, Load(server.client, 2, exact=False):
        for turn in range(8):
            server.kill(1)
            server.wait_for_ranks(0)
            server.start(1)
            server.wait_for_ranks(0, 1)
            if turn == 1:
                before = footprint(server.shards[0].pid)
        wait_for(lambda: stays_flat(server.shards[0].pid, before), "it to let go of old partitions")
