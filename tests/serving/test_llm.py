import re
from dataclasses import replace
from typing import Literal

import psutil
import pytest
import torch
from pydantic import BaseModel

from shardline import LLM, Client, LaunchError, RequestError, SamplingParams
from shardline.sampling_params import GuidedDecodingParams, StructuredOutputsParams
from tests.rig import oracle
from tests.rig.processes import is_alive

GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(llama):
    # Every vLLM argument that a typical script passes.
    with LLM(
        llama,
        tensor_parallel_size=2,
        gpu_memory_utilization=0.8,
        dtype="auto",
        max_model_len=512,
        trust_remote_code=True,
        tokenizer_mode="auto",
        fully_sharded_loras=True,
        disable_custom_all_reduce=False,
        enforce_eager=True,
        enable_prefix_caching=True,
        enable_chunked_prefill=True,
        disable_log_stats=True,
        distributed_executor_backend="mp",
        pipeline_parallel_size=1,
        data_parallel_size=1,
        cpu_offload_gb=0,
        task="generate",
        kv_cache_dtype=None,
    ) as llm:
        yield llm


def greedy(folder, prompt):
    tokens = list(prompt)
    for _ in range(GREEDY.max_tokens):
        tokens.append(oracle.reference_logits(folder, tokens, keep=1).argmax().item())
    return tokens[len(prompt) :]


def test_results_come_in_order_for_every_form_of_prompt(llm, llama):
    tokenizer = oracle.reference_tokenizer(llama)
    results = llm.generate(
        ["Hello there", [5, 6], {"prompt_token_ids": [7]}, {"prompt": "a"}], GREEDY
    )
    assert [result.prompt for result in results] == ["Hello there", None, None, "a"]
    assert results[0].prompt_token_ids == tokenizer.encode("Hello there")
    for result in results:
        (output,) = result.outputs
        assert output.token_ids == greedy(llama, result.prompt_token_ids)
        assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
        assert output.finish_reason == "length"
    assert llm.generate("Hello there", GREEDY) == results[:1]
    assert llm.generate([]) == []


def test_chat_applies_the_template(llm):
    conversation = [{"role": "user", "content": "Hi"}]
    (result,) = llm.chat(conversation, GREEDY)
    assert result.prompt == "<|turn|>user: Hi<|end|><|turn|>assistant:"
    assert result.outputs == llm.generate(result.prompt, GREEDY)[0].outputs
    assert [r.outputs for r in llm.chat([conversation] * 2, GREEDY)] == [result.outputs] * 2


def test_chat_passes_on_tools_and_template_variables(llm):
    options = {"tools": [{"name": "now"}], "tool_choice": "required", "parallel_tool_calls": False}
    params = SamplingParams(
        max_tokens=99, chat_template_kwargs={"add_generation_prompt": False}, **options
    )
    (result,) = llm.chat([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], params)
    assert re.fullmatch(r'<\|turn\|>user: Hi.*"now".*<\|end\|>', result.prompt, re.DOTALL)
    assert [(call.name, call.arguments) for call in result.outputs[0].tool_calls] == [("now", "{}")]


def test_chat_takes_vllms_arguments_for_the_template(llm):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    whole = "<|turn|>user: Hi<|end|><|turn|>assistant: Well"
    for options, expected in [
        ({"add_generation_prompt": False}, f"{whole}<|end|>"),
        ({"add_generation_prompt": False, "continue_final_message": True}, whole),
        ({"chat_template_kwargs": {"continue_final_message": True}}, whole),
    ]:
        assert llm.chat(turns, GREEDY, **options)[0].prompt == expected
    with pytest.raises(RequestError, match="the chat template ignores them"):
        llm.chat(turns, GREEDY, tools=[{"type": "function", "function": {"name": "now"}}])


def test_chat_takes_a_template_of_its_own(llm, llama):
    (result,) = llm.chat(
        [{"role": "user", "content": "Hi"}],
        replace(GREEDY, reasoning_effort="low"),
        chat_template="{{tools[0].name}} {{mood}} {{reasoning_effort}} {{messages[0].content}}",
        chat_template_kwargs={"mood": "calm"},
        tools=[{"name": "now"}],
    )
    assert result.prompt == "now calm low Hi"
    prompt = oracle.reference_tokenizer(llama).encode(result.prompt)
    assert result.outputs[0].token_ids == greedy(llama, prompt)


