"""How long streams pause after each kind of fault, and what being ready for one costs.

Run it on an idle machine: python -m benchmarks.recovery [--model MODEL] [PART...]
"""

import argparse
import itertools
import os
import random
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
from matplotlib.figure import Figure

from benchmarks.features import speed
from shardline.outputs import join
from shardline_protos import PAGE_TOKENS
from shardline_router.scheduling.sequence import Sequence
from shardline_shard.runner.runner import Runner
from shardline_shard.runner.swap import Swap
from tests.rig import oracle
from tests.rig.checkpoints import SMOLLM
from tests.rig.faults import Unsupervised, outcome
from tests.rig.local import LocalEngine
from tests.rig.processes import Server

RANKS, TOKENS, ROUNDS, SHRINK_AFTER = 2, 32, 4, 2
CONTEXTS = (8, 24), (8, 500), (8, 2000), (2, 8000)  # streams, and the tokens that each has
CHART = Path("build/recovery.png")


def prompts_of(streams, length):
    return [random.choices(range(100, 30_000), k=length) for _ in range(streams)]


def run(server, prompts, fault=lambda: None, tokens=TOKENS):
    """The longest gap between two tokens of any stream after the fault, and every output."""
    fault_at = []
    under_way = threading.Barrier(
        len(prompts), lambda: (fault_at.append(time.perf_counter()), fault())
    )

    def stream(prompt):
        responses, times = [], []
        options = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0}
        for response in server.client.generate(prompt, seed=1, **options):
            responses.append(response)
            for _ in response.token_ids:
                times.append(time.perf_counter())
                if len(times) == TOKENS // 4:
                    under_way.wait()
        assert len(times) == tokens
        gaps = [b - a for a, b in itertools.pairwise(times) if b > fault_at[0]]
        return max(gaps), outcome(responses)

    with ThreadPoolExecutor(len(prompts)) as pool:
        gaps, wholes = zip(*pool.map(stream, prompts), strict=True)
    return max(gaps), wholes


def pauses(server, prompts, victim, number):
    """Every output must equal an undisturbed run's, bit for bit."""
    seconds, (_, expected) = [], run(server, prompts)
    for nth in range(ROUNDS):
        pause, wholes = run(server, prompts, partial(os.kill, victim(server, nth), number))
        assert wholes == expected
        seconds.append(pause)
    return seconds


def a_shard(server, nth):
    return server.wait_until_ready().shards[nth % RANKS].pid


def the_router(server, _):
    return server.client.status().router_pid


def report(what, seconds, more=""):
    median, worst = statistics.median(seconds), max(seconds)
    print(f"{what:44} median {median:5.2f} s, worst {worst:5.2f} s{more}", flush=True)


def faults(model):
    starts = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        with Server(model, "--tp", RANKS):
            starts.append(time.perf_counter() - start)
    report("From the command to ready", starts)

    with Server(model, "--tp", RANKS) as server:
        tree = [psutil.Process(pid) for pid in (server.pid, *server.descendants)]
        for process in tree:
            process.cpu_percent()
        time.sleep(20)
        share = sum(process.cpu_percent() for process in tree)
        print(f"{'Idle, all processes together':44} {share:.1f}% of a core")
        for what, victim, number in [
            ("Pause after SIGTERM to a shard", a_shard, signal.SIGTERM),
            ("Pause after a shard freezes", a_shard, signal.SIGSTOP),
            ("Pause after kill -9 of the router", the_router, signal.SIGKILL),
        ]:
            report(what, pauses(server, prompts_of(*CONTEXTS[0]), victim, number))


def contexts(model):
    kept, computed = [], []
    with Server(model, "--tp", RANKS) as server:
        [idle] = prompts_of(1, 10 * PAGE_TOKENS + 1)
        join(server.client.generate(idle, max_tokens=1))
        for streams, length in CONTEXTS:
            prompts, start = prompts_of(streams, length), time.perf_counter()
            with ThreadPoolExecutor(streams) as pool:
                list(pool.map(lambda p: join(server.client.generate(p, max_tokens=1)), prompts))
            computed.append(time.perf_counter() - start)
            kept.append(pauses(server, prompts, a_shard, signal.SIGKILL))
            what = f"Pause after kill -9, {streams} streams at {length:,} tokens"
            report(what, kept[-1], f"; computing them took {computed[-1]:.1f} s")
        cached = join(server.client.generate(idle, max_tokens=1)).usage.cached_tokens
        print(f"An idle prefix of {len(idle) - 1} tokens still has {cached} cached")
    draw(model, [*map(statistics.median, kept)], computed)


