"""With a proxy in the environment, as on a company's network."""

import asyncio
import os
import shutil

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from shardline import LLM, AsyncClient, Client, RequestError, SamplingParams
from shardline.cli import main
from shardline.proxies import exemptions, is_local
from tests.rig.collector import Collector
from tests.rig.hub import Hub
from tests.rig.oracle import reference_logits
from tests.rig.processes import Process, Server, run
from tests.rig.proxy import Proxy

NAME, PROMPT = "acme/tiny", [5, 6, 7]
SMALL = "--input-tokens 2 --output-tokens 1"


@pytest.fixture
def proxy(monkeypatch):
    with Proxy() as proxy:
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        yield proxy


def answers_as(client, llama):
    (response,) = client.generate(PROMPT, max_tokens=1, temperature=0)
    return response.token_ids[0] == reference_logits(llama, PROMPT, keep=1).argmax()


def test_every_spelling_of_this_machine_is_local():
    local = (
        "127.0.0.1:1 127.8.9.1 LocalHost:1 localhost. a.localhost:1 [::1]:1 [::ffff:127.0.0.1]:1 "
        "0.0.0.0:1 [::]:1 http://me:secret@localhost/v1 dns:///localhost:1 dns:localhost:1 "
        "ipv4:127.0.0.1:1,127.0.0.2:1 ipv6:[::1]:1 unix:/run/a unix-abstract:a"
    )
    other = (
        "router:1 192.0.2.1:1 [2001:db8::1]:1 localhost.example:1 127.0.0.1.example notlocalhost "
        "http://localhost@example.com dns://127.0.0.1/router:1 ipv4:127.0.0.1:1,192.0.2.1:1 [::1"
    )
    assert [*filter(is_local, f"{local} {other}".split(" "))] == local.split(" ")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"no_proxy": "localhost"}),
        ({"NO_PROXY": "a,b"}, {"no_proxy": "a,b,localhost"}),
        ({"no_proxy": "localhost,a"}, {"no_proxy": "localhost,a"}),
        ({"no_proxy": "*", "no_grpc_proxy": "a"}, {"no_grpc_proxy": "a,localhost"}),
    ],
)
def test_an_exemption_adds_to_the_users_own(monkeypatch, given, expected):
    monkeypatch.setattr(os, "environ", given)
    assert exemptions(["http://localhost:4317", "https://example.com", ""]) == expected
    assert exemptions(["https://example.com"]) == {}


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "dns:///localhost"])
def test_clients_reach_loopback_directly(server, proxy, host):
    async def tokenize():
        async with AsyncClient(address) as client:
            return await client.tokenize("a")

    address = server.address.replace("127.0.0.1", host)
    with Client(address) as client:
        assert client.tokenize("a") == asyncio.run(tokenize()) == server.client.tokenize("a")
    assert proxy.asked == []


def test_another_host_is_reached_through_the_proxy_unless_told_not_to(server, proxy, monkeypatch):
    monkeypatch.setattr("shardline.client.is_local", lambda _: False)
    with Client(server.address, use_proxy=False) as client:
        assert (client.status().model, proxy.asked) == ("tiny", [])
    with Client(server.address, connect_timeout=0) as client, pytest.raises(RequestError):
        client.status()
    assert proxy.asked[0].startswith(f"CONNECT {server.address} ")


@pytest.mark.parametrize(
    "command",
    [
        "status --address {0.address}",
        f"bench --address {{0.address}} --concurrency 1 --requests 1 {SMALL}",
        f"bench --url http://{{0.http_address}} --concurrency 1 --requests 1 {SMALL}",
    ],
)
def test_commands_reach_loopback_directly(server, proxy, command):
    done = CliRunner().invoke(main, command.format(server).split())
    assert (done.exit_code, proxy.asked) == (0, []), done.output


@pytest.mark.full
def test_private_servers_are_reached_directly(llama, proxy):
    with LLM(llama) as llm:
        params = SamplingParams(max_tokens=1, temperature=0)
        (token,) = llm.generate([PROMPT], params, use_tqdm=False)[0].outputs[0].token_ids
    assert token == reference_logits(llama, PROMPT, keep=1).argmax()
    done = run("bench", "latency", llama, "--batch-size", 1, "--iterations", 1, *SMALL.split())
    assert (done.returncode, proxy.asked) == (0, []), done.stderr


@pytest.mark.full
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_traces_reach_a_collector_on_loopback_directly(llama, proxy, monkeypatch, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    with Collector() as collector:
        url = collector.url if protocol == "grpc" else collector.http_url
        with Server(llama, "--otlp-traces-endpoint", url) as server:
            assert answers_as(server.client, llama)
            server.stop()
    assert (bool(collector.spans), proxy.asked) == (True, [])


@pytest.mark.full
def test_a_mirror_on_loopback_is_reached_directly_and_its_cache_serves_offline(
    llama, proxy, tmp_path
):
    # With these, the shard first asks for files that the cache does not have.
    folder = shutil.copytree(llama, tmp_path / "published")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with Hub(tmp_path / "home") as hub:
        hub.publish(NAME, folder)
        with Server(NAME, env=hub.env | proxy.env) as server:
            assert answers_as(server.client, llama)
        for notes in tmp_path.rglob(".no_exist"):  # which a cache filled by `hf download` lacks
            shutil.rmtree(notes)

        socks = dict.fromkeys(["all_proxy", "ALL_PROXY"], f"socks5://me:secret@{proxy.address}")
        requests = hub.requests
        with Server(NAME, env=hub.env | socks | {"HF_HUB_OFFLINE": "1"}) as server:
            assert answers_as(server.client, llama)
        assert (hub.requests, proxy.asked) == (requests, [])


@pytest.mark.full
def test_a_download_that_fails_at_the_proxy_names_its_variable_but_not_its_password(
    proxy, tmp_path
):
    socks = dict.fromkeys(proxy.env, "") | {"all_proxy": f"socks5://me:secret@{proxy.address}"}
    hub = {"HF_ENDPOINT": "http://hub.invalid", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    ports = "--port", 0, "--http-port", 0, "--shard-endpoint", "tcp://127.0.0.1:0"
    with Process("router", NAME, *ports, env=socks | hub) as router:
        assert router.wait() == 2
        assert "Check the proxy in all_proxy" in router.output
        assert "secret" not in router.output
