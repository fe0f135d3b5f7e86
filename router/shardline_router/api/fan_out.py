"""One call's choices: `n` for each of its prompts, which start together and fail together."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager

from grpc import StatusCode

from shardline_protos import inference_pb2 as api
from shardline_router.api.validation import build_request, next_in_batch, sibling
from shardline_router.engine import Engine
from shardline_router.errors import FieldError, RequestError
from shardline_router.limits import MAX_HELD_LOGPROBS
from shardline_router.memory import LOGPROB_BYTES, hold
from shardline_router.monitoring.calls import Call
from shardline_router.request import Request
from shardline_router.stream import Stream


class FanOut:
    def __init__(self, engine: Engine, call: Call) -> None:
        self.requests: list[Request] = []  # one for each choice, by its index
        self._engine, self._call = engine, call
        self._streams: list[Stream] = []
        self._held = ExitStack()
        self._aborted = False

    async def add(self, given: api.GenerateRequest, n: int) -> None:
        """A prompt is tokenized once for its `n` choices. All prompts have the first's options."""
        model = self._engine.model
        if self.requests:
            first = await next_in_batch(self.requests[0], given, model)
        else:
            first = await build_request(given, model)
        for index in range(n):
            seed = (first.sampling.seed + index) % 2**64
            self.requests.append(sibling(first, seed, model) if index else first)
            await asyncio.sleep(0)  # Token ids need no tokenizer, so nothing else would yield.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Leaving the block, for whatever reason, frees all that the choices hold."""
        with self._held:
            generation = self._engine.generate_all(self.requests, self._call)
            self._streams = self._held.enter_context(generation)
            if self._aborted:  # while its requests were being built
                self.abort()
            yield

    async def relay(self, read: Callable[[int, Stream], Coroutine[None, None, None]]) -> None:
        """Reads all streams at once. The first to fail cancels the rest, and fails the call."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for index, stream in enumerate(self._streams):
                    tasks.create_task(read(index, stream))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def abort(self) -> None:
        """Frees its pages at once, even if its client has stopped reading."""
        self._aborted = True
        self._held.close()
        for stream in self._streams:
            if not stream.finished:
                stream.fail(RequestError("aborted", StatusCode.CANCELLED))


class HeldLogprobs:
    """Bounds the memory of a call that keeps its choices' logprobs until they end."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, response: api.GenerateResponse) -> None:
        lists = response.prompt_logprobs, response.logprobs
        count = sum(len(entries) * (1 + len(entries[0].top)) for entries in lists if entries)
        self._count += count
        if self._count > MAX_HELD_LOGPROBS:
            raise FieldError(
                "logprobs",
                f"come to more than the limit of {MAX_HELD_LOGPROBS:,} for one answer; "
                "ask for fewer",
            )
        if count:
            hold(count * LOGPROB_BYTES)
