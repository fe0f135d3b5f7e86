"""The Python clients and `shardline chat`, with a model that thinks and then calls a tool."""

import json

import pytest
from click.testing import CliRunner

from shardline import LLM, SamplingParams
from shardline.cli import main
from shardline.completing import complete_chat
from shardline.outputs import join
from shardline.resuming import Patience, Resumption
from tests.rig.oracle import reference_tokenizer
from tests.rig.processes import Server, run
from tests.rig.scripted import CUE
from tests.rig.templates import FAMILIES

QWEN = FAMILIES["qwen3"]
QUESTION = [{"role": "user", "content": "Where is he?"}]
SCHEMA = {"type": "object", "properties": {"code": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": SCHEMA}}
UNKNOWN_FORMAT = "{{ tools }}{% for m in messages %} {{ m.role }}: {{ m.content }}{% endfor %}"
CALL = "look_up", {"code": "007"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    first, second = QWEN.calling(CALL, thought="Look."), QWEN.answering("Oslo", thought="Found.")
    return QWEN.save(tmp_path_factory.mktemp("thinker"), first, second)


@pytest.fixture(scope="module")
def thinker(folder):
    with Server(folder) as server:
        yield server


def calls_of(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_a_thought_is_gathered_and_goes_back_as_history(thinker, folder, key):
    first = join(thinker.client.chat(QUESTION, tools=[TOOL]))
    assert (first.reasoning.strip(), first.text.strip(), calls_of(first)) == ("Look.", "", [CALL])

    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": CUE}
    turn = {"role": "assistant", "content": None, "refusal": None, key: first.reasoning}
    history = [*QUESTION, turn | {"tool_calls": first.tool_calls}, result]
    second = complete_chat(thinker.client, history, SamplingParams(max_tokens=99))
    assert (second.outputs[0].reasoning.strip(), second.outputs[0].text.strip()) == (
        "Found.",
        "Oslo",
    )

    function = {"name": CALL[0], "arguments": CALL[1]}
    turn = {"role": "assistant", "content": "", "reasoning_content": "Look."}
    plain = [*QUESTION, turn | {"tool_calls": [{"function": function}]}, result]
    tokenizer = reference_tokenizer(folder)
    assert second.prompt == tokenizer.apply_chat_template(
        plain, add_generation_prompt=True, tokenize=False
    )


def test_the_effort_reaches_the_template_when_tokenizing(thinker, folder):
    tokens = thinker.client.tokenize(QUESTION, SamplingParams(reasoning_effort="none"))
    assert thinker.client.detokenize(tokens) == reference_tokenizer(folder).apply_chat_template(
        QUESTION, add_generation_prompt=True, enable_thinking=False, tokenize=False
    )


def test_bench_counts_a_thoughts_tokens(thinker):
    sizes = "--input-tokens", 5, "--output-tokens", 4, "--concurrency", 1  # all within the thought
    flags = ["bench", "--address", thinker.address, "--json", *map(str, sizes)]
    (level,) = json.loads(CliRunner().invoke(main, flags).stdout)
    assert level["mean_output_tokens"] == 4


def test_a_stream_resumed_anywhere_has_the_same_thought_and_answer(thinker):
    request = SamplingParams(max_tokens=99).request(messages=[{"role": "user", "content": CUE}])
    responses = list(thinker.client.stream(request))
    whole, resumption = join(responses), Resumption(request, Patience("", 0, 0), None)
    for count, response in enumerate(responses[:-1], 1):
        resumption.take(response)
        again = join([*responses[:count], *thinker.client.stream(resumption.request)])
        assert (again.reasoning, again.text) == (whole.reasoning, whole.text)
    assert whole.reasoning.strip() == "Found."


def test_the_chat_command_keeps_thoughts_out_of_its_standard_output(thinker):
    done = run("chat", CUE, "--address", thinker.address)
    assert (done.stdout.strip(), done.stderr.strip()) == ("Oslo", "Found.")


@pytest.mark.parametrize("strict", [False, True])
def test_calls_can_stay_in_the_text_as_in_vllm(thinker, strict):
    params = SamplingParams(max_tokens=200, tools=[TOOL["function"] | {"strict": strict}])
    (output,) = complete_chat(thinker.client, QUESTION, params, calls_in_text=True).outputs
    assert (output.text.strip(), calls_of(output)) == (QWEN.call(*CALL), [CALL])


@pytest.mark.parametrize("shown", ["", "call>"])
def test_calls_in_the_text_end_before_a_stop_string_with_a_special_token(thinker, shown):
    params = SamplingParams(
        max_tokens=200, tools=[TOOL], stop=f"{shown}<|im_end|>", ignore_eos=True
    )
    (output,) = complete_chat(thinker.client, QUESTION, params, calls_in_text=True).outputs
    assert output.text.strip() == QWEN.call(*CALL).removesuffix(shown)


@pytest.mark.full
@pytest.mark.parametrize(("template", "calls"), [(None, [CALL]), (UNKNOWN_FORMAT, [])])
def test_llm_chat_takes_tools_whether_or_not_their_calls_can_be_parsed(folder, template, calls):
    with LLM(folder, chat_template=template, reasoning_parser="qwen3") as llm:
        (result,) = llm.chat(QUESTION, SamplingParams(max_tokens=200), tools=[TOOL])
    (output,) = result.outputs
    assert "look_up" in result.prompt
    assert (output.text.strip(), calls_of(output)) == (QWEN.call(*CALL), calls)
    assert output.reasoning.strip() == "Look."
