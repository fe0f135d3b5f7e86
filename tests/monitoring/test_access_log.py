"""The access log as text, read as a shell would split it."""

import json
import re
import shlex
import socket
import uuid
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import grpc
import pytest

from shardline_protos.inference_pb2 import GenerateRequest
from shardline_protos.inference_pb2_grpc import InferenceServiceStub
from tests.rig.faults import frozen
from tests.rig.oracle import random_prompt
from tests.rig.processes import is_serving, wait_for

GENERATE = "/shardline.v1.InferenceService/Generate"


def entries(text):
    lines = [line.partition("[router] request ")[2] for line in text.splitlines()]
    return [dict(field.split("=", 1) for field in shlex.split(line)) for line in lines if line]


def entry_of(server, label):
    (entry,) = wait_for(lambda: [e for e in entries(server.output) if e["request_id"] == label])
    return entry


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


@pytest.fixture
def label():
    return uuid.uuid4().hex


def test_an_http_requests_line_has_the_id_and_the_usage_that_its_client_got(server):
    body = {"prompt": random_prompt(20, "log"), "max_tokens": 3, "ignore_eos": True}
    url, headers = (
        f"http://{server.http_address}/v1/completions",
        {"content-type": "application/json"},
    )
    for _ in range(2):
        with urlopen(Request(f"{url}?key=hidden", json.dumps(body).encode(), headers)) as answer:
            usage, label = json.load(answer)["usage"], answer.headers["x-request-id"]
    entry = entry_of(server, label)
    times = [float(entry.pop(f"{name}_ms")) for name in ("queue", "first_token", "total")]
    assert times == sorted(times)
    assert entry.pop("client").startswith("127.0.0.1:")
    assert entry == {
        "request_id": label,
        "method": "POST",
        "route": "/v1/completions",
        "status": "200",
        "model": "tiny",
        "outcome": "length",
        "prompt_tokens": str(usage["prompt_tokens"]),
        "cached_tokens": "16",
        "output_tokens": str(usage["completion_tokens"]),
    }


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/responses", {"input": "a", "max_output_tokens": 16}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}),
    ],
)
def test_the_other_apis_have_lines_too(server, label, route, body):
    answer = server.http(route, body | {"model": "tiny"}, **{"x-request-id": label})
    entry, usage = entry_of(server, label), json.loads(answer)["usage"]
    assert (entry["route"], int(entry["output_tokens"])) == (route, usage["output_tokens"])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"status": "OK", "prompt_tokens": "2", "output_tokens": "3"}),
        ({"model": "other"}, {"status": "NOT_FOUND"}),
    ],
)
def test_a_grpc_calls_line_has_the_id_in_its_trailers(server, channel, fields, expected):
    request = GenerateRequest(prompt_token_ids=[5, 6], max_tokens=3, ignore_eos=True, **fields)
    call = InferenceServiceStub(channel).Generate(request)
    try:
        list(call)
    except grpc.RpcError:
        assert fields
    entry = entry_of(server, dict(call.trailing_metadata())["x-request-id"])
    assert (expected | {"route": GENERATE}).items() <= entry.items()


@pytest.mark.parametrize(
    ("route", "status"), [("/no.Such/Method", "UNIMPLEMENTED"), (GENERATE, "CANCELLED")]
)
def test_a_call_that_reaches_no_method_has_a_line(server, channel, label, route, status):
    with pytest.raises(grpc.RpcError):
        list(channel.unary_stream(route)(bytes(17 << 20), metadata=[("x-request-id", label)]))
    assert entry_of(server, label)["status"] == status


def test_clients_that_leave_have_lines(server, channel, label):
    host, port = server.http_address.split(":")
    head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\nx-request-id: {label}!\r\n"
    head += "content-type: application/json\r\ncontent-length: 15\r\n\r\n"
    with frozen(server.groups()["g0"].shards[0].pid):
        call = InferenceServiceStub(channel).Generate(
            GenerateRequest(prompt="a"), metadata=[("x-request-id", label)]
        )
        with socket.create_connection((host, int(port))) as connection:
            connection.sendall(head.encode() + b'{"prompt": "a"}')
            wait_for(lambda: (now := server.client.status()).running + now.waiting == 2)
        call.cancel()
        server.wait_until_idle()
    found = [entry_of(server, each) for each in (label, f"{label}!")]
    assert [entry["status"] for entry in found] == ["CANCELLED", "499"]
    assert [entry["outcome"] for entry in found] == ["cancelled"] * 2


def test_a_clients_text_stays_in_its_field_and_probes_have_no_line(server, label):
    label = f'{label} status=200 "%s" \\'
    assert all([server.http("/health"), server.metrics(), server.groups()])
    assert is_serving(server.address)
    with pytest.raises(HTTPError):
        server.http("/a%0Aforged%1B%E2%80%A8", **{"x-request-id": label})
    assert entry_of(server, label)["status"] == "404"
    assert not re.search(r"route=(/health|/metrics|\S+/GetStatus|\S+/Check) ", server.output)
    assert r'route="/a\nforged\u001b\u2028"' in server.output
