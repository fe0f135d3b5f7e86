"""A call's `n` choices, with an engine that has no shards."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import AsyncMock, MagicMock

import grpc
import pytest
from smg_grpc_proto import vllm_engine_pb2 as vllm

from shardline_protos import inference_pb2 as api
from shardline_router.api import fan_out
from shardline_router.api.vllm.service import VllmService
from shardline_router.model import resolve_model
from shardline_router.settings import RouterSettings


@pytest.fixture(scope="module")
def model(llama):
    return resolve_model(RouterSettings(model=str(llama)))


def choices(model, n, **fields):
    call = fan_out.FanOut(MagicMock(model=model), call=None)
    asyncio.run(call.add(api.GenerateRequest(**fields), n))
    return call.requests


def test_a_prompt_is_tokenized_once_and_each_choice_takes_the_next_seed(model, monkeypatch):
    expected = asyncio.run(model.tokenizer.encode("a b"))
    monkeypatch.setattr(model.tokenizer, "encode", spy := AsyncMock(wraps=model.tokenizer.encode))
    requests = choices(model, 3, prompt="a b", sampling={"seed": 2**64 - 2})
    assert spy.await_count == 1
    assert [request.prompt for request in requests] == [expected] * 3
    assert [request.sampling.seed for request in requests] == [2**64 - 2, 2**64 - 1, 0]


def test_choices_share_one_packed_bias_and_hold_no_copy(model):
    sampling = {"logit_bias": dict.fromkeys(range(300), 1)}
    first, *others = choices(model, 3, prompt="a", sampling=sampling)
    assert len(first.bias.packed.token_ids) == 4 * 300
    assert all(each.bias is first.bias and each.sampling.ByteSize() < 100 for each in others)


def batch(model, prompts, **fields):
    async def add_all():
        for prompt in prompts:
            await call.add(api.GenerateRequest(prompt=prompt, **fields), 2)

    call = fan_out.FanOut(MagicMock(model=model), call=None)
    asyncio.run(add_all())
    return call.requests


def test_the_prompts_of_a_batch_share_the_work_and_memory_of_their_options(model, monkeypatch):
    monkeypatch.setattr(model.grammars, "compile", spy := AsyncMock(wraps=model.grammars.compile))
    options = {"stop_token_ids": [7, 8], "bad_words": ["two tokens"], "regex": "[0-9][a-z]"}
    requests = batch(model, ["a", "b", "c"], sampling={"logit_bias": {5: 1}}, **options)
    assert spy.await_count == 1
    for shared in ("bias", "stop_token_ids", "restriction"):
        assert len({id(getattr(each, shared)) for each in requests}) == 1
    assert len({id(each.grammar) for each in requests}) == 6
    assert len({each.sampling.seed for each in requests}) == 6


def test_a_prompt_in_a_batch_gets_the_requests_that_it_would_alone(model):
    prompts, options = ["a", "a b c d e f", "b c"], {"sampling": {"seed": 4}, "priority": 2}
    alone = [request for each in prompts for request in batch(model, [each], **options)]
    assert batch(model, prompts, **options) == alone
    assert len({request.max_tokens for request in alone}) == 3


def test_without_prefix_caching_no_two_choices_have_one_salt(model):
    def salts(model):
        calls = [choices(model, 3, prompt="a", cache_salt="same") for _ in range(2)]
        calls.append(batch(model, ["a", "a"], cache_salt="same"))
        return {request.cache_salt for call in calls for request in call}

    assert salts(model) == {"same"}
    assert len(salts(replace(model, prefix_caching=False))) == 10


def test_every_choice_keeps_the_priority_and_the_restriction(model):
    restricted = {"allowed_token_ids": [9], "bad_words": ["two tokens"]}
    for request in choices(model, 3, prompt="a", priority=-3, **restricted):
        mask = int.from_bytes(request.restriction.mask([], 0, None), "little")
        assert (request.priority, mask) == (-3, 1 << 9)


def test_each_choice_has_its_own_place_in_the_grammar(model):
    grammars = [request.grammar for request in choices(model, 3, prompt="a", regex="[0-9][a-z]")]
    start = grammars[0].mask()
    digit = int.from_bytes(start, "little").bit_length() - 1
    for grammar in grammars:
        assert grammar.mask() == start
        grammar.advance(digit)
        assert grammar.mask() != start
        assert not grammar.error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("n", "refused"), [(2, False), (3, True)])
def test_the_choices_of_a_vllm_call_hold_only_so_many_logprobs_between_them(
    model, monkeypatch, stream, n, refused
):
    async def three_logprobs():
        yield api.GenerateResponse(token_ids=[5], logprobs=[{"top": [{}, {}]}])

    monkeypatch.setattr(fan_out, "MAX_HELD_LOGPROBS", 6)
    engine = MagicMock(model=model)
    engine.generate_all = lambda choices, _: nullcontext([three_logprobs() for _ in choices])
    context = AsyncMock(invocation_metadata=tuple)
    given = vllm.GenerateRequest(text="a", stream=stream, sampling_params={"n": n, "logprobs": 2})
    asyncio.run(VllmService(engine).Generate(given, context))
    message = "logprobs come to more than the limit of 6 for one answer; ask for fewer"
    aborts = [call.args for call in context.abort.await_args_list]
    assert aborts == [(grpc.StatusCode.INVALID_ARGUMENT, message)] * refused
