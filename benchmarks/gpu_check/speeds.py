"""Llama-3.1-8B's shape with random weights, through gRPC, beside transformers and the ceilings."""

import asyncio
import random
import statistics
import subprocess
import time

import torch
import transformers

from shardline import AsyncClient
from tests.rig.checkpoints import VOCABULARY, byte_level_tokenizer
from tests.rig.processes import Server

FIELDS = ["hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"]
FIELDS += ["num_attention_heads", "num_key_value_heads"]
REAL, TINY = (4096, 14_336, 32, 128_256, 32, 8), (64, 96, 2, VOCABULARY, 4, 2)
STREAMS, CONTEXT, OUTPUT = 64, 1024, 256


def speeds(stage):
    shape = dict(zip(FIELDS, TINY if stage.rehearsal else REAL, strict=True))
    config = transformers.LlamaConfig(**shape, max_position_embeddings=8192, dtype="bfloat16")
    config.save_pretrained(stage.folder)
    byte_level_tokenizer().save_pretrained(stage.folder)
    bandwidth, flops = ceilings(stage)
    torch.cuda.empty_cache()

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    layers = sum(parameter.numel() for parameter in model.model.layers.parameters())
    weight_bytes = 2 * (layers + model.lm_head.weight.numel())
    token_bytes = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim

    def judge(what, value, unit, target, limit=None, lower_is_better=False):
        met = value <= target if lower_is_better else value >= target
        share = f"; {value / limit:.0%} of the limit, {limit:,.0f}" if limit else ""
        result = f"{value:,.1f} {unit} (target {target:,}{share})"
        stage.report(
            what, result, "ok" if met else "missed", value=value, target=target, limit=limit
        )

    flags = ("--device", stage.device, "--load-format", "dummy")
    if stage.rehearsal:  # as on a GPU, so that all streams have begun before any ends
        flags += ("--max-num-batched-tokens", 8192, "--kv-cache-tokens", 100_000)
    with stage.attempt("Shardline"):
        with Server(stage.folder, *flags) as server:  # to warm the caches
            server.stop()  # which waits until the GPU's memory is free
        start = time.perf_counter()
        with Server(stage.folder, *flags) as server:
            judge("ready, caches warm", time.perf_counter() - start, "s", 20, lower_is_better=True)
            judge(
                "one stream", decode(server, 1, 32, OUTPUT), "tok/s", 165, bandwidth / weight_bytes
            )
            limit = STREAMS * bandwidth / (weight_bytes + STREAMS * CONTEXT * token_bytes)
            rate = decode(server, STREAMS, CONTEXT - OUTPUT // 2, OUTPUT)
            judge(f"{STREAMS} streams at {CONTEXT:,} tokens", rate, "tok/s", 6000, limit)
            judge("prefill", prefill(server), "tok/s", 35_000, flops / (2 * layers))
            judge("idle during one stream", idle(stage, server), "%", 3, lower_is_better=True)
            server.stop()
    with stage.attempt("transformers"):
        rate = transformers_rate(stage, config)
        stage.report("transformers, one stream", f"{rate:,.1f} tok/s", value=rate)


def ceilings(stage):
    side = 256 if stage.rehearsal else 8192
    a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=stage.device)
    source, target = torch.zeros(2, 16 * side * side, dtype=torch.uint8, device=stage.device)
    bandwidth = 2 * source.nbytes / seconds_for(stage, lambda: target.copy_(source))
    flops = 2 * side**3 / seconds_for(stage, lambda: a @ b)
    result = f"{bandwidth / 1e12:.2f} TB/s copying, {flops / 1e12:.0f} TFLOP/s in bfloat16"
    stage.report("ceilings", result, bytes_per_second=bandwidth, flops=flops)
    return bandwidth, flops


def seconds_for(stage, work, repeats=10):
    def timed():
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.get_device_module(stage.device).synchronize()
        return (time.perf_counter() - start) / repeats

    return min(timed() for _ in range(3))


def arrivals(server, streams, prompt_tokens, max_tokens):
    """For each stream, the time at which each of its tokens came. Threads would be too slow."""
    options = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True, "timeout": 60}

    async def stream(client):
        responses = client.generate(random.choices(range(VOCABULARY), k=prompt_tokens), **options)
        return [time.perf_counter() async for response in responses for _ in response.token_ids]

    async def all_streams():
        async with AsyncClient(server.address) as client:
            return await asyncio.gather(*(stream(client) for _ in range(streams)))

    return asyncio.run(all_streams())


def decode(server, streams, prompt_tokens, max_tokens):
    """Tokens a second, from when every stream has begun until the first one ends."""
    times = arrivals(server, streams, prompt_tokens, max_tokens)
    start, end = max(each[0] for each in times), min(each[-1] for each in times)
    assert start < end, "a stream ended before another had begun"
    return sum(start < moment <= end for each in times for moment in each) / (end - start)


def prefill(server, prompts=32, tokens=2048):
    start = time.perf_counter()
    return prompts * tokens / (max(map(max, arrivals(server, prompts, tokens, 1))) - start)


def idle(stage, server):
    """The share of time in which the driver sees no kernel running."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    stream, busy = server.client.generate([5], temperature=0, ignore_eos=True), []
    next(stream)
    for _ in range(5):
        time.sleep(0.1 if stage.rehearsal else 1.1)  # The driver averages over up to a second.
        busy.append(int(subprocess.check_output(["echo", "0"] if stage.rehearsal else query)))
    stream.close()
    return 100 - statistics.median(busy)


def transformers_rate(stage, config, tokens=32):
    with torch.device(stage.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        prompt = torch.randint(VOCABULARY, (1, 32))
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return tokens / seconds_for(stage, lambda: model.generate(prompt, **options), repeats=1)
