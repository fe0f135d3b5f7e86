import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from shardline_kernels import cpu
from tests.kernels.tensors import assert_same_bits
from tests.rig.matrices import pack

LIFE_OF_THE_POOL = """
import os, signal, time, psutil, torch
signal.alarm(60)
me = psutil.Process()
before = me.num_threads()
from shardline_kernels import cpu
from tests.rig.matrices import pack
cpu.set_threads(4)
assert me.num_threads() == before, "threads before any op"

weight = torch.zeros(256, 8)
pack(cpu, weight)
assert me.num_threads() == before + 3

def states():
    tasks = [psutil.Process(thread.id) for thread in me.threads()]
    return {task.status() for task in tasks if task.name() == "shardline-pool"}
while states() != {psutil.STATUS_SLEEPING}:
    time.sleep(0.01)

if os.fork() == 0:
    signal.alarm(60)
    pack(cpu, weight)
    os._exit(psutil.Process().num_threads())
assert os.waitstatus_to_exitcode(os.wait()[1]) == 4, "a child makes its own pool"
"""


def test_threads_start_on_demand_sleep_when_idle_and_start_afresh_after_a_fork():
    subprocess.run(
        [sys.executable, "-c", LIFE_OF_THE_POOL], check=True, cwd=Path(__file__).parents[2]
    )


def products(weight, x, repeats):
    outs = torch.full((repeats, len(x), weight.outputs), torch.nan)
    cpu.Recording(lambda: [cpu.linear(x, weight, None, out) for out in outs])()
    return outs


def test_no_item_is_lost_in_a_storm_of_small_ops():
    weight, x = pack(cpu, torch.randn(300, 16)), torch.randn(2, 16)
    cpu.set_threads(1)
    expected = products(weight, x, 3000)
    for threads in [2, 3, 16, 2]:
        cpu.set_threads(threads)
        assert_same_bits(products(weight, x, 3000), expected)


def test_two_callers_do_not_disturb_each_other():
    weight, xs = pack(cpu, torch.randn(300, 256)), torch.randn(2, 5, 256)
    with ThreadPoolExecutor(2) as callers:
        results = list(callers.map(lambda x: products(weight, x, 500), xs))
    for x, result in zip(xs, results, strict=True):
        assert_same_bits(result, products(weight, x, 500))


def test_the_tick_count_grows_with_work_and_only_then():
    weight = pack(cpu, torch.randn(640, 8))
    for threads in [1, 2]:
        cpu.set_threads(threads)
        before = cpu.ticks()
        assert cpu.ticks() == before
        products(weight, torch.randn(2, 8), 1)
        assert cpu.ticks() >= before + 10
