"""shardline.v1.InferenceService."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

import grpc

from shardline_protos import inference_pb2 as api
from shardline_router.api.validation import build_request, detokenize, tokenize
from shardline_router.engine import Engine
from shardline_router.errors import RequestError
from shardline_router.limits import MAX_TRACE_SECONDS, check_range
from shardline_router.request import Request
from shardline_router.status import status_of
from shardline_router.stream import Stream
from shardline_router.updates.updater import Updater

Context = grpc.aio.ServicerContext[Any, Any]

# Reading a resumed output again can take seconds, for which only other such calls should wait.
_rereading = ThreadPoolExecutor(1, "resume")
_SHORT_OUTPUT = 512  # tokens


class InferenceService:
    def __init__(self, engine: Engine, updater: Updater) -> None:
        self._engine, self._updater = engine, updater

    async def Generate(self, given: api.GenerateRequest, context: Context) -> None:
        # Not a generator: a cancelled one is only closed when it is collected, and holds its pages.
        async with errors_as_status(context):
            with self._engine.monitor.call(metadata_of(context), bool(given.messages)) as call:
                with self._engine.preparing():
                    request = await build_request(given, self._engine.model)
                    stream = await _stream_for(request, self._engine)
                with self._engine.generate(request, call, stream):
                    async for response in stream:
                        await context.write(response)

    async def GetStatus(self, _: api.GetStatusRequest, __: Context) -> api.GetStatusResponse:
        return status_of(self._engine)

    async def Tokenize(self, given: api.TokenizeRequest, context: Context) -> api.TokenizeResponse:
        async with errors_as_status(context):
            return api.TokenizeResponse(token_ids=await tokenize(given, self._engine.model))

    async def Detokenize(
        self, given: api.DetokenizeRequest, context: Context
    ) -> api.DetokenizeResponse:
        model, skip = self._engine.model, given.skip_special_tokens
        async with errors_as_status(context):
            text = await detokenize("token_ids", given.token_ids, skip, model)
        return api.DetokenizeResponse(text=text)

    async def Trace(self, given: api.TraceRequest, context: Context) -> None:
        async with errors_as_status(context):
            check_range("seconds", given.seconds, 0, MAX_TRACE_SECONDS)
            await self._engine.monitor.timeline.record(given.seconds, context.write)

    async def LoadLoraAdapter(
        self, given: api.LoadLoraAdapterRequest, context: Context
    ) -> api.LoadLoraAdapterResponse:
        async with errors_as_status(context):
            await self._updater.load_adapter(given.lora_name, given.lora_path, given.load_inplace)
        return api.LoadLoraAdapterResponse()

    async def UnloadLoraAdapter(
        self, given: api.UnloadLoraAdapterRequest, context: Context
    ) -> api.UnloadLoraAdapterResponse:
        async with errors_as_status(context):
            self._updater.unload_adapter(given.lora_name)
        return api.UnloadLoraAdapterResponse()

    async def Reload(self, given: api.ReloadRequest, context: Context) -> api.ReloadResponse:
        async with errors_as_status(context):
            weights = await self._updater.reload(given.model, given.revision)
        return api.ReloadResponse(weights=weights)


def metadata_of(context: Context) -> dict[str, str | bytes]:
    return dict(tuple(context.invocation_metadata() or ()))


async def _stream_for(request: Request, engine: Engine) -> Stream:
    if len(request.resumed) <= _SHORT_OUTPUT:
        return engine.stream_for(request)
    return await asyncio.get_running_loop().run_in_executor(_rereading, engine.stream_for, request)


@asynccontextmanager
async def errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(error.code, str(error))
