"""The smg gateway, unchanged, in front of a real server's vLLM service."""

import json
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path

import openai
import pytest
from huggingface_hub import snapshot_download

from shardline.outputs import join
from tests.rig.checkpoints import SMOLLM
from tests.rig.processes import Process, Server, wait_for

SMG = Path(__file__).parents[1] / ".venv-conformance-smg/bin/smg"
QUESTION = [{"role": "user", "content": "Name three colours."}]
GREEDY = {"temperature": 0, "max_tokens": 16}

pytestmark = pytest.mark.skipif(not SMG.exists(), reason="`make conformance` installs smg")


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


@pytest.fixture(scope="module")
def backend():
    # A folder, so that the gateway reads the very tokenizer that the router does.
    folder = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors"])
    with Server(folder, "--served-model-name", "smol", "--kv-cache-tokens", 8192) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture(scope="module")
def chat(backend):
    port, metrics_port = free_ports()
    flags = [
        *("--worker-urls", f"grpc://{backend.address}"),
        # It binds every interface unless it is given both hosts.
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
    ]
    with (
        Process("launch", *flags, command=[SMG]) as gateway,
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0) as client,
    ):
        create = partial(client.chat.completions.create, model="smol", messages=QUESTION)

        def answers():
            assert gateway.popen.poll() is None
            with suppress(openai.APIError):
                return create(max_tokens=1)

        wait_for(answers, "the gateway to find its worker and tokenizer")
        yield create


@pytest.fixture(scope="module")
def expected(backend):
    return join(backend.client.chat(QUESTION, **GREEDY))


def test_an_answer_is_the_same_as_over_our_own_api(chat, expected):
    answer = chat(**GREEDY)
    assert answer.choices[0].message.content == expected.text
    assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
    assert answer.usage.completion_tokens == expected.usage.completion_tokens


def test_a_stream_has_the_same_text_and_counts_each_token_once(chat, expected):
    chunks = list(chat(stream=True, stream_options={"include_usage": True}, **GREEDY))
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert text == expected.text
    assert chunks[-1].usage.completion_tokens == expected.usage.completion_tokens


def test_several_choices_come_with_their_logprobs(chat):
    """Seeded, since the gateway drops the logprobs of last tokens that add no text."""
    answer = chat(n=2, max_tokens=4, logprobs=True, top_logprobs=2, seed=1)
    tops = [[len(entry.top_logprobs) for entry in c.logprobs.content] for c in answer.choices]
    assert tops == [[2] * 4] * 2


def test_a_schema_binds_the_answer(chat):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "blue"]}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    shape = {"type": "json_schema", "json_schema": {"name": "colour", "schema": schema}}
    answer = chat(response_format=shape, temperature=0, max_tokens=32)
    assert json.loads(answer.choices[0].message.content)["colour"] in ("red", "blue")


def test_leaving_a_stream_cancels_its_request(chat, backend):
    before = backend.client.status().cancelled
    with chat(stream=True, max_tokens=4000, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    wait_for(lambda: backend.client.status().cancelled > before, "the request to be cancelled")
    backend.wait_until_idle()
