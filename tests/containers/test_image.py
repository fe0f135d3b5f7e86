"""The CPU image, with no more rights than a strict cluster gives it."""

import errno
import json
import socket

import pytest

from tests.containers.engine import assert_answers_as_transformers, interrupted_stream, ready_group
from tests.rig.processes import is_serving

# The time limit leaves out the fixtures, since the first of them may have an image to build.
pytestmark = [pytest.mark.container, pytest.mark.timeout(300, func_only=True)]

CONFINED = [
    "--read-only",
    "--read-only-tmpfs=false",  # or podman, unlike Docker, would mount a tmpfs on /tmp
    "--cap-drop=all",
    "--security-opt=no-new-privileges",
    "--shm-size=64m",
    "--volume=/cache",
]
PUBLISHED = ["--publish=127.0.0.1:50051:50051", "--publish=127.0.0.1:8000:8000"]


@pytest.fixture
def start(engine, image, mountable_llama):
    def start(name, flags, *command):
        model = f"--volume={mountable_llama}:/model:ro"
        engine.podman(
            "run", "--detach", f"--name={name}", *CONFINED, model, *flags, image, *command
        )

    return start


def assert_stops_cleanly(engine, *containers):
    for container in containers:
        engine.podman("stop", "--time=30", container)
        assert engine.state(container)["ExitCode"] == 0
        assert "Traceback" not in engine.log(container)


def health_over_http(engine):
    host, port = engine.forward(8000).split(":")
    with socket.create_connection((host, port)) as connection:
        connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        return int(connection.makefile().readline().split()[1])


def test_serve_answers_confined_and_stops_cleanly(engine, start, mountable_llama):
    start("server", PUBLISHED, "serve", "/model", "--tp=2")
    with engine.client("server") as client:
        assert [shard.all_reduce for shard in ready_group(client).shards] == ["shm", "shm"]
        assert_answers_as_transformers(client, mountable_llama)
    assert health_over_http(engine) == 200

    def inside(*command):
        return engine.podman("exec", "server", *command)

    assert inside("stat", "--format=%u:%g", "/proc/1") == "10001:10001"
    assert inside("findmnt", "--noheadings", "--output=options", "--target=/").startswith("ro,")
    assert inside("df", "--block-size=1M", "--output=size", "/dev/shm").split()[-1] == "64"
    assert inside("shardline", "generate", "--max-tokens=5", "Hello")
    assert_stops_cleanly(engine, "server")


def test_a_stream_survives_the_death_of_a_shards_container(engine, start):
    engine.podman("network", "create", "cell")
    secret = "--env=SHARDLINE_SHARD_SECRET=between containers"
    endpoint = "--shard-endpoint=tcp://[::]:5560"
    start("router", ["--network=cell", secret, *PUBLISHED], "router", "/model", endpoint)
    for rank in range(2):
        flags = "--router=tcp://router:5560", "--tp=2", f"--rank={rank}"
        start(f"rank-{rank}", ["--network=cell", secret], "shard", *flags)
    with engine.client("router") as client:
        assert [shard.all_reduce for shard in ready_group(client).shards] == ["gloo", "gloo"]
        with interrupted_stream(client, lambda: engine.podman("kill", "rank-0")):
            assert engine.podman("wait", "rank-0") == "137"
            engine.podman("start", "rank-0")
    assert_stops_cleanly(engine, "router", "rank-0", "rank-1")


def test_it_serves_where_ipv6_is_turned_off(engine, start, mountable_llama):
    start("server", ["--sysctl=net.ipv6.conf.all.disable_ipv6=1", *PUBLISHED], "serve", "/model")
    with engine.client("server") as client:
        assert_answers_as_transformers(client, mountable_llama)
    assert health_over_http(engine) == 200
    assert engine.podman("exec", "server", "cat", "/proc/net/if_inet6") == ""
    assert_stops_cleanly(engine, "server")


def test_it_serves_where_the_kernel_has_no_ipv6(engine, start, mountable_llama, tmp_path):
    """A filter gives the answer of a kernel that was booted with ipv6.disable=1."""
    refusal = {"names": ["socket"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.EAFNOSUPPORT}
    refusal["args"] = [{"index": 0, "value": socket.AF_INET6, "op": "SCMP_CMP_EQ"}]
    profile = tmp_path / "seccomp.json"
    profile.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [refusal]}))
    engine.podman("network", "create", "cell")
    flags = [
        "--network=cell",
        f"--security-opt=seccomp={profile}",
        "--env=SHARDLINE_SHARD_SECRET=s",
    ]
    start("router", [*flags, *PUBLISHED], "router", "/model", "--shard-endpoint=tcp://[::]:5560")
    shard = "shard", "--router=tcp://router:5560", "--local-ranks=1", "--health-port=9000"
    start("shard", [*flags, "--publish=127.0.0.1:9000:9000"], *shard)
    with engine.client("router") as client:
        assert_answers_as_transformers(client, mountable_llama)
    assert health_over_http(engine) == 200
    assert is_serving(engine.forward(9000), "liveness")
    assert "for shards on tcp://0.0.0.0:5560" in engine.log("router")
    assert_stops_cleanly(engine, "router", "shard")
