"""Starts are quiet, stops are prompt, and nothing is left."""

import json
import os
import signal
import sys
import textwrap
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import psutil
import pytest

from shardline.outputs import join
from shardline_protos import inference_pb2 as api
from shardline_protos.inference_pb2_grpc import InferenceServiceStub
from tests.rig.faults import frozen, needs_namespaces
from tests.rig.processes import (
    NEVER_FROZEN,
    PATIENCE,
    SHARDLINE,
    Process,
    Server,
    is_alive,
    is_serving,
    wait_for,
)

LONG = api.GenerateRequest(prompt="Hello", ignore_eos=True, max_tokens=2000)


def test_servers_started_together_are_quiet_idle_and_private(llama):
    segments = set(Path("/dev/shm").iterdir())
    with ExitStack() as stack:
        started = [
            Server(llama, "--tp", 2, "--replicas", n, "--log-format", "json", cold=n == 2)
            for n in (1, 2)
        ]
        for server in started:
            stack.callback(server.popen.kill)
        for server in started:
            stack.enter_context(server)
        for server in started:
            assert join(server.client.generate("Hello", max_tokens=1)).token_ids
        assert set(Path("/dev/shm").iterdir()) <= segments

        server = started[1]
        tree = [psutil.Process(pid) for pid in (server.pid, *server.descendants)]
        sockets = [each for process in tree for each in process.net_connections()]
        listening = {f"{s.laddr.ip}:{s.laddr.port}" for s in sockets if s.status == "LISTEN"}
        assert {a.removeprefix("::ffff:") for a in listening} == {
            server.address,
            server.http_address,
        }
        for process in tree:
            process.cpu_percent()
        time.sleep(3)
        assert max(process.cpu_percent() for process in tree) < 2

        assert [server.stop() for server in started] == [0, 0]
        assert not any(is_alive(process.pid) for process in tree)
    lines = [json.loads(line) for line in server.output.splitlines()]
    assert {line["level"] for line in lines} == {"info"}
    shards = {(line["group"], line["rank"]) for line in lines if line["role"] == "shard"}
    assert shards == {("g0", 0), ("g0", 1), ("g1", 0), ("g1", 1)}


@needs_namespaces
def test_a_tiny_dev_shm_is_no_obstacle(llama):
    shrink = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", shrink, "sh", *SHARDLINE]
    with Server(llama, "--tp", 2, command=command) as server:
        assert server.groups()["g0"].shards[0].all_reduce == "shm"
        assert join(server.client.generate([1] * 1000, max_tokens=1)).token_ids
        assert "WARNING" not in server.output


def test_killing_the_launcher_takes_even_a_frozen_shard_with_it(llama):
    with Server(llama, "--tp", 2) as server:
        tree = server.descendants
        with frozen(server.groups()["g0"].shards[0].pid):
            server.popen.kill()
            wait_for(lambda: not any(map(is_alive, tree)), "its children to die", timeout=2)


