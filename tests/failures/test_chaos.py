"""Random ranks are killed and frozen under load: as they serve, copy pages, recover and resize.

The cache is too small for the load's long shared prefixes, so pages are swapped all the time.
"""

import os
import random
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from tests.rig import faults
from tests.rig.faults import GLOO, VOLATILE, FaultyServer, Load, Unsupervised
from tests.rig.processes import is_alive, wait_for

LONG = [pytest.mark.chaos, pytest.mark.timeout(3000)]
RANKS = 3
SMALL_CACHE = "--kv-cache-tokens", 1280, "--swap-space", 0.001  # The swap space holds 2,784 tokens.
SIGNALS = [signal.SIGKILL] * 7 + [signal.SIGSTOP]


@pytest.fixture
def dice():
    return random.Random(int(os.environ.get("CHAOS_SEED", 0)))


@contextmanager
def watched(server, exact, *pids):
    """Yields the load, and a tally of faults for the test to keep."""
    done, router = Counter(), server.client.status().router_pid
    with Load(server.client, streams=12, exact=exact, shared=400) as load:
        before = {pid: faults.footprint(pid) for pid in {router, *pids}}
        yield load, done
        assert server.client.status().router_pid == router
        for pid, footprint in before.items():
            print(f"descriptors, threads, bytes: {footprint} -> {faults.footprint(pid)}")
            assert faults.stays_flat(pid, footprint)
    metrics = server.metrics()
    print(f"{dict(done)}; {load.completed} streams, all equal to their undisturbed runs")
    for name in [
        ("swapped_pages_total", "in"),
        ("recomputed_tokens_total",),
        ("prompt_tokens_total",),
    ]:
        print(*name, metrics[name])
    assert load.completed >= 12
    assert metrics["swapped_pages_total", "in"]


@pytest.mark.parametrize(
    ("count", "flags", "env"),
    [
        pytest.param(12, (), None, id="short"),
        pytest.param(900, (), None, marks=LONG, id="shm"),
        pytest.param(600, (), VOLATILE, marks=LONG, id="volatile"),
        pytest.param(100, (GLOO,), None, marks=LONG, id="gloo"),
    ],
)
def test_no_stream_fails_or_changes_and_nothing_leaks(llama, dice, count, flags, env):
    flags = "--tp", RANKS, "--shard-timeout", 1.5, *SMALL_CACHE, *flags
    with FaultyServer(llama, *flags, env=env) as server, watched(server, True, server.pid) as both:
        (load, done), router = both, server.client.status().router_pid
        while done.total() < count:
            if dice.random() < 0.2:
                copy = dice.choice(["swap_in", "swap_out"])
                epoch, tripwire = (
                    server.wait_until_ready().epoch,
                    server.arm(copy, dice.randrange(RANKS)),
                )
                while tripwire.exists():  # The load alone may have no new page to swap out.
                    fresh = dice.choices(range(300), k=200)
                    list(server.client.generate(fresh, max_tokens=1))
                done["SIGKILL", f"in {copy}"] += 1
                server.wait_until_ready(after_epoch=epoch)
            victims = []
            for nth in range(dice.choice([1, 2, 2, 3])):
                at_once = nth and dice.random() < 0.5
                time.sleep(0 if at_once else dice.uniform(0, 0.2))
                alive = wait_for(lambda: sorted({*server.descendants} - {router, *victims}))  # noqa: B023
                victims.append(alive[int(dice.random() * len(alive))])
                with suppress(ProcessLookupError):
                    os.kill(victims[-1], number := dice.choice(SIGNALS))
                    done[
                        number.name, "at once" if at_once else "in recovery" if nth else "serving"
                    ] += 1
            wait_for(lambda: not any(map(is_alive, victims)), "the victims to go")  # noqa: B023
            server.wait_until_ready()
            load.wait_for_progress()


@pytest.mark.parametrize(
    ("count", "env"),
    [
        pytest.param(5, None, id="short"),
        pytest.param(250, None, marks=LONG, id="shm"),
        pytest.param(150, VOLATILE, marks=LONG, id="volatile"),
    ],
)
def test_no_stream_fails_or_changes_as_the_group_shrinks_and_grows(llama, dice, count, env):
    """Sums change order with the rank count, so only tokens are compared."""
    with (
        Unsupervised(
            llama, RANKS, "--shrink-after", 0.5, shard_flags=SMALL_CACHE, env=env
        ) as server,
        watched(server, exact=False) as (load, done),
    ):
        alive = set(range(RANKS))
        while done.total() < count:
            keeper, after = (
                dice.choice(sorted(alive)),
                dice.sample(range(RANKS), dice.randint(1, RANKS)),
            )
            after = {keeper, *after}
            for rank in alive - after:
                server.kill(rank)
                done["for good"] += 1
            for rank in after - alive:
                server.start(rank)
            for _ in range(dice.randint(0, 2) if after != {keeper} else 0):
                time.sleep(dice.uniform(0, 0.7))
                server.kill(rank := dice.choice(sorted(after - {keeper})))
                server.start(rank)
                done["during a resize" if after != alive else "replaced"] += 1
            server.wait_for_ranks(*(alive := after))
            load.wait_for_progress()
