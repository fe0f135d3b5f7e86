"""A step's times as a GPU gives them: from marks in its queue, read when the step is done."""

import pytest

from shardline_protos import wire_pb2 as wire
from shardline_shard.progress import Progress
from shardline_shard.runner.stopwatch import Durations, Stopwatch
from shardline_shard.service.step_stats import StepStats
from shardline_shard.settings import ShardSettings


class Queue:
    """A device and its collective, which counts its own waiting."""

    now = waited = launches = 0
    done = False

    def mark(self):
        self.launches += 1
        return self.now

    def between(self, start, end):
        return self._once_done(end - start)

    def read_waited(self):
        self.launches += 1
        waited = self.waited
        return lambda: self._once_done(waited)

    def _once_done(self, value):
        assert self.done, "that would wait for the device"
        return value


def run_step(queue, traced):
    queue.done, stopwatch = False, Stopwatch(queue, queue, traced)
    for work, wait in ((1, 0), (20, 300), (50_000, 4000)):
        queue.now += work + wait
        queue.waited += wait
        stopwatch.stop() if wait == 4000 else stopwatch.lap()
    queue.done = True
    return stopwatch


def test_waits_are_taken_out_of_the_parts_that_they_fell_in():
    run_step(queue := Queue(), traced=False)
    durations = run_step(queue, traced=True).read()
    assert durations == Durations(prepare=1, forward=20, wait=4300, sample=50_000)


def test_a_step_that_is_not_traced_costs_two_marks():
    assert sum(run_step(queue := Queue(), traced=False).read()) == 54_321
    assert queue.launches == 2


def test_totals_hold_every_wait_in_a_step_however_late_it_is_told():
    stats, step = StepStats(ShardSettings()), wire.Step()
    for _ in range(2):  # epochs, in each of which the collective counts from nothing
        queue = Queue()
        queue.waited = 10**6  # while the group formed
        stats.start(Progress(), "", queue.waited, lambda _: None)
        for told in (0, 0, 10**6 + 4300, 10**6 + 4 * 4300):
            stats.step(step, run_step(queue, traced=False), told, lambda _: None)
    assert stats.work.steps == 8
    assert stats.work.seconds == pytest.approx(8 * 54_321e-9)
    assert stats.work.waiting_seconds == pytest.approx(8 * 4300e-9)
