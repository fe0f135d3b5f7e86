"""`shardline`, with tripwires in its shards: python -m tests.rig.faulty serve ...

A test arms one by writing an action into `$FAULTS/<point>.<rank>`. The points are `load`, `form`,
`sample` and each position in a sequence. It fires once, unless its action starts with "always".
"""

import os
import signal
import socket
import time
from pathlib import Path

from shardline.cli import main
from shardline.processes import prepare_environment

ACTIONS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "wedge": lambda: time.sleep(3600),  # the compute thread alone
    "dawdle": lambda: time.sleep(0.3),
    "raise": lambda: 1 / 0,
    "cut": lambda: socket.socketpair()[0].send(b"the other end is closed"),  # a ConnectionError
}


def trip(points, rank):
    for path in Path(os.environ["FAULTS"]).glob(f"*.{rank}"):
        if path.stem in points:
            *always, action = path.read_text().split()
            if not always:
                path.unlink()
            time.sleep(
                0.02
            )  # so that earlier results leave, and the fault falls where it was aimed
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


if __name__ == "__main__":
    prepare_environment()
    from shardline_shard.runner import sampler
    from shardline_shard.service import worker

    wrap(worker, "load", lambda _, rank, *__: trip({"load"}, rank.index))
    wrap(worker.Worker, "_form", lambda self, *_: trip({"form"}, self._settings.rank))
    wrap(worker.Worker, "_run", lambda self, _, step: trip(positions(step), self._settings.rank))
    wrap(
        sampler.Sampler,
        "__call__",
        lambda self, _, step, __: step.draws.any() and trip({"sample"}, self._rank.index),
    )
    main()
