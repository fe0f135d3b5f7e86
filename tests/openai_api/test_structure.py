"""Structured output and tool calls."""

import json
import re

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion

from shardline.outputs import join
from shardline_protos import inference_pb2 as api
from tests.openai_api.clients import CHAT, chat, complete
from tests.rig.oracle import reference_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "東京"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("weather", "time")
]
NAMED = {"type": "function", "function": {"name": "time"}}
TO_THE_END = {"ignore_eos": False, "max_tokens": 400}


@pytest.mark.parametrize(
    "fields",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        },
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_json": json.dumps(SCHEMA), "response_format": {"type": "text"}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_every_choice_matches_a_schema_and_the_first_is_that_of_grpc(server, client, fields):
    choices = chat(client, n=3, **fields, **TO_THE_END).choices
    for choice in choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    request = api.GenerateRequest(
        messages=CHAT, json_schema=json.dumps(SCHEMA), sampling={"seed": 5}, max_tokens=400
    )
    assert choices[0].token_ids == list(join(server.client.stream(request)).token_ids)


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
def test_json_object_gives_an_object(client, llama, fields):
    hurry = {reference_tokenizer(llama).encode(mark)[0]: 20 for mark in '"}'}
    (choice,) = chat(client, logit_bias=hurry, **fields, **TO_THE_END).choices
    assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize(
    "fields", [{"guided_regex": r"[0-9]{3}-ü"}, {"structured_outputs": {"regex": r"[0-9]{3}-ü"}}]
)
def test_a_completion_matches_a_regex(client, fields):
    assert re.fullmatch(
        r"[0-9]{3}-ü", complete(client, "a", **fields, **TO_THE_END).choices[0].text
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"choice": ["yes", 'n"ö', "yes/no"]}},
        {"guided_choice": ["yes", 'n"ö', "yes/no"]},
        {"structured_outputs": {"grammar": 'root ::= "yes" more? | "n\\"ö"\nmore ::= "/no"'}},
        {"guided_grammar": 'start: "yes" MORE? | "n\\"ö"\nMORE: "/no"'},
    ],
)
def test_a_choice_or_a_grammar_allows_just_its_texts(client, fields):
    choices = complete(client, "a", n=16, temperature=100, **fields, **TO_THE_END).choices
    assert {choice.text for choice in choices} == {"yes", 'n"ö', "yes/no"}


@pytest.mark.parametrize("tool_choice", [NAMED, "required"], ids=["named", "required"])
def test_a_forced_call_is_valid_and_the_same_when_streamed(client, tool_choice):
    fields = {"tools": TOOLS, "tool_choice": tool_choice, "parallel_tool_calls": False}
    (whole,) = ChatCompletion.model_validate(chat(client, **fields, **TO_THE_END).to_dict()).choices
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert call.function.name in (["time"] if tool_choice == NAMED else ["weather", "time"])
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)

    state = ChatCompletionStreamState()
    for chunk in chat(client, stream=True, **fields, **TO_THE_END):
        state.handle_chunk(chunk)
    (streamed,) = state.get_final_completion().choices
    (joined,) = streamed.message.tool_calls
    assert (streamed.finish_reason, joined.id, joined.type) == ("tool_calls", call.id, "function")
    assert (joined.function.name, joined.function.arguments) == (
        call.function.name,
        call.function.arguments,
    )

    result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    for message in (whole.message, streamed.message):
        assert chat(client, [*CHAT, message, result], max_tokens=1).usage.completion_tokens == 1


def test_tools_that_the_template_would_drop_are_refused(client):
    with pytest.raises(openai.BadRequestError, match="tool"):
        chat(client, tools=TOOLS)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # on the `parsed` that is put in here
def test_a_message_that_the_package_has_parsed_can_be_sent_back(client):
    tool = {"type": "function", "function": {"name": "now", "strict": True}}
    answer = client.chat.completions.parse(
        model="tiny", messages=CHAT, tools=[tool], tool_choice=tool | {"function": {"name": "now"}}
    )
    message = answer.choices[0].message.model_copy(update={"parsed": {}})
    assert message.tool_calls[0].function.parsed_arguments == {}
    again = client.chat.completions.create(model="tiny", messages=[*CHAT, message], max_tokens=1)
    assert again.usage.completion_tokens == 1
