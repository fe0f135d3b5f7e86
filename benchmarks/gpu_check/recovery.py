"""The stage that checks the pages' way to host memory and back: eviction, a kill, a resize."""

import sys
import time

from benchmarks.gpu_check import accuracy
from benchmarks.gpu_check.accuracy import GREEDY
from benchmarks.gpu_check.serving import SHARED_GPU, save_checkpoint
from shardline.outputs import join
from shardline_protos import PAGE_TOKENS
from tests.rig.faults import Unsupervised
from tests.rig.oracle import random_prompt
from tests.rig.processes import NEVER_FROZEN, wait_for


def recovery(stage):
    save_checkpoint(stage)
    model, prompt = stage.folder / "model", random_prompt(stage.mode.kept_prompt)
    pages = len(prompt) // PAGE_TOKENS
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 256, "swap_space": 0.25}
    flags = *stage.flags(**SHARED_GPU | sizes), "--kv-cache-tokens", (pages + 1) * PAGE_TOKENS
    options = {"command": [sys.executable, "-m", stage.mode.launcher], "log": stage.folder / "log"}

    def comes_back(what, since=None):
        before = server.metrics()["swapped_pages_total", "in"]
        whole = join(server.client.generate(prompt, max_tokens=2, **GREEDY))
        copied = server.metrics()["swapped_pages_total", "in"] - before
        took = f", after {time.monotonic() - since:.1f} s" if since else ""
        verdict = "ok" if copied == pages else "FAILED"
        stage.report(f"pages, {what}", f"{copied:.0f} of {pages} came by a copy{took}", verdict)
        accuracy.check(stage, what, model, [prompt], [whole])

    router = "--shrink-after", 1, *NEVER_FROZEN
    with Unsupervised(model, 2, *router, shard_flags=flags, **options) as server:
        for each in (prompt, prompt[::-1]):
            saved = server.metrics()["swapped_pages_total", "out"] + pages
            join(server.client.generate(each, max_tokens=1))
            wait_for(lambda: server.metrics()["swapped_pages_total", "out"] == saved)  # noqa: B023
        comes_back("evicted")
        start = time.monotonic()
        server.kill(0)
        server.wait_for_ranks(1)
        comes_back("killed and shrunk", start)
        start = time.monotonic()
        server.start(0)
        server.wait_for_ranks(0, 1)
        comes_back("grown back", start)
