"""What is too big is refused before time or memory goes on parsing it."""

import json
import subprocess
import sys

import pytest

from shardline_protos import inference_pb2 as api
from shardline_router.api.grpc_weight import MAX_FIELDS, weigh
from shardline_router.api.http.parsing import _parse
from shardline_router.api.openai.bodies import ChatBody, CompletionBody
from shardline_router.errors import RequestError
from shardline_router.memory import COPIES
from tests.rig.local import served_model

KIND = api.GenerateRequest.DESCRIPTOR
GROWTH_BY_PARSING = """
import psutil, sys
from shardline_protos.inference_pb2 import GenerateRequest
data, before = sys.stdin.buffer.read(), psutil.Process().memory_info().rss
parsed = GenerateRequest.FromString(data)
print(psutil.Process().memory_info().rss - before)
"""


def encoded(**fields):
    return api.GenerateRequest(**fields).SerializeToString()


@pytest.mark.parametrize(
    "fields",
    [
        lambda: {"messages": [{}] * 200_000},
        lambda: {"messages": [{"tool_calls": [{}] * 200_000}]},
        lambda: {"stop": [""] * 200_000},
        lambda: {"prompt_token_ids": [1] * 1_100_000},
        lambda: {"sampling": {"logit_bias": dict.fromkeys(range(200_000), 0)}},
    ],
    ids=["messages", "calls", "strings", "numbers", "map"],
)
def test_a_message_is_charged_at_least_what_parsing_it_takes(fields):
    data = encoded(**fields())
    growth = int(subprocess.check_output([sys.executable, "-c", GROWTH_BY_PARSING], input=data))
    assert len(data) < growth <= weigh(data, KIND) + COPIES * len(data)


def test_text_weighs_nothing_though_it_looks_like_fields():
    text = encoded(messages=[{}]).decode() * 2 * MAX_FIELDS
    assert weigh(encoded(prompt=text), KIND) == weigh(encoded(prompt="a"), KIND)


@pytest.mark.parametrize("message", [{}, {"tool_calls": [{}] * 1000}])
def test_a_message_with_too_many_fields_is_refused_unparsed(message):
    one = encoded(messages=[message])
    with pytest.raises(RequestError, match="the limit of 500,000 fields"):
        weigh(one * (8_000_000 // len(one)), KIND)


@pytest.mark.parametrize(
    ("shape", "body", "complaint"),
    [
        (ChatBody, {"logit_bias": dict.fromkeys(range(9999))}, "length of logit_bias is 9999"),
        (CompletionBody, {"stop_token_ids": [None] * 9999}, "length of stop_token_ids is 9999"),
        (CompletionBody, {"prompt": [5] + [None] * 99_998}, "prompt has 99,999 tokens"),
        (CompletionBody, {"prompt": [[5], [None] * 99_999]}, "prompt has 99,999 tokens"),
    ],
)
def test_a_bodys_sizes_are_checked_before_its_types(llama, shape, body, complaint):
    with pytest.raises(RequestError, match=complaint):
        _parse(bytearray(json.dumps(body).encode()), shape, served_model(llama))
