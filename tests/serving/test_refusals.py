"""Each mistake gets one message that names its cause, and harms nothing else."""

import http.server
import json
import math
import os
import shutil
import socket
import threading

import grpc
import pytest

from shardline import RequestError
from shardline.outputs import join
from shardline_protos.inference_pb2 import GenerateRequest
from tests.rig.processes import Process, Server, run

CHAT = {"messages": [{"role": "user", "content": "a"}]}
BAD_REQUESTS = [
    (CHAT | {"tools": [{"name": "f"}]}, "tools cannot be offered: the chat template ignores"),
    (CHAT | {"tools": [{"name": "f", "parameters": '{"type": "string"}'}]}, "schema of an object"),
    (CHAT | {"chat_template_kwargs": r'{"continue_final_message": "\ud800"}'}, "template refused"),
    (CHAT | {"json_schema": '{"$ref": "#"}'}, r"enforced: nothing can match it \["),
    (CHAT | {"tools": [{"name": "a b"}]}, r"tools\[0\].name is 'a b'"),
    (CHAT | {"tools": [{"name": "f"}], "tool_name": "g"}, "names 'g', which is not in tools"),
    (CHAT | {"chat_template_kwargs": '{"chat_template": "x"}'}, "may not set chat_template"),
    ({}, "the prompt is empty"),
    ({"prompt": ""}, "the prompt is empty"),
    ({"prompt": "a", "prompt_token_ids": [1]}, "prompt and prompt_token_ids are set"),
    ({"prompt_token_ids": [5] * 2048}, r"has 2,048 tokens; the limit is 2,048 \(--max-model-len\)"),
    ({"prompt": "a" * 5_000_000}, "has 5,000,000 characters; the limit is 2,048 tokens"),
    ({"messages": [{"role": "user"}] * 3000}, "messages has 3,000 turns"),
    ({"prompt_token_ids": [1, 331]}, "prompt_token_ids has token id 331; it must be from 0 to 330"),
    ({"prompt_token_ids": [-1]}, "prompt_token_ids has token id -1"),
    ({"messages": [{"role": "narrator", "content": "a"}]}, "refused messages: no narrators"),
    ({"messages": [{"content": "a"}]}, r"messages\[0\].role is empty"),
]
BAD_OPTIONS = [
    ({"max_tokens": 0}, "max_tokens is 0; it must be at least 1"),
    ({"min_tokens": -1}, "min_tokens is -1"),
    ({"min_tokens": 9, "max_tokens": 8}, r"min_tokens is 9; the limit is 8 \(max_tokens\)"),
    ({"logprobs": 21}, "logprobs is 21; it must be from 0 to 20"),
    ({"prompt_logprobs": -1}, "prompt_logprobs is -1"),
    ({"stop": ["a", ""]}, r"the length of stop\[1\] is 0"),
    ({"stop_token_ids": [999]}, "stop_token_ids has token id 999"),
    ({"resume_token_ids": [999]}, "resume_token_ids has token id 999"),
    ({"resume_token_ids": [1, 2], "max_tokens": 1}, "resume_token_ids is 2; the limit is 1"),
    ({"sampling": {"top_k": -2}}, "sampling.top_k is -2"),
    ({"sampling": {"top_p": -1}}, "sampling.top_p is -1.0; it must be from 0 to 1"),
    ({"sampling": {"logit_bias": {331: 1}}}, "logit_bias has token id 331"),
    ({"sampling": {"logit_bias": {3: math.nan}}}, r"logit_bias\[3\] is nan"),
    ({"regex": "(("}, "regex cannot be enforced: .*invalid regex"),
    ({"regex": "a", "json_object": True}, "regex and json_object cannot be used together"),
    ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot be used with regex"),
    ({"regex": "a", "resume_token_ids": [5, 5]}, "resume_token_ids does not match regex"),
    ({"json_schema": "{"}, "json_schema is not valid JSON"),
    ({"json_schema": '{"uniqueItems": true}'}, "json_schema cannot be enforced: .*uniqueItems"),
    ({"json_schema": '{"items":' * 70 + "{}" + "}" * 70}, "the depth of json_schema is 71"),
    ({"json_schema": " " * 300_000}, "the length of json_schema is 300000"),
    ({"cache_salt": "s" * 1025}, "the length of cache_salt is 1025"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0; it must be -1, or from 1 to"),
    ({"truncate_prompt_tokens": 2049}, "truncate_prompt_tokens is 2049"),
    ({"truncate_prompt_tokens": -1, "max_tokens": 2048}, "is -1, but no prompt fits beside 2,048"),
    ({"allowed_token_ids": [331]}, "allowed_token_ids has token id 331"),
    ({"allowed_token_ids": [1] * 332}, "the length of allowed_token_ids is 332"),
    ({"allowed_token_ids": [0], "min_tokens": 1}, "allowed_token_ids and min_tokens leave no"),
    ({"allowed_token_ids": [5], "regex": "a"}, "allowed_token_ids and the grammar leave no"),
    ({"allowed_token_ids": [1], "bad_words": ["<|turn|>"]}, "ids and bad_words leave no token"),
    ({"allowed_token_ids": [5], "resume_token_ids": [5, 6]}, r"resume_token_ids\[1\] is 6"),
    ({"bad_words": ["<|turn|>" * 2], "resume_token_ids": [1, 1]}, r"resume_token_ids\[1\] is 1"),
    ({"bad_words": ["a", ""]}, r"bad_words\[1\] is empty"),
    ({"bad_words": ["a"] * 1025}, "the number of bad_words is 1025"),
    ({"bad_words": ["a" * 9000] * 2}, "the total length of bad_words is 18000"),
    ({"tools": [{"name": "f"}]}, "tools needs messages"),
    ({"tool_choice": "required"}, "there are no tools"),
    *(
        ({"sampling": {field: value}}, f"sampling.{field} is {value}; it must be from")
        for field in (
            "temperature",
            "top_p",
            "min_p",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
        )
        for value in (math.nan, math.inf, -3.0)
    ),
]


@pytest.mark.parametrize(
    ("fields", "message"),
    BAD_REQUESTS + [({"prompt": "a"} | fields, message) for fields, message in BAD_OPTIONS],
)
def test_a_bad_request_is_refused_by_name(server, fields, message):
    with pytest.raises(RequestError, match=message) as raised:
        next(server.client.stream(GenerateRequest(**fields)))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_tokenize_has_the_same_size_limit(server):
    with pytest.raises(RequestError, match="prompt has 5,000,000 characters"):
        server.client.tokenize("a" * 5_000_000)


def test_only_the_served_model_is_found(server):
    assert join(
        server.client.stream(GenerateRequest(prompt="a", model="tiny", max_tokens=1))
    ).token_ids
    with pytest.raises(RequestError, match="not served here; 'tiny' is") as raised:
        next(server.client.stream(GenerateRequest(prompt="a", model="large" * 10_000)))
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND


def test_the_extremes_of_every_range_are_served(server):
    for options in (
        {"temperature": 1e-300, "top_p": 1e-30, "repetition_penalty": 0.01, "seed": 2**64 - 1},
        {"temperature": 100, "top_k": 2**31 - 1, "min_p": 1, "repetition_penalty": 100},
    ):
        whole = join(server.client.generate("a", max_tokens=4, ignore_eos=True, **options))
        assert len(whole.token_ids) == 4


def test_a_prompt_that_the_cache_cannot_hold_names_the_flag(gpt2):
    with Server(gpt2, "--kv-cache-tokens", 64) as server:
        with pytest.raises(RequestError, match=r"KV cache holds 64 \(--kv-cache-tokens\)"):
            next(server.client.generate([1] * 64))
        assert len(join(server.client.generate([1] * 60, ignore_eos=True)).token_ids) == 4


def failure_of(*arguments, **options):
    """The one error line of a start that fails."""
    with Process(*arguments, "--log-level", "warning", **options) as process:
        assert process.wait() > 0
    (line,) = process.output.splitlines()
    return line


FREE_PORTS = ("--port", 0, "--http-port", 0)


def test_an_unsupported_architecture_is_named_once_for_all_ranks(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["LlamaForSequenceClassification"]}
    (folder / "config.json").write_text(json.dumps(config))
    line = failure_of("serve", folder, "--tp", 2, *FREE_PORTS)
    assert "the architecture LlamaForSequenceClassification is not supported" in line


def test_a_truncated_weight_file_is_named(llama, tmp_path):
    weights = shutil.copytree(llama, tmp_path / "model") / "model.safetensors"
    os.truncate(weights, weights.stat().st_size - 100)
    assert f"{weights} is truncated" in failure_of("serve", weights.parent, "--tp", 2, *FREE_PORTS)


@pytest.mark.parametrize("flag", ["--port", "--http-port", "--shard-endpoint"])
def test_a_busy_port_is_named(llama, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        value = f"tcp://{address}" if flag == "--shard-endpoint" else address.partition(":")[2]
        free = [*FREE_PORTS, "--shard-endpoint", "tcp://127.0.0.1:0"]
        line = failure_of("router", llama, *free, flag, value)
    assert all(part in line for part in (address, flag, "already in use"))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("GatedRepo", "acme/model is a gated model"),
        ("RepoNotFound", "neither a folder nor a model"),
    ],
)
def test_a_model_that_the_hub_withholds_is_explained(tmp_path, code, message):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        line = failure_of("serve", "acme/model", *FREE_PORTS, env=env)
        hub.shutdown()
    assert message in line
    assert "HF_TOKEN" in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--tp", 0), "--tp is 0"), (("--drain-timeout", "nan"), "--drain-timeout is nan")],
)
def test_a_bad_flag_is_named(llama, flags, message):
    done = run("serve", llama, *flags)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)
