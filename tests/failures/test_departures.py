"""Clients that leave, or stop reading."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from shardline.outputs import join
from shardline_protos import inference_pb2 as api
from shardline_protos.inference_pb2_grpc import InferenceServiceStub
from tests.rig.faults import frozen
from tests.rig.oracle import random_prompt
from tests.rig.processes import SMALL_WINDOW, wait_for


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_a_departed_client_frees_its_pages_at_once_and_is_counted(server, how):
    before = server.client.status()
    with grpc.insecure_channel(server.address) as channel:

        def call(prompt):
            request = api.GenerateRequest(prompt_token_ids=prompt, ignore_eos=True)
            return InferenceServiceStub(channel).Generate(request, 1 if how == "deadline" else None)

        calls = [call([5])]
        next(calls[0])
        # With a shard stopped, one is decoding, one prefilling and one queued, and no step returns.
        with frozen(before.groups[0].shards[1].pid):
            calls += [call(random_prompt(2000, seed=(how, n))) for n in range(2)]
            if how == "cancel":
                wait_for(lambda: (s := server.client.status()).running + s.waiting == 3)
                assert server.client.status().kv_cache_usage > 0
                for each in calls:
                    each.cancel()
            wait_for(lambda: server.client.status().cancelled == before.cancelled + 3)
            status = server.client.status()
    assert (status.running, status.waiting, status.kv_cache_usage) == (0, 0, 0)


@pytest.mark.parametrize("read", [0, 1], ids=["the first message", "a later one"])
def test_a_client_that_leaves_in_the_middle_of_a_message_is_no_error(server, read):
    request = api.GenerateRequest(prompt_token_ids=[5] * 100, ignore_eos=True, max_tokens=50)
    setattr(request, "logprobs" if read else "prompt_logprobs", 20)  # more than the window takes
    before = len(server.output)
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        stub = InferenceServiceStub(channel)
        calls = [stub.Generate(request) for _ in range(4)]
        for call in calls:
            next(call) if read else call.initial_metadata()
        server.wait_until_idle()
        for call in calls:
            call.cancel()
        stub.GetStatus(api.GetStatusRequest())  # which follows them on the same connection
    assert all("[router] request " in line for line in server.output[before:].splitlines())


def test_a_client_that_stops_reading_holds_no_pages_and_delays_nobody(server):
    request = api.GenerateRequest(prompt="Hello", ignore_eos=True, max_tokens=600, logprobs=20)
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        stalled = InferenceServiceStub(channel).Generate(request)
        first = next(stalled)
        assert join(server.client.stream(request)).usage.completion_tokens == 600
        server.wait_until_idle()
        rest = list(stalled)
    assert len(join([first, *rest]).token_ids) == 600
    assert len(rest) < 500, "what it did not read was gathered into one message"


def test_identical_requests_at_once_are_both_served(server):
    def call(_):
        request = api.GenerateRequest(
            prompt="a", ignore_eos=True, max_tokens=50, sampling={"seed": 1}
        )
        with grpc.insecure_channel(server.address) as channel:
            metadata = [("x-request-id", "same")]
            return join(InferenceServiceStub(channel).Generate(request, metadata=metadata))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(call, range(2))
    assert (first, len(first.token_ids)) == (second, 50)
