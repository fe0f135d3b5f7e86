"""The Responses API, against chat completions of the same conversation."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.openai_api.clients import CHAT, call, chat, error_of
from tests.openai_api.dialects import FUNCTION, PLACE, QUESTION, items, openai_client, respond

STEADY = {"seed": 5, "ignore_eos": True}
IMAGE = {"type": "input_image", "image_url": "data:,"}


class Place(BaseModel):
    city: Literal["Paris", "Tokyo"]


@pytest.fixture(scope="module")
def client(server):
    with openai_client(server.http_address) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_has_the_text_and_usage_of_a_chat_completion(client, stream):
    sampling = {"top_k": 20, "temperature": 1.5, "repetition_penalty": 1.3, "priority": 1}
    expected = chat(client, **sampling)
    fields = {"instructions": CHAT[0]["content"], "input": CHAT[1]["content"]}
    response = respond(client, stream, **fields, max_output_tokens=24, extra_body=STEADY | sampling)
    assert response.output_text == expected.choices[0].message.content
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (expected.usage.prompt_tokens, 24)
    assert response.status == response.output[0].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"


def test_cached_tokens_are_counted_within_a_salt(client):
    def cached(salt):
        fields = {"input": "word " * 60, "max_output_tokens": 1, "extra_body": {"cache_salt": salt}}
        return respond(client, **fields).usage.input_tokens_details.cached_tokens

    assert [cached(salt) > 0 for salt in ("responses", "responses", "other")] == [0, 1, 0]


def test_the_package_parses_a_text_format(client):
    fields = {"model": "tiny", "input": "Where?", "text_format": Place, "extra_body": {"seed": 1}}
    whole = client.responses.parse(**fields)
    with client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == whole.output_parsed
    assert (whole.status, type(whole.output_parsed)) == ("completed", Place)
    history = [*QUESTION, *(item.model_dump(warnings=False) for item in whole.output), *QUESTION]
    assert respond(client, input=history, max_output_tokens=1).usage.output_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_function_in_a_namespace_is_called_by_its_own_name(client, stream):
    tools = [{"type": "namespace", "name": "sky", "description": "Above.", "tools": [FUNCTION]}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (made,) = respond(client, stream, **fields, extra_body={"seed": 1}).output
    assert (made.namespace, made.name) == ("sky", "weather")
    assert json.loads(made.arguments)["city"] in PLACE["properties"]["city"]["enum"]


def test_what_codex_sends_is_the_conversation_that_it_means(server, client):
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    body = {
        "model": "tiny",
        "instructions": "Code.",
        "input": [said("developer", "Ask first."), said("user", "In /src."), said("user", "Go.")],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "019c7036",
        "client_metadata": {"x-codex-installation-id": "1"},
    }
    answer = json.loads(
        call(server, "/v1/responses", body | STEADY | {"max_output_tokens": 24}).text
    )
    turns = [
        {"role": "system", "content": "Code.\nAsk first."},
        {"role": "user", "content": "In /src.\nGo."},
    ]
    assert (
        answer["output"][0]["content"][0]["text"] == chat(client, turns).choices[0].message.content
    )


def test_a_stop_string_completes_a_response(client):
    regex = {"structured_outputs": {"regex": "one two three"}}
    response = respond(client, store=True, extra_body=regex | {"stop": " three"})
    assert (response.status, items(response)) == ("completed", [("message", "one two")])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "n"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [5]}, "input[0]"),
        ({"input": [{"type": ["message"]}]}, "input[0].type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "text"}]}]}, "input[0].content[0].text"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"tools": [FUNCTION, {"type": "web_search"}]}, "tools[1].type"),
        ({"tools": [FUNCTION | {"name": "a b"}]}, "tools[0].name"),
        (
            {"tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION, FUNCTION]}]},
            "tools[0].tools[1].name",
        ),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"seed": 2**64}, "seed"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"metadata": {"a": 1}}, "metadata"),
    ],
)
def test_a_refusal_names_the_field(server, fields, param):
    response = call(server, "/v1/responses", {"input": "Hi", "stream": True} | fields)
    error = error_of(response)
    assert (response.status, error["param"]) == (400, param)
    assert error["message"].startswith(param)


def test_an_overlong_input_has_the_code_that_agents_compact_on(server):
    error = error_of(call(server, "/v1/responses", {"input": "~" * 2100}))
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")