class Pet(BaseModel, extra="forbid"):
    kind: Literal["cat"]


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"json": Pet}, '{"kind": "cat"}'),
        ({"json": Pet.model_json_schema()}, '{"kind": "cat"}'),
        ({"regex": "[ab]{3}"}, "[ab]{3}"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'root ::= "a" ("b" | "c")'}, "a[bc]"),
        ({"json_object": True}, r"(?s)\{.*"),
    ],
)
def test_each_way_to_give_a_form_is_enforced(llm, form, pattern):
    ways = [
        {"structured_outputs": StructuredOutputsParams(**form)},
        {"structured_outputs": form},
        {"guided_decoding": GuidedDecodingParams(**form, backend="xgrammar")},
    ]
    for result in llm.generate(["a"] * 3, [SamplingParams(max_tokens=20, **way) for way in ways]):
        assert re.fullmatch(pattern, result.outputs[0].text)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"structured_outputs": {}}, ValueError, "has no form"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, ValueError, "regex and choice"),
        ({"structured_outputs": {"choice": []}}, ValueError, "list of one string or more"),
        ({"structured_outputs": {"json": int}}, TypeError, "a pydantic class"),
        ({"structured_outputs": {"structural_tag": "a"}}, TypeError, "structural_tag"),
        ({"structured_outputs": Pet}, TypeError, "is a StructuredOutputsParams"),
        ({"guided_decoding": {"regex": "a"}, "regex": "b"}, ValueError, "beside another form"),
        ({"best_of": 3}, ValueError, "best_of is 3"),
        ({"detokenize": False, "stop": "a"}, ValueError, "stop needs detokenize"),
        ({"logits_processors": [abs]}, TypeError, "logits_processors is not supported"),
        ({"allowed_token_ids": []}, ValueError, "allowed_token_ids is empty"),
    ],
)
def test_options_that_make_no_sense_are_named(options, error, words):
    with pytest.raises(error, match=words):
        SamplingParams(**options).request("a")


def test_tokens_can_be_barred_and_text_can_be_kept(llm):
    seven, eight, turn = (llm.get_tokenizer().encode(text)[0] for text in ("7", "8", "<|turn|>"))
    sevens = replace(GREEDY, logit_bias={seven: 100, eight: 50})
    expected = {
        "88888": replace(sevens, bad_words=["7"]),
        "888": replace(sevens, allowed_token_ids=[eight], max_tokens=3),
        "77": replace(sevens, stop="77", include_stop_str_in_output=True),
        "<|turn|>" * 5: replace(GREEDY, logit_bias={turn: 100}, skip_special_tokens=False),
    }
    results = llm.generate(["a"] * len(expected), [*expected.values()])
    assert [result.outputs[0].text for result in results] == [*expected]


def test_vllms_other_options_are_taken(llm):
    hello = [{"role": "user", "content": "Hello"}]
    same = replace(
        GREEDY, tools=None, tool_choice=None, best_of=1, spaces_between_special_tokens=False
    )
    (expected,) = llm.chat(hello, GREEDY)[0].outputs
    assert llm.chat(hello, same, chat_template_content_format="openai")[0].outputs == [expected]
    bare = llm.chat(hello, replace(GREEDY, detokenize=False, n=2, best_of=2))[0].outputs
    assert [(output.text, output.token_ids) for output in bare] == [("", expected.token_ids)] * 2


def test_a_clone_shares_nothing():
    params = SamplingParams(stop=["a"])
    params.clone().stop.append("b")
    assert params.clone() == SamplingParams(stop=["a"])


def test_truncation_can_leave_just_room_for_the_output(llm):
    (result,) = llm.generate("word " * 10_000, replace(GREEDY, truncate_prompt_tokens=-1))
    assert (len(result.prompt_token_ids), len(result.outputs[0].token_ids)) == (507, 5)


@pytest.mark.parametrize("repeats", [200, 10_000])
def test_a_truncated_prompt_is_its_last_tokens(llm, llama, repeats):
    text = "7 8 9 " * repeats
    kept = oracle.reference_tokenizer(llama).encode(text)[-9:]
    (result,) = llm.generate(text, replace(GREEDY, truncate_prompt_tokens=9))
    assert (result.prompt_token_ids, result.outputs[0].token_ids) == (kept, greedy(llama, kept))


def test_only_prompts_with_one_salt_share_the_cache(llm):
    prompt = {"prompt_token_ids": oracle.random_prompt(40, "salt")}
    results = [
        llm.generate(prompt | {"cache_salt": "a"}, GREEDY),
        llm.generate(prompt | {"cache_salt": "b"}, GREEDY),
        llm.generate(prompt, replace(GREEDY, cache_salt="a")),
    ]
    assert [result.num_cached_tokens for (result,) in results] == [0, 0, 32]


