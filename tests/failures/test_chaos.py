"""Random ranks are killed and frozen under load, some of them in the middle of a recovery."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import pytest

from tests.rig import faults
from tests.rig.faults import GLOO, Load
from tests.rig.processes import Server, is_alive, wait_for

LONG = [pytest.mark.chaos, pytest.mark.timeout(1500)]


@pytest.mark.parametrize(
    ("count", "flags"),
    [
        pytest.param(12, (), id="short"),
        pytest.param(200, (), marks=LONG, id="shm"),
        pytest.param(60, (GLOO,), marks=LONG, id="gloo"),
    ],
)
def test_no_stream_fails_or_changes_and_nothing_leaks(llama, count, flags):
    dice, done = random.Random(int(os.environ.get("CHAOS_SEED", 0))), Counter()
    with (
        Server(llama, "--tp", 3, "--shard-timeout", 1.5, *flags) as server,
        Load(server.client, streams=16) as load,
    ):
        router = server.client.status().router_pid
        before = {pid: faults.footprint(pid) for pid in (server.pid, router)}
        while done.total() < count:
            victims = []
            for nth in range(min(dice.choice([1, 1, 2, 3]), count - done.total())):
                time.sleep(dice.uniform(0, 0.2))
                number = dice.choice([signal.SIGKILL] * 3 + [signal.SIGSTOP])
                alive = wait_for(lambda: sorted({*server.descendants} - {router, *victims}))  # noqa: B023
                victims.append(alive[int(dice.random() * len(alive))])
                with suppress(ProcessLookupError):
                    os.kill(victims[-1], number)
                    done[number.name, "in recovery" if nth else "serving"] += 1
            wait_for(lambda: not any(map(is_alive, victims)), "the victims to go")  # noqa: B023
            server.wait_until_ready()
            load.wait_for_progress()
        assert server.client.status().router_pid == router
        for pid, footprint in before.items():
            print(f"descriptors, threads, bytes: {footprint} -> {faults.footprint(pid)}")
            assert faults.stays_flat(pid, footprint)
    print(f"{dict(done)}; {load.completed} streams, all equal to their undisturbed runs")
    assert load.completed >= 16
