"""What calls hold of the router's memory, which together may not pass --max-request-memory.

A listener opens a claim for each call. Whatever then allocates for that call says so with `hold`.
"""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TypeVar

from grpc import StatusCode

from shardline_router.errors import RequestError

T = TypeVar("T")

# Estimates, in bytes, that err on the high side.
CALL_BYTES = 64 << 10  # its tasks, span and buffers
STREAM_BYTES = 8 << 10
TOKEN_BYTES = 40  # a Python integer in a list
LOGPROB_BYTES = 128
COPIES = 4  # of a request's own bytes: as they came, parsed, translated and rendered

_SMALL = 1 << 20
_FELT = 384 << 10  # Work on a call that holds more could be felt by other streams.
_HUGE = 8 << 20
_SHARE_FOR_LARGE = 0.75  # The rest is kept for small calls.

# One thread for large calls and one for huge ones. With more, the loop would seldom get the GIL.
_lanes = ThreadPoolExecutor(1, "large"), ThreadPoolExecutor(1, "huge")


class MemoryBudget:
    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0

    @contextmanager
    def claim(self) -> Iterator["Claim"]:
        """It is the current one in this task, and in those that the task starts."""
        claim = Claim(self)
        token = _current.set(claim)
        try:
            yield claim
        finally:
            _current.reset(token)
            claim.close()


class Claim:
    def __init__(self, budget: MemoryBudget) -> None:
        self.size = 0
        self.until_queued = ExitStack()  # what it needs only while it is read and tokenized
        self._budget, self._closed = budget, False

    def grow(self, size: int) -> None:
        budget, total = self._budget, self.size + size
        ceiling = budget.limit * (1 if total <= _SMALL else _SHARE_FOR_LARGE)
        if total > ceiling:
            raise RequestError(
                f"the request needs over {_mib(total)} of the router's memory; "
                f"the limit for one is {_mib(ceiling)} (--max-request-memory)"
            )
        if budget.used + size > ceiling:
            raise RequestError(
                f"requests hold {_mib(budget.used)} of the router's memory, which leaves no room "
                f"for one of this size; the limit is {_mib(budget.limit)} (--max-request-memory)",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        self.adjust(size)

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.grow(size)
        try:
            yield
        finally:
            self.adjust(-size)

    def adjust(self, change: int) -> None:
        """For what is given back, or cannot be refused."""
        if not self._closed:
            self.size += change
            self._budget.used += change

    def close(self) -> None:
        self.until_queued.close()
        self.adjust(-self.size)
        self._closed = True


_current = ContextVar[Claim]("claim")


def current_claim() -> Claim:
    """Outside a call, one that counts for nothing."""
    return _current.get(None) or Claim(MemoryBudget(1 << 62))


def hold(size: int) -> None:
    """Until the current call ends. If there is no room, this refuses it."""
    current_claim().grow(size)


async def aside_if_large(work: Callable[..., T], *arguments: object) -> T:
    """For work that grows with the current call's size. It must not call `hold`."""
    if (size := current_claim().size) <= _FELT:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_lanes[size > _HUGE], work, *arguments)


def _mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