def draw(model, kept, computed):
    figure = Figure(figsize=(7, 3.6), dpi=110, layout="constrained")
    axes, lengths = figure.subplots(), [length for _, length in CONTEXTS]
    for label, seconds, colour, offset in [
        ("Computing the contexts", computed, "#bab0ac", (0, 9)),
        ("Pause after kill -9", kept, "#4c78a8", (0, -15)),
    ]:
        axes.loglog(lengths, seconds, "o-", color=colour, label=label)
        for point in zip(lengths, seconds, strict=True):
            axes.annotate(
                f"{point[1]:.2g} s", point, xytext=offset, textcoords="offset points", ha="center"
            )
    axes.set_xticks(lengths, [f"{streams} at {length:,}" for streams, length in CONTEXTS])
    axes.set(
        title=f"{Path(model).name}, {RANKS} ranks",
        xlabel="Streams, and tokens of context",
        ylabel="Seconds",
    )
    axes.margins(y=0.15)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART)


def resizes(model):
    prompts, shrinks, grows, outputs = prompts_of(2, 2000), [], [], []
    with Unsupervised(model, 3, "--shrink-after", SHRINK_AFTER) as server:
        run(server, prompts)
        for nth in range(ROUNDS):
            lost = nth % 3
            pause, wholes = run(server, prompts, partial(server.kill, lost))
            shrinks.append(pause - SHRINK_AFTER)
            server.wait_for_ranks(*{0, 1, 2} - {lost})  # in the processes that they had
            pause, later = run(server, prompts, partial(server.start, lost), tokens=6 * TOKENS)
            assert not server.groups()["g0"].degraded, "the streams ended before it grew"
            grows.append(pause)
            outputs += wholes[0], later[0]
    report("Pause to shrink 3 ranks to 2, less the wait", shrinks)
    report("Pause to grow back", grows)
    for whole in outputs[:2]:
        oracle.assert_greedy_matches(model, prompts[0], whole, tolerance=1e-3)
    assert all(each.token_ids[:TOKENS] == outputs[0].token_ids for each in outputs)


def cost(model):
    """Two runners with the same weights take turns at each step. One has the kept cache and its
    swap space, and the other private memory, on huge pages where Linux has them."""
    engine = LocalEngine(model, kept=True, kv_cache_tokens=4 * 2048, swap_space=0.18)
    kept, scheduler = engine.runner, engine.scheduler
    private = Runner(kept.model, kept.layout, engine.device, kept.capacity, eager=False)
    private.record_ahead(lambda _: None)
    engine.device.use_threads(len(os.sched_getaffinity(0)))

    copying, copy = [], Swap.start
    Swap.start = lambda *arguments: copying.append(timed(copy, *arguments)[0])

    def compare(what, prompts, tokens):
        for prompt in prompts:
            scheduler.add(Sequence(engine.request(prompt, max_tokens=tokens)))
        times = {kept: [], private: []}
        while step := scheduler.plan():
            for runner in list(times)[:: -1 if step.number % 2 else 1]:
                seconds, launched = timed(runner.launch, step.encode())
                times[runner].append(seconds)
            scheduler.apply(launched.result())
        ratio, copies = speed(times[private], times[kept]), sum(copying) / sum(times[kept])
        print(f"{what:44} speed {ratio}; copies take {copies:.2%}", flush=True)
        copying.clear()

    long = prompts_of(4, 1800)
    compare("Prefill into untouched pages", long, 1)
    compare("4 streams at 1,800 tokens", long, 240)
    compare("Prefill that evicts to untouched slots", prompts_of(8, 512), 1)
    compare("Prefill that evicts to used slots", prompts_of(48, 512), 1)
    compare("16 streams that evict", prompts_of(16, 16), 400)
    compare("1 stream that evicts", prompts_of(1, 16), 800)


def timed(function, *arguments):
    start, returned = time.perf_counter(), function(*arguments)
    return time.perf_counter() - start, returned


PARTS = {part.__name__: part for part in (faults, contexts, resizes, cost)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    options = parser.parse_args()
    for name in options.parts or PARTS:
        PARTS[name](options.model)
