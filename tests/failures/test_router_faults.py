"""A stream outlives its router."""

import asyncio
import os
import signal

import pytest

from shardline import AsyncClient, SamplingParams
from shardline.outputs import join
from tests.rig.faults import Load, outcome
from tests.rig.oracle import reference_tokenizer
from tests.rig.processes import Server


@pytest.fixture(scope="module")
def supervised(llama):
    with Server(llama, "--tp", 2, "--shard-timeout", 2, cold=True) as server:
        yield server


def test_a_stream_can_be_resumed_after_any_token(server, llama):
    # Bytes of a two-byte character, and digits: some cuts fall in a character, some in the stop.
    favoured = reference_tokenizer(llama).encode("ü0123")
    params = SamplingParams(
        seed=3,
        temperature=5,
        max_tokens=60,
        min_tokens=4,
        frequency_penalty=0.5,
        logit_bias=dict.fromkeys(favoured, 100),
        logprobs=0,
    )
    params.stop = join(server.client.generate("Hello", params)).text[20:28]
    clean = outcome(server.client.generate("Hello", params))
    assert 20 < len(clean.token_ids) < 60

    def resumed(count):
        request = params.request("Hello")
        request.resume_token_ids.extend(clean.token_ids[:count])
        return outcome(server.client.stream(request))

    texts = []
    for count in range(len(clean.token_ids) + 1):
        rest = resumed(count)
        assert (rest.token_ids, rest.logprobs) == (clean.token_ids[count:], clean.logprobs[count:])
        assert (rest.finish_reason, rest.usage) == (clean.finish_reason, clean.usage)
        texts.append(rest.text)
    assert all(clean.text.endswith(text) for text in texts)
    # Wherever a real stream can be cut, what it has sent and what a resumption sends add up.
    sent, count = "", 0
    for response in server.client.generate("Hello", params):
        sent, count = sent + response.text, count + len(response.token_ids)
        assert sent + texts[count] == clean.text


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_clients_resume_on_the_routers_successor_and_shards_keep_their_weights(supervised, number):
    before = supervised.client.status()
    with Load(supervised.client, streams=4) as load:
        load.wait_for_progress()
        os.kill(before.router_pid, number)
        assert supervised.client.status().router_pid != before.router_pid
        load.wait_for_progress()
    assert supervised.wait_until_ready().shards == before.groups[0].shards


def test_the_async_client_resumes_with_the_seed_that_the_first_router_chose(supervised):
    status, options = supervised.client.status(), {"max_tokens": 1000, "ignore_eos": True}

    async def stream():
        async with AsyncClient(supervised.address) as client:
            responses = client.generate("Hello", prompt_logprobs=1, **options)
            first = await anext(responses)
            os.kill(status.router_pid, signal.SIGKILL)
            return [first] + [response async for response in responses]

    responses = asyncio.run(stream())
    assert sum(response.HasField("seed") for response in responses) == 1
    again = supervised.client.generate(
        "Hello", prompt_logprobs=1, seed=responses[0].seed, **options
    )
    assert outcome(responses) == outcome(again)