@pytest.mark.full
def test_an_urgent_prompt_overtakes_a_batch_that_is_longer_than_the_queue(llm):
    """Of two equal prompts, the one that runs later finds the other in the cache."""
    twin, others = oracle.random_prompt(40, "urgent"), [[5]] * 400
    params, priority = SamplingParams(max_tokens=1), [1, *[0] * len(others), -1]
    results = llm.generate([twin, *others, twin], params, priority=priority)
    assert (results[0].num_cached_tokens, results[-1].num_cached_tokens) == (32, 0)


def test_n_and_logprobs_take_vllms_shapes(llm, llama):
    params = SamplingParams(n=3, seed=1, top_k=-1, logprobs=2, prompt_logprobs=0, ignore_eos=True)
    (result,) = llm.generate([[5, 6]], params)
    assert len({tuple(output.token_ids) for output in result.outputs}) == 3
    expected = oracle.reference_logits(llama, [5, 6]).log_softmax(-1)
    assert result.prompt_logprobs[0] is None
    assert result.prompt_logprobs[1][6].logprob == pytest.approx(expected[0, 6].item(), abs=1e-3)
    assert result.outputs[0].logprobs[0][expected[1].argmax().item()].rank == 1


def test_arguments_of_the_wrong_shape_are_told_the_right_one(llm):
    for wrong in ("Hello", ["Hello"], [["Hello"]]):
        with pytest.raises(TypeError, match="a conversation is a list like"):
            llm.chat(wrong)
    with pytest.raises(TypeError, match="a prompt is a string or a list of token ids"):
        llm.generate([["a", "b"]])
    with pytest.raises(TypeError, match="must be SamplingParams"):
        llm.generate("a", {"temperature": 0})
    with pytest.raises(ValueError, match="priority must have a number for each of 1 prompts"):
        llm.generate("a", priority=[1, 2])
    assert llm.generate(torch.tensor([5, 6]), GREEDY) == llm.generate([[5, 6]], GREEDY)


def test_a_bad_prompt_is_named_and_the_next_batch_runs(llm):
    with pytest.raises(RequestError, match=r"prompt 1: .* 600 tokens; the limit is 512"):
        llm.generate([[1], [1] * 600, [1]], GREEDY)
    assert len(llm.generate([[1]], GREEDY)[0].outputs[0].token_ids) == 5


@pytest.mark.parametrize("count", [600, pytest.param(10_000, marks=pytest.mark.full)])
def test_more_prompts_than_the_queue_holds_come_back_in_order(llm, count):
    wanted = [2 + n % 300 for n in range(count)]
    params = [SamplingParams(max_tokens=2, logit_bias={token: 100}) for token in wanted]
    results = llm.generate([f"prompt {n}" for n in range(count)], params)
    assert [result.outputs[0].token_ids for result in results] == [[token] * 2 for token in wanted]


def test_closing_ends_every_process_and_spares_another_llm(llm, gpt2):
    with LLM(gpt2) as other, Client(other.address) as client:
        status = client.status()
    assert not any(map(is_alive, [status.router_pid, status.groups[0].shards[0].pid]))
    with pytest.raises(RuntimeError, match="closed"):
        other.generate("a")
    assert llm.generate("a", GREEDY)[0].outputs[0].token_ids


@pytest.mark.full
def test_a_seed_repeats_a_script_and_a_dead_launcher_is_named_at_once(gpt2):
    with LLM(gpt2, seed=0) as first, LLM(gpt2, seed=0) as second:
        results = first.generate(["a", "a"], first.get_default_sampling_params())
        assert results[0].outputs != results[1].outputs
        assert results == second.generate(["a", "a"])
        with Client(first.address) as client:
            psutil.Process(client.status().router_pid).parent().kill()
        with pytest.raises(LaunchError, match="the launcher was killed by signal 9"):
            first.generate(["a"] * 100)


def test_stop_reason_names_the_string_or_token(llm):
    (seven,) = llm.get_tokenizer().encode("7")
    stops = [{"stop": "777"}, {"stop_token_ids": [seven]}, {}]
    results = llm.generate(["a"] * 3, [SamplingParams(logit_bias={seven: 100}, **s) for s in stops])
    assert [result.outputs[0].stop_reason for result in results] == ["777", seven, None]


def test_bad_arguments_are_named(llama, tmp_path):
    with pytest.raises(TypeError, match="'prefill_context_parallel_size'"):
        LLM(llama, prefill_context_parallel_size=2)
    with pytest.raises(ValueError, match="tensor_parallel_size is 0"):
        LLM(llama, tensor_parallel_size=0)
    with pytest.raises(LaunchError, match=r"has no config\.json"):
        LLM(tmp_path)
