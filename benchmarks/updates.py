"""How long streams pause while an adapter loads, and requests wait while weights are reloaded."""

import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.rig.checkpoints import SMOLLM
from tests.rig.families import save_adapter
from tests.rig.processes import Server

STREAMS, LOADS, RANK = 4, 10, 32


def gaps_during(server, action):
    """Between any stream's messages, in seconds, and how long the action took."""
    begun, over = threading.Barrier(STREAMS + 1), threading.Event()

    def listen(seed):
        stream, times = server.client.generate([seed + 1], max_tokens=4000, ignore_eos=True), []
        next(stream), begun.wait()
        for _ in stream:
            times.append(time.perf_counter())
            if over.is_set():
                break
        return [later - earlier for earlier, later in pairwise(times)]

    with ThreadPoolExecutor(STREAMS) as pool:
        listeners = [pool.submit(listen, n) for n in range(STREAMS)]
        begun.wait()
        seconds = timed(action)
        over.set()
        return [gap for each in listeners for gap in each.result()], seconds


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def longest_wait_during(server, action):
    """For the one token of requests that are sent one after another."""
    with ThreadPoolExecutor(1) as pool:
        acting, waits = pool.submit(action), []
        while not acting.done():
            waits.append(timed(lambda: list(server.client.generate([1], max_tokens=1))))
        acting.result()
    return max(waits)


def main():
    files = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with tempfile.TemporaryDirectory() as folder:
        adapter = str(save_adapter(Path(folder, "adapter"), SMOLLM, r=RANK))
        copy = str(shutil.copytree(files, Path(folder, "copy")))
        with Server(SMOLLM, "--allow-runtime-updates") as server:

            def load():
                for n in range(LOADS):
                    server.client.load_lora_adapter(f"a{n}", adapter)

            quiet, _ = gaps_during(server, lambda: time.sleep(3))
            busy, seconds = gaps_during(server, load)
            print(f"An adapter of rank {RANK} loads in {seconds / LOADS:.2f} s under the streams.")
            for name, gaps in ("otherwise", quiet), ("while adapters load", busy):
                usual, longest = 1e3 * statistics.median(gaps), 1e3 * max(gaps)
                print(f"Gaps between tokens {name}: {usual:.0f} ms usually, {longest:.0f} at most.")
        for groups in 1, 2:
            with Server(SMOLLM, "--allow-runtime-updates", "--replicas", groups) as server:
                wait = longest_wait_during(server, lambda: server.client.reload(copy))
            print(f"Reloading {groups} group(s), a request waits at most {wait:.2f} s.")


if __name__ == "__main__":
    main()
