"""Real servers: one rank, and two over each collective."""

import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardline.outputs import join
from standin.counts import MOST_LAUNCHES
from standin.watched import steps_in
from tests.rig.families import save_adapter
from tests.rig.faults import Unsupervised
from tests.rig.processes import NEVER_FROZEN, Server, wait_for

WATCHED = [sys.executable, "-m", "standin.watched"]
SMALL = "--device", "cuda", "--max-num-seqs", 4, "--max-num-batched-tokens", 32, *NEVER_FROZEN
GROUPS = {  # their collective, their GPUs and their flags
    "one rank": ("none", "0", ()),
    "two ranks": ("custom", "0,1", ("--tp", 2)),
    "two ranks over NCCL": ("nccl", "0,1", ("--tp", 2, "--disable-custom-all-reduce")),
    "two ranks on one GPU": ("custom", "0", ("--tp", 2)),
    "two stages": ("none", "0,1", ("-pp", 2)),
}


@pytest.fixture(scope="module", params=GROUPS)
def server(request, llama):
    collective, gpus, flags = GROUPS[request.param]
    env = {"CUDA_VISIBLE_DEVICES": gpus}
    with Server(llama, *SMALL, *flags, command=WATCHED, env=env) as server:
        yield server
        shards = server.wait_until_ready().shards
        assert {shard.all_reduce for shard in shards} == {collective}
        assert {shard.device for shard in shards} == {f"cuda:{gpu}" for gpu in gpus.split(",")}
        assert server.stop() == 0
        assert "Traceback" not in server.output
        assert "stand-in driver: error" not in server.output


def assert_every_step_replayed(server):
    for shard in server.wait_until_ready().shards:
        steps = steps_in(server.output, shard.pid)
        assert any(step.graphs for step in steps)
        for step in steps:
            assert step.graphs or step.launches <= 4, step  # One with no tokens only copies pages.
            assert step.launches < MOST_LAUNCHES, step
            assert (step.modules, step.captures, step.waits) == (0, 0, 0), step


def test_prompts_and_streams_are_served_together(server):
    options = [{"temperature": 0}, {"top_p": 0.9, "logprobs": 2}, {"repetition_penalty": 1.2}]

    def generate(n):
        asked = {"max_tokens": 20, "ignore_eos": True} | options[n % 3]
        return join(server.client.generate([n] * 25 * n, **asked))

    with ThreadPoolExecutor(4) as pool:
        assert [len(whole.token_ids) for whole in pool.map(generate, range(1, 7))] == [20] * 6
    assert_every_step_replayed(server)


def test_traced_steps_are_timed(server):
    stream = server.client.generate([1] * 5, max_tokens=2000, ignore_eos=True)
    next(stream)
    names = {interval.name for interval in server.client.trace(0.5)}
    stream.close()
    assert names >= {"step", "prepare", "forward", "sample"}
    server.wait_until_idle()
    assert_every_step_replayed(server)


def test_a_stream_survives_the_death_of_a_shard(server):
    before = server.wait_until_ready()
    stream = server.client.generate([1] * 5, max_tokens=2000, ignore_eos=True)
    first = next(stream)
    os.kill(before.shards[-1].pid, signal.SIGKILL)
    assert len(join([first, *stream]).token_ids) == 2000

    after = server.wait_until_ready(after_epoch=before.epoch)
    kept = [old.pid == new.pid for old, new in zip(before.shards, after.shards, strict=True)]
    assert kept == [True] * (len(kept) - 1) + [False]
    assert_every_step_replayed(server)  # So the new shard ran some: the stream was not yet over.


def test_an_adapter_and_new_weights_arrive_without_a_capture_in_a_step(llama, tmp_path):
    adapter, copy = save_adapter(tmp_path / "a", llama), shutil.copytree(llama, tmp_path / "copy")
    flags, env = (*SMALL, "--tp", 2, "--allow-runtime-updates"), {"CUDA_VISIBLE_DEVICES": "0,1"}
    with Server(llama, *flags, command=WATCHED, env=env) as server:
        stream = server.client.generate([1] * 5, max_tokens=1000, ignore_eos=True)
        first = next(stream)
        server.client.load_lora_adapter("live", str(adapter))
        server.client.reload(str(copy))
        assert len(join([first, *stream]).token_ids) == 1000
        tuned = server.client.generate([1], model="live", max_tokens=9, ignore_eos=True)
        assert len(join(tuned).token_ids) == 9
        assert_every_step_replayed(server)
        assert "stand-in driver: error" not in server.output


def test_a_wrong_trial_sum_leaves_the_group_with_nccl(llama):
    with Server(llama, *SMALL, "--tp", 2, env={"CUDA_VISIBLE_DEVICES": "0,1"}) as server:
        assert {shard.all_reduce for shard in server.wait_until_ready().shards} == {"nccl"}
        server.expect("its trial run gave a wrong sum")
        assert len(join(server.client.generate([1], max_tokens=3, ignore_eos=True)).token_ids) == 3
        assert server.stop() == 0


def test_a_group_shrinks_and_grows_and_its_pages_come_back_from_the_host(llama):
    options = {"command": WATCHED, "env": {"CUDA_VISIBLE_DEVICES": "0,1"}}
    flags = "--shrink-after", 1, *NEVER_FROZEN
    with Unsupervised(llama, 2, *flags, shard_flags=SMALL[:-2], **options) as server:
        stream = server.client.generate([1] * 200, max_tokens=1800, ignore_eos=True)
        begun = [next(stream)]
        wait_for(lambda: server.metrics()["swapped_pages_total", "out"] > 12, "pages to be saved")
        server.kill(0)
        assert server.wait_for_ranks(1).degraded
        assert len(join([*begun, *stream]).token_ids) == 1800
        server.start(0)
        server.wait_for_ranks(0, 1)
        assert join(server.client.generate([1] * 200, max_tokens=1)).usage.cached_tokens == 192
        assert server.metrics()["swapped_pages_total", "in"] >= 2 * 12
        for shard in server.shards.values():
            assert shard.stop() == 0
            assert "stand-in driver: error" not in shard.output
