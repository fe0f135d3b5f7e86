"""`shardline`, with tripwires in its shards: python -m tests.rig.faulty serve ...

A test arms one by writing an action into `$FAULTS/<point>.<rank>`. The points are `load`, `form`,
`sample`, `swap_out`, `swap_in` and each position in a sequence. It fires once, unless its action
starts with "always". `$FAULTS/free_memory` sets how many bytes shards find free. With
`FAULTS_VOLATILE` set, a CPU's pages die with their shard, as a GPU's do. With `FAULTS_FREE_DRAFTS`
set, shards say that drafts take no time, so that even a tiny model gets them.
"""

import os
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path

from shardline.cli import main
from shardline.processes import prepare_environment
from shardline_protos.wire_pb2 import Timing
from shardline_shard.errors import StartError


def refuse():
    raise StartError("no room")


ACTIONS = {
    "refuse": refuse,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "wedge": lambda: time.sleep(3600),  # the compute thread alone
    "dawdle": lambda: time.sleep(0.3),
    "disarmed": lambda: None,  # as in "until disarmed"
    "raise": lambda: 1 / 0,
    "cut": lambda: socket.socketpair()[0].send(b"the other end is closed"),  # a ConnectionError
}


def trip(points, rank):
    for path in Path(os.environ["FAULTS"]).glob(f"*.{rank}"):
        if path.stem in points:
            *always, action = path.read_text().split()
            while action == "disarmed" and path.exists():
                time.sleep(0.02)
            if not always:
                path.unlink()
            time.sleep(0.02)  # so that earlier results leave first
            ACTIONS[action]()


def wrap(owner, name, before):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: before(*arguments) or original(*arguments))


lengths = {}  # by row


def positions(step):
    lengths.update({admission.row: admission.cached_tokens for admission in step.admissions})
    found = set()
    for row, count in zip(step.rows, step.counts, strict=True):
        found |= {str(lengths[row] + offset) for offset in range(count)}
        lengths[row] += count
    return found


def tear(method):
    """The fault falls in the middle of the copy, so that its targets are garbage."""
    original = getattr(Swap, method)

    def copy(self, copies):
        point = method.lstrip("_")
        if Path(os.environ["FAULTS"], f"{point}.{self._rank.index}").exists():
            targets = [each[2:] if point == "swap_out" else each[:2] for each in self._each(copies)]
            for tensor, indices in targets:
                tensor[:, indices] = float("nan")
            if any(len(indices) for _, indices in targets):
                trip({point}, self._rank.index)
        original(self, copies)

    setattr(Swap, method, copy)


def free_memory(real):
    path = Path(os.environ["FAULTS"], "free_memory")
    return int(path.read_text()) if path.exists() else real()


def forget_transformers(*_):
    """The fork server has it as a router does, without torch."""
    if "shardline_shard.models.wrapped" not in sys.modules:
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]


if __name__ == "__main__":
    prepare_environment()
    from shardline_shard import host
    from shardline_shard.devices.cpu import CpuDevice
    from shardline_shard.runner import sampler
    from shardline_shard.runner.stopwatch import Stopwatch
    from shardline_shard.runner.swap import Swap
    from shardline_shard.service import worker
    from shardline_shard.service.partition import LoadedPartition

    wrap(LoadedPartition, "_load", lambda self, _: trip({"load"}, self._settings.rank))
    wrap(worker.Worker, "_load", forget_transformers)
    wrap(worker.Worker, "_form", lambda self, *_: trip({"form"}, self._settings.rank))
    wrap(worker.Worker, "_run", lambda self, _, step: trip(positions(step), self._settings.rank))
    wrap(
        sampler.Sampler,
        "__call__",
        lambda self, _, step, __: step.draws.any() and trip({"sample"}, self._rank.index),
    )
    tear("_swap_out")
    tear("_swap_in")
    host.free_memory = partial(free_memory, host.free_memory)
    CpuDevice.volatile = "FAULTS_VOLATILE" in os.environ
    if "FAULTS_FREE_DRAFTS" in os.environ:
        Stopwatch.timing = lambda *_: Timing(idle=0.1, drafting=1e-6, verifying=1)
    main()
