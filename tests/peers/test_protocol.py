"""The real kernels in Triton's interpreter, across processes that share a memfd.

This proves the protocol's logic. It says nothing of a GPU's memory ordering.
"""

import ctypes
import mmap
import os
import threading
import time

import pytest
import torch

from shardline_shard.collectives.rendezvous.mailbox import pass_around
from shardline_shard.collectives.rendezvous.store import exchange
from tests.peers.ranks import INTERPRETED, run_ranks
from tests.peers.sums import Sums
from tests.rig.processes import wait_for

pytestmark = pytest.mark.triton

full = pytest.mark.full


def join(rank, width=40, dtype=torch.float32, programs=3, patience=10**9):
    """A group that takes 16 rows in a launch, and two shots from 4 rows up."""
    from shardline_kernels.peers import Layout, PeerGroup
    from shardline_kernels.peers.layout import THRESHOLDS

    slot = Layout(rank.size, width, dtype).slot_bytes
    layout = Layout(rank.size, width, dtype, 16 * slot)
    THRESHOLDS[rank.size] = THRESHOLDS[rank.size]._replace(one_shot=3 * slot)
    os.ftruncate(own := os.memfd_create("window"), rank.size * layout.region_bytes)
    rank.epoch = rank.next_epoch()
    with pass_around(rank.epoch, own) as arrived:
        rank.memory = mmap.mmap(arrived[0], 0)
    window = ctypes.addressof(ctypes.c_char.from_buffer(rank.memory))
    return PeerGroup(layout, window, rank.index, torch.device("cpu"), programs, patience)


def varied_calls(rank, width, dtype, sizes):
    group, sums = join(rank, width, dtype), Sums(rank, width, dtype)
    for rows in sizes:
        sums.all_reduce(group.all_reduce, rows)
        sums.reduce_and_norm(group.reduce_and_norm, rows)
        sums.all_gather(group.all_gather, rows, 1 + 5 * rows)
    sums.all_reduce(group.all_reduce, 2, width=width + 3)
    group.check()
    return sums.bits


@pytest.mark.parametrize(
    ("size", "width", "dtype", "sizes"),
    [
        (3, 72, torch.bfloat16, [1, 5, 2, 17]),
        pytest.param(2, 64, torch.float16, [1, 16, 3, 1, 35], marks=full),
        pytest.param(4, 37, torch.float32, [4, 1, 3, 16, 2, 19], marks=full),
    ],
    ids=str,
)
def test_calls_of_any_size_in_a_row_give_every_rank_the_same_right_bits(
    tmp_path, size, width, dtype, sizes
):
    first, *rest = run_ranks(varied_calls, size, tmp_path, width, dtype, sizes, env=INTERPRETED)
    assert rest == [first] * (size - 1)


def calls_with_a_slow_reader(rank, programs):
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load

    def load_late(self, pointers, mask, other, cache, *rest):
        time.sleep(0.05 if cache.name == "CG" else 0)  # Only loads from peers bypass the cache.
        return load(self, pointers, mask, other, cache, *rest)

    if rank.index == 0:
        InterpreterBuilder.create_masked_load = load_late
    group, sums = join(rank, programs=programs), Sums(rank, 40, torch.float32)
    for rows in (1, 1, 1, 4, 1, 4, 4, 2, 1):
        sums.all_reduce(group.all_reduce, rows)


@pytest.mark.parametrize(("size", "programs"), [(2, 1), pytest.param(3, 3, marks=full)])
def test_fast_ranks_never_overwrite_what_a_slow_one_is_still_reading(tmp_path, size, programs):
    run_ranks(calls_with_a_slow_reader, size, tmp_path, programs, env=INTERPRETED)


def calls_that_rank_1_comes_to_last(rank):
    """The waits that this rank has counted after each call, and how long the calls took."""
    group, counts = join(rank, programs=1), []
    arrivals = torch.frombuffer(rank.memory, dtype=torch.int64, count=1)
    start = time.monotonic_ns()
    for call in range(2):
        if rank.index == 1:
            wait_for(lambda: arrivals > 2 * call, "rank 0")  # noqa: B023
            time.sleep(0.1)
        if call:
            group.all_gather(torch.ones(1, 2), torch.ones(1, 4))
        else:
            group.all_reduce(torch.ones(1, 40))
        counts.append(group.read_waited())
    return [*map(int, counts), time.monotonic_ns() - start]


def test_only_the_rank_that_comes_first_counts_a_wait(tmp_path):
    early, late = run_ranks(calls_that_rank_1_comes_to_last, 2, tmp_path, env=INTERPRETED)
    assert 0 < early[0] < early[1] < early[2]
    assert late[:2] == [0, 0]


def calls_without_the_last_rank(rank):
    """First the kernel's own patience runs out. In a second group, the host ends the wait."""
    for patience, words in ((20, "never came"), (10**12, "released")):
        group = join(rank, patience=patience)
        if rank.index < rank.size - 1:
            if words == "released":
                threading.Timer(0.2, group.release).start()
            group.all_reduce(torch.ones(5, 40))
            with pytest.raises(ConnectionError, match=words):
                group.check()
        exchange(rank.epoch, "given up", b"")
        if rank.index < rank.size - 1:
            before = bytes(rank.memory)
            group.all_reduce(torch.zeros(7, 40))
            group.all_gather(torch.zeros(1, 2), torch.zeros(1, 2 * rank.size))
            assert bytes(rank.memory) == before, "a rank that gave up went on to write or signal"


def test_a_wait_for_an_absent_rank_ends_and_later_calls_return_at_once(tmp_path):
    run_ranks(calls_without_the_last_rank, 2, tmp_path, env=INTERPRETED)
