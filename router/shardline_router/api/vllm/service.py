"""vllm.grpc.engine.VllmEngine."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass
from smg_grpc_proto import vllm_engine_pb2 as vllm  # type: ignore[import-untyped]

from shardline_protos import PAGE_TOKENS
from shardline_router.api.fan_out import FanOut, HeldLogprobs
from shardline_router.api.service import Context, errors_as_status, metadata_of
from shardline_router.api.vllm.requests import translate
from shardline_router.api.vllm.responses import Choice
from shardline_router.engine import Engine
from shardline_router.errors import RequestError
from shardline_router.memory import aside_if_large
from shardline_router.stream import Stream

_SERVICE = vllm.DESCRIPTOR.services_by_name["VllmEngine"]


def add_vllm_service(engine: Engine, server: grpc.aio.Server) -> str:
    """Returns the service's name. Methods that we lack get gRPC's own UNIMPLEMENTED."""
    service, handlers = VllmService(engine), {}
    for method in _SERVICE.methods:
        if behaviour := getattr(service, method.name, None):
            handler: Any = grpc.unary_unary_rpc_method_handler
            if method.server_streaming:
                handler = grpc.unary_stream_rpc_method_handler
            handlers[method.name] = handler(
                behaviour,
                GetMessageClass(method.input_type).FromString,
                GetMessageClass(method.output_type).SerializeToString,
            )
    name: str = _SERVICE.full_name
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
    return name


class VllmService:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._started = time.monotonic()
        self._running: dict[str, set[FanOut]] = {}  # Clients choose the ids, so they may repeat.

    async def Generate(self, given: vllm.GenerateRequest, context: Context) -> None:
        engine = self._engine
        async with errors_as_status(context):
            with engine.monitor.call(metadata_of(context), chat=False) as call:
                fan_out = FanOut(engine, call)
                with self._abortable(given.request_id, fan_out):
                    with engine.preparing():
                        ours = await aside_if_large(translate, given, engine.model)
                        await fan_out.add(ours, given.sampling_params.n or 1)
                    await _answer(fan_out, given.stream, context)

    async def Abort(self, given: vllm.AbortRequest, _: Context) -> vllm.AbortResponse:
        for request_id in given.request_ids:
            for fan_out in self._running.get(request_id, ()):
                fan_out.abort()
        return vllm.AbortResponse()

    async def HealthCheck(self, _: object, __: Context) -> vllm.HealthCheckResponse:
        return vllm.HealthCheckResponse(healthy=self._engine.serving, message=self._engine.health)

    async def GetModelInfo(self, _: object, __: Context) -> vllm.GetModelInfoResponse:
        model = self._engine.model
        config = json.loads(model.spec.config_json)
        defaults = MessageToDict(model.default_sampling, preserving_proto_field_name=True)
        return vllm.GetModelInfoResponse(
            model_path=model.spec.source,
            tokenizer_path=model.tokenizer_source,
            served_model_name=model.name,
            is_generation=True,
            max_context_length=model.spec.max_model_len,
            max_req_input_len=model.spec.max_model_len - 1,
            vocab_size=model.vocab_size,
            model_type=config.get("model_type"),
            architectures=config.get("architectures"),
            eos_token_ids=sorted(model.end_token_ids),
            pad_token_id=config.get("pad_token_id"),
            bos_token_id=config.get("bos_token_id"),
            default_sampling_params_json=json.dumps(defaults),
        )

    async def GetServerInfo(self, _: object, __: Context) -> vllm.GetServerInfoResponse:
        return vllm.GetServerInfoResponse(
            server_type="vllm-grpc",  # the protocol, to a gateway
            active_requests=self._engine.open_streams,
            uptime_seconds=time.monotonic() - self._started,
            data_parallel_size=1,  # The router picks the group itself.
            block_size=PAGE_TOKENS,
        )

    @contextmanager
    def _abortable(self, request_id: str, fan_out: FanOut) -> Iterator[None]:
        with_this_id = self._running.setdefault(request_id, set())
        with_this_id.add(fan_out)
        try:
            yield
        finally:
            with_this_id.remove(fan_out)
            if not with_this_id:
                del self._running[request_id]


async def _answer(fan_out: FanOut, streaming: bool, context: Context) -> None:
    writing = asyncio.Lock()  # gRPC takes one write at a time
    logprobs = HeldLogprobs()  # Even a streamed choice ends with a summary that repeats them.

    async def write(response: vllm.GenerateResponse) -> None:
        async with writing:
            await context.write(response)

    async def read(index: int, stream: Stream) -> None:
        choice = Choice(index, fan_out.requests[index])
        try:
            async for response in stream:
                logprobs.add(response)
                choice.add(response)
                if streaming:
                    await write(choice.chunk(response))
        except RequestError as error:
            if error.code != grpc.StatusCode.CANCELLED:
                raise
        await write(choice.complete())

    with fan_out.running():
        if len(fan_out.requests) > 1:
            # If a choice's failure cut another's first write short, gRPC would send no status.
            await context.send_initial_metadata(())
        await fan_out.relay(read)
