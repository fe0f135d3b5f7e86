"""What two ranks, sampling, tracing, a grammar and a long prompt cost, against doing without."""

import argparse
import math
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise

from benchmarks import grammars
from benchmarks.contenders import in_rounds, shardline
from shardline.bench.workload import Workload, random_text
from shardline.outputs import join
from tests.rig.checkpoints import SMOLLM
from tests.rig.collector import Collector

LOADS = {
    "1 stream": Workload(requests=1, concurrency=1, input_tokens=8, output_tokens=32),
    "16 at once": Workload(requests=16, concurrency=16, input_tokens=4, output_tokens=16),
    "Prefill": Workload(requests=1, concurrency=1, input_tokens=512, output_tokens=1),
}
SCHEMA_LOAD = "JSON schema"
LONG_PROMPT, CHUNK, STREAMS = 2000, 256, 4


def report(model, rounds, flags, only):
    if only == SCHEMA_LOAD:
        with shardline(model, *flags) as plain, plain.awake():
            structured_output(plain.process, rounds)
        return
    with Collector() as collector:
        tracing = *flags, "--otlp-traces-endpoint", collector.url
        soon = {"OTEL_BSP_SCHEDULE_DELAY": "200"}  # so that spans leave while the clock runs
        with (
            shardline(model, *flags) as plain,
            shardline(model, *flags, "--tp", 2) as split,
            shardline(model, *tracing, env=soon) as traced,
            shardline(model, *tracing, "--trace-steps", 1, env=soon) as all_traced,
        ):
            for title in [only] if only else LOADS:
                load = LOADS[title]
                trials = {"two ranks": partial(seconds, split, load)}
                trials["plain"] = partial(seconds, plain, load)
                if load.output_tokens > 1:
                    sampled = replace(load, temperature=0.8, top_p=0.9)
                    trials["sampling"] = partial(seconds, plain, sampled)
                if load is LOADS["1 stream"]:  # whose steps are the shortest
                    trials = {"tracing": partial(seconds, traced, load)} | trials
                    trials["tracing every step"] = partial(seconds, all_traced, load)
                times = in_rounds(trials, rounds * (3 if load is LOADS["1 stream"] else 1))
                base = times.pop("plain")
                speeds = ", ".join(f"{key} {speed(base, each)}" for key, each in times.items())
                print(f"{title}: {speeds}", flush=True)
            if not only:
                with plain.awake():
                    for _ in range(3):
                        long_prompt(plain.process.client)
                    structured_output(plain.process, rounds)


def structured_output(server, rounds):
    trials = {"free": partial(grammars.run, server, None)}
    trials["constrained"] = partial(grammars.run, server, grammars.SCHEMA)
    in_rounds(trials, 1)  # to warm up
    runs = in_rounds(trials, rounds)
    free, constrained = ([run.seconds for run in runs[name]] for name in trials)
    print(f"{grammars.STREAMS} at once under a JSON schema: {speed(free, constrained)}")
    for name in trials:
        mean = grammars.Run(*map(statistics.mean, zip(*runs[name], strict=True)))
        print(
            f"  {name}: {mean.seconds:.2f} s, {mean.steps:.1f} steps, {mean.router_seconds:.2f} s "
            f"of the router's CPU and {mean.shard_seconds:.2f} s of the shard's",
            flush=True,
        )


def seconds(server, load):
    return server.turn(load)["seconds"]


def speed(base, times):
    """The geometric mean of each round's ratio, and its standard error."""
    logs = [math.log(a / b) for a, b in zip(base, times, strict=True)]
    error = statistics.stdev(logs) / math.sqrt(len(logs)) if logs[1:] else math.inf
    return f"{math.exp(statistics.mean(logs)):.1%} ± {error:.1%}"


def long_prompt(client):
    """The longest pause of running streams, against the time of the prompt's last chunk alone."""

    def prefill(prompt):
        start = time.perf_counter()
        join(client.generate(prompt, max_tokens=1))
        return time.perf_counter() - start

    def arrivals(stream):
        times = []
        for _ in stream:
            times.append(time.perf_counter())
            if long.done():
                stream.close()
        return times

    dice = random.Random()
    whole = prefill(cached := random_text(LONG_PROMPT, dice))
    chunk = prefill(" ".join(cached.split(" ")[: 1 - CHUNK]) + random_text(CHUNK - 1, dice))
    streams = [client.generate(random_text(32, dice), ignore_eos=True) for _ in range(STREAMS)]
    for stream in streams:
        next(stream)
    with ThreadPoolExecutor(STREAMS + 1) as pool:
        long = pool.submit(prefill, random_text(LONG_PROMPT, dice))
        pause = max(b - a for times in pool.map(arrivals, streams) for a, b in pairwise(times))
    print(
        f"Beside a {LONG_PROMPT:,}-token prompt, which takes {whole:.2f} s alone, streams "
        f"pause for at most {pause:.2f} s: {pause / chunk:.2f}x its last chunk"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--avx2", action="store_true", help="keep the kernels to it")
    loads = [*LOADS, SCHEMA_LOAD]
    parser.add_argument("--only", choices=loads, help="one load, to afford more rounds of it")
    options = parser.parse_args()
    flags = ["--kernels", "avx2"] * options.avx2
    report(options.model, options.rounds, flags, options.only)
