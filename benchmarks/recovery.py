"""How long a start takes, what an idle server costs, and how long streams stall after a fault.

Run it on an idle machine: python -m benchmarks.recovery [MODEL]
"""

import itertools
import os
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.rig.checkpoints import SMOLLM
from tests.rig.processes import Server

RANKS, STREAMS, TOKENS, ROUNDS = 2, 4, 64, 4


def longest_stall(server, pid, number):
    """The longest gap between two tokens of any stream, with a fault a quarter of the way in."""
    under_way = threading.Barrier(STREAMS, action=lambda: os.kill(pid, number))

    def stream(index):
        prompt, times = f"Story number {index} begins on a cold morning", []
        for response in server.client.generate(prompt, max_tokens=TOKENS, ignore_eos=True):
            for _ in response.token_ids:
                times.append(time.perf_counter())
                if len(times) == TOKENS // 4:
                    under_way.wait()
        assert len(times) == TOKENS
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    with ThreadPoolExecutor(STREAMS) as pool:
        return max(pool.map(stream, range(STREAMS)))


def idle_share(server, seconds=20):
    tree = [psutil.Process(pid) for pid in (server.pid, *server.descendants)]
    for process in tree:
        process.cpu_percent()
    time.sleep(seconds)
    return sum(process.cpu_percent() for process in tree)


def report(what, seconds):
    print(f"{what:34} median {statistics.median(seconds):5.2f} s, worst {max(seconds):5.2f} s")


def main(name=SMOLLM):
    starts = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        with Server(name, "--tp", RANKS):
            starts.append(time.perf_counter() - start)
    report("From the command to ready", starts)

    with Server(name, "--tp", RANKS) as server:
        print(f"{'Idle, all processes together':34} {idle_share(server):.1f}% of a core")

        def shard(nth):
            return server.wait_until_ready().shards[nth % RANKS].pid

        for what, victim, number in [
            ("Stall after kill -9 of a shard", shard, signal.SIGKILL),
            ("Stall after SIGTERM to a shard", shard, signal.SIGTERM),
            ("Stall after a shard freezes", shard, signal.SIGSTOP),
            ("Stall after kill -9 of the router", lambda _: server.client.status().router_pid, 9),
        ]:
            report(what, [longest_stall(server, victim(nth), number) for nth in range(ROUNDS)])


if __name__ == "__main__":
    main(*sys.argv[1:])
