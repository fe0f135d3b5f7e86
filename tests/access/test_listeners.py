import asyncio
import http.client
import json
import os
import shutil
import ssl
import subprocess

import anthropic
import grpc
import openai
import pytest
from click.testing import CliRunner
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardline import LLM, AsyncClient, Client, RequestError, SamplingParams
from shardline.cli import main
from shardline.outputs import join

FEW = {"max_tokens": 3, "ignore_eos": True}


def context_for(pem, identity="client"):
    context = ssl.create_default_context(cafile=pem.ca)
    if identity:
        context.load_cert_chain(getattr(pem, identity), getattr(pem, f"{identity}_key"))
    return context


def get(server, context, path, **headers):
    connection = http.client.HTTPSConnection(server.http_address, context=context)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def command(verb, server, options, *arguments):
    given = {name: value for name, value in options.items() if value}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    return CliRunner().invoke(main, [verb, "--address", server.address, *flags, *arguments])


@pytest.fixture
def channel(locked, pem):
    files = pem.ca, pem.client_key, pem.client
    credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
    with grpc.secure_channel(locked.address, credentials) as channel:
        yield channel


def test_every_client_gets_in_with_the_key_and_a_certificate(locked, access):
    async def count():
        async with AsyncClient(locked.address, tls_server_name="shardline.test", **access) as own:
            assert (await own.status()).model == "tiny"
            return sum([len(response.token_ids) async for response in own.generate("Hi", **FEW)])

    assert len(join(locked.client.generate("Hi", **FEW)).token_ids) == asyncio.run(count()) == 3
    for verb, *arguments in [
        ("status",),
        *((v, "Hi", "--max-tokens=2") for v in ("generate", "chat")),
    ]:
        assert command(verb, locked, access, *arguments).exit_code == 0


@pytest.mark.parametrize(
    "method",
    [
        "shardline.v1.InferenceService/Generate",
        "shardline.v1.InferenceService/GetStatus",
        "vllm.grpc.engine.VllmEngine/Generate",
        "vllm.grpc.engine.VllmEngine/Abort",
        "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
@pytest.mark.parametrize("offer", [None, "Bearer", "Bearer {}x", "Basic {}", "{}"])
def test_grpc_refuses_a_call_without_the_key(channel, secrets, method, offer):
    metadata = [("authorization", offer.format(secrets.api_key))] if offer else []
    with pytest.raises(grpc.RpcError) as refusal:
        list(channel.unary_stream(f"/{method}")(b"", metadata=metadata))
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("path", ["/v1/models", "/tokenize", "/openapi.json", "/health/../docs"])
@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer caf\xe9"}, {"x-api-key": ""}])
def test_http_refuses_a_request_without_the_key(locked, pem, path, headers):
    status, body = get(locked, context_for(pem), path, **headers)
    assert (status, json.loads(body)["error"]["code"]) == (401, "invalid_api_key")


def test_the_openai_package_gets_in_only_with_the_key(locked, pem, secrets):
    url, transport = f"https://{locked.http_address}/v1", {"verify": context_for(pem)}
    with openai.OpenAI(
        base_url=url, api_key=secrets.api_key, http_client=openai.DefaultHttpxClient(**transport)
    ) as client:
        assert [model.id for model in client.models.list()] == ["tiny"]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("way", ["api_key", "auth_token"])
def test_the_anthropic_package_gets_in_only_with_the_key(locked, pem, secrets, way):
    def count(key):
        transport = anthropic.DefaultHttpxClient(verify=context_for(pem))
        url, turns = f"https://{locked.http_address}", [{"role": "user", "content": "Hi"}]
        with anthropic.Anthropic(base_url=url, http_client=transport, **{way: key}) as client:
            return client.messages.count_tokens(model="tiny", messages=turns).input_tokens

    assert count(secrets.api_key) > 0
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        count("wrong")


def test_health_needs_no_key(locked, pem, channel):
    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == answer.SERVING
    assert [get(locked, context_for(pem), path)[0] for path in ("/health", "/live")] == [200, 200]


@pytest.mark.parametrize("identity", [None, "stranger"])
def test_both_ports_refuse_a_client_that_the_authority_did_not_sign(locked, pem, access, identity):
    with pytest.raises(OSError):  # noqa: PT011 (an alert or a reset, whichever comes first)
        get(locked, context_for(pem, identity), "/health")
    own = {
        "tls_client_cert": identity and pem.stranger,
        "tls_client_key": identity and pem.stranger_key,
    }
    with (
        Client(locked.address, connect_timeout=0, **access | own) as client,
        pytest.raises(RequestError, match="UNAVAILABLE"),
    ):
        client.status()


def test_the_http_port_speaks_no_plain_text(locked):
    connection = http.client.HTTPConnection(locked.http_address)
    connection.request("GET", "/health")
    with pytest.raises((OSError, http.client.HTTPException)):
        connection.getresponse()


def test_the_command_line_says_what_kept_it_out(locked, pem, access):
    anonymous = {"tls_client_cert": None, "tls_client_key": None}
    for change, advice in [
        ({"api_key": None}, "needs an API key (--api-key"),
        ({"api_key": "wrong"}, "refuses this API key (--api-key"),
        (anonymous | {"tls_ca": None}, "If it speaks TLS, pass --tls"),
        (anonymous, "wants --tls-client-cert"),
        ({"tls_ca": pem.stranger_ca}, "--tls-ca and --tls-server-name fit"),
        ({"tls_server_name": "other.test"}, "--tls-ca and --tls-server-name fit"),
        ({"tls_client_key": pem.stranger_key}, "(--tls-client-key) is not the PEM private key"),
    ]:
        result = command("status", locked, access | change)
        assert result.exit_code
        assert advice in result.stderr


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_the_grpcurl_line_that_a_locked_server_prints_works(locked, pem, secrets, tmp_path):
    assert f"https://{locked.http_address}" in locked.output
    for name, file in {"CA": pem.ca, "CERT": pem.client, "KEY": pem.client_key}.items():
        (tmp_path / f"{name}.pem").symlink_to(file)
    line, env = locked.expect("grpcurl .*")[0], os.environ | {"SHARDLINE_API_KEY": secrets.api_key}
    assert b"FINISH_REASON" in subprocess.check_output(line, shell=True, cwd=tmp_path, env=env)


@pytest.mark.full
def test_an_llm_reaches_its_own_locked_server_or_says_why_not(llama, pem, access):
    tls = {"tls_cert": pem.server, "tls_key": pem.server_key, "tls_client_ca": pem.ca}
    with LLM(llama, shard_secret="s", **tls, **access) as llm:
        (result,) = llm.generate("Hi", SamplingParams(**FEW), use_tqdm=False)
    assert len(result.outputs[0].token_ids) == 3
    with pytest.raises(ValueError, match="cannot reach its own server; check tls_ca"):
        LLM(llama, **tls)
