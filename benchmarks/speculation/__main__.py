"""Each drafter against the same server without one, on real text. Run it on an idle machine."""

import argparse
import json
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.speculation import table
from benchmarks.speculation.engines import DRAFTERS, PLAIN, LlamaCpp, Shardline
from benchmarks.speculation.turns import take_turn
from benchmarks.speculation.workloads import TITLES, WORKLOADS, warm_up

RESULTS = Path("build/speculation.json")


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("--drafters", nargs="*", default=[*DRAFTERS], choices=DRAFTERS)
    parser.add_argument("--workloads", nargs="+", default=[*WORKLOADS], choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=2, help="how often each request is sent")
    parser.add_argument("--llama-server", metavar="PATH", help="llama.cpp's, to run as the peer")
    parser.add_argument("--peer-rounds", type=int, default=1, help="as --rounds, for the peer")
    options = parser.parse_args()
    if min(options.rounds, options.peer_rounds) < 1:
        parser.error("--rounds and --peer-rounds must be at least 1")
    if options.llama_server and not shutil.which(options.llama_server):
        parser.error(f"--llama-server is {options.llama_server}, which is not a program")
    return options


def in_order(names, number):
    """Every other turn reverses the last, which cancels a steady drift. Each pair starts anew."""
    first = number // 2 % len(names)
    return (names[first:] + names[:first])[:: -1 if number % 2 else 1]


def warm(servers, streams):
    for engine, own in servers.items():
        for server in own.values():
            take_turn(engine, server, warm_up(streams))


def measure(workload, servers, rounds):
    """By engine and drafter, its turns. An engine's servers get a request one after the other."""
    turns = {engine: {drafter: [] for drafter in own} for engine, own in servers.items()}
    for number, requests in enumerate(workload * max(rounds.values())):
        for engine, own in servers.items():
            if number < rounds[engine] * len(workload):
                for drafter in in_order([*own], number):
                    turns[engine][drafter].append(take_turn(engine, own[drafter], requests))
    return turns


def changed_outputs(turns):
    outputs = {drafter: [turn.outputs for turn in own] for drafter, own in turns.items()}
    return [drafter for drafter in outputs if outputs[drafter] != outputs[PLAIN]]


def main():
    options, ours = parse(), Shardline()
    rounds, results, changed = {ours: options.rounds}, {}, []
    if options.llama_server:
        rounds[peer := LlamaCpp(options.llama_server)] = options.peer_rounds
        print(f"{peer.name}, {peer.version}")
    RESULTS.parent.mkdir(exist_ok=True)
    with ExitStack() as stack:
        drafters = dict.fromkeys([PLAIN, *options.drafters])
        servers = {
            engine: {drafter: stack.enter_context(engine.serve(drafter)) for drafter in drafters}
            for engine in rounds
        }
        for streams in sorted({len(WORKLOADS[name][0]) for name in options.workloads}):
            warm(servers, streams)
        print(f"Speeds are in output tokens a second.\n\n{table.HEADING}", flush=True)
        for name in options.workloads:
            turns = measure(WORKLOADS[name], servers, rounds)
            for engine, own in turns.items():
                print(*table.rows(TITLES[name], engine.name, own), sep="\n", flush=True)
                for drafter, each in own.items():
                    results[f"{name}, {engine.name}, {drafter}"] = [t._asdict() for t in each]
            RESULTS.write_text(json.dumps(results))
            changed += [f"{drafter} on {name}" for drafter in changed_outputs(turns[ours])]
    print(f"\nWrote every turn's times and tokens to {RESULTS}")
    if changed:
        sys.exit(f"Speculation changed Shardline's output: {', '.join(changed)}.")


if __name__ == "__main__":
    main()
