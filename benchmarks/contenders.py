"""Servers that take turns. All but the one being measured are stopped, so none steals a cycle."""

import asyncio
import random
import shlex
import signal
import socket
from collections import defaultdict
from contextlib import contextmanager, suppress

import psutil

from shardline.bench.load import measure
from shardline.bench.targets import Failure, over_http
from shardline.bench.workload import Workload
from tests.rig.processes import Process, Server, wait_for

_TRIAL = Workload(requests=2, concurrency=1, input_tokens=40, output_tokens=8)


class Contender:
    def __init__(self, process, url, model):
        self.process, self.url, self._model = process, url, model

    def run(self, workload):
        """Its summary of the workload, through its HTTP API."""

        async def over_one_session():
            async with over_http(self.url, self._model) as generate:
                return await measure(generate, workload, random.Random())

        result = asyncio.run(over_one_session())
        for sample in result.samples:
            sizes = sample.prompt_tokens - workload.shared_tokens, sample.output_tokens
            assert sizes == (workload.input_tokens, workload.output_tokens), sample.error or sizes
        return result.summary()

    def turn(self, workload):
        with self.awake():
            return self.run(workload)

    @contextmanager
    def awake(self):
        self.signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.signal(signal.SIGSTOP)

    def signal(self, number):
        with suppress(psutil.NoSuchProcess):
            for pid in [self.process.pid, *self.process.descendants]:
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).send_signal(number)


@contextmanager
def shardline(model, *flags, env=None):
    with Server(model, *flags, env=env) as server:
        yield from _entered(Contender(server, f"http://{server.http_address}", model))


@contextmanager
def peer(model, command):
    """`command` starts an OpenAI-compatible server, and has `{model}` and `{port}` in it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = command.replace("{model}", shlex.quote(model)).replace("{port}", str(port))
    with Process(command, command=["sh", "-c"]) as process:
        yield from _entered(Contender(process, f"http://127.0.0.1:{port}", model))


def _entered(contender):
    def answers():
        assert contender.process.popen.poll() is None, "it has exited"
        with suppress(Failure):
            return contender.run(_TRIAL)

    try:
        wait_for(answers, "it to answer", timeout=900, pause=1)
        contender.signal(signal.SIGSTOP)
        yield contender
    finally:
        contender.signal(signal.SIGKILL)


def in_rounds(trials, rounds):
    """Runs each of the named functions once a round, in an order that turns about."""
    values = defaultdict(list)
    for turn in range(rounds):
        for name in list(trials)[:: -1 if turn % 2 else 1]:
            values[name].append(trials[name]())
    return values
