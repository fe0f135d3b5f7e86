"""Hosts with IPv6, IPv4 or both. Each is a network namespace with an /etc/hosts of its own."""

import ctypes
import functools
import json
import os
import socket
import subprocess
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from shardline_router.api.sockets import listen
from shardline_router.cluster.endpoint import ShardEndpoint
from shardline_router.errors import StartError
from shardline_router.settings import RouterSettings
from shardline_shard.collectives.cpu.forming import _own_address
from shardline_shard.service.link import Link
from shardline_shard.settings import ShardSettings
from tests.rig.faults import GLOO, needs_namespaces
from tests.rig.oracle import random_prompt, reference_logits, reference_tokenizer
from tests.rig.processes import SHARDLINE, Process, run, wait_for

pytestmark = needs_namespaces

FOUR, SIX, FAR = "192.0.2.1", "2001:db8::1", "2001:db8::2"  # from the ranges for documentation
NAMES = f"{FOUR} four both\n{SIX} six both\n127.0.0.1 localhost\n::1 localhost\n"
_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000


def ip(arguments, on=()):
    subprocess.run([*on, "ip", *arguments.split()], check=True)


def on_a_host_with(*addresses):
    """Runs a test in a thread that has its own namespaces, as has all that the thread starts."""

    def isolated(test, arguments):
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS | _CLONE_NEWNET):
            raise OSError(os.strerror(ctypes.get_errno()))
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        files = {"hosts": NAMES, "host.conf": "multi on\n", "nsswitch.conf": "hosts: files\n"}
        with tempfile.TemporaryDirectory() as folder:
            for name, text in files.items():
                (private := Path(folder, name)).write_text(text)
                subprocess.run(["mount", "--bind", private, f"/etc/{name}"], check=True)
            if SIX not in addresses:
                Path("/proc/sys/net/ipv6/conf/lo/disable_ipv6").write_text("1")
            ip("link set lo up")
            if FOUR not in addresses:
                ip("address delete 127.0.0.1/8 dev lo")
            for address in addresses:
                ip(f"address add {address} dev lo {'nodad' if address == SIX else ''}")
            test(**arguments)

    def decorate(test):
        @functools.wraps(test)
        def in_a_thread(**arguments):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(isolated, test, arguments).result()

        return in_a_thread

    return decorate


def endpoint_on(host):
    settings = RouterSettings(model="m", shard_endpoint=f"tcp://{host}:5560", mesh_protected=True)
    return closing(ShardEndpoint(settings))


def link_to(host):
    settings = ShardSettings(router=f"tcp://{host}:5560", mesh_protected=True)
    return closing(Link(settings, lambda: None))


def wait_until(link, connected=True):
    def turn():
        list(link.exchange(0.01))
        return link.connected == connected

    wait_for(turn, "the link to connect" if connected else "the link to break", timeout=20)


def accepts(host, port):
    try:
        socket.create_connection((host, port)).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("bound", "dialled"),
    [("[::]", "six"), ("*", "six"), ("six", "both"), ("both", "six")],
)
@on_a_host_with(SIX)
def test_a_shard_finds_its_router_by_name_with_ipv6_alone(bound, dialled):
    with endpoint_on(bound), link_to(dialled) as link:
        wait_until(link)


@on_a_host_with(FOUR, SIX)
def test_a_shard_follows_its_router_from_one_family_to_the_other():
    with link_to("both") as link:
        for host in ("six", "four"):
            with endpoint_on(host):
                wait_until(link)
            wait_until(link, connected=False)


@on_a_host_with(FOUR, SIX)
def test_the_wildcard_serves_both_families():
    with listen("::", 8000, "--http-port"), endpoint_on("[::]"):
        assert all(accepts(host, port) for host in (FOUR, SIX) for port in (8000, 5560))


@on_a_host_with(FOUR, SIX)
def test_an_address_of_ipv4_serves_no_more_than_that():
    with listen("0.0.0.0", 8000, "--http-port"), endpoint_on("0.0.0.0"):
        assert not any(accepts(SIX, port) for port in (8000, 5560))


