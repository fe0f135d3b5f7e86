"""Launches and host time per step, on Llama-3.1-8B's shape: `make standin-counts`."""

import argparse
import gc
import itertools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from shardline_router.scheduling.sequence import Sequence
from standin.ledger import Counts, counting, last_launches
from tests.rig.checkpoints import byte_level_tokenizer
from tests.rig.local import LocalEngine

MOST_LAUNCHES, MOST_MILLISECONDS = 50, 1.5  # the targets: each step stays under both
STEPS = 21  # enough for every stream to begin a new page
CONTEXT, VOCABULARY = 1024, 128_256


class AnyToken:
    """A grammar that allows all, since the stand-in's token is always 0."""

    error = ""

    def mask(self):
        return b"\xff" * (VOCABULARY // 8)

    def advance(self, token_id):
        pass

    def copy(self):
        return self


TOP_P = {"temperature": 0.8, "top_p": 0.9}
EVERY_OPTION = TOP_P | {
    "top_k": 50,
    "min_p": 0.05,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "logit_bias": {7: 2.0, 9: -2.0},
    "logprobs": 5,
    "grammar": AnyToken(),
}


@dataclass(frozen=True)
class Case:
    name: str
    streams: int
    prompts: tuple[int, ...] = ()  # the lengths of those that arrive before each step
    cached: int = 0  # tokens before each of them, which the prefix cache holds
    options: dict = field(default_factory=dict)
    prompt_logprobs: int | None = None
    traced: bool = False
    eager: bool = False


CASES = [
    Case("1 stream", 1),
    Case("64 streams", 64),
    Case("256 streams", 256),
    Case("1 stream, a prompt of 31", 1, (31,)),
    Case("64 streams, a prompt of 100", 64, (100,)),
    Case("64 streams, a prompt of 448", 64, (448,)),
    Case("64 streams, a prompt of 1,000", 64, (1000,)),
    Case("255 streams, a prompt of 1,793", 255, (1793,)),
    Case("a prompt of 2,048", 0, (2048,)),
    Case("8 streams, 40 tokens on 32,000 cached", 8, (40,), cached=32_000),
    Case("64 prompts of 32", 0, (32,) * 64),
    Case("64 streams, top-p", 64, options=TOP_P),
    Case("64 streams, every sampling option", 64, options=EVERY_OPTION),
    Case("64 streams, a prompt of 448, every option", 64, (448,), options=EVERY_OPTION),
    Case("64 streams, a prompt of 448, its logprobs", 64, (448,), prompt_logprobs=1),
    Case("a prompt of 2,048, its logprobs", 0, (2048,), prompt_logprobs=1),
    Case("64 streams, traced", 64, traced=True),
    Case("64 streams, a prompt of 448, traced", 64, (448,), traced=True),
    Case("64 streams, eager", 64, eager=True),
    Case("64 streams, a prompt of 448, eager", 64, (448,), eager=True),
]


@dataclass
class Cost:
    case: Case
    tokens: int
    step: Counts  # of the step with most launches
    names: list[str]  # of those launches
    milliseconds: float  # the median
    whole: Counts  # of the whole case, with the prompts that began its streams


class Traffic:
    """Requests through the real scheduler, a step at a time."""

    def __init__(self, folder: Path, eager: bool) -> None:
        self._engine = LocalEngine(
            folder, kept=True, device="cuda", load_format="dummy", enforce_eager=eager
        )
        self._scheduler = self._engine.scheduler
        self._fresh = itertools.count(2)  # Each prompt differs from all others, after its prefix.

    def cost(self, case: Case) -> Cost:
        steps = []
        with counting() as whole:
            if case.cached:
                self._add(case.cached, 1, max_tokens=1)
            for stream in range(case.streams):  # Their pages end at different steps.
                self._add(CONTEXT, 1 + stream % 16, max_tokens=1000, **case.options)
            rows = self._scheduler.running.values()
            while self._scheduler.waiting or any(map(_in_prompt, rows)):
                self._step(traced=False)
            for _ in range(STEPS):
                for length in case.prompts:
                    scored = {"prompt_logprobs": case.prompt_logprobs}
                    self._add(case.cached, length, max_tokens=1, **case.options, **scored)
                steps.append(self._step(case.traced))
        for sequence in list(self._scheduler.running):
            self._scheduler.remove(sequence)

        tokens, counts, names, seconds = zip(*steps, strict=True)
        assert set(tokens) == {case.streams + sum(case.prompts)}, f"{case.name}: {tokens}"
        worst = max(range(STEPS), key=lambda step: counts[step].launches)
        median = 1e3 * statistics.median(seconds)
        return Cost(case, tokens[0], counts[worst], names[worst], median, whole)

    def _add(self, shared: int, own: int, **options) -> None:
        prompt = [1] * shared + [next(self._fresh)] * own
        self._scheduler.add(Sequence(self._engine.request(prompt, **{"temperature": 0} | options)))

    def _step(self, traced: bool) -> tuple[int, Counts, list[str], float]:
        for sequence in (*self._scheduler.running, *self._scheduler.waiting):
            sequence.mask = sequence.request.grammar and sequence.request.grammar.mask()
        planned = self._scheduler.plan()
        step = planned.encode()
        step.recorded = traced
        with counting() as counts:
            start = time.thread_time()
            launched = self._engine.runner.launch(step)
            seconds = time.thread_time() - start
            while not launched.done():
                pass
            start = time.thread_time()
            result = launched.result()
            if traced:
                launched.stopwatch.read()
            seconds += time.thread_time() - start
        self._scheduler.apply(result)
        return sum(planned.counts), counts, last_launches(counts.launches), seconds


def _in_prompt(row) -> bool:
    return row.computed < len(row.sequence.request.prompt)


def save_8b_config(folder: Path) -> Path:
    transformers.LlamaConfig(
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=VOCABULARY,
        max_position_embeddings=131_072,
        dtype="bfloat16",
    ).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def measure(cases: list[Case]) -> Iterator[Cost]:
    with tempfile.TemporaryDirectory() as folder:
        save_8b_config(Path(folder))
        for eager, some in itertools.groupby(cases, lambda case: case.eager):
            yield from map(Traffic(Path(folder), eager).cost, some)
            gc.collect()  # The next engine needs the whole GPU.
            torch.cuda.empty_cache()


HEADING = (
    f"| {'Step':<42} | Tokens | Launches | Graphs | Kernels | Copies | Host ms |\n"
    f"|{'-' * 44}|-------:|---------:|-------:|--------:|-------:|--------:|"
)
TARGETS = f"Targets, unless eager: under {MOST_LAUNCHES} launches and {MOST_MILLISECONDS} ms."


def row(cost: Cost) -> str:
    step = cost.step
    return (
        f"| {cost.case.name:<42} | {cost.tokens:6,} | {step.launches:8,} | {step.graphs:6} "
        f"| {step.kernels:7,} | {step.copies + step.memsets:6} | {cost.milliseconds:7.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only steps whose names hold one of these")
    parser.add_argument("--names", action="store_true", help="list each step's launches")
    arguments = parser.parse_args()
    words = arguments.words or [""]
    print(HEADING)
    for cost in measure([case for case in CASES if any(word in case.name for word in words)]):
        print(row(cost), flush=True)
        for kind in ("modules", "captures", "waits"):
            if count := getattr(cost.whole, kind):
                print(f"    {kind} after start-up: {count}")
        if arguments.names:
            readable = subprocess.check_output(["c++filt"], input="\n".join(cost.names), text=True)
            for name in readable.replace("at::native::", "").splitlines():
                print(f"    {name:.140}")
    print(TARGETS)


if __name__ == "__main__":
    main()
