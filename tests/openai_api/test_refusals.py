import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_router.api.http.parsing import MAX_OBJECTS
from shardline_router.api.openai import bodies
from shardline_router.limits import MAX_MESSAGE_BYTES
from tests.openai_api.clients import CHAT, call, error_of, events, send
from tests.rig.checkpoints import VOCABULARY

COMPLETE, CONVERSE = "/v1/completions", "/v1/chat/completions"
VALID = {
    COMPLETE: {"prompt": "private words", "max_tokens": 2},
    CONVERSE: {"messages": CHAT, "max_tokens": 2},
    "/tokenize": {"messages": CHAT},
    "/detokenize": {"tokens": [5]},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETE, {"best_of": 2}, "best_of"),
        (COMPLETE, {"suffix": "x"}, "suffix"),
        (COMPLETE, {"temprature": 0}, "temprature"),
        (COMPLETE, {"stream_options": {"other": 1}}, "stream_options.other"),
        (COMPLETE, {"prompt": None}, "prompt"),
        (COMPLETE, {"prompt": []}, "prompt"),
        (COMPLETE, {"prompt": [5, VOCABULARY]}, "prompt"),
        (COMPLETE, {"prompt": [[5], [-1]], "stream": True}, "prompt"),
        (COMPLETE, {"prompt": [[5], [6, 2**40]]}, "prompt[1][1]"),
        (COMPLETE, {"prompt": [5] * 2048}, "prompt"),
        (COMPLETE, {"prompt": ["a"] * 17, "n": 16}, "prompt"),
        (COMPLETE, {"n": 17}, "n"),
        (COMPLETE, {"max_tokens": 0}, "max_tokens"),
        (COMPLETE, {"max_tokens": "2"}, "max_tokens"),
        (COMPLETE, {"seed": 2**64}, "seed"),
        (COMPLETE, {"temperature": -1, "stream": True}, "temperature"),
        (COMPLETE, {"logprobs": 21}, "logprobs"),
        (COMPLETE, {"logit_bias": {"five": 1}}, "logit_bias"),
        (COMPLETE, {"logit_bias": {"5": True}}, "logit_bias"),
        (COMPLETE, {"prompt": [[5], [5] * 99_999]}, "prompt"),
        (COMPLETE, {"logit_bias": {"5": "1"}}, "logit_bias"),
        (COMPLETE, {"logit_bias": {str(2**31): 1}}, "logit_bias"),
        (COMPLETE, {"logit_bias": {"5": 101}}, "logit_bias[5]"),
        (COMPLETE, {"stop_token_ids": [VOCABULARY]}, "stop_token_ids"),
        (COMPLETE, {"guided_regex": "a", "guided_json": {}}, "guided_regex"),
        (CONVERSE, {"messages": []}, "messages"),
        (CONVERSE, {"messages": [{"content": "a"}]}, "messages[0].role"),
        (
            CONVERSE,
            {"messages": [CHAT[0] | {"content": [IMAGE]}]},
            "messages[0].content[0].image_url",
        ),
        (CONVERSE, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CONVERSE, {"top_logprobs": 2}, "top_logprobs"),
        (CONVERSE, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CONVERSE, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CONVERSE, {"reasoning_effort": "much"}, "reasoning_effort"),
        (CONVERSE, {"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        (CONVERSE, {"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs"),
        (COMPLETE, {"guided_grammar": "start: missing"}, "guided_grammar"),
        (COMPLETE, {"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_by_the_name_of_its_field(server, path, fields, param):
    response = call(server, path, VALID[path] | fields)
    error = error_of(response)
    assert (response.status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert error["message"].startswith(param)
    assert "private words" not in response.text + server.output


@pytest.mark.parametrize("path", VALID)
def test_another_model_is_not_found(server, path):
    response = call(server, path, VALID[path] | {"model": "other"})
    assert (response.status, error_of(response)["code"]) == (404, "model_not_found")


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b'{"prompt": "a"',
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "temperature": 1%b}' % (b"0" * 400),
        b'{"prompt": "a", "seed": %b}' % (b"9" * 100_000),
        b'{"prompt": "a", "guided_json": {"const": 1e999}}',
        b'{"prompt": "a", "guided_json": %b{}%b}' % (b'{"items":' * 190, b"}" * 190),
        b'{"prompt": "a", "metadata": %b}' % (b"[" * 100_000),
        b'{"prompt": [%b0]}' % (b"{}," * 100_000),
    ],
    ids=lambda data: repr(data[:45]),
)
def test_a_malformed_body_is_a_bad_request(server, data):
    response = call(server, COMPLETE, data)
    assert (response.status, error_of(response)["type"]) == (400, "invalid_request_error")


def test_a_body_that_announces_50_mb_is_refused_before_it_is_sent(server):
    response = call(server, COMPLETE, headers={"content-length": str(50 << 20)})
    assert response.status == 413
    assert f"{MAX_MESSAGE_BYTES:,}" in error_of(response)["message"]


def test_a_chunked_body_is_refused_once_it_is_too_large(server):
    chunks = (b" " * (1 << 20) for _ in range((MAX_MESSAGE_BYTES >> 20) + 1))
    assert call(server, COMPLETE, chunks).status == 413


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"messages": [{"role": "user"}] * MAX_OBJECTS}, MAX_OBJECTS),
        ({"stop": "x" * (2 << 20), "n": 16}, MAX_MESSAGE_BYTES),
    ],
    ids=["objects", "copies"],
)
def test_a_body_that_would_swell_in_memory_is_refused(server, fields, limit):
    response = call(server, CONVERSE, VALID[CONVERSE] | fields)
    assert response.status == 400
    assert f"the limit of {limit:,}" in error_of(response)["message"]


