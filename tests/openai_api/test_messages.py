"""Anthropic's Messages API, against chat completions of the same conversation."""

import json
from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

from tests.openai_api.clients import CHAT, call, chat
from tests.openai_api.dialects import (
    PLACE,
    QUESTION,
    TOOL,
    anthropic_client,
    blocks,
    message,
    prompt_tokens,
)
from tests.rig.oracle import reference_tokenizer

STEADY = {"max_tokens": 24, "extra_body": {"seed": 5, "ignore_eos": True}}
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


class Place(BaseModel):
    city: Literal["Paris", "Tokyo"]


@pytest.fixture(scope="module")
def claude(server):
    with anthropic_client(server.http_address) as client:
        yield client


def said(role, *content):
    return {"role": role, "content": list(content)}


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_has_the_text_and_usage_of_a_chat_completion(client, claude, stream):
    expected = chat(client)
    answer = message(claude, stream, system=CHAT[0]["content"], messages=CHAT[1:], **STEADY)
    assert blocks(answer) == [("text", expected.choices[0].message.content)]
    assert (prompt_tokens(answer), answer.usage.output_tokens) == (expected.usage.prompt_tokens, 24)
    assert answer.stop_reason == "max_tokens"


def test_cached_tokens_are_not_input_tokens_from_the_first_event_on(claude):
    fields = {"model": "tiny", "messages": QUESTION, "max_tokens": 2, "system": "cached " * 40}
    cold = claude.messages.create(**fields).usage
    start, *_, end, _ = claude.messages.create(**fields, stream=True)
    for usage in (start.message.usage, end.usage):
        assert usage.cache_read_input_tokens > 0 == cold.cache_read_input_tokens
        assert usage.input_tokens + usage.cache_read_input_tokens == cold.input_tokens


def test_a_last_assistant_turn_is_continued(client, claude):
    turns = [*QUESTION, {"role": "assistant", "content": "It is"}]
    expected = chat(client, turns, continue_final_message=True).choices[0].message.content
    assert blocks(message(claude, messages=turns, **STEADY)) == [("text", expected)]
    blank = message(claude, messages=[*QUESTION, said("assistant")], **STEADY)
    assert blocks(blank) == blocks(message(claude, **STEADY))


@pytest.mark.parametrize("stream", [False, True])
def test_the_stop_sequence_is_named(claude, stream):
    regex = {"structured_outputs": {"regex": "one two three"}}
    answer = message(claude, stream, stop_sequences=["x", " three"], extra_body=regex)
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", " three")
    assert blocks(answer) == [("text", "one two")]


def test_the_package_parses_an_output_format(claude):
    fields = {"model": "tiny", "messages": QUESTION, "max_tokens": 200, "extra_body": {"seed": 1}}
    answer = claude.messages.parse(**fields, output_format=Place)
    assert (answer.stop_reason, type(answer.parsed_output)) == ("end_turn", Place)


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_call_fits_its_schema_and_its_prompt_is_counted(claude, choice):
    fields = {"tools": [TOOL], "tool_choice": choice | {"disable_parallel_tool_use": True}}
    answer = message(claude, **fields, extra_body={"seed": 1})
    ((name, given),) = blocks(answer)
    assert (answer.stop_reason, name) == ("tool_use", "weather")
    assert given["city"] in PLACE["properties"]["city"]["enum"]
    counted = claude.messages.count_tokens(model="tiny", messages=QUESTION, **fields)
    assert counted.input_tokens == prompt_tokens(answer)


def test_tokens_are_counted_as_transformers_counts_them(claude, llama):
    text = reference_tokenizer(llama).apply_chat_template(
        CHAT, add_generation_prompt=True, tokenize=False
    )
    counted = claude.messages.count_tokens(model="tiny", system="Be brief.", messages=CHAT[1:])
    assert counted.input_tokens == len(reference_tokenizer(llama).encode(text))
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.count_tokens(model="other", messages=QUESTION)


def test_what_claude_code_sends_is_the_conversation_that_it_means(client, claude):
    cached = {"type": "text", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    header = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cch=fa690;"}
    answer = claude.beta.messages.create(
        model="tiny",
        betas=["interleaved-thinking-2025-05-14"],
        system=[header, cached | {"text": "Be brief."}],
        messages=[said("user", cached | {"text": "Hi 🙂"})],
        tools=[],
        metadata={"user_id": "someone"},
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        **STEADY,
    )
    assert blocks(answer) == [("text", chat(client).choices[0].message.content)]


def test_an_overlong_prompt_is_worded_as_clients_expect(claude):
    turns = [{"role": "user", "content": "~" * 2100}]
    count = claude.messages.count_tokens(model="tiny", messages=turns).input_tokens
    words = f"prompt is too long: {count} tokens > 2047 maximum"
    with pytest.raises(anthropic.BadRequestError, match=words):
        message(claude, messages=turns)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        message(claude, system="long " * 100_000)


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [said("assistant")]}, "messages"),
        ({"messages": [said("tool")]}, "messages[0].role"),
        ({"messages": [said("user", IMAGE)]}, "messages[0].content[0].type"),
        ({"messages": [said("user", USE)]}, "messages[0].content[0].type"),
        ({"messages": [said("user", {"type": "text", "text": 1})]}, "messages[0].content[0].text"),
        ({"messages": [*QUESTION, said("assistant", USE)]}, "messages"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [TOOL | {"input_schema": {"type": "array"}}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"thinking": {"type": "sometimes"}}, "thinking.type"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "output_config.format",
        ),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"container": "a"}, "container"),
        ({"top_p": 2}, "top_p"),
    ],
)
def test_a_refusal_names_the_field(server, fields, path):
    response = call(server, "/v1/messages", {"messages": QUESTION, "max_tokens": 1} | fields)
    body = anthropic.types.ErrorResponse.model_validate_json(response.text)
    assert (response.status, body.error.type) == (400, "invalid_request_error")
    assert body.error.message.startswith(f"{path} ")


def test_a_route_that_is_missing_is_told_in_anthropics_shape(server):
    body = json.loads(call(server, "/v1/messages/batches", {}).text)
    assert (body["type"], body["error"]["type"]) == ("error", "not_found_error")
