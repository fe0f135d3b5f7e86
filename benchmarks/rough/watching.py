"""What a rough client does to others: a stream's pace, and the server's memory and CPU time."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import psutil

MEMORY_CAP, TIME_CAP = 4 << 30, 180  # for the router or the shard, and for one client's trial


@contextmanager
def _beside(work):
    """Runs `work` until the block ends, which sets the event that it is given."""
    over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work, over)
        try:
            yield
        finally:
            over.set()
        working.result()


@contextmanager
def bystander(server):
    """Afterwards, it has its tokens a second during the block, and its longest gap."""
    seen, arrivals, begun = SimpleNamespace(), [], threading.Event()

    def listen(over):
        while not over.is_set():
            for response in server.client.generate([1], max_tokens=500, ignore_eos=True):
                arrivals.append((time.perf_counter(), len(response.token_ids)))
                begun.set()
                if over.is_set():
                    break

    with _beside(listen):
        begun.wait(TIME_CAP)
        start = time.perf_counter()
        yield seen
        end = time.perf_counter()
    during = {moment: tokens for moment, tokens in arrivals if start < moment < end}
    seen.pace = sum(during.values()) / (end - start)
    seen.gap = max(later - earlier for earlier, later in pairwise([start, *during, end]))


class Usage:
    def __init__(self, server):
        status = server.client.status()
        self.router = psutil.Process(status.router_pid)
        self.shard = psutil.Process(status.groups[0].shards[0].pid)
        self.peaks, self._server = {}, server

    def router_seconds(self):
        """From nanoseconds, where psutil has only hundredths of a second."""
        files = (Path(f"/proc/{thread.id}/schedstat") for thread in self.router.threads())
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    def capped(self):
        """Notes the peaks of memory in the block, and kills a server that passes a cap."""
        self.peaks, deadline = {self.router: 0, self.shard: 0}, time.monotonic() + TIME_CAP

        def watch(over):
            while not over.wait(0.02):
                for process, peak in self.peaks.items():
                    self.peaks[process] = max(peak, process.memory_info().rss)
                if max(self.peaks.values()) > MEMORY_CAP or time.monotonic() > deadline:
                    self._server.popen.kill()
                    raise SystemExit(f"It passed {MEMORY_CAP >> 30} GiB or {TIME_CAP} s.")

        return _beside(watch)
