"""A podman whose containers, networks, firewall rules and ports are in namespaces of its own."""

import ctypes
import json
import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from shardline import Client
from shardline_protos import inference_pb2 as api
from tests.containers.images import PODMAN, need, storage, ulimits
from tests.rig.faults import outcome
from tests.rig.oracle import assert_greedy_matches, random_prompt
from tests.rig.processes import PATIENCE, Process, wait_for

# Everything in these namespaces ends when the test's process does.
_CONTAINED = "setpriv --pdeathsig KILL unshare --net --mount --pid --mount-proc --kill-child"
# Podman keeps its state in /run and its locks in /dev/shm. The shell stays, to reap orphans.
_FIRST_PROCESS = """
mount -t tmpfs run /run && mount -t tmpfs shm /dev/shm && ip link set lo up || exit
echo made
while sleep 3600; do :; done
"""
_CLONE_NEWNET = 0x40000000


class Engine(ExitStack):
    """It reads the images of podman's default storage, and writes only to `folder`."""

    def __init__(self, folder):
        super().__init__()
        need("setpriv", "nsenter", "ip", "iptables")
        self.folder = folder
        driver, images = storage()
        self._podman = [*PODMAN, f"--root={folder}/storage", "--runroot=/run/storage"]
        self._podman += [
            f"--storage-driver={driver}",
            f"--storage-opt={driver}.imagestore={images}",
        ]
        (config := folder / "containers.conf").write_text(
            f'[containers]\ndefault_ulimits = {json.dumps(ulimits())}\nlog_driver = "k8s-file"\n'
            f'[network]\nnetwork_backend = "netavark"\nnetwork_config_dir = "{folder}/networks"\n'
        )
        self._env = {"PATH": os.environ["PATH"], "CONTAINERS_CONF": str(config)}

    def __enter__(self):
        with ExitStack() as stack:
            holder = Process("bash", "-c", _FIRST_PROCESS, command=_CONTAINED.split())
            stack.enter_context(holder).expect("made")
            [first] = psutil.Process(holder.pid).children()
            self._network = Path(f"/proc/{first.pid}/ns/net")
            self._inside = ["nsenter", f"--target={first.pid}", "--net", "--mount", "--pid"]
            for needed in (
                "ip link add type bridge",
                "ip link add type veth",
                "iptables -t nat -L",
            ):
                if (done := self.run(*needed.split(), check=False)).returncode:
                    pytest.skip(f"the kernel refuses `{needed}`: {done.stderr.strip()}")
            self.push(stack.pop_all())
        return self

    def run(self, *command, env=None, check=True):
        done = subprocess.run(
            [*self._inside, *map(str, command)],
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            env=self._env | (env or {}),
        )
        assert not (check and done.returncode), f"{command}:\n{done.stdout}{done.stderr}"
        return done

    def podman(self, *arguments):
        return self.run(*self._podman, *arguments).stdout.strip()

    def state(self, container):
        return json.loads(self.podman("container", "inspect", container))[0]["State"]

    def log(self, container):
        done = self.run(*self._podman, "logs", container)
        return done.stdout + done.stderr

    def clear(self):
        """Removes every container. Pytest shows their logs if the test has failed."""
        for container in self.podman("ps", "--all", "--format={{.Names}}").split():
            print(f"--- {container}\n{self.log(container)}")
        self.podman("pod", "rm", "--all", "--force", "--time=0")
        self.podman("rm", "--all", "--force", "--depend", "--volumes", "--time=0")

    def serve_api(self):
        """Starts Docker's API, and returns its DOCKER_HOST."""
        address = "unix:///run/api.sock"
        command = [*self._inside, *self._podman]
        service = Process("system", "service", "--time=0", address, command=command, env=self._env)
        self.enter_context(service)
        wait_for(lambda: not self.run("test", "-S", "/run/api.sock", check=False).returncode)
        return address

    def forward(self, port):
        """An address on the machine's loopback that leads to that port on the engine's."""
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.callback(listener.shutdown, socket.SHUT_RDWR)

        def accept():
            with suppress(OSError):
                while True:
                    _start(self._relay, listener.accept()[0], ("127.0.0.1", port))

        _start(accept)
        return f"127.0.0.1:{listener.getsockname()[1]}"

    def client(self, router):
        """Of the container that has published gRPC's port, once it has had a ready group."""

        def announced():
            ended = self.podman("ps", "--all", "--filter=status=exited", "--format={{.Names}}")
            assert not ended, f"{ended} exited"
            return "Ready: " in self.log(router)

        wait_for(announced, f"{router} to be ready", pause=1)
        return Client(self.forward(50051))

    def _relay(self, near, address):
        with near, suppress(OSError):
            with self._network.open() as network:  # It moves this thread alone.
                if ctypes.CDLL(None).setns(network.fileno(), _CLONE_NEWNET):
                    return
            with socket.create_connection(address) as far, ThreadPoolExecutor(1) as pool:
                pool.submit(_copy, near, far)
                _copy(far, near)


def ready_group(client):
    def ready():
        groups = client.status().groups
        return [g for g in groups if g.state == api.GROUP_STATE_READY]

    [group] = wait_for(ready, "the group to be ready", pause=0.1)
    return group


@contextmanager
def interrupted_stream(client, kill):
    """Kills under a stream. The block mends the group, and the stream must end undisturbed."""
    options = {"seed": 1, "ignore_eos": True}
    # It is as long as this group makes in a few seconds, so that it outlasts the kill.
    undisturbed, enough = [], time.monotonic() + 5
    with closing(client.generate("Hello", max_tokens=8000, **options)) as stream:
        for response in stream:
            undisturbed += response.token_ids
            if time.monotonic() > enough and len(undisturbed) >= 200:
                break
    stream = client.generate("Hello", max_tokens=len(undisturbed), **options)
    first = next(stream)
    kill()
    wait_for(lambda: client.status().waiting == 1, "the stream to be held", pause=0.1)
    yield
    assert list(outcome([first, *stream]).token_ids) == undisturbed


def assert_answers_as_transformers(client, model):
    prompt = random_prompt(20)
    stream = client.generate(prompt, temperature=0, max_tokens=20, ignore_eos=True, logprobs=1)
    assert_greedy_matches(model, prompt, outcome(stream), tolerance=1e-3)


def _start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _copy(source, sink):
    with suppress(OSError):
        while chunk := source.recv(1 << 16):
            sink.sendall(chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
