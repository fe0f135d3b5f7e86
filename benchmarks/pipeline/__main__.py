"""Two ranks on two hosts, as stages and as tensor ranks, against one rank with both of the cores.

Each host is a network namespace, with one core for its rank. The router and the client are on the
first. It needs `ip`, /dev/net/tun and the right to make namespaces.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from benchmarks.contenders import Contender, in_rounds, shardline
from shardline.bench.workload import Workload
from tests.rig.checkpoints import SMOLLM
from tests.rig.processes import SHARDLINE, Process, Router, Server

NEAR, FAR, INSIDE = "10.79.0.1", "10.79.0.2", "SHARDLINE_BENCH_INSIDE"
CONTAINED = "setpriv --pdeathsig KILL unshare --map-root-user --net --pid --mount-proc --kill-child"
WORKLOADS = {
    "16 streams": Workload(requests=16, concurrency=16, input_tokens=4, output_tokens=64),
    "1 stream": Workload(requests=1, concurrency=1, input_tokens=4, output_tokens=32),
    "Prefill of 1,024": Workload(requests=1, concurrency=1, input_tokens=1024, output_tokens=1),
}
GROUPS = {"Two stages": ("-pp", 2), "--tp 2": ("--tp", 2)}


class Cell(Contender):
    def __init__(self, router, shards, model):
        super().__init__(router, f"http://{router.http_address}", model)
        self._shards = shards

    def signal(self, number):
        for process in self.process, *self._shards:
            psutil.Process(process.pid).send_signal(number)


def lay_cable(stack, milliseconds):
    """Returns the command that enters the far host."""
    program = Path(stack.enter_context(tempfile.TemporaryDirectory()), "delay")
    subprocess.run(["cc", "-O2", "-o", program, Path(__file__).with_name("delay.c")], check=True)
    stack.enter_context(Process(round(1000 * milliseconds), command=[program])).expect("made")
    far = Process("--net", "sh", "-c", "echo made; exec sleep infinity", command=["unshare"])
    stack.enter_context(far).expect("made")
    enter = ["nsenter", "--net", "--target", str(far.pid)]
    subprocess.run(["ip", "link", "set", "far", "netns", str(far.pid)], check=True)
    for device, address, host in ("near", NEAR, []), ("far", FAR, enter):
        changes = f"address add {address}/24 dev {device}", f"link set {device} mtu 9000 up"
        for change in *changes, "link set lo up":
            subprocess.run([*host, "ip", *change.split()], check=True)
    return enter


def start_cell(stack, model, flags, far_host):
    router = stack.enter_context(Router(model, "--shard-endpoint", f"tcp://{NEAR}:0"))
    shards, cores = [], sorted(os.sched_getaffinity(0))
    for rank, host in enumerate([[], far_host]):
        command = [*host, "taskset", "-c", str(cores[rank]), *SHARDLINE]
        own = "--router", router.endpoint, "--group", "g0", "--rank", rank, "--threads", 1
        shards.append(stack.enter_context(Process("shard", *own, *flags, command=command)))
    last = router.wait_until_ready().shards[-1]
    assert "gloo" in (last.link, last.all_reduce)
    (cell := Cell(router, shards, model)).run(WORKLOADS["1 stream"])
    cell.signal(signal.SIGSTOP)
    return cell


def speed(contender, workload):
    summary = contender.turn(workload)
    tokens = workload.requests * max(workload.input_tokens, workload.output_tokens)
    return tokens / summary["seconds"]


def measure(options):
    os.environ["SHARDLINE_SHARD_SECRET"] = "between two namespaces"
    with ExitStack() as stack:
        far_host = lay_cable(stack, options.latency)
        contenders = {"One host": stack.enter_context(shardline(options.model))}
        for name, flags in GROUPS.items():
            contenders[name] = start_cell(stack, options.model, flags, far_host)
        print(f"Tokens a second, with {options.latency:g} ms each way.\n")
        print(f"| | {' | '.join(contenders)} | Stages to one host | Stages to --tp 2 |")
        print("|---" * 6 + "|")
        for title, workload in WORKLOADS.items():
            trials = {name: partial(speed, each, workload) for name, each in contenders.items()}
            whole, staged, split = in_rounds(trials, options.rounds).values()
            speeds = [f"{statistics.median(each):,.0f}" for each in (whole, staged, split)]
            ratios = [statistics.median(map(float.__truediv__, staged, o)) for o in (whole, split)]
            print(f"| {title} | {' | '.join(speeds)} | {ratios[0]:.0%} | {ratios[1]:.1f}x |")


parser = argparse.ArgumentParser(prog="python -m benchmarks.pipeline", description=__doc__)
parser.add_argument("--model", default=SMOLLM)
parser.add_argument("--latency", type=float, default=1, help="in milliseconds, each way")
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()
if INSIDE in os.environ:
    measure(options)
else:
    with Server(options.model):
        pass  # The model is now in the cache, for hosts that reach nothing else.
    command = [*CONTAINED.split(), sys.executable, "-m", "benchmarks.pipeline", *sys.argv[1:]]
    sys.exit(
        subprocess.run(command, env=os.environ | {INSIDE: "1", "HF_HUB_OFFLINE": "1"}).returncode
    )