def test_a_client_that_leaves_in_the_middle_of_its_body_leaves_no_traceback(server):
    send(server, COMPLETE, b'{"prompt": ', headers={"content-length": "100"}).close()
    assert call(server, COMPLETE, VALID[COMPLETE]).status == 200
    assert "Traceback" not in server.output


SHAPES = {
    COMPLETE: bodies.CompletionBody,
    CONVERSE: bodies.ChatBody,
    "/tokenize": bodies.TokenizeBody,
    "/detokenize": bodies.DetokenizeBody,
}
WORDS = st.from_regex(
    r"type|function|name|arguments|parameters|role|content|text|tool_calls|user|tool|required"
    r"|json|regex|json_object|json_schema|schema|\$ref|#|5|-1|include_usage|messages|tokenize",
    fullmatch=True,
)
JUNK = st.recursive(
    st.one_of(
        st.sampled_from(
            [None, True, False, "", "\ud800", "\0", 2**31, -(2**63), 10**400, math.nan]
        ),
        st.integers(-2, 24),
        st.floats(-3, 3),
        st.text(max_size=5),
        WORDS,
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
RICH = {
    COMPLETE: {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 2, "logit_bias": {"5": 1}},
    CONVERSE: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "tool_calls": [CALL]},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"a": 1},
    },
}


@st.composite
def spoiled(draw, value):
    """The value with junk in place of one of its parts, at any depth."""
    if not (value and isinstance(value, dict | list)) or draw(st.integers(0, 4)) == 4:
        return draw(JUNK)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = draw(spoiled(value[key]))
    return copy


@st.composite
def requests(draw):
    path = draw(st.sampled_from([COMPLETE, CONVERSE, *VALID]))
    if draw(st.booleans()):
        return path, draw(spoiled(VALID[path] | RICH.get(path, {})))
    names = st.sampled_from(sorted(SHAPES[path].model_fields))
    return path, VALID[path] | draw(st.dictionaries(names, JUNK, min_size=1, max_size=2))


@pytest.mark.parametrize("examples", [200, pytest.param(3000, marks=pytest.mark.full)])
def test_no_body_causes_a_500_or_restarts_a_shard(server, examples):
    @settings(max_examples=examples)
    @given(requests())
    def check(request):
        path, body = request
        if isinstance(body, dict) and body.get("max_tokens", 0) is None:
            body["max_tokens"] = 2  # or it fills the context, which only takes time
        response = call(server, path, json.dumps(body).encode())
        if response.status != 200:
            assert response.status in (400, 404), error_of(response)
        elif body.get("stream"):
            assert not any("error" in event for event in events(response.text))

    before = server.groups()["g0"]
    check()
    after = server.groups()["g0"]
    assert (after.epoch, after.shards) == (before.epoch, before.shards)
    assert "Traceback" not in server.output
