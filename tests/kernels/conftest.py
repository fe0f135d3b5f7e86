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


@pytest.fixture(params=cpu.instruction_sets())
def instruction_set(request):
    before = cpu.instruction_set()
    cpu.use_instruction_set(request.param)
    yield request.param
    cpu.use_instruction_set(before)
