import re

import psutil
import pytest
import torch

from shardline import LLM, Client, LaunchError, RequestError, SamplingParams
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
    with pytest.raises(TypeError, match="'cpu_offload_gb'"):
        LLM(llama, cpu_offload_gb=4)
    with pytest.raises(ValueError, match="tensor_parallel_size is 0"):
        LLM(llama, tensor_parallel_size=0)
    with pytest.raises(LaunchError, match=r"has no config\.json"):
        LLM(tmp_path)
