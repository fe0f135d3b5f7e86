"""Servers that can be made to fail at a chosen moment, and load to run through them."""

import functools
import itertools
import os
import signal
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from shardline.outputs import join
from tests.rig.oracle import random_prompt
from tests.rig.processes import FAULTY, Process, Router, Server, wait_for

ROOT = Path(__file__).parents[2]
GLOO = "--disable-custom-all-reduce"
VOLATILE = {"FAULTS_VOLATILE": "1"}

needs_namespaces = pytest.mark.skipif(
    subprocess.run("unshare --net --mount ip link", shell=True, capture_output=True).returncode
    != 0,
    reason="needs iproute2, and the right to make namespaces",
)


class Tripwires:
    @functools.cached_property
    def _faults(self):
        return tempfile.TemporaryDirectory()

    def arm(self, point, rank, action="kill"):
        path = Path(self._faults.name, f"{point}.{rank}")
        (unfinished := path.with_suffix(".new")).write_text(action)  # A shard may be looking.
        return unfinished.replace(path)

    def set_free_memory(self, count):
        Path(self._faults.name, "free_memory").write_text(str(count))

    def _faulty(self, env):
        return {"command": FAULTY, "cwd": ROOT, "env": {"FAULTS": self._faults.name} | (env or {})}


class FaultyServer(Tripwires, Server):
    def __init__(self, model, *flags, armed=(), env=None):
        for fault in armed:
            self.arm(*fault)
        super().__init__(model, *flags, **self._faulty(env))


class Unsupervised(Tripwires, Router):
    """A router and one group, whose shards stay dead until the test starts them again."""

    def __init__(self, model, tp, *flags, shard_flags=(), env=None, **options):
        """`options` are for each process. Without any, its shards have tripwires."""
        super().__init__(model, *flags, **options)
        self.tp, self.shards, self._processes = tp, {}, []
        self._shard_flags, self._options = shard_flags, self._faulty(env)
        if options:
            self._options = options | {"env": env}

    def start(self, rank):
        flags = ("--router", self.endpoint, "--group", "g0", "--tp", self.tp, "--rank", rank)
        self._processes = [each for each in self._processes if each.popen.poll() is None]
        self._processes.append(Process("shard", *flags, *self._shard_flags, **self._options))
        self.shards[rank] = self._processes[-1]

    def kill(self, rank):
        self.shards[rank].popen.kill()
        self.shards[rank].wait()

    def wait_for_ranks(self, *ranks):
        def formed():
            group = self.wait_until_ready()
            serving = {shard.rank: shard.pid for shard in group.shards if shard.all_reduce}
            return group if serving == {rank: self.shards[rank].pid for rank in ranks} else None

        return wait_for(formed, f"ranks {ranks} to serve")

    def _started(self):
        for rank in range(self.tp):
            self.start(rank)
        self.wait_until_ready()

    def __exit__(self, *failure):
        for process in self._processes:
            process.__exit__(*failure)
        super().__exit__(*failure)


@contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def footprint(pid):
    process = psutil.Process(pid)
    return process.num_fds(), process.num_threads(), process.memory_info().rss


def stays_flat(pid, before):
    fds, threads, memory = footprint(pid)
    return fds <= before[0] + 2 and threads <= before[1] + 1 and memory <= before[2] + (16 << 20)


def outcome(responses):
    """All of a stream that must not depend on what happened to the server."""
    whole = join(responses)
    whole.usage.ClearField("cached_tokens")
    return whole


class Load:
    """Streams that repeat until the block ends. Every one must equal its undisturbed run."""

    def __init__(self, client, streams, exact=True, shared=0):
        """With `shared`, each four streams begin with that many tokens in common."""
        self._client, self._streams, self._exact, self._shared = client, streams, exact, shared
        self._stop = threading.Event()
        self.tokens = [0] * streams

    def __enter__(self):
        self._pool = ThreadPoolExecutor(self._streams)
        clean = list(self._pool.map(self._run, range(self._streams)))
        self._futures = [self._pool.submit(self._repeat, *item) for item in enumerate(clean)]
        return self

    def __exit__(self, failure, *_):
        self._stop.set()
        if failure:
            self._client.close()
        self._pool.shutdown()
        self.completed = 0 if failure else sum(future.result() for future in self._futures)

    def wait_for_progress(self):
        before = list(self.tokens)

        def progressed():
            for future in self._futures:
                assert not future.done(), future.result()
            return all(now > then for now, then in zip(self.tokens, before, strict=True))

        wait_for(progressed, "every stream to get a token")

    def _repeat(self, index, clean):
        for runs in itertools.count():
            if self._stop.is_set():
                return runs
            assert self._run(index) == clean
        raise AssertionError

    def _run(self, index):
        styles = [{"temperature": 0}, {"top_p": 0.9}, {"frequency_penalty": 0.5}, {}]
        shared = random_prompt(self._shared, seed=index // 4)
        responses = self._client.generate(
            shared + random_prompt(40)[: index * 3] + random_prompt(1 + index * 5),
            seed=index,
            max_tokens=60 + index * 7,
            ignore_eos=True,
            logprobs=1 if self._exact and index % 2 else None,  # bits differ between rank counts
            **styles[index % len(styles)],
        )
        return outcome(self._count(index, response) for response in responses)

    def _count(self, index, response):
        self.tokens[index] += len(response.token_ids)
        return response
