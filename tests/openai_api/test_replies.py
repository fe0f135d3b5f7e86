"""What a tiny model cannot be made to produce, fed to the renderers directly."""

import asyncio
import math

import pytest

from shardline_protos import inference_pb2 as api
from shardline_router.api import fan_out
from shardline_router.api.openai import replies
from shardline_router.api.openai.bodies import ChatBody, CompletionBody
from shardline_router.api.openai.formats import ChatFormat, Choice, CompletionFormat
from shardline_router.api.openai.logprobs import Vocabulary
from shardline_router.errors import RequestError
from tests.openai_api.clients import CHAT


class Letters:
    def token_bytes(self, token_id):
        return bytes([token_id])


def chat_format(**fields):
    return ChatFormat(ChatBody(messages=CHAT, **fields), Vocabulary(Letters()))


def render(form, **response):
    return asyncio.run(form.render(Choice(0, [97]), api.GenerateResponse(**response)))


def test_an_impossible_token_has_a_logprob_that_json_can_say():
    impossible = {"token_id": 97, "logprob": -math.inf}
    scores = [impossible | {"top": [impossible]}]
    (entry,) = render(chat_format(logprobs=True), logprobs=scores)["logprobs"]["content"]
    assert entry["logprob"] == entry["top_logprobs"][0]["logprob"] == -9999

    form = CompletionFormat(CompletionBody(prompt="a", logprobs=1), Vocabulary(Letters()))
    columns = render(form, logprobs=scores)["logprobs"]
    assert (columns["token_logprobs"], columns["top_logprobs"]) == ([-9999], [{"a": -9999}])


def test_the_pieces_of_parallel_calls_are_joined_beside_the_text():
    pieces = [
        {"index": 0, "id": "a", "name": "f", "arguments": "{"},
        {"index": 0, "arguments": "}"},
        {"index": 1, "id": "b", "name": "g", "arguments": "{}"},
    ]
    message = render(chat_format(), text="Wait.", tool_calls=pieces)["message"]
    assert message["content"] == "Wait."
    assert [(call["id"], call["function"]) for call in message["tool_calls"]] == [
        ("a", {"name": "f", "arguments": "{}"}),
        ("b", {"name": "g", "arguments": "{}"}),
    ]


def test_an_answer_that_is_not_streamed_holds_only_so_many_logprobs(monkeypatch):
    monkeypatch.setattr(fan_out, "MAX_HELD_LOGPROBS", 5)
    choice, response = Choice(0, [97]), api.GenerateResponse(logprobs=[{"top": [{}, {}]}])
    reply = replies.WholeReply(chat_format(logprobs=True), "tiny", [choice], send=None)
    asyncio.run(reply.add(choice, response))
    with pytest.raises(RequestError, match="set stream"):
        asyncio.run(reply.add(choice, response))
