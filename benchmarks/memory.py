"""A shard's peak memory, against its weight files: python -m benchmarks.memory [MODEL]"""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shardline.bench.workload import random_text
from shardline.outputs import join
from shardline_shard.weights.files import weight_files
from tests.rig.checkpoints import SMOLLM
from tests.rig.local import served_model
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
    spec = served_model(name).spec
    config, files = json.loads(spec.config_json), weight_files(spec, lambda _: None).values()
    weights = sum(file.stat().st_size for file in files)
    kv_width = config["num_key_value_heads"] * config["head_dim"]
    itemsize = 2 if "quantization_config" in config else 4
    cache = CACHE_TOKENS * config["num_hidden_layers"] * 2 * kv_width * itemsize
    print(
        f"Shard's peak {peak / 1e6:.0f} MB, less cache {cache / 1e6:.0f} MB and torch "
        f"{footprint / 1e6:.0f} MB, is {(peak - cache - footprint) / weights:.2f}x its "
        f"{weights / 1e6:.0f} MB of weights"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
