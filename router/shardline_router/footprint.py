"""Charges each call for its streams: at the door for their prompts, and then for their output."""

from collections.abc import Iterator
from contextlib import contextmanager

from grpc import StatusCode

from shardline_router import memory
from shardline_router.errors import RequestError
from shardline_router.memory import Claim, MemoryBudget
from shardline_router.request import Request
from shardline_router.scheduling.sequence import Sequence
from shardline_router.stream import Stream

_REFERENCE_BYTES = 16  # a token's place in a sequence's own list, and its part of a page's key
_GRAMMAR_BYTES = 128 << 10
_FAR_BEHIND = 64 << 10  # unread bytes


class Footprints:
    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._charged: dict[Stream, tuple[Claim, int]] = {}

    def admit(self, requests: list[Request]) -> None:
        memory.hold(_shared_bytes(requests[0]) + sum(map(_initial_bytes, requests)))

    @contextmanager
    def following(self, stream: Stream) -> Iterator[None]:
        self._charged[stream] = memory.current_claim(), 0
        try:
            yield
        finally:
            del self._charged[stream]

    def measure(self) -> list[tuple[Sequence, RequestError]]:
        """Returns those to end. A stream whose client keeps up is never among them."""
        for stream, (claim, before) in self._charged.items():
            size = stream.new_tokens * 2 * memory.TOKEN_BYTES + stream.unread_bytes * memory.COPIES
            claim.adjust(size - before)
            self._charged[stream] = claim, size
        if self._budget.used <= self._budget.limit:
            return []
        behind = [stream for stream in self._charged if stream.unread_bytes > _FAR_BEHIND]
        return [(stream.sequence, _too_far_behind(stream)) for stream in behind]


def _shared_bytes(request: Request) -> int:
    """What the choices of one call have in common."""
    bias = request.bias.packed.ByteSize() if request.bias else 0
    return bias + 2 * memory.TOKEN_BYTES * len(request.stop_token_ids)


def _initial_bytes(request: Request) -> int:
    tokens = len(request.prompt) + len(request.resumed)
    scores = 0 if request.prompt_logprobs is None else tokens * (1 + request.prompt_logprobs)
    return (
        memory.STREAM_BYTES
        + _GRAMMAR_BYTES * bool(request.grammar)
        + _REFERENCE_BYTES * tokens
        + memory.LOGPROB_BYTES * scores
    )


def _too_far_behind(stream: Stream) -> RequestError:
    return RequestError(
        f"{stream.unread_bytes:,} bytes of output are unread, and the router's memory for requests "
        "is full (--max-request-memory)",
        StatusCode.RESOURCE_EXHAUSTED,
    )
