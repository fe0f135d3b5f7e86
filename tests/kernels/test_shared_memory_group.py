import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from shardline_kernels import cpu
from tests.kernels.rank import exchange_and_check


@pytest.fixture
def memory():
    fd = os.memfd_create("test-group")
    os.ftruncate(fd, cpu.SharedMemoryGroup.bytes_needed(3))
    yield fd
    os.close(fd)


@pytest.fixture
def start_rank(memory):
    processes = []

    def start(rank, size, timeout=60):
        command = [sys.executable, "-m", "tests.kernels.rank"]
        command += map(str, [memory, rank, size, timeout])
        processes.append(
            subprocess.Popen(command, pass_fds=[memory], cwd=Path(__file__).parents[2])
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("size", [1, 3])
def test_ranks_that_take_turns_being_late_all_get_the_sum_in_rank_order(memory, start_rank, size):
    peers = [start_rank(rank, size) for rank in range(1, size)]
    exchange_and_check(cpu.SharedMemoryGroup(memory, 0, size, 60), 0, size)
    assert [peer.wait() for peer in peers] == [0] * len(peers)


def test_time_spent_stopped_does_not_count_towards_the_timeout(memory, start_rank):
    peer = start_rank(1, 2, timeout=2)
    wait_until(lambda: any(os.pread(memory, os.fstat(memory).st_size, 0)))  # it has posted
    wait_until(lambda: psutil.Process(peer.pid).status() == psutil.STATUS_SLEEPING)
    peer.send_signal(signal.SIGSTOP)
    time.sleep(2.1)
    peer.send_signal(signal.SIGCONT)
    time.sleep(0.1)  # its chance to give up
    exchange_and_check(cpu.SharedMemoryGroup(memory, 0, 2, 10), 0, 2)
    assert peer.wait() == 0


def test_a_timeout_names_the_absent_rank_and_breaks_the_group(memory):
    groups = [cpu.SharedMemoryGroup(memory, rank, 3, 0.1) for rank in range(2)]
    with pytest.raises(ConnectionError, match="rank 1"):
        groups[0].all_reduce(torch.ones(4))
    with pytest.raises(ConnectionError, match="rank 2"):
        groups[1].all_reduce(torch.ones(4))
    with pytest.raises(ConnectionError, match="rank 1"):
        groups[0].all_gather(torch.ones(1, 1), torch.empty(1, 3))


def test_abort_fails_a_waiting_replay_and_every_later_collective(memory):
    group, x = cpu.SharedMemoryGroup(memory, 0, 2, 100), torch.ones(4)
    before = cpu.ticks()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(cpu.Recording(lambda: group.all_reduce(x)))
        wait_until(lambda: cpu.ticks() > before + 1)
        group.abort()
        with pytest.raises(ConnectionError, match="aborted"):
            waiting.result(timeout=30)
    with pytest.raises(ConnectionError, match="aborted"):
        group.all_reduce(x)


def test_the_memory_stays_mapped_for_as_long_as_a_recording_needs_it(memory):
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:test-group")

    before = mappings()
    x, out = torch.randn(2, 3), torch.empty(2, 3)
    replay = cpu.Recording(lambda: cpu.SharedMemoryGroup(memory, 0, 1, 1).all_gather(x, out))
    assert mappings() == before + 1
    replay()
    assert torch.equal(out, x)
    del replay
    assert mappings() == before


def test_a_group_that_does_not_fit_its_memory_is_refused(memory):
    with pytest.raises(ValueError, match="smaller"):
        cpu.SharedMemoryGroup(memory, 0, 4, 1)
    with pytest.raises(ValueError, match="rank"):
        cpu.SharedMemoryGroup(memory, 3, 3, 1)
