"""One rank through gRPC against transformers' `generate`, and the shard's peak memory.

Run it on an idle machine: python -m benchmarks.throughput [MODEL]
"""

import random
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

from tests.rig.checkpoints import SMOLLM
from tests.rig.processes import Process, Router

PROMPT_TOKENS, OUTPUT_TOKENS, ROUNDS, CACHE_TOKENS = 32, 128, 5, 4096


def fresh_prompt():
    return random.choices(range(100, 20_000), k=PROMPT_TOKENS)


def transformers_rate(model):
    lengths = {"min_new_tokens": OUTPUT_TOKENS, "max_new_tokens": OUTPUT_TOKENS}
    start = time.perf_counter()
    model.generate(torch.tensor([fresh_prompt()]), do_sample=False, **lengths)
    return OUTPUT_TOKENS / (time.perf_counter() - start)


def shardline_rate(client, streams):
    def stream(prompt):
        responses = client.generate(
            prompt, temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True
        )
        return sum(len(response.token_ids) for response in responses)

    with ThreadPoolExecutor(streams) as pool:
        start = time.perf_counter()
        tokens = sum(pool.map(stream, [fresh_prompt() for _ in range(streams)]))
        return tokens / (time.perf_counter() - start)


def peak_bytes(status):
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024


def main(name=SMOLLM):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    load = transformers.AutoModelForCausalLM.from_pretrained
    peers = {dtype: load(name, dtype=dtype) for dtype in ("float32", "bfloat16")}
    with (
        Router(name) as router,
        Process("shard", "--router", router.endpoint, "--kv-cache-tokens", CACHE_TOKENS) as shard,
    ):
        router.wait_until_ready("default")
        rounds = [
            [*map(transformers_rate, peers.values())]
            + [shardline_rate(router.client, streams) for streams in (1, 16)]
            for _ in range(ROUNDS)
        ]
        peak = peak_bytes(Path(f"/proc/{shard.pid}/status").read_text())

    *theirs, one, sixteen = map(statistics.median, zip(*rounds, strict=True))
    for dtype, rate in zip(peers, theirs, strict=True):
        print(f"transformers, {dtype:9} {rate:7.1f} tok/s")
    print(f"Shardline, 1 stream     {one:7.1f} tok/s  {one / max(theirs):.2f}x the faster of those")
    print(f"Shardline, 16 streams   {sixteen:7.1f} tok/s  {sixteen / one:.2f}x one stream")

    probe = "import torch; print(open('/proc/self/status').read())"
    footprint = peak_bytes(subprocess.check_output([sys.executable, "-c", probe], text=True))
    stored = load(name, dtype="auto")
    weights, config = sum(p.nbytes for p in stored.parameters()), stored.config
    kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    kv_width = config.hidden_size // config.num_attention_heads * kv_heads
    cache = CACHE_TOKENS * config.num_hidden_layers * 2 * kv_width * 4  # the rounds fill all of it
    print(
        f"Shard's peak {peak / 1e6:.0f} MB, less cache {cache / 1e6:.0f} MB and torch "
        f"{footprint / 1e6:.0f} MB, is {(peak - cache - footprint) / weights:.2f}x its "
        f"{weights / 1e6:.0f} MB of weights"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
