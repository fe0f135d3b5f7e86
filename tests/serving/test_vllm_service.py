import json
import re

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto import vllm_engine_pb2_grpc as vllm_grpc

from shardline.outputs import join
from tests.rig.checkpoints import END, VOCABULARY
from tests.rig.faults import FaultyServer, frozen
from tests.rig.oracle import assert_greedy_matches, random_prompt
from tests.rig.processes import SMALL_WINDOW, wait_for

PROMPT = random_prompt(9)
TWELVE = {"max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


@pytest.fixture(scope="module")
def stub(channel):
    return vllm_grpc.VllmEngineStub(channel)


def request(stream=False, request_id="r", **params):
    return vllm.GenerateRequest(
        request_id=request_id,
        tokenized={"input_ids": PROMPT},
        sampling_params=TWELVE | params,
        stream=stream,
    )


def complete(stub, given):
    (response,) = stub.Generate(given)
    return response.complete


def test_a_gateway_can_learn_the_model_and_its_health(channel, stub, llama):
    assert (
        "vllm.grpc.engine.VllmEngine" in ProtoReflectionDescriptorDatabase(channel).get_services()
    )
    assert stub.HealthCheck(vllm.HealthCheckRequest()).healthy
    assert stub.GetServerInfo(vllm.GetServerInfoRequest()).uptime_seconds > 0
    info = stub.GetModelInfo(vllm.GetModelInfoRequest())
    assert (info.served_model_name, info.tokenizer_path) == ("tiny", str(llama))
    assert (info.vocab_size, info.max_context_length) == (VOCABULARY, 2048)
    assert info.eos_token_ids == [END]


def test_chunks_count_only_their_own_tokens_and_the_summary_has_all(server, stub, llama):
    expected = join(server.client.generate(PROMPT, temperature=0, logprobs=2, **TWELVE))
    assert_greedy_matches(llama, PROMPT, expected, 1e-3)
    *chunks, last = stub.Generate(request(stream=True, temperature=0, logprobs=2))
    chunks, whole = [response.chunk for response in chunks], last.complete
    assert [token for chunk in chunks for token in chunk.token_ids] == expected.token_ids
    assert all(chunk.completion_tokens == len(chunk.token_ids) for chunk in chunks)
    assert (whole.output_ids, whole.finish_reason) == (expected.token_ids, "length")
    assert (whole.prompt_tokens, whole.completion_tokens) == (9, 12)
    assert whole.output_logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
    assert [len(top.values) for top in whole.output_logprobs.top_logprobs] == [2] * 12


def test_zeros_mean_no_filter_and_each_choice_takes_the_next_seed(server, stub):
    choices = {r.complete.index: r.complete.output_ids for r in stub.Generate(request(n=3, seed=5))}
    assert choices == {
        index: join(server.client.generate(PROMPT, seed=5 + index, top_p=1, **TWELVE)).token_ids
        for index in range(3)
    }


def test_a_text_prompt_is_scored_from_its_second_token(server, stub):
    given = request(prompt_logprobs=1)
    given.text = "The router holds"
    scores = complete(stub, given).input_logprobs
    assert scores.token_ids == server.client.tokenize(given.text)
    scored = [entry.HasField("value") for entry in scores.token_logprobs]
    assert scored == [False] + [True] * (len(scores.token_ids) - 1)


def test_the_summary_names_what_stopped_it(server, stub):
    (token,) = server.client.tokenize("a")
    forced = {"logit_bias": {token: 100}}
    by_token = complete(stub, request(stop_token_ids=[token], **forced))
    assert (by_token.finish_reason, by_token.matched_token_id) == ("stop", token)
    by_text = complete(stub, request(stop=["aa"], **forced))
    assert (by_text.finish_reason, by_text.matched_stop_str) == ("stop", "aa")


def test_constraints_bind_every_choice(server, stub):
    def texts(**constraint):
        given = request(n=2, seed=0, ignore_eos=False, **constraint)
        return [server.client.detokenize(r.complete.output_ids, True) for r in stub.Generate(given)]

    assert all(re.fullmatch("[0-9]{4}", text) for text in texts(regex="[0-9]{4}"))
    assert {json.loads(text) for text in texts(json_schema='{"enum": [7]}')} == {7}
    assert all(text.lstrip().startswith("{") for text in texts(json_object=True))
    assert set(texts(choice={"choices": ["yes", "no"]})) <= {"yes", "no"}
    assert texts(grammar='root ::= "4" "2"') == ["42"] * 2


def test_a_prompt_is_truncated_to_its_last_tokens(stub):
    given = request(truncate_prompt_tokens=4, prompt_logprobs=0)
    assert complete(stub, given).input_logprobs.token_ids == PROMPT[-4:]


def test_two_requests_with_one_id_are_both_served(stub):
    calls = [stub.Generate(request(request_id="twin")) for _ in range(2)]
    assert [next(call).complete.completion_tokens for call in calls] == [12, 12]


@pytest.mark.parametrize("how", ["abort", "cancel"])
def test_a_request_that_is_given_up_frees_its_pages_and_spares_the_others(server, stub, how):
    before = server.client.status().cancelled
    with frozen(server.groups()["g0"].shards[0].pid):  # so that nothing can finish first
        doomed = stub.Generate(request(request_id="doomed", n=2))
        spared = stub.Generate(request(request_id="spared"))
        wait_for(lambda: stub.GetServerInfo(vllm.GetServerInfoRequest()).active_requests == 3)
        if how == "abort":
            stub.Abort(vllm.AbortRequest(request_ids=["unknown", "doomed", "doomed"]))
            assert [response.complete.finish_reason for response in doomed] == ["abort"] * 2
        else:
            doomed.cancel()
        wait_for(lambda: server.client.status().cancelled == before + 2)
    assert next(spared).complete.finish_reason == "length"
    server.wait_until_idle()


@pytest.mark.full
def test_a_choice_that_fails_while_the_first_message_is_stuck_still_ends_the_call(llama):
    given = request(stream=True, n=2, prompt_logprobs=20)
    given.tokenized.input_ids[:] = [5] * 500  # whose scores are more than the window takes
    # The second choice never starts: it has no room, and then no group.
    flags = ["--max-num-seqs", 1, "--recovery-timeout", 1]
    with (
        FaultyServer(llama, *flags, armed=[("505", 0)]) as server,
        grpc.insecure_channel(server.address, SMALL_WINDOW) as channel,
    ):
        server.arm("load", 0, "wedge")
        call = vllm_grpc.VllmEngineStub(channel).Generate(given, timeout=15)
        call.initial_metadata()
        server.wait_until_idle()
        with pytest.raises(grpc.RpcError, match="--recovery-timeout"):
            list(call)
        assert "Traceback" not in server.output


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"sampling_params": {"structural_tag": "{}"}}, "sampling_params.structural_tag"),
        ({"sampling_params": {"choice": {}}}, "sampling_params.choice is empty"),
        ({"sampling_params": {"truncate_prompt_tokens": 0}}, "truncate_prompt_tokens"),
        ({"sampling_params": {"n": 2**32 - 1}}, "sampling_params.n"),
        ({"sampling_params": {"logprobs": -1}}, "logprobs"),
        ({"sampling_params": {"min_tokens": 2**32 - 1}}, "min_tokens"),
        ({"sampling_params": {"stop_token_ids": [2**32 - 1]}}, "stop_token_ids"),
        ({"sampling_params": {"top_p": float("nan")}}, "top_p"),
        ({"tokenized": {"input_ids": [2**32 - 1]}}, "tokenized.input_ids"),
        ({"tokenized": {"input_ids": [2**32 - 1] * 99_999}}, "--max-model-len"),
        ({"sampling_params": {"logit_bias": dict.fromkeys(range(9999), 1)}}, "params.logit_bias"),
        ({"text": ""}, "prompt is empty"),
        ({"mm_inputs": {}}, "mm_inputs"),
        ({"kv_transfer_params_json": "{}"}, "kv_transfer_params_json"),
        ({"data_parallel_rank": 1}, "data_parallel_rank"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(stub, change, named):
    given = request()
    given.MergeFrom(vllm.GenerateRequest(**change))
    with pytest.raises(grpc.RpcError) as refusal:
        complete(stub, given)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert named in refusal.value.details()


def test_other_methods_are_unimplemented(stub):
    with pytest.raises(grpc.RpcError) as refusal:
        stub.Embed(vllm.EmbedRequest())
    assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
