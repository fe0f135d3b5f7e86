"""Reads gRPC's requests a few at a time, since none says how long it is until it has been read."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from typing import Any
from weakref import WeakValueDictionary

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError

from shardline_router.api.grpc_weight import weigh
from shardline_router.api.service import Context, errors_as_status
from shardline_router.errors import RequestError
from shardline_router.limits import MAX_MESSAGE_BYTES, MAX_SECONDS_STALLED
from shardline_router.memory import CALL_BYTES, COPIES, Claim, MemoryBudget, aside_if_large, hold

# Until it is read, a call gets this much of a window. gRPC's own would grow to megabytes.
OPTIONS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", CALL_BYTES // 2)]

_METHODS = "/Generate", "/Tokenize", "/Detokenize"  # The others answer however full the router is.
_AT_ONCE, _AT_ONCE_FROM_A_PEER = 8, 4
_PATIENCE = 0.25  # seconds, after which a slow sender gives up its turn


class GrpcIntake(grpc.aio.ServerInterceptor):
    budget: MemoryBudget  # which is made after the listener

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._turns_by_peer = WeakValueDictionary[str, asyncio.Semaphore]()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], call: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(call)
        if not (handler and call.method.endswith(_METHODS)):
            return handler

        async def answer(_: object, context: Context) -> object:
            with self.budget.claim() as claim:
                async with errors_as_status(context):
                    given = await _parse(await self._read(context, claim), call.method, handler)
                return await (handler.unary_stream or handler.unary_unary)(given, context)

        # As a stream of one, the request is left for us to read.
        if handler.unary_stream:
            return grpc.stream_stream_rpc_method_handler(answer, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(answer, None, handler.response_serializer)

    async def _read(self, context: Context, claim: Claim) -> bytes:
        claim.grow(CALL_BYTES)
        own = self._turns_by_peer.setdefault(
            context.peer(), asyncio.Semaphore(_AT_ONCE_FROM_A_PEER)
        )
        with ExitStack() as until_read:
            async with AsyncExitStack() as turn:
                await turn.enter_async_context(own)
                await turn.enter_async_context(self._turns)
                reading = asyncio.ensure_future(context.read())
                until_read.callback(reading.cancel)
                await asyncio.wait([reading], timeout=_PATIENCE)
            if not reading.done():
                until_read.enter_context(claim.holding(MAX_MESSAGE_BYTES))
                await asyncio.wait([reading], timeout=MAX_SECONDS_STALLED)
            if not reading.done():
                message = f"the request did not arrive within {MAX_SECONDS_STALLED} s"
                raise RequestError(message, grpc.StatusCode.DEADLINE_EXCEEDED)
        if not isinstance(data := reading.result(), bytes):
            limit = f"the limit of {MAX_MESSAGE_BYTES >> 20} MiB"
            raise RequestError(f"the request is missing, or is over {limit}")
        claim.grow(COPIES * len(data))
        return data


async def _parse(data: bytes, path: str, handler: Any) -> object:
    method = descriptor_pool.Default().FindMethodByName(path[1:].replace("/", "."))
    hold(await aside_if_large(weigh, data, method.input_type))
    try:
        return handler.request_deserializer(data)
    except DecodeError as error:
        raise RequestError(f"the request is not valid: {error}") from None
