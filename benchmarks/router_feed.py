"""Whether a router could feed a GPU: 256 streams, against a shard that answers at once."""

import asyncio
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import zmq

from benchmarks.contenders import in_rounds
from shardline import AsyncClient
from shardline_protos import HEARTBEAT_SECONDS, PROTOCOL_VERSION
from shardline_protos import wire_pb2 as wire
from shardline_protos.inference_pb2 import Sampling
from shardline_router.request import Request
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from tests.rig.checkpoints import save_llama
from tests.rig.processes import Process, Router

STREAMS, CONTEXT = 256, 32_768
CAPACITY = wire.Capacity(
    pages=600_000,
    rows=STREAMS,
    step_tokens=8192,
    sequence_tokens=CONTEXT,
    draws=STREAMS,
    windows=[0],
)


class InstantShard:
    def answer(self, step):
        counts = step.draws
        token_ids = random.choices(range(260, 320), k=sum(counts))  # words of the tiny vocabulary
        return wire.StepResult(number=step.number, counts=counts, token_ids=token_ids)

    def serve(self, endpoint, step_seconds):
        socket = zmq.Context().socket(zmq.DEALER)
        socket.connect(endpoint)
        report = wire.Report(protocol=PROTOCOL_VERSION, group="g0", tp=1, capacity=CAPACITY)
        report.instance = os.getpid()
        report.weights.append("none")
        epoch, due = wire.Epoch(), 0
        while True:
            if time.monotonic() > due:
                due, report.number = time.monotonic() + HEARTBEAT_SECONDS, report.number + 1
                socket.send(wire.ToRouter(epoch=epoch, report=report).SerializeToString())
            message = wire.ToShard.FromString(socket.recv())  # A ping comes each heartbeat.
            if message.HasField("form"):
                epoch, report.all_reduce, due = message.epoch, "none", 0
            elif message.HasField("step"):
                if float(step_seconds):
                    time.sleep(float(step_seconds))
                result = wire.ToRouter(epoch=epoch, result=self.answer(message.step))
                socket.send(result.SerializeToString())


def step_times(context, queued):
    """Yields each full step's planning, encoding and applying, from and to bytes."""
    scheduler, shard = Scheduler(CAPACITY, ("none",)), InstantShard()
    for index in range(STREAMS + queued):
        prompt = [index, *range(context + index % 16 if index < STREAMS else 32)]
        scheduler.add(Sequence(Request(prompt=prompt, max_tokens=10_000, sampling=Sampling())))
    while True:
        start = time.perf_counter()
        payload = wire.ToShard(step=scheduler.plan().encode()).SerializeToString()
        planning = time.perf_counter() - start
        answer = shard.answer(step := wire.ToShard.FromString(payload).step).SerializeToString()
        start = time.perf_counter()
        scheduler.apply(wire.StepResult.FromString(answer))
        if sum(step.counts) == len(step.counts) == STREAMS:
            yield planning + time.perf_counter() - start


def report_steps():
    """The cases take turns, a few steps at a time, so that the host's moods fall on all alike."""
    cases = {case: step_times(*case) for case in [(100, 0), (16_000, 0), (100, 4000)]}
    trials = {case: partial(mean_of_next, steps, 32) for case, steps in cases.items()}
    for (context, queued), means in in_rounds(trials, 40).items():
        where = f"{context:6,} tokens of context, {queued:5,} waiting for a row"
        print(f"A step from {where}: {1000 * statistics.mean(means):.2f} ms")


def mean_of_next(values, count):
    return statistics.mean(itertools.islice(values, count))


async def deliver(router, streams, tokens):
    async def read(client):
        responses = client.generate([5, 6, 7], max_tokens=tokens, ignore_eos=True)
        return [len(response.token_ids) async for response in responses]

    async with AsyncClient(router.address) as client:
        start, used = time.perf_counter(), cpu_seconds(router)
        sizes = await asyncio.gather(*map(read, itertools.repeat(client, streams)))
        seconds, used = time.perf_counter() - start, cpu_seconds(router) - used
    total, messages = sum(map(sum, sizes)), sum(map(len, sizes))
    print(
        f"{streams:3} gRPC streams: {total / seconds:,.0f} tok/s, {total / messages:.1f} tokens a "
        f"message, {total / used:,.0f} tokens for each second of the router's CPU time"
    )


def cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def main():
    report_steps()
    own, *others = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as folder:
        save_llama(Path(folder), max_position_embeddings=CONTEXT)
        os.sched_setaffinity(0, [own])  # which the router inherits
        with Router(folder) as router:
            os.sched_setaffinity(0, others)
            # A slow shard shows that tokens are joined only when the router is behind, and what
            # the router costs when each token has a message of its own.
            for epoch, (step_seconds, tokens) in enumerate([(0, 2000), (0.1, 150)]):
                command = [sys.executable, "-m", __spec__.name]
                with Process(router.endpoint, step_seconds, command=command):
                    router.wait_until_ready(after_epoch=epoch)
                    print(f"Steps of {step_seconds} s:", end=" ")
                    asyncio.run(deliver(router, STREAMS, tokens))


if __name__ == "__main__":
    InstantShard().serve(*sys.argv[1:]) if sys.argv[1:] else main()
