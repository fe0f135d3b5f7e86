"""Real `shardline` processes, and ways to wait for them."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from shardline import Client
from shardline_protos import inference_pb2 as api
from tests.rig import forkserver

SHARDLINE = [sys.executable, "-m", "shardline"]
FAULTY = [sys.executable, "-m", "tests.rig.faulty"]
PATIENCE = 120  # seconds; only a failing test ever waits this long
NEVER_FROZEN = "--shard-timeout", PATIENCE  # for a server whose shards a test stops for a while
# A channel's options, with which the server's writes wait for the client to read.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


def wait_for(condition, what="a condition", timeout=PATIENCE, pause=0.01):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_serving(address, service=""):
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(request)
    return answer.status == health_pb2.HealthCheckResponse.SERVING


def run(*arguments, env=None, **options):
    return subprocess.run(
        [*SHARDLINE, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=os.environ | (env or {}),
        **options,
    )


def _can_fork(command, arguments, env):
    serves = command in (SHARDLINE, FAULTY) and arguments[0] in ("serve", "router", "shard")
    read_late = all(name.startswith(("FAULTS", "SHARDLINE_", "LWS_")) for name in env)
    return forkserver.is_enabled() and serves and read_late


class Process:
    """One command, with its output in a file so that it can never block on a pipe.

    Under pytest a server, router or shard comes from the fork server, unless it is `cold`.
    """

    def __init__(self, *arguments, env=None, command=SHARDLINE, cwd=None, log=None, cold=False):
        self._log = log.open("a") if log else tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        arguments, env = [*map(str, arguments)], env or {}
        if not cold and _can_fork(command, arguments, env):
            self.popen = forkserver.Fork(
                command[-1], arguments, os.environ | env, cwd, self._log.name
            )
        else:
            self.popen = subprocess.Popen(
                [*command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | env,
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def output(self):
        return Path(self._log.name).read_text()

    @property
    def descendants(self):
        return [child.pid for child in psutil.Process(self.pid).children(recursive=True)]

    def expect(self, pattern):
        def found():
            exited = self.popen.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not exited, f"it exited without printing {pattern!r}:\n{self.output}"
            return match

        return wait_for(found, repr(pattern))

    def wait(self, timeout=PATIENCE):
        return self.popen.wait(timeout)

    def stop(self):
        self.popen.send_signal(signal.SIGTERM)
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.popen.kill()
        self.popen.wait()
        if failure:
            print(self.output)


class Router(Process):
    """`shardline router`, or anything else that holds one."""

    def __init__(self, model, *flags, verb="router", **options):
        endpoint = ["--shard-endpoint", "tcp://127.0.0.1:0"] if verb == "router" else []
        super().__init__(verb, model, "--port", 0, "--http-port", 0, *endpoint, *flags, **options)

    def __enter__(self):
        try:
            pattern = r'gRPC on (\S+), for HTTP on (\S+) and for shards on ([^\s"]+)'
            self.address, self.http_address, self.endpoint = self.expect(pattern).groups()
            self.client = Client(self.address)
            self._started()
        except BaseException as failure:
            self.__exit__(failure)
            raise
        return self

    def __exit__(self, *failure):
        with suppress(AttributeError):
            self.client.close()
        super().__exit__(*failure)

    def _started(self):
        pass

    def http(self, path, body=None, **headers):
        """GETs, or POSTs `body` as JSON. Returns the answer's text."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"content-type": "application/json", **headers}
        request = urllib.request.Request(f"http://{self.http_address}{path}", data, headers)
        with urllib.request.urlopen(request, timeout=PATIENCE) as answer:
            return answer.read().decode()

    def metrics(self):
        """By name, less its prefix, and then the labels' values."""
        return {
            (sample.name.removeprefix("shardline_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(self.http("/metrics"))
            for sample in family.samples
        }

    def groups(self):
        return {group.name: group for group in self.client.status().groups}

    def wait_until_ready(self, name="g0", after_epoch=0):
        def ready():
            group = self.groups().get(name)
            is_ready = group and group.state == api.GROUP_STATE_READY and group.epoch > after_epoch
            return group if is_ready else None

        return wait_for(ready, f"group {name} to be ready")

    def wait_until_idle(self):
        def idle():
            status = self.client.status()
            return not (status.running or status.waiting or status.kv_cache_usage)

        wait_for(idle, "every page to return")


class Server(Router):
    """`shardline serve`, ready once entered."""

    def __init__(self, model, *flags, **options):
        super().__init__(model, *flags, verb="serve", **options)

    def _started(self):
        self.expect("Ready: ")
