"""Thoughts and calls from checkpoints that say a given text, by each family's own template."""

import json
from contextlib import contextmanager

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from shardline import SamplingParams
from shardline.outputs import join
from shardline_protos import inference_pb2 as api
from tests.openai_api.clients import client_of
from tests.rig.faults import FaultyServer
from tests.rig.processes import NEVER_FROZEN
from tests.rig.scripted import CUE
from tests.rig.templates import FAMILIES

SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["code", "days"],
    "additionalProperties": False,
}
ARGUMENTS, ANSWER = {"code": "007", "days": 3}, '{"code": "été", "days": 12}'
THOUGHT, AFTERTHOUGHT = "Ask <tool_call> first.", "Now reply."
ASK = [{"role": "user", "content": "Rain?"}]
ANSWERED = [{"role": "user", "content": CUE}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}


def tools(**more):
    return [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, **more}}]


@contextmanager
def serving(name, folder, *flags):
    family = FAMILIES[name]
    first = family.calling(("weather", ARGUMENTS), thought=THOUGHT)
    family.save(folder, first, family.answering(ANSWER, thought=AFTERTHOUGHT))
    with FaultyServer(folder, "--served-model-name", "tiny", *NEVER_FROZEN, *flags) as server:
        server.openai = client_of(server)
        with server.openai:
            yield server


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its template opens the thought, and its calls are XML."""
    with serving("qwen3_5_think", tmp_path_factory.mktemp("qwen")) as server:
        yield server


def ask(server, messages, stream=False, **fields):
    create = server.openai.chat.completions.create
    if not stream:
        return create(model="tiny", messages=messages, **fields)
    state, usage = ChatCompletionStreamState(), {"stream_options": {"include_usage": True}}
    for chunk in create(model="tiny", messages=messages, stream=True, **usage, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def check_tool_loop(server, thinks):
    asked = [
        {"tools": tools()},
        {"tools": tools(strict=True)},
        {"tools": tools(), "response_format": FORMAT},
    ]
    for fields, stream in [(fields, stream) for fields in asked for stream in (False, True)]:
        (first,) = ask(server, ASK, stream, **fields).choices
        (call,) = first.message.tool_calls
        assert (first.finish_reason, first.message.content or "") == ("tool_calls", "")
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)

        result = {"role": "tool", "tool_call_id": call.id, "content": CUE}
        (second,) = ask(server, [*ASK, first.message, result], stream, **fields).choices
        assert (second.finish_reason, second.message.content.strip()) == ("stop", ANSWER)
        for message, thought in ((first.message, THOUGHT), (second.message, AFTERTHOUGHT)):
            for key in ("reasoning", "reasoning_content"):
                assert getattr(message, key, None) == (thought if thinks else None)

    (forced,) = ask(server, ASK, tools=tools(), tool_choice="required").choices
    assert json.loads(forced.message.tool_calls[0].function.arguments) == ARGUMENTS


def test_a_tool_loop(qwen):
    check_tool_loop(qwen, thinks=True)


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_loop_with_each_family(name, tmp_path):
    with serving(name, tmp_path) as server:
        check_tool_loop(server, thinks=bool(FAMILIES[name].thought))


@pytest.mark.parametrize("stream", [False, True])
def test_usage_counts_the_thought_up_to_its_closing_token(qwen, stream):
    usage = ask(qwen, ANSWERED, stream).usage
    assert usage.completion_tokens_details.reasoning_tokens == len(AFTERTHOUGHT + "\n") + 1


def test_a_grammar_starts_after_the_thought(qwen):
    choice = {"structured_outputs": {"choice": ["yes", "no"]}}
    message = ask(qwen, ANSWERED, extra_body=choice).choices[0].message
    assert (message.reasoning, message.content in ("yes", "no")) == (AFTERTHOUGHT, True)


def test_an_effort_of_none_has_the_template_close_the_thought(qwen):
    def prompt(effort):
        return qwen.client.detokenize(
            qwen.client.tokenize(ASK, SamplingParams(reasoning_effort=effort))
        )

    assert prompt("high").endswith("<think>\n")
    assert prompt("none").endswith("</think>\n\n")
    regex = {"guided_regex": "[0-9]"}
    message = ask(qwen, ASK, reasoning_effort="none", extra_body=regex).choices[0].message
    assert (message.content.isdigit(), hasattr(message, "reasoning")) == (True, False)
    with pytest.raises(openai.BadRequestError, match="reasoning_effort is 'much'"):
        ask(qwen, ASK, reasoning_effort="much")


def test_a_schema_that_cannot_be_enforced_is_refused_by_its_tool(qwen):
    unique = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    other = {"type": "function", "function": {"name": "f", "parameters": unique, "strict": True}}
    with pytest.raises(openai.BadRequestError, match=r"tools\[1\].parameters.*uniqueItems"):
        ask(qwen, ASK, tools=[*tools(strict=True), other])


def test_a_raw_prompt_is_not_parsed(qwen):
    answer = qwen.openai.completions.create(model="tiny", prompt=CUE + "!", max_tokens=99)
    assert answer.choices[0].text == FAMILIES["qwen3_5_think"].answering(ANSWER, AFTERTHOUGHT)


@pytest.mark.parametrize("strict", [False, True])
def test_a_stream_resumes_anywhere_with_the_same_parts(qwen, strict):
    tool = api.Tool(name="weather", parameters=json.dumps(SCHEMA), strict=strict)
    fields = {"messages": ASK, "tools": [tool], "sampling": {"seed": 1}}

    def parts(whole):
        return whole.reasoning, whole.text, whole.tool_calls, whole.usage.reasoning_tokens

    clean = [*qwen.client.stream(api.GenerateRequest(**fields))]
    for cut in range(1, len(clean), max(1, len(clean) // 12)):
        had = join(clean[:cut]).token_ids
        rest = qwen.client.stream(api.GenerateRequest(**fields, resume_token_ids=had))
        assert parts(join([*clean[:cut], *rest])) == parts(join(clean))


def test_no_reasoning_parser_leaves_the_thought_in_the_text(tmp_path):
    with serving("qwen3", tmp_path, "--reasoning-parser", "none") as server:
        message = ask(server, ANSWERED).choices[0].message
    assert message.content == FAMILIES["qwen3"].answering(ANSWER, AFTERTHOUGHT)
    assert not hasattr(message, "reasoning")


def test_a_strict_call_survives_kills_in_the_thought_and_in_its_arguments(qwen):
    params = SamplingParams(tools=tools(strict=True), max_tokens=None)
    start = len(qwen.client.tokenize(ASK, params))
    armed = [qwen.arm(start + offset, 0) for offset in (5, 65)]
    whole = join(qwen.client.chat(ASK, params))
    assert not any(path.exists() for path in armed)
    (call,) = whole.tool_calls
    assert (whole.reasoning, json.loads(call.arguments)) == (THOUGHT, ARGUMENTS)
