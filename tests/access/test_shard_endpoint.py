import os
import subprocess
import sys
from contextlib import closing

import pytest
import zmq
from pydantic import SecretStr
from zmq.utils.monitor import recv_monitor_message

from shardline_protos.access import derive_keys, exposure
from shardline_router.cluster.endpoint import ShardEndpoint
from shardline_router.errors import StartError as RouterStartError
from shardline_router.settings import RouterSettings
from shardline_shard.errors import StartError as ShardStartError
from shardline_shard.service.link import Link
from shardline_shard.settings import ShardSettings
from tests.rig.faults import needs_namespaces
from tests.rig.processes import PATIENCE, Process, wait_for


def link_to(endpoint, secret):
    return closing(Link(ShardSettings(router=endpoint, shard_secret=secret), lambda: None))


def turn(link):
    list(link.exchange(0.01))
    return link.connected


def test_a_secret_is_the_same_without_its_newline(locked, secrets):
    with link_to(locked.endpoint, secrets.shard_secret) as link:
        wait_for(lambda: turn(link), "the handshake")


@pytest.mark.parametrize(
    ("router", "secret", "advice"),
    [
        ("locked", "wrong", "its --shard-secret is not this shard's"),
        ("locked", None, "it wants a --shard-secret"),
        ("server", "unwanted", "its --shard-secret is not this shard's"),
    ],
)
def test_a_shard_with_the_wrong_secret_says_so_once(request, caplog, router, secret, advice):
    with link_to(request.getfixturevalue(router).endpoint, secret) as link:

        def complained():
            assert not turn(link)
            return caplog.messages or link.redial()

        wait_for(complained, "a warning")
        for _ in range(5):
            link.redial()
            assert not any(turn(link) for _ in range(5))
    (warning,) = caplog.messages
    assert advice in warning


def test_knowing_the_routers_public_key_is_not_enough(locked, secrets):
    router, _ = derive_keys(SecretStr(secrets.shard_secret))
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger, stranger.curve_serverkey = 0, router.public
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        endings = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED
        with stranger.get_monitor_socket(endings) as monitor:
            stranger.connect(locked.endpoint)
            assert monitor.poll(PATIENCE * 1000)
            event = recv_monitor_message(monitor)["event"]
            stranger.disable_monitor()
    assert event == zmq.EVENT_HANDSHAKE_FAILED_AUTH


@pytest.mark.parametrize(
    ("host", "exposed"),
    [
        *((host, False) for host in ("127.0.0.1", "127.8.0.1", "[::1]", "localhost")),
        *((host, True) for host in ("*", "0.0.0.0", "[::]", "10.0.0.1", "eth0", "localhost.test")),
        ("127.0.0.1:0;10.0.0.1", True),  # a source address, then the real one
    ],
)
def test_only_loopback_counts_as_local(host, exposed):
    assert bool(exposure(f"tcp://{host}:5560", "--router")) == exposed


def test_off_loopback_neither_end_opens_a_socket_without_a_secret(monkeypatch):
    monkeypatch.setattr(zmq.Context, "socket", lambda *_: pytest.fail("it made a socket"))
    endpoint, advice = "tcp://192.0.2.1:5560", r"--shard-secret, or pass --mesh-protected"
    with pytest.raises(RouterStartError, match=advice):
        ShardEndpoint(RouterSettings(model="m", shard_endpoint=endpoint))
    with pytest.raises(ShardStartError, match=advice):
        link_to(endpoint, None)


@pytest.mark.full
@needs_namespaces
@pytest.mark.parametrize("protection", ["--mesh-protected", "--shard-secret=s"])
def test_off_loopback_a_secret_or_a_mesh_lets_it_serve(llama, protection):
    network = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$@"'
    command = ["unshare", "--net", "sh", "-c", network, "-", sys.executable, "-m", "shardline"]
    flags = "--shard-endpoint", "tcp://192.0.2.1:5560", protection
    with Process("serve", llama, *flags, command=command) as server:
        server.expect("Ready: ")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to become another user")
def test_an_abstract_socket_admits_only_the_routers_user():
    name = f"shardline-test-{os.getpid()}"
    # An admitted peer is sent ZeroMQ's greeting at once; any other is hung up on.
    knock = (
        "import os, socket, sys; os.setuid(int(sys.argv[2])); s = socket.socket(socket.AF_UNIX); "
        "s.connect('\\0' + sys.argv[1]); print(len(s.recv(1)))"
    )
    with closing(ShardEndpoint(RouterSettings(model="m", shard_endpoint=f"ipc://@{name}"))):
        greeted = [
            int(subprocess.check_output([sys.executable, "-c", knock, name, uid]))
            for uid in ("0", "65534")
        ]
    assert greeted == [1, 0]
