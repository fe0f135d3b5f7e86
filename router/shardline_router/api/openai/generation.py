"""One HTTP request's choices, run through the engine for as long as its client stays."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardline_protos import inference_pb2 as api
from shardline_router.api.fan_out import FanOut
from shardline_router.api.openai import translation
from shardline_router.api.openai.formats import ChatFormat, Choice, Format
from shardline_router.api.openai.replies import StreamedReply, WholeReply
from shardline_router.engine import Engine
from shardline_router.errors import FieldError, RequestError
from shardline_router.limits import MAX_MESSAGE_BYTES
from shardline_router.monitoring.calls import Call
from shardline_router.stream import Stream


class Generation(Response):
    """Not a StreamingResponse, which sends its status before a request can fail in the queue."""

    def __init__(self, engine: Engine, form: Format) -> None:
        super().__init__()
        self._engine, self._form = engine, form

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chat = isinstance(self._form, ChatFormat)
        async with _until_disconnected(receive):
            with self._engine.monitor.call(Headers(scope=scope), chat) as call:
                await self._answer(call, send)

    async def _answer(self, call: Call, send: Send) -> None:
        fan_out = FanOut(self._engine, call)
        with self._engine.preparing():
            await self._add_prompts(fan_out)
        choices = [Choice(index, request.prompt) for index, request in enumerate(fan_out.requests)]
        kind = StreamedReply if self._form.body.stream else WholeReply
        reply = kind(self._form, self._form.body.model or self._engine.model.name, choices, send)

        async def read(index: int, stream: Stream) -> None:
            async for response in stream:
                kept = response if self._form.keeps_output else _unsampled(response)
                await reply.add(choices[index], kept)

        try:
            with fan_out.running():
                await fan_out.relay(read)
                await reply.finish()  # in the block, so that a drain waits for it
        except RequestError as error:
            call.error = error
            await reply.fail(error)

    async def _add_prompts(self, fan_out: FanOut) -> None:
        """All of them before any runs, so that a batch is refused as a whole."""
        body, size = self._form.body, 0
        for given in self._form.requests():
            # Each choice has its own copy of the options, so a small body could fill the memory.
            if (size := size + given.ByteSize() * body.n) > MAX_MESSAGE_BYTES:
                raise RequestError(
                    "the body, repeated for each of its choices (prompts times n), "
                    f"is over the limit of {MAX_MESSAGE_BYTES:,} bytes"
                )
            try:
                await fan_out.add(given, body.n)
            except FieldError as error:
                raise translation.renamed(error, body) from None


def _unsampled(response: api.GenerateResponse) -> api.GenerateResponse:
    return api.GenerateResponse(
        prompt_logprobs=response.prompt_logprobs,
        usage=response.usage,
        finish_reason=api.FINISH_REASON_LENGTH,
    )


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
