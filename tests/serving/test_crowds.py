"""More connections, bytes and choices than the router has room for."""

import asyncio
import json
import re
import resource
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import grpc
import psutil
import pytest

from shardline.outputs import join
from shardline_protos import inference_pb2 as api
from shardline_protos.inference_pb2_grpc import InferenceServiceStub
from tests.openai_api.clients import call, error_of, send
from tests.rig.faults import frozen
from tests.rig.processes import NEVER_FROZEN, SHARDLINE, Server, is_serving, wait_for

COMPLETE = "/v1/completions"
SHORT = {"prompt": [5], "max_tokens": 2, "ignore_eos": True}
MIB = 1 << 20
BUDGET, BEING_READ = 256 * MIB, 256 * MIB


@pytest.fixture(scope="module")
def small(llama):
    with Server(llama, "--max-waiting", 200, "--max-request-memory", 0.25, *NEVER_FROZEN) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture(autouse=True)
def _enough_files_for_the_clients():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def with_files(model, soft, hard):
    return Server(model, *NEVER_FROZEN, command=["prlimit", f"--nofile={soft}:{hard}", *SHARDLINE])


def shard_of(server):
    return server.groups()["g0"].shards[0].pid


def in_flight(server):
    status = server.client.status()
    return status.running + status.waiting


def connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)))


def test_more_choices_than_may_wait_are_served_when_none_is_waiting(small):
    many = SHORT | {"prompt": [[n] for n in range(16)], "n": 16}
    with frozen(shard_of(small)):
        first = send(small, COMPLETE, many)
        wait_for(lambda: in_flight(small) == 256)
        waiting, second = small.client.status().waiting, call(small, COMPLETE, many)
    assert len(json.load(first.getresponse())["choices"]) == 256
    first.close()
    assert second.status == 429
    assert error_of(second)["message"].startswith(f"{waiting} requests are waiting")
    assert call(small, COMPLETE, many).status == 200


async def post_all(server, body, count):
    async def post(session):
        async with session.post(f"http://{server.http_address}{COMPLETE}", data=body) as answer:
            await answer.read()
            return answer.status

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return Counter(await asyncio.gather(*(post(session) for _ in range(count))))


async def call_all(server, request, count):
    async def generate(stub):
        await (stream := stub.Generate(request)).initial_metadata()
        return (await stream.code()).name

    async with grpc.aio.insecure_channel(server.address) as channel:
        stub = InferenceServiceStub(channel)
        return Counter(await asyncio.gather(*(generate(stub) for _ in range(count))))


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


@pytest.mark.parametrize("count", [30, pytest.param(300, marks=pytest.mark.full)])
def test_large_bodies_at_once_stay_within_the_budget_and_the_memory_comes_back(small, count):
    router, prompt = psutil.Process(small.client.status().router_pid), "word " * 1_600_000
    idle = router.memory_info().rss
    Path(f"/proc/{router.pid}/clear_refs").write_text("5")  # which resets its peak
    statuses = asyncio.run(post_all(small, json.dumps({"prompt": prompt}).encode(), count))
    assert statuses.keys() <= {400, 429}
    assert peak_memory(router) < idle + BUDGET
    codes = asyncio.run(call_all(small, api.GenerateRequest(prompt=prompt), count // 5))
    assert codes.keys() <= {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
    assert peak_memory(router) < idle + BUDGET + BEING_READ
    wait_for(lambda: router.memory_info().rss < idle + 48 * MIB, "the memory to come back")


@pytest.mark.parametrize("drip", [b"", b" "], ids=["stalled", "dripping"])
def test_bodies_that_never_end_hold_up_no_other(small, drip):
    head = f"POST {COMPLETE} HTTP/1.1\r\nhost: a\r\ncontent-length: {8 * MIB}\r\n\r\n"
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        slow = [stack.enter_context(connect(small.http_address)) for _ in range(4)]
        for each in slow:
            each.sendall(head.encode() + b" " * 1000)
        other = pool.submit(call, small, COMPLETE, json.dumps(SHORT).encode().ljust(8 * MIB))

        def is_served():
            for each in slow:
                each.sendall(drip)
            return other.done()

        wait_for(is_served)
        assert other.result().status == 200


@pytest.mark.full
def test_an_answer_counts_until_its_client_has_read_it(small):
    long, unread = json.dumps({"tokens": [1] * 900_000}).encode(), []
    with ExitStack() as stack:
        while not unread or unread[-1].status == 200:
            assert len(unread) < 10
            unread.append(stack.enter_context(send(small, "/detokenize", long).getresponse()))
        assert unread[-1].status == 429
        for answer in unread:
            answer.read()
    assert call(small, "/detokenize", long).status == 200


def test_a_full_budget_refuses_large_requests_by_name_and_serves_small_ones(small):
    large = json.dumps(SHORT).encode().ljust(15 * MIB)
    with frozen(shard_of(small)):
        held = [send(small, COMPLETE, large) for _ in range(3)]
        wait_for(lambda: in_flight(small) == 3)
        refused, held = call(small, COMPLETE, large), [*held, send(small, COMPLETE, SHORT)]
        wait_for(lambda: in_flight(small) == 4)
    assert refused.status == 429
    assert "--max-request-memory" in error_of(refused)["message"]
    for connection in held:
        assert connection.getresponse().status == 200
        connection.close()
    assert call(small, COMPLETE, large).status == 200


@pytest.mark.full
def test_the_usual_soft_limit_on_files_refuses_nobody(llama):
    with with_files(llama, 1024, 4096) as server:
        with frozen(shard_of(server)):
            streams = [send(server, COMPLETE, SHORT | {"stream": True}) for _ in range(1300)]
            wait_for(lambda: in_flight(server) == 1300)
        assert Counter(each.getresponse().status for each in streams) == {200: 1300}
        for connection in streams:
            connection.close()


@pytest.fixture(scope="module")
def cramped(llama):
    with with_files(llama, 1024, 1024) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.mark.full
def test_past_the_hard_limit_on_files_requests_get_429_and_probes_answer(cramped):
    with frozen(shard_of(cramped)):
        streams = [send(cramped, COMPLETE, SHORT | {"stream": True}) for _ in range(1300)]
        assert "ulimit -Hn" in error_of(call(cramped, COMPLETE, SHORT))["message"]
        for path in "/health", "/live":
            assert call(cramped, path, method="GET").status == 200
        assert is_serving(cramped.address)
    statuses = Counter(each.getresponse().status for each in streams)
    for connection in streams:
        connection.close()
    assert statuses.keys() == {200, 429}
    assert statuses[200] > 500
    assert 1 <= cramped.output.count("refusing requests") < 10


@pytest.mark.full
def test_connections_that_say_nothing_give_way(cramped):
    with ExitStack() as stack:
        for _ in range(1300):
            stack.enter_context(connect(cramped.http_address))
        assert call(cramped, COMPLETE, SHORT).status == 200


@pytest.mark.full
def test_grpc_connections_cannot_take_the_files_of_http_and_their_places_come_back(cramped):
    with ExitStack() as stack:
        for _ in range(1300):
            stack.enter_context(connect(cramped.address))
        assert call(cramped, COMPLETE, SHORT).status == 200
    options = [("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(cramped.address, options) as channel:
        request = api.GenerateRequest(prompt="a", max_tokens=2, ignore_eos=True)
        stream = InferenceServiceStub(channel).Generate(request, wait_for_ready=True, timeout=60)
        assert len(join(stream).token_ids) == 2
