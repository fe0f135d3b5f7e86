"""Streams that a model is not easily made to produce, fed to the replies and read by clients."""

import asyncio

import anthropic
import httpx2
import openai
import pytest
from grpc import StatusCode

from shardline_protos import inference_pb2 as api
from shardline_router.api.http import app, parts
from shardline_router.api.http.generation import Choice
from shardline_router.errors import RequestError
from tests.openai_api.dialects import (
    anthropic_client,
    blocks,
    items,
    message,
    openai_client,
    respond,
)

STOP, LENGTH = (
    {"finish_reason": api.FINISH_REASON_STOP},
    {"finish_reason": api.FINISH_REASON_LENGTH},
)
GONE = RequestError("the router stopped", StatusCode.UNAVAILABLE)
each_way = pytest.mark.parametrize("stream", [False, True])


def replaying(*script):
    """The options of a client whose every request is answered with these messages."""

    async def answer(request):
        if request.url.path == "/v1/responses":
            exchange = app.ResponsesExchange(app.ResponsesBody.model_validate_json(request.read()))
        else:
            exchange = app.MessagesExchange(app.MessagesBody.model_validate_json(request.read()))
        sent, choice = [], Choice(0, [1])

        async def send(part):
            sent.append(part)

        reply = exchange.reply("tiny", [choice], send)
        for step in script[:-1] if script[-1] is GONE else script:
            await reply.add(choice, api.GenerateResponse(**step))
        await (reply.fail(GONE) if script[-1] is GONE else reply.finish())
        start, *rest = sent
        assert not rest[-1]["more_body"]
        body = b"".join(part["body"] for part in rest)
        return httpx2.Response(start["status"], headers=start["headers"], content=body)

    transport = httpx2.MockTransport(lambda request: asyncio.run(answer(request)))
    return {"address": "127.0.0.1", "http_client": httpx2.Client(transport=transport)}


def calling(name, arguments):
    return {"id": f"call_{name}", "name": name, "arguments": arguments}


@each_way
def test_the_parts_of_one_message_keep_their_order(stream):
    rest = {"arguments": "1}"}
    script = replaying(
        {},
        {"reasoning": "Hm", "text": "So\u2028", "tool_calls": [calling("f", '{"a": ')]},
        {},
        {"reasoning": "And", "text": "then", "tool_calls": [rest, calling("g", "{}")]},
        STOP,
    )
    texts = ["Hm", "So\u2028", '{"a": 1}', "And", "then", "{}"]
    kinds = ["reasoning", "message", "f", "reasoning", "message", "g"]
    assert items(respond(openai_client(**script), stream)) == list(zip(kinds, texts, strict=True))
    texts[2], texts[5] = {"a": 1}, {}
    kinds = ["thinking", "text", "f", "thinking", "text", "g"]
    answer = message(anthropic_client(**script), stream)
    assert blocks(answer) == list(zip(kinds, texts, strict=True))


def test_a_quiet_stream_sends_comments_which_clients_pass_over(monkeypatch):
    monkeypatch.setattr(parts, "QUIET_SECONDS", 0)
    script = replaying({}, {}, {"text": "So"}, STOP)
    body = {"model": "tiny", "input": "Hi", "stream": True}
    assert (
        "\n: generating\n"
        in script["http_client"].post("http://127.0.0.1/v1/responses", json=body).text
    )
    assert items(respond(openai_client(**script), stream=True)) == [("message", "So")]
    assert blocks(message(anthropic_client(**script), stream=True)) == [("text", "So")]


@each_way
def test_an_empty_answer_is_an_empty_text(stream):
    assert items(respond(openai_client(**replaying(STOP)), stream)) == [("message", "")]
    assert blocks(message(anthropic_client(**replaying(STOP)), stream)) == [("text", "")]


@each_way
def test_a_call_that_is_cut_short_keeps_what_it_had(stream):
    script = replaying({"tool_calls": [calling("f", '{"a": 1, "b": "tw')]} | LENGTH)
    (made,) = respond(openai_client(**script), stream).output
    assert (made.status, made.arguments) == ("incomplete", '{"a": 1, "b": "tw')
    answer = message(anthropic_client(**script), stream)
    assert blocks(answer) == [("f", {"a": 1})]
    assert answer.stop_reason == "model_context_window_exceeded", "max_tokens was not reached"


@each_way
@pytest.mark.parametrize("written", ["{'a': 1}", "[1]", '{"a": 1e999}', '{"a": "\\ud800"}'])
def test_an_input_that_is_no_json_object_is_wrapped_in_one(stream, written):
    script = replaying({"tool_calls": [calling("f", written)]}, STOP)
    assert blocks(message(anthropic_client(**script), stream)) == [("f", {"INVALID_JSON": written})]


def test_a_stream_that_fails_later_raises_in_its_client():
    script = replaying({"text": "So"}, GONE)
    with pytest.raises(openai.APIError, match="the router stopped"):
        respond(openai_client(**script), stream=True)
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        message(anthropic_client(**script), stream=True)


def test_a_failed_response_ends_with_its_own_event():
    raw = openai_client(**replaying({"text": "So"}, GONE)).responses.with_raw_response
    last = raw.create(input="Hi", stream=True).http_response.read().splitlines()[-2]
    event = openai.types.responses.ResponseFailedEvent.model_validate_json(last[len("data: ") :])
    assert (event.response.status, event.response.error.code) == ("failed", "server_error")
