"""A shard's peak memory, against the size of its weights."""

import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

from shardline.bench.workload import random_text
from shardline.outputs import join
from tests.rig.checkpoints import SMOLLM
from tests.rig.processes import Process, Router

CACHE_TOKENS = 1024
CACHE = "--kv-cache-tokens", CACHE_TOKENS, "--swap-space", 0


def peak_bytes(status):
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024


def main(name=SMOLLM):
    with (
        Router(name) as router,
        Process("shard", "--router", router.endpoint, *CACHE) as shard,
        ThreadPoolExecutor(16) as pool,
    ):
        router.wait_until_ready("default")
        prompts = [random_text(48, random.Random()) for _ in range(32)]  # which fill the cache
        list(pool.map(join, (router.client.generate(each, max_tokens=16) for each in prompts)))
        peak = peak_bytes(Path(f"/proc/{shard.pid}/status").read_text())

    probe = "import torch; print(open('/proc/self/status').read())"
    footprint = peak_bytes(subprocess.check_output([sys.executable, "-c", probe], text=True))
    stored = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
    weights, config = sum(p.nbytes for p in stored.parameters()), stored.config
    kv_width = config.num_key_value_heads * config.head_dim
    cache = CACHE_TOKENS * config.num_hidden_layers * 2 * kv_width * 4
    print(
        f"Shard's peak {peak / 1e6:.0f} MB, less cache {cache / 1e6:.0f} MB and torch "
        f"{footprint / 1e6:.0f} MB, is {(peak - cache - footprint) / weights:.2f}x its "
        f"{weights / 1e6:.0f} MB of weights"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
