"""One HTTP request's choices, run through the engine for as long as its client stays."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardline_protos import inference_pb2 as api
from shardline_router.api.fan_out import FanOut
from shardline_router.engine import Engine
from shardline_router.errors import FieldError, RequestError
from shardline_router.limits import MAX_MESSAGE_BYTES
from shardline_router.memory import aside_if_large
from shardline_router.monitoring.calls import Call
from shardline_router.stream import Stream


@dataclass
class Choice:
    index: int
    prompt: list[int]
    begun: bool = False  # some of it has been rendered


class Reply(Protocol):
    async def add(self, choice: Choice, response: api.GenerateResponse) -> None: ...

    async def finish(self) -> None: ...

    async def fail(self, error: RequestError) -> None:
        """Raises it if no status has been sent, so that it gets its own."""


class Exchange(Protocol):
    """All that sets one API apart: what a body asks of the engine, and how it is answered."""

    chat: bool
    model: str
    n: int  # choices for each request

    def requests(self) -> Iterator[api.GenerateRequest]:
        """One for each prompt. They differ in nothing else."""

    def renamed(self, error: FieldError) -> FieldError:
        """The same refusal of a request, in the body's words."""

    def reply(self, model: str, choices: list[Choice], send: Send) -> Reply: ...


class Generation(Response):
    """Not a StreamingResponse, which sends its status before a request can fail in the queue."""

    def __init__(self, engine: Engine, exchange: Exchange) -> None:
        super().__init__()
        self._engine, self._exchange = engine, exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with _until_disconnected(receive):
            with self._engine.monitor.call(Headers(scope=scope), self._exchange.chat) as call:
                await self._answer(call, send)

    async def _answer(self, call: Call, send: Send) -> None:
        fan_out = FanOut(self._engine, call)
        with self._engine.preparing():
            await self._add_prompts(fan_out)
        choices = [Choice(index, request.prompt) for index, request in enumerate(fan_out.requests)]
        reply = self._exchange.reply(self._exchange.model or self._engine.model.name, choices, send)

        async def read(index: int, stream: Stream) -> None:
            async for response in stream:
                if response.HasField("seed"):  # the first, with which Anthropic's API reports it
                    response.usage.cached_tokens = stream.sequence.cached_tokens
                await reply.add(choices[index], response)

        try:
            with fan_out.running():
                await fan_out.relay(read)
                await reply.finish()  # in the block, so that a drain waits for it
        except RequestError as error:
            call.error = error
            await reply.fail(error)

    async def _add_prompts(self, fan_out: FanOut) -> None:
        """All of them before any runs, so that a batch is refused as a whole."""
        exchange, size = self._exchange, 0
        requests = await aside_if_large(exchange.requests)
        while (given := await aside_if_large(next, requests, None)) is not None:
            # Each choice has its own grammar and stops, so a small body could fill the memory.
            if (size := size + given.ByteSize() * exchange.n) > MAX_MESSAGE_BYTES:
                raise RequestError(
                    "the body, repeated for each of its choices (prompts times n), "
                    f"is over the limit of {MAX_MESSAGE_BYTES:,} bytes"
                )
            try:
                await fan_out.add(given, exchange.n)
            except FieldError as error:
                raise exchange.renamed(error) from None


@asynccontextmanager
async def _until_disconnected(receive: Receive) -> AsyncIterator[None]:
    """Cancels the block when the client leaves. ASGI servers only tell those who ask."""

    async def watch(deadline: asyncio.Timeout) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch(deadline))
            try:
                yield
            finally:
                watcher.cancel()
