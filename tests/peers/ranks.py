"""Runs a function as every rank of a group, each in a process, with a folder for a router."""

import importlib
import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, unquote

from shardline_protos import wire_pb2 as wire
from shardline_shard.collectives.rendezvous.epoch import Epoch
from shardline_shard.progress import Progress
from tests.rig import forkserver

PATIENCE = 240  # seconds; only a failing test ever waits this long
INTERPRETED = {"TRITON_INTERPRET": "1"}


class Rank:
    def __init__(self, folder, index, size):
        self.folder, self.index, self.size = Path(folder), int(index), int(size)
        self._epochs = 0

    def next_epoch(self, timeout=PATIENCE):
        self._epochs += 1
        store = self.folder / f"epoch-{self._epochs}"
        store.mkdir(exist_ok=True)

        def send(message):
            draft = self.folder / f"draft-{threading.get_native_id()}"
            draft.write_bytes(message.entry.value)
            draft.rename(store / quote(message.entry.key, safe=""))

        def relay():
            seen = set()
            while not epoch.ended:
                for file in set(store.iterdir()) - seen:
                    epoch.receive(wire.StoreEntry(key=unquote(file.name), value=file.read_bytes()))
                    seen.add(file)
                time.sleep(0.01)

        epoch = Epoch(
            wire.Epoch(), wire.Rank(index=self.index, size=self.size), send, timeout, Progress()
        )
        threading.Thread(target=relay, daemon=True).start()
        return epoch


def run_ranks(function, size, folder, *arguments, env=None, prefix=()):
    """What `function(rank, *arguments)` returned on each rank, or None where it was killed."""
    name = f"tests.peers.{function.__module__.rpartition('.')[2]}:{function.__name__}"
    (folder / "arguments").write_bytes(pickle.dumps(arguments))
    with ExitStack() as stack:
        processes = []
        for index in range(size):
            processes.append(process := _start([name, folder, index, size], env or {}, prefix))
            stack.callback(process.wait)
            stack.callback(process.kill)
        deadline = time.monotonic() + PATIENCE
        while None in (codes := [process.poll() for process in processes]):
            assert set(codes) <= {None, 0, -9}, "a rank failed; see its output"
            assert time.monotonic() < deadline, "a rank hung"
            time.sleep(0.02)
    assert set(codes) <= {0, -9}, "a rank failed; see its output"
    results = [folder / f"result-{index}" for index in range(size)]
    return [pickle.loads(file.read_bytes()) if file.exists() else None for file in results]


def _start(arguments, env, prefix):
    module, arguments, root = "tests.peers.ranks", [*map(str, arguments)], Path(__file__).parents[2]
    whole_env = os.environ | {"OMP_NUM_THREADS": "1"} | env
    if forkserver.is_enabled() and env == INTERPRETED and not prefix:
        return forkserver.Fork(module, arguments, whole_env, root)
    command = [*prefix, sys.executable, "-m", module, *arguments]
    return subprocess.Popen(command, cwd=root, env=whole_env)


def _poll_gently():
    """An interpreted rank that waits would otherwise take the core from the one it waits for."""
    from triton.runtime.interpreter import InterpreterBuilder

    atomic = InterpreterBuilder.create_atomic_rmw

    def atomic_after_a_nap(self, op, pointer, value, mask, ordering, scope):
        time.sleep(0.002 if ordering.name == "ACQUIRE" else 0)
        return atomic(self, op, pointer, value, mask, ordering, scope)

    InterpreterBuilder.create_atomic_rmw = atomic_after_a_nap


if __name__ == "__main__":
    import torch

    from tests.rig.interpreter import interpret_without_a_gpu

    torch.set_num_threads(1)  # A fork has missed OMP_NUM_THREADS.
    interpret_without_a_gpu()
    _poll_gently()
    module, _, function = sys.argv[1].partition(":")
    rank = Rank(*sys.argv[2:])
    arguments = pickle.loads((rank.folder / "arguments").read_bytes())
    result = getattr(importlib.import_module(module), function)(rank, *arguments)
    (rank.folder / f"result-{rank.index}").write_bytes(pickle.dumps(result))
    os._exit(0)  # as a shard does, since threads may have been abandoned in a library
