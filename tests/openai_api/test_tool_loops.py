"""A model that thinks and calls tools, through responses and messages, and through a death."""

import json

import pytest

from tests.openai_api.dialects import (
    FUNCTION,
    PLACE,
    QUESTION,
    TOOL,
    anthropic_client,
    blocks,
    items,
    message,
    openai_client,
    prompt_tokens,
    respond,
)
from tests.rig.faults import FaultyServer
from tests.rig.oracle import reference_tokenizer
from tests.rig.processes import NEVER_FROZEN
from tests.rig.scripted import CUE
from tests.rig.templates import FAMILIES

QWEN = FAMILIES["qwen3"]
THOUGHT, ANSWER = "Two cities.", "Sunny 🙂"
CALLS = [("weather", {"city": "Paris"}), ("weather", {"city": "東京"})]
OFFERED = [
    {"type": "function", "function": {"name": "weather", "description": "", "parameters": PLACE}}
]
each_way = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    texts = QWEN.calling(*CALLS, thought=THOUGHT), QWEN.answering(ANSWER, thought="Found.")
    return QWEN.save(tmp_path_factory.mktemp("scripted"), *texts)


@pytest.fixture(scope="module")
def scripted(model):
    with (
        FaultyServer(model, "--served-model-name", "tiny", *NEVER_FROZEN) as server,
        openai_client(server.http_address) as server.openai,
        anthropic_client(server.http_address) as server.claude,
    ):
        yield server
        assert "Traceback" not in server.output


@pytest.fixture(scope="module")
def count(model):
    """The length of a prompt, by transformers."""
    tokenizer = reference_tokenizer(model)

    def count(turns, **variables):
        text = tokenizer.apply_chat_template(
            turns, tools=OFFERED, add_generation_prompt=True, tokenize=False, **variables
        )
        return len(tokenizer.encode(text))

    return count


def second_turn(*results):
    calls = [{"function": {"name": name, "arguments": given}} for name, given in CALLS]
    turn = {"role": "assistant", "content": "", "reasoning_content": THOUGHT, "tool_calls": calls}
    return [*QUESTION, turn, *({"role": "tool", "content": result} for result in results)]


def called(response):
    thought, *calls = items(response)
    return [thought, *((name, json.loads(arguments)) for name, arguments in calls)]


@each_way
def test_a_tool_loop_through_responses(scripted, count, stream):
    tools = [FUNCTION | {"strict": stream}]
    first = respond(scripted.openai, stream, tools=tools)
    assert (first.status, called(first)) == ("completed", [("reasoning", THOUGHT), *CALLS])
    assert len(THOUGHT) < first.usage.output_tokens_details.reasoning_tokens < len(THOUGHT) + 8
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": CUE}
        for item in first.output[1:]
    ]
    for output in (first.output, [item.model_dump() for item in first.output]):
        second = respond(scripted.openai, stream, tools=tools, input=[*QUESTION, *output, *results])
        assert items(second) == [("reasoning", "Found."), ("message", ANSWER)]
        assert second.usage.input_tokens == count(second_turn(CUE, CUE))


@each_way
def test_a_thought_is_its_own_summary_if_one_is_asked_for(scripted, stream):
    thought = respond(scripted.openai, stream, reasoning={"summary": "auto"}).output[0]
    assert [part.text for part in (*thought.summary, *thought.content)] == [THOUGHT] * 2


@each_way
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_through_messages(scripted, count, stream, display):
    thinking = {"type": "enabled", "budget_tokens": 1024, "display": display}
    fields = {"tools": [TOOL | {"strict": stream}], "thinking": thinking}
    first = message(scripted.claude, stream, **fields)
    shown = THOUGHT if display == "summarized" else ""
    assert (first.stop_reason, blocks(first)) == ("tool_use", [("thinking", shown), *CALLS])
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": CUE, "is_error": failed}
        for block, failed in zip(first.content[1:], (False, True), strict=True)
    ]
    for content in (first.content, [block.model_dump() for block in first.content]):
        turns = [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
        second = message(scripted.claude, stream, **fields, messages=QUESTION + turns)
        assert (second.stop_reason, blocks(second)[1:]) == ("end_turn", [("text", ANSWER)])
        assert prompt_tokens(second) == count(second_turn(CUE, f"Error: {CUE}"))


def test_thinking_can_be_turned_off(scripted, count):
    expected = count(QUESTION, enable_thinking=False)
    assert expected != count(QUESTION)
    off = {"tools": [FUNCTION], "reasoning": {"effort": "none"}, "max_output_tokens": 1}
    assert respond(scripted.openai, **off).usage.input_tokens == expected
    off = {"tools": [TOOL], "thinking": {"type": "disabled"}, "model": "tiny", "messages": QUESTION}
    assert scripted.claude.messages.count_tokens(**off).input_tokens == expected


def test_a_chat_completion_has_the_whole_thought_and_counts_it(scripted):
    answer = scripted.openai.chat.completions.create(
        model="tiny", messages=QUESTION, tools=OFFERED, n=2
    )
    assert [choice.message.reasoning for choice in answer.choices] == [THOUGHT] * 2
    each = respond(scripted.openai, tools=[FUNCTION]).usage.output_tokens_details.reasoning_tokens
    assert answer.usage.completion_tokens_details.reasoning_tokens == 2 * each > 0


def test_a_response_survives_a_death_in_the_middle_of_a_thought(scripted, count):
    tripwire = scripted.arm(count(QUESTION) + 6, 0)
    response = respond(scripted.openai, stream=True, tools=[FUNCTION])
    assert not tripwire.exists()
    assert called(response) == [("reasoning", THOUGHT), *CALLS]


def test_a_message_survives_a_death_in_the_middle_of_a_call(scripted, count):
    tripwire = scripted.arm(count(QUESTION) + 60, 0)
    answer = message(scripted.claude, stream=True, tools=[TOOL | {"eager_input_streaming": True}])
    assert not tripwire.exists()
    assert blocks(answer) == [("thinking", THOUGHT), *CALLS]
