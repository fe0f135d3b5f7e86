import os

import pytest
import torch

from shardline_kernels import cpu


@pytest.fixture(autouse=True)
def _fresh_state():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    cpu.set_threads(len(os.sched_getaffinity(0)))


def _using(name):
    before = cpu.instruction_set()
    cpu.use_instruction_set(name)
    yield name
    cpu.use_instruction_set(before)


@pytest.fixture(params=[name for name in cpu.instruction_sets() if "_" not in name])
def instruction_set(request):
    """The rest differ from these only in their dot products."""
    yield from _using(request.param)


@pytest.fixture(params=cpu.instruction_sets())
def dot_products(request):
    yield from _using(request.param)
