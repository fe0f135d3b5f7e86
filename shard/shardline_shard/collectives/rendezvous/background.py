"""Throwaway threads, for library calls that block for long when a peer is dead."""

import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future

from shardline_shard.collectives.rendezvous.epoch import Epoch


def start(job: Callable[[], object]) -> Future[None]:
    """Not an executor, whose threads are joined when the process exits."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            job()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def finish(epoch: Epoch, job: Future[None], what: str, at_least: float = 0) -> None:
    """Waits for the job to end, well or badly: for the epoch's time-out, or `at_least` seconds."""

    def done_within(seconds: float) -> bool:
        return bool(futures.wait([job], seconds).done)

    epoch.wait(done_within, what, max(epoch.timeout, at_least))
