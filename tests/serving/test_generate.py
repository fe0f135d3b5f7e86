import asyncio
import urllib.request

import grpc
import pytest

from shardline import AsyncClient, RequestError
from shardline.outputs import join
from shardline_protos import inference_pb2 as api
from tests.rig.checkpoints import END, PROSE
from tests.rig.faults import frozen
from tests.rig.oracle import random_prompt, reference_tokenizer
from tests.rig.processes import is_serving, wait_for

STEADY = {"seed": 5, "ignore_eos": True, "max_tokens": 60}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi 🙂"}]


def test_text_ids_and_chat_are_three_ways_to_give_one_prompt(server, llama):
    tokenizer = reference_tokenizer(llama)
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(text)
    assert server.client.tokenize(CHAT) == server.client.tokenize(text) == ids
    assert server.client.detokenize(ids) == text

    streams = [server.client.chat(CHAT, **STEADY)]
    streams += [server.client.generate(prompt, **STEADY) for prompt in (text, ids)]
    first, *others = map(join, streams)
    assert all(other.token_ids == first.token_ids for other in others)
    assert first.text == tokenizer.decode(first.token_ids, skip_special_tokens=True)
    assert first.usage.prompt_tokens == len(ids)


def test_the_seed_comes_first_and_the_ending_last(server):
    responses = list(server.client.generate("Hello", max_tokens=200, ignore_eos=True, logprobs=2))
    first, *_, last = responses
    assert [r.HasField("seed") for r in responses] == [True] + [False] * (len(responses) - 1)
    assert not any(r.finish_reason or r.HasField("usage") for r in responses[:-1])
    assert (last.finish_reason, last.usage.completion_tokens) == (api.FINISH_REASON_LENGTH, 200)
    assert all([entry.token_id for entry in r.logprobs] == r.token_ids for r in responses)

    again = server.client.generate("Hello", max_tokens=200, ignore_eos=True, seed=first.seed)
    other = server.client.generate("Hello", max_tokens=200, ignore_eos=True)
    assert join(again).token_ids == join(responses).token_ids != join(other).token_ids


def test_the_end_token_stops_a_stream_unless_it_is_ignored(server):
    stopped = join(server.client.generate("Hello", logit_bias={END: 100}))
    assert (stopped.token_ids, stopped.text) == ([END], "")
    assert stopped.finish_reason == api.FINISH_REASON_STOP
    ignored = server.client.generate("Hello", logit_bias={END: 100}, ignore_eos=True, max_tokens=3)
    assert join(ignored).token_ids == [END] * 3


def test_the_end_of_the_context_ends_a_stream(server):
    whole = join(server.client.generate(random_prompt(2040), ignore_eos=True, max_tokens=100))
    assert (len(whole.token_ids), whole.finish_reason) == (8, api.FINISH_REASON_LENGTH)


def test_a_stop_string_that_straddles_tokens_never_shows(server):
    text = join(server.client.generate(PROSE, **STEADY)).text
    stop = text[30:42]
    whole = join(server.client.generate(PROSE, stop=["never", stop], **STEADY))
    assert (whole.text, whole.finish_reason) == (text[:30], api.FINISH_REASON_STOP)
    assert whole.usage.completion_tokens == len(whole.token_ids) < 60
    near_miss = server.client.generate(PROSE, stop=[stop + "\0\0", text[-3:] + "\0\0"], **STEADY)
    assert join(near_miss).text == text


def test_a_repeated_prompt_comes_from_the_cache(server):
    prompt = random_prompt(70, seed="cache")
    usages = [join(server.client.generate(prompt, max_tokens=1)).usage for _ in range(2)]
    assert [usage.cached_tokens for usage in usages] == [0, 64]
    scored = join(server.client.generate(prompt, max_tokens=1, prompt_logprobs=0))
    assert [entry.token_id for entry in scored.prompt_logprobs] == prompt[1:]


def test_cancelling_frees_the_pages_and_stops_the_work(server):
    before = server.groups()["g0"].steps
    stream = server.client.generate("Hello", ignore_eos=True)
    next(stream)
    stream.close()
    server.wait_until_idle()
    assert server.groups()["g0"].steps - before < 2000


def test_a_deadline_frees_the_pages(server):
    with pytest.raises(RequestError) as raised:
        join(server.client.generate("Hello", ignore_eos=True, timeout=0.05))
    assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    server.wait_until_idle()


def test_status_shows_a_running_request(server):
    stream, shard = (
        server.client.generate("Hello", ignore_eos=True),
        server.groups()["g0"].shards[0],
    )
    next(stream)
    with frozen(shard.pid):
        status = server.client.status()
        stream.close()
    assert (status.model, status.running, status.waiting) == ("tiny", 1, 0)
    assert 0 < status.kv_cache_usage < 0.1
    assert [(shard.rank, shard.device) for shard in status.groups[0].shards] == [
        (0, "cpu"),
        (1, "cpu"),
    ]
    wait_for(lambda: server.client.status().running == 0)


def test_health_answers_over_grpc_and_http(server):
    for name in ("", "shardline.v1.InferenceService", "liveness"):
        assert is_serving(server.address, name)
    for path in ("health", "live"):
        assert urllib.request.urlopen(f"http://{server.http_address}/{path}").status == 200


def test_the_async_client_gives_what_the_plain_one_does(server):
    async def use():
        async with AsyncClient(server.address) as client:
            assert (await client.status()).model == "tiny"
            assert await client.detokenize(await client.tokenize(PROSE)) == PROSE
            with pytest.raises(RequestError, match="the prompt is empty"):
                await anext(client.generate(""))
            return [response async for response in client.chat(CHAT, **STEADY)]

    assert join(asyncio.run(use())).text == join(server.client.chat(CHAT, **STEADY)).text
