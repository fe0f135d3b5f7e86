import json
import shutil
import signal
import socket
import subprocess
import sys

import grpc
import psutil
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from shardline.outputs import join
from tests.rig.processes import Process, Router, run

FLAGS = ("--temperature", 0, "--max-tokens", 12, "--ignore-eos")
OPTIONS = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def joined_json(lines):
    return "".join(json.loads(line).get("text", "") for line in lines.split("\n") if line)


def test_generate_streams_the_continuation(server):
    expected = join(server.client.generate("Hello", **OPTIONS)).text
    env = {"SHARDLINE_ADDRESS": server.address}
    assert joined_json(run("generate", "Hello", "--json", *FLAGS, env=env).stdout) == expected
    piped = run("generate", "-", *FLAGS, env=env, input="\ufeffHello")
    assert piped.stdout.splitlines() == f"{expected}\n".splitlines()


def test_chat_remembers_the_conversation(server):
    history, expected = [{"role": "system", "content": "Be brief."}], ""
    for line in ("Hi", "And then?"):
        history.append({"role": "user", "content": line})
        answer = join(server.client.chat(history, **OPTIONS)).text
        history.append({"role": "assistant", "content": answer})
        expected += f"{answer}\n"
    flags = ("--address", server.address, "--system", "Be brief.", *FLAGS)
    assert (
        run("chat", *flags, input="Hi\r\n\nAnd then?").stdout.splitlines() == expected.splitlines()
    )


def test_status_prints_a_table_or_json_and_can_watch(server):
    pids = [shard.pid for shard in server.groups()["g0"].shards]
    table = run("status", "--address", server.address).stdout
    assert all(str(part) in table for part in ("tiny", "g0", "ready", "shm", *pids))
    status = json.loads(run("status", "--address", server.address, "--json").stdout)
    assert [(s["rank"], s["pid"]) for s in status["groups"][0]["shards"]] == [*enumerate(pids)]
    with Process("status", "--address", server.address, "--watch", "--json") as watch:
        watch.expect(r"\}\n\{.*\}\n")
        watch.popen.send_signal(signal.SIGINT)
        assert watch.wait() == 0


def test_a_client_says_when_there_is_no_server_or_the_request_is_bad(server):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert (
            f"no Shardline server answers at {address}"
            in run("status", "--address", address).stderr
        )
    refused = run("generate", "a", "--address", server.address, "--top-p", 2)
    assert refused.returncode == 1
    assert refused.stderr.startswith("Error: sampling.top_p is 2.0;")


def test_the_ready_line_shows_how_to_call_the_server(server):
    assert f"shardline generate --address {server.address} " in server.output


def test_reflection_describes_the_service(server):
    with grpc.insecure_channel(server.address) as channel:
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        service = pool.FindServiceByName("shardline.v1.InferenceService")
    assert set(service.methods_by_name) == {
        "Generate",
        "GetStatus",
        "Tokenize",
        "Detokenize",
        "Trace",
        "LoadLoraAdapter",
        "UnloadLoraAdapter",
        "Reload",
    }


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_streams_with_no_proto_file(server):
    request = {
        "prompt": "Hello",
        "max_tokens": 12,
        "ignore_eos": True,
        "sampling": {"temperature": 0},
    }
    command = ["grpcurl", "-plaintext", "-d", json.dumps(request), server.address]
    printed = subprocess.check_output(
        [*command, "shardline.v1.InferenceService/Generate"], text=True
    )
    messages = json.loads("[" + printed.replace("\n}\n{", "},{") + "]")
    expected = join(server.client.generate("Hello", **OPTIONS))
    assert [token for message in messages for token in message["token_ids"]] == expected.token_ids
    assert messages[-1]["finish_reason"] == "FINISH_REASON_LENGTH"


def test_a_router_and_shards_started_by_hand_serve_the_same_tokens(server, llama):
    with Router(llama, cold=True) as router:
        env = {"SHARDLINE_HEALTH_PORT": "tcp://127.0.0.1:1"}  # as a Kubernetes Service would set
        flags = ("shard", "--router", router.endpoint, "--group", "byhand", "--tp", 2, "--rank")
        with Process(*flags, 1, env=env, cold=True) as second, Process(*flags, 0) as first:
            router.expect("Ready: ")
            tokens = [
                join(s.client.generate("Hello", **OPTIONS)).token_ids for s in (router, server)
            ]
            assert tokens[0] == tokens[1]
            assert [process.stop() for process in (first, router, second)] == [0, 0, 0]


def test_a_cpu_shard_does_not_spend_its_start_importing_compilers(server):
    maps = psutil.Process(server.groups()["g0"].shards[0].pid).memory_maps()
    assert not any("libtriton" in mapping.path for mapping in maps)  # torch._dynamo brings it


def test_neither_the_router_nor_the_client_loads_torch(server):
    maps = psutil.Process(server.client.status().router_pid).memory_maps()
    assert not any("libtorch" in mapping.path for mapping in maps)
    check = "import sys, shardline.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
