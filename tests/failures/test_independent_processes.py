"""Routers and shards under somebody else's supervisor."""

import os
import random
import shutil
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack

import grpc
import psutil
import pytest
import zmq

from shardline_protos import PROTOCOL_VERSION
from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire
from shardline_protos.inference_pb2_grpc import InferenceServiceStub
from tests.rig.faults import ROOT, Load, frozen, needs_namespaces, outcome
from tests.rig.processes import Process, Router, is_serving, wait_for

STEADY = {"seed": 1, "max_tokens": 30, "ignore_eos": True}


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def endpoint(tmp_path):
    return f"ipc://@shardline-test-{os.getpid()}-{tmp_path.name}"


def shard(endpoint, group="g0", rank=0, tp=1, *flags):
    return Process(
        "shard", "--router", endpoint, "--group", group, "--rank", rank, "--tp", tp, *flags
    )


@pytest.mark.full
def test_groups_join_restart_and_leave_under_load(start, llama, endpoint):
    pair = [start(shard(endpoint, "pair", rank, 2)) for rank in (1, 0)][::-1]  # before their router
    router = start(Router(llama, "--shard-endpoint", endpoint))
    router.wait_until_ready("pair")

    def restart(old, *identity):
        assert old.stop() == 0
        new = start(shard(endpoint, *identity))
        wait_for(lambda: new.pid in [s.pid for s in router.groups()[identity[0]].shards])
        router.wait_until_ready(identity[0])
        load.wait_for_progress()
        return new

    with Load(router.client, streams=6, exact=False) as load:
        pair[0] = restart(pair[0], "pair", 0, 2)  # With no other group, streams wait for it.
        single = start(shard(endpoint, "single"))
        wait_for(lambda: router.wait_until_ready("single").steps, "the new group to be given work")
        pair[1] = restart(pair[1], "pair", 1, 2)
        restart(single, "single", 0, 1)
        assert [process.stop() for process in pair] == [0, 0]
        load.wait_for_progress()
    assert "WARNING" not in router.output


def test_shards_outlive_their_router_and_are_refused_by_one_with_another_model(
    start, llama, gpt2, tmp_path, endpoint
):
    folder = shutil.copytree(llama, tmp_path / "model")
    ranks = [start(shard(endpoint, "g0", rank, 2)) for rank in (0, 1)]
    with Router(folder, "--shard-endpoint", endpoint) as router:
        expected = outcome(router.client.generate("Hello", **STEADY))
    (folder / "model.safetensors").unlink()  # They must not need it again.
    with Router(folder, "--shard-endpoint", endpoint) as successor:
        assert outcome(successor.client.generate("Hello", **STEADY)) == expected
    start(Router(gpt2, "--shard-endpoint", endpoint))
    for rank in ranks:
        assert rank.wait() == 2
        assert f"refused this shard: the shard holds '{folder}'" in rank.output


def test_a_live_rank_keeps_its_place_and_a_frozen_one_loses_it(start, llama):
    router = start(Router(llama, "--shard-timeout", 2))
    holder = start(shard(router.endpoint, "g0", 0, 1, "--health-port", 0))
    router.wait_until_ready()
    assert is_serving(holder.expect(r"serving health on (\S+)")[1])

    rival = start(shard(router.endpoint))
    assert rival.wait() == 2
    assert f"already has a live rank 0 (pid {holder.pid}" in rival.output
    assert router.groups()["g0"].epoch == 1

    with frozen(holder.pid):
        wait_for(lambda: not is_serving(router.address), "health to notice")
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(f"http://{router.http_address}/health")
        assert is_serving(router.address, "liveness")
        heir = start(shard(router.endpoint))
        assert router.wait_until_ready().shards[0].pid == heir.pid
    assert holder.wait() == 2
    assert outcome(router.client.generate("Hello", **STEADY)).usage.completion_tokens == 30


@pytest.mark.full
def test_requests_wait_for_a_recovery_within_bounds(start, llama):
    router = start(Router(llama, "--recovery-timeout", 6, "--max-waiting", 2))
    survivor, victim = (start(shard(router.endpoint, "g0", rank, 2)) for rank in (0, 1))
    router.wait_until_ready()
    stub = InferenceServiceStub(start(grpc.insecure_channel(router.address)))
    request = api.GenerateRequest(prompt="Hello", ignore_eos=True)
    begun = stub.Generate(request)
    next(begun)
    victim.popen.kill()
    wait_for(lambda: router.client.status().waiting == 1, "the stream to be held")

    queued = stub.Generate(request)
    wait_for(lambda: router.client.status().waiting == 2, "a new request to queue")
    assert stub.Generate(request).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    queued.cancel()
    wait_for(lambda: router.client.status().cancelled == 1, "the cancellation to be counted")

    waiters = [psutil.Process(process.pid) for process in (router, survivor)]
    for process in waiters:
        process.cpu_percent()
    with pytest.raises(grpc.RpcError, match=r"within 6 s \(--recovery-timeout"):
        list(begun)
    assert begun.code() == grpc.StatusCode.UNAVAILABLE
    assert max(process.cpu_percent() for process in waiters) < 2


@pytest.mark.full
def test_rank_and_size_default_from_the_launcher(start, llama):
    launchers = {
        "default": {"RANK": "1", "WORLD_SIZE": "3"},
        "77": {"SLURM_PROCID": "1", "SLURM_NTASKS": "3", "SLURM_JOB_ID": "77"},
        "a-0.a": {"LWS_WORKER_INDEX": "1", "LWS_GROUP_SIZE": "3", "LWS_LEADER_ADDRESS": "a-0.a"},
    }
    router = start(Router(llama))
    for env in launchers.values():
        start(Process("shard", "--router", router.endpoint, env=env))
    wait_for(lambda: router.groups().keys() == launchers.keys(), "the shards to join")
    for group in router.groups().values():
        assert (group.tp, [member.rank for member in group.shards]) == (3, [1])


def test_junk_is_dropped_and_another_protocol_is_refused(server):
    noise = random.Random(0)
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        stranger.connect(server.endpoint)
        for size in range(200):
            stranger.send_multipart([noise.randbytes(size)] * (1 + size % 3))
        stranger.send(wire.ToRouter(result=wire.StepResult(number=1)).SerializeToString())
        report = wire.Report(protocol=PROTOCOL_VERSION + 1, group="new", tp=1)
        stranger.send(wire.ToRouter(report=report).SerializeToString())
        refusal = f"speaks protocol {PROTOCOL_VERSION + 1} and the router {PROTOCOL_VERSION}"
        wait_for(lambda: refusal in wire.ToShard.FromString(stranger.recv()).shutdown.reason)
    assert outcome(server.client.generate("Hello", **STEADY)).usage.completion_tokens == 30


@pytest.mark.full
@needs_namespaces
def test_streams_survive_a_partition_between_hosts(llama):
    command = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", sys.executable, "-m"]
    with Process("tests.failures.partition", llama, command=command, cwd=ROOT) as scenario:
        assert scenario.wait(280) == 0
