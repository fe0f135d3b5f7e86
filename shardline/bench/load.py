"""Runs a workload against a server."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import replace

from shardline.bench.results import Result, Sample
from shardline.bench.targets import Failure, Generate
from shardline.bench.workload import Workload, random_text


async def measure(
    generate: Generate,
    workload: Workload,
    dice: random.Random,
    on_done: Callable[[], None] = lambda: None,
    iterations: int = 1,
) -> Result:
    """First sends one request that is not counted, to open a connection and cache what is shared.

    If that one fails, so would all the others, and it raises `Failure`.
    """
    shared = random_text(workload.shared_tokens, dice)
    first = await _sample(
        generate, shared + random_text(4, dice), replace(workload, output_tokens=1)
    )
    if first.error:
        raise Failure(first.error)
    slots = asyncio.Semaphore(workload.concurrency or workload.requests)

    async def send(prompt: str, due: float) -> Sample:
        await asyncio.sleep(due - time.perf_counter())
        async with slots:
            sample = await _sample(generate, prompt, workload)
        if workload.rate:  # Its user has waited since it was due, however late it left.
            sample.sent = min(sample.sent, due)
        on_done()
        return sample

    result = Result(workload)
    for _ in range(iterations):
        delays = workload.delays(dice)
        prompts = [shared + random_text(workload.input_tokens, dice) for _ in delays]
        start = time.perf_counter()
        result.samples += await asyncio.gather(*map(send, prompts, (start + d for d in delays)))
        result.seconds += time.perf_counter() - start
    return result


async def _sample(generate: Generate, prompt: str, workload: Workload) -> Sample:
    sample, usage = Sample(sent=time.perf_counter()), None
    try:
        async for chunk in generate(prompt, workload):
            if chunk.has_output:
                sample.arrivals.append(time.perf_counter())
            usage = chunk.usage or usage
    except Failure as failure:
        sample.error = str(failure)
    sample.ended = time.perf_counter()
    sample.arrivals = sample.arrivals or [sample.ended]  # Tokens need not have any text.
    counted = len(prompt.split()), len(sample.arrivals)
    sample.prompt_tokens, sample.output_tokens = usage or counted
    return sample