@on_a_host_with(FOUR)
def test_the_wildcard_and_names_serve_where_ipv6_is_turned_off():
    with listen("::", 8000, "--http-port"), listen("both", 8001, "--http-port"):
        assert all(accepts(FOUR, port) for port in (8000, 8001))
    with endpoint_on("[::]"), link_to("both") as link:
        wait_until(link)


@on_a_host_with(FOUR, SIX)
def test_a_port_in_use_is_not_looked_for_in_the_other_family():
    with endpoint_on("both"), pytest.raises(StartError, match="already in use"):
        endpoint_on("both")
    with listen("both", 8000, "--http-port"), pytest.raises(StartError, match="already in use"):
        listen("both", 8000, "--http-port")


@on_a_host_with(SIX)
def test_gloo_is_given_an_address_that_the_host_has():
    assert _own_address(ShardSettings(router="tcp://both:5560")) == SIX
    assert _own_address(ShardSettings(router="ipc://@router")) == "::1"
    assert _own_address(ShardSettings(advertise_host=f"[{SIX}]")) == SIX
    with pytest.raises(ConnectionError, match="no route to tcp://four:5560; set --advertise-host"):
        _own_address(ShardSettings(router="tcp://four:5560"))


def assert_completes_as_transformers(model, host):
    prompt = random_prompt(20)
    tokens = list(prompt)
    for _ in range(10):
        tokens.append(reference_logits(model, tokens)[-1].argmax().item())
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 10, "ignore_eos": True}
    url, headers = f"http://{host}:8000/v1/completions", {"content-type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        [choice] = json.load(answer)["choices"]
    expected = reference_tokenizer(model).decode(tokens[len(prompt) :], skip_special_tokens=True)
    assert choice["text"] == expected


def status_of(host):
    done = run("status", "--address", f"{host}:50051")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.full
@pytest.mark.parametrize(("split", "shown"), [("--tp", "gloo"), ("-pp", "fed by gloo")])
@on_a_host_with(SIX)
def test_a_group_spans_two_hosts_that_have_only_ipv6(llama, split, shown):
    env = {"SHARDLINE_SHARD_SECRET": "between two hosts", "SHARDLINE_HOST": "::"}
    with ExitStack() as stack:

        def start(*arguments, **options):
            return stack.enter_context(Process(*arguments, env=env, cold=True, **options))

        holder = start("--net", "sh", "-c", "echo made; exec sleep 300", command=["unshare"])
        holder.expect("made")
        far_host = ["nsenter", "--net", "--target", str(holder.pid)]
        ip(f"link add near type veth peer name far netns {holder.pid}")
        ip(f"address delete {SIX}/128 dev lo")
        for device, address, host in (("near", SIX, ()), ("far", FAR, far_host)):
            ip(f"address add {address}/64 dev {device} nodad", host)
            ip(f"link set {device} up", host)
        ip("link set lo up", far_host)
        ip("address delete 127.0.0.1/8 dev lo", far_host)

        router = start("router", llama, "--shard-endpoint", "tcp://[::]:5560")
        flags = "shard", "--router", "tcp://six:5560", split, 2, "--health-port", 9000
        near = start(*flags, "--rank", 0)
        far = start(
            *flags, "--local-ranks", 1, "--nodes", 2, "--node", 1, command=[*far_host, *SHARDLINE]
        )
        router.expect("Ready: ")
        assert shown in " ".join(status_of("six").split())
        assert_completes_as_transformers(llama, "six")
        assert all(accepts(host, 9000) for host in (SIX, FAR))
        assert [process.stop() for process in (router, near, far)] == [0, 0, 0]


@pytest.mark.full
@on_a_host_with(SIX)
def test_serve_uses_gloo_where_even_loopback_has_only_ipv6(llama):
    with Process("serve", llama, "--host", "localhost", "--tp", 2, GLOO, cold=True) as server:
        server.expect("Ready: ")
        assert_completes_as_transformers(llama, "localhost")
        assert server.stop() == 0


@pytest.mark.full
@on_a_host_with(FOUR, SIX)
def test_one_server_answers_in_both_families(llama):
    with Process("serve", llama, "--host", "::", cold=True) as server:
        server.expect("Ready: ")
        for host in ("four", "six"):
            assert "ready" in status_of(host)
            assert_completes_as_transformers(llama, host)
        assert server.stop() == 0
