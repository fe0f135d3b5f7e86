"""One stream of Llama-3.1-8B with an EAGLE-3 head: its speed, or what that would take.

A made-up head's drafts are not accepted. So without the real weights there is no speed to measure,
only the time of a step at each depth.
"""

import json
import os
import statistics
import time
from itertools import pairwise
from pathlib import Path

import transformers
from huggingface_hub import try_to_load_from_cache

from benchmarks.gpu_check.speeds import arrivals, config_of, random_tokens, save_model
from benchmarks.speculation.workloads import WRITING
from shardline_protos import PAGE_TOKENS
from shardline_protos import inference_pb2 as api
from shardline_protos import wire_pb2 as wire
from shardline_router.model import resolve_model
from shardline_router.settings import RouterSettings
from shardline_shard.devices import open_device
from shardline_shard.settings import ShardSettings
from tests.rig.local import load

TARGET_RATE = 400  # tok/s, on an H100
PUBLISHED = {  # by the variable that names another
    "EAGLE3_TARGET": "meta-llama/Llama-3.1-8B-Instruct",
    "EAGLE3_HEAD": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
}
DRAFT_VOCABULARY = 32_000  # the published head's
FEWEST_LAYERS = 4  # for a head to read three of
# For one stream. It then has few graphs to capture.
ONE_STREAM = {"max_num_seqs": 2, "max_num_batched_tokens": 256, "kv_cache_tokens": 4096}
GREEDY = api.Sampling(temperature=0, top_p=1, repetition_penalty=1)


def speculation(stage):
    layers = max(stage.mode.model["num_hidden_layers"], FEWEST_LAYERS)
    made_up = save_pair(stage, layers)
    with stage.attempt("one stream"):
        if not stage.mode.is_timed:
            time_chats(stage, *made_up, load_format="dummy")
        elif all(real := [*map(find_weights, PUBLISHED)]):
            time_chats(stage, *real)
        else:
            stage.report("one stream", f"it needs weights: {' and '.join(PUBLISHED)}", "skipped")
    with stage.attempt("steps"):
        time_steps(stage, load_runner(stage, *made_up))


def compile_ahead(stage):
    """A few layers need the same kernels as 32, so `speculation` finds them in Triton's cache."""
    start = time.perf_counter()
    load_runner(stage, *save_pair(stage, FEWEST_LAYERS))
    seconds = time.perf_counter() - start
    stage.time("eagle3", f"compiled in {seconds:.0f} s", value=seconds)


def find_weights(variable):
    if given := os.environ.get(variable):
        return given
    config = try_to_load_from_cache(PUBLISHED[variable], "config.json")
    files = Path(config).parent.iterdir() if isinstance(config, str) else []
    return any(file.suffix in (".safetensors", ".bin") for file in files) and PUBLISHED[variable]


def save_pair(stage, layers):
    """The configs of a target and its head."""
    target, head = save_model(stage, "bfloat16", num_hidden_layers=layers), stage.folder / "head"
    vocabulary = min(DRAFT_VOCABULARY, stage.mode.model["vocab_size"] // 2)
    config_of(stage.mode, num_hidden_layers=1, draft_vocab_size=vocabulary).save_pretrained(head)
    return target, head


def eagle3(head):
    return {"method": "eagle3", "model": str(head)}


def draft_counts(server, since=(0, 0)):
    """The tokens that it has drafted and accepted."""
    metrics = server.metrics()
    totals = (metrics[f"{name}_tokens_total",] for name in ("draft", "accepted"))
    return [int(now - then) for now, then in zip(totals, since, strict=True)]


def time_chats(stage, target, head, **settings):
    """Greedy, and each to its own end: text forced past that repeats, and is too easy to draft."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)

    def times_of(request):
        chat = [{"role": "user", "content": request.message}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        return arrivals(server, [prompt], stage.mode.timed_output, ignore_eos=is_made_up)[0]

    is_made_up, (first, *requests) = "load_format" in settings, WRITING[: 1 + stage.mode.repeats]
    settings |= ONE_STREAM | {"speculative_config": json.dumps(eagle3(head))}
    with stage.serve("eagle3", target, **settings) as server:
        times_of(first)  # from which it learns what steps cost
        before, times = draft_counts(server), [*map(times_of, requests)]
        drafted, accepted = draft_counts(server, since=before)
    tokens = sum(len(each) - 1 for each in times)
    rate = tokens / sum(each[-1] - each[0] for each in times)
    per_step = tokens / max(tokens - accepted, 1)
    result = f"{rate:,.1f} tok/s (target {TARGET_RATE}), at {per_step:.2f} tokens a step"
    figures = {"value": rate, "target": TARGET_RATE, "drafted": drafted, "accepted": accepted}
    stage.time("one stream", result, rate >= TARGET_RATE, **figures)


def load_runner(stage, target, head):
    spec = resolve_model(RouterSettings(model=str(target), speculative_config=eagle3(head))).spec
    settings = ShardSettings(**stage.settings(load_format="dummy", **ONE_STREAM))
    runner = load(spec, settings, open_device(settings))
    runner.record_ahead(lambda _: None)
    return runner


def time_steps(stage, runner):
    for depth in stage.mode.depths:
        seconds = step_seconds(runner, depth, stage.mode.timed_output, 3 * stage.mode.repeats)
        needed = TARGET_RATE * seconds
        result = f"{1000 * seconds:.2f} ms; {TARGET_RATE} tok/s needs {needed:.2f} tokens a step"
        # Even that every draft is accepted may not be enough.
        is_possible = not depth or needed <= 1 + depth
        what = f"a step with {depth} drafts"
        stage.time(what, f"{result}, of {1 + depth}", is_possible, value=seconds, needed=needed)


def step_seconds(runner, depth, context, steps):
    """The median, with two steps in flight as in a server."""
    pages = range(-(-(context + (steps + 1) * (1 + depth)) // PAGE_TOKENS))
    admission = wire.Admission(
        token_ids=random_tokens(context),
        prompt_tokens=context,
        pages=[wire.Pages(pages=pages)],
        sampling=GREEDY,
    )
    ahead = runner.launch(wire.Step(admissions=[admission], rows=[0], counts=[context], draws=[1]))
    drafting = wire.Drafting(rows=[0], unseen=[0], counts=[1], depths=[depth]) if depth else None
    step, ends = wire.Step(rows=[0], counts=[1 + depth], draws=[1 + depth], drafting=drafting), []
    for _ in range(steps):
        launched = runner.launch(step)
        ends.append(end_of(ahead))
        ahead = launched
    end_of(ahead)
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def end_of(launched):
    while not launched.done():
        pass
    return time.perf_counter()