@pytest.mark.parametrize("whom", ["launcher", "every process"])
def test_sigterm_drains(llama, whom):
    with (
        Server(llama, "--tp", 2, *NEVER_FROZEN) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub = InferenceServiceStub(channel)
        stream = stub.Generate(LONG)
        first = next(stream)
        with frozen(server.groups()["g0"].shards[0].pid):  # so that the stream is still open
            for pid in [server.pid, *(server.descendants if whom == "every process" else [])]:
                os.kill(pid, signal.SIGTERM)
            wait_for(lambda: not is_serving(server.address), "health to say so")
            os.kill(server.pid, signal.SIGTERM)  # Only a second Ctrl-C cuts a drain short.
            assert stub.Generate(LONG).code() == grpc.StatusCode.UNAVAILABLE
        assert join([first, *stream]).usage.completion_tokens == 2000
        assert server.wait() == 0
        assert not {"WARNING", "ERROR"} & set(server.output.split())


@pytest.mark.parametrize(
    ("flags", "second_signal"),
    [(("--drain-timeout", 0.5), False), (("--drain-timeout", 999), True)],
)
def test_a_drain_ends_at_its_deadline_or_a_second_ctrl_c(llama, flags, second_signal):
    with (
        Server(llama, "--shard-timeout", 999, *flags) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        tree = server.descendants
        with frozen(server.groups()["g0"].shards[0].pid):
            stream = InferenceServiceStub(channel).Generate(LONG)
            wait_for(lambda: server.client.status().running)
            os.killpg(server.pid, signal.SIGINT)
            server.expect("draining 1 stream")
            if second_signal:
                os.killpg(server.pid, signal.SIGINT)
            assert server.wait() == 0
        assert stream.code() == grpc.StatusCode.UNAVAILABLE
        assert not any(map(is_alive, tree))


def test_a_stop_during_the_start_is_quiet_too(llama):
    with Process("serve", llama, "--port", 0, "--http-port", 0, cold=True) as server:
        tree = wait_for(lambda: server.descendants)
        assert server.stop() == 0
        assert not any(map(is_alive, tree))
        assert not {"WARNING", "ERROR", "Traceback", "Ready:"} & set(server.output.split())


SCRIPT = """
import os, pathlib, sys, threading, time
import psutil
from shardline import LLM, SamplingParams

llm = LLM(sys.argv[1], tensor_parallel_size={ranks})
print(*(child.pid for child in psutil.Process().children(recursive=True)))
params = SamplingParams(temperature=0, stop=["e"], max_tokens=200)
assert llm.generate(["Hello"], params, use_tqdm=False)[0].outputs[0].finish_reason == "stop"
print("done", flush=True)
"""
FOREVER = (
    'llm.generate(["a"] * 5000, SamplingParams(max_tokens=2000, ignore_eos=True), use_tqdm=False)'
)


def run_script(tmp_path, model, ending, ranks=2):
    script = tmp_path / "script.py"  # with no `__main__` guard
    script.write_text(SCRIPT.format(ranks=ranks) + textwrap.dedent(ending))
    return Process(script, model, command=[sys.executable, "-W", "error"])


@pytest.mark.parametrize("runs", [1, pytest.param(20, marks=pytest.mark.full)])
def test_a_script_that_just_ends_exits_silently_and_leaves_nothing(llama, tmp_path, runs):
    for _ in range(runs):
        with run_script(tmp_path, llama, "", ranks=4) as script:
            script.expect("done")
            # Under the launcher's grace, nothing was forced. That needs a machine that is not busy.
            assert script.wait(timeout=3 if runs > 1 else PATIENCE) == 0
            pids, _ = script.output.splitlines()
            assert [is_alive(int(pid)) for pid in pids.split()] == [False] * 6


@pytest.mark.parametrize(
    ("ending", "number"),
    [
        pytest.param("raise ValueError", None, marks=pytest.mark.full),  # as Ctrl-C does
        (FOREVER, signal.SIGINT),
        (FOREVER, signal.SIGKILL),
    ],
    ids=["raises", "ctrl-c", "killed"],
)
def test_a_script_that_ends_badly_leaves_nothing(llama, tmp_path, ending, number):
    with run_script(tmp_path, llama, ending) as script:
        script.expect("done")
        if number:
            wait_for(lambda: psutil.Process(script.pid).num_threads() > 100, "the batch to start")
            os.killpg(script.pid, number)
        assert script.wait() != 0
        pids = [int(pid) for pid in script.output.splitlines()[0].split()]
        wait_for(lambda: not any(map(is_alive, pids)), "its server to end")
        assert script.output.count("Traceback") == (number != signal.SIGKILL)


@pytest.mark.full
def test_an_llm_works_as_in_a_notebook(llama, tmp_path):
    """Inside a running event loop, made by a thread that has ended, and after an interrupt."""
    cells = f"""
        import asyncio, gc, signal

        threading.Timer(1, os.killpg, [0, signal.SIGINT]).start()
        try:
            {FOREVER}
        except KeyboardInterrupt:
            assert llm.generate("a", params)
        del llm
        gc.collect()
        assert not psutil.Process().children()

        async def cell():
            return made[0].generate("Hello", params)

        made = []
        thread = threading.Thread(target=lambda: made.append(LLM(sys.argv[1])))
        thread.start()
        thread.join()
        assert asyncio.run(cell())
    """
    with run_script(tmp_path, llama, cells) as script:
        assert script.wait() == 0
