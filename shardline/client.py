"""Clients of a running server. If its router dies, they reconnect and resume each stream."""

import asyncio
import ssl
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import grpc
from pydantic import ValidationError

from shardline.errors import RequestError
from shardline.proxies import is_local
from shardline.resuming import Attempts, Patience, Resumption
from shardline.sampling_params import Conversation, Prompt, SamplingParams
from shardline.settings import ClientSettings, describe
from shardline_protos import inference_pb2 as api
from shardline_protos.inference_pb2_grpc import InferenceServiceStub
from shardline_router.api.tls import read_certificates, read_identity
from shardline_router.errors import StartError

if TYPE_CHECKING:
    from shardline_protos.inference_pb2_grpc import InferenceServiceAsyncStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # A frozen or unplugged router closes nothing, so only a ping can find it out.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]

In = TypeVar("In")
Out = TypeVar("Out")
Responses = Generator[api.GenerateResponse, None, None]
AsyncResponses = AsyncGenerator[api.GenerateResponse, None]


class Client:
    """Thread-safe. Closing a stream's generator, or dropping it, cancels its request.

    A call waits `connect_timeout` seconds for a router that has never answered this client, and
    `reconnect_timeout` for one that has. A proxy in the environment is used unless the address is
    local or `use_proxy` is false. `access` is `api_key` and the TLS options, the fields of
    ClientSettings. The methods' keyword options are fields of SamplingParams.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        connect_timeout: float = 5,
        reconnect_timeout: float = 60,
        use_proxy: bool = True,
        **access: Any,
    ) -> None:
        self._patience = Patience(address, connect_timeout, reconnect_timeout)
        self._channel, self._metadata = _dial(grpc, address, use_proxy, access)
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Responses:
        return self.stream(_merge(params, options).request(prompt), timeout=timeout)

    def chat(
        self,
        messages: Conversation,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> Responses:
        return self.stream(_merge(params, options).request(messages=messages), timeout=timeout)

    def stream(self, request: api.GenerateRequest, *, timeout: float | None = None) -> Responses:
        resumption = Resumption(request, self._patience, timeout)
        while True:
            call = self._stub.Generate(
                resumption.request, timeout=resumption.timeout, metadata=self._metadata
            )
            try:
                yield from map(resumption.take, call)
                return
            except grpc.RpcError as error:
                if resumption.finished:
                    return
                time.sleep(resumption.pause_after(error))
            finally:
                call.cancel()

    def status(self, *, timeout: float | None = None) -> api.GetStatusResponse:
        return self._call(self._stub.GetStatus, api.GetStatusRequest(), timeout)

    def tokenize(self, text: str | Conversation, params: SamplingParams | None = None) -> list[int]:
        return list(self._call(self._stub.Tokenize, _tokenize_request(text, params)).token_ids)

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        request = api.DetokenizeRequest(
            token_ids=token_ids, skip_special_tokens=skip_special_tokens
        )
        return self._call(self._stub.Detokenize, request).text

    def trace(self, seconds: float) -> Generator[api.Interval, None, None]:
        """What the router and its shards do in the next seconds. It is not resumed."""
        call = self._stub.Trace(api.TraceRequest(seconds=seconds), metadata=self._metadata)
        try:
            for response in call:
                yield from response.intervals
        except grpc.RpcError as error:
            raise RequestError(error.code(), error.details() or "") from None
        finally:
            call.cancel()

    def load_lora_adapter(self, name: str, path: str, *, replace: bool = False) -> None:
        """Returns once it can be used. Like the next two, it needs --allow-runtime-updates."""
        request = api.LoadLoraAdapterRequest(lora_name=name, lora_path=path, load_inplace=replace)
        self._call(self._stub.LoadLoraAdapter, request)

    def unload_lora_adapter(self, name: str) -> None:
        self._call(self._stub.UnloadLoraAdapter, api.UnloadLoraAdapterRequest(lora_name=name))

    def reload(self, model: str, *, revision: str = "") -> api.Weights:
        """Returns once every group has these weights."""
        request = api.ReloadRequest(model=model, revision=revision)
        response = self._call(self._stub.Reload, request)
        return response.weights

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[In, Out]",
        request: In,
        timeout: float | None = None,
    ) -> Out:
        attempts = Attempts(self._patience, timeout)
        while True:
            try:
                response = method(request, timeout=attempts.timeout, metadata=self._metadata)
            except grpc.RpcError as error:
                time.sleep(attempts.pause_after(error))
            else:
                attempts.succeeded()
                return response


class AsyncClient:
    """Client, for asyncio. Make it inside the event loop that will use it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        connect_timeout: float = 5,
        reconnect_timeout: float = 60,
        use_proxy: bool = True,
        **access: Any,
    ) -> None:
        self._patience = Patience(address, connect_timeout, reconnect_timeout)
        self._channel, self._metadata = _dial(grpc.aio, address, use_proxy, access)
        self._stub = cast("InferenceServiceAsyncStub", InferenceServiceStub(self._channel))

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncResponses:
        return self.stream(_merge(params, options).request(prompt), timeout=timeout)

    def chat(
        self,
        messages: Conversation,
        params: SamplingParams | None = None,
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncResponses:
        return self.stream(_merge(params, options).request(messages=messages), timeout=timeout)

    async def stream(
        self, request: api.GenerateRequest, *, timeout: float | None = None
    ) -> AsyncResponses:
        resumption = Resumption(request, self._patience, timeout)
        while True:
            call = self._stub.Generate(
                resumption.request, timeout=resumption.timeout, metadata=self._metadata
            )
            try:
                async for response in call:
                    yield resumption.take(response)
                return
            except grpc.RpcError as error:
                if resumption.finished:
                    return
                await asyncio.sleep(resumption.pause_after(error))
            finally:
                call.cancel()

    async def status(self, *, timeout: float | None = None) -> api.GetStatusResponse:
        return await self._call(self._stub.GetStatus, api.GetStatusRequest(), timeout)

    async def tokenize(
        self, text: str | Conversation, params: SamplingParams | None = None
    ) -> list[int]:
        response = await self._call(self._stub.Tokenize, _tokenize_request(text, params))
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        request = api.DetokenizeRequest(
            token_ids=token_ids, skip_special_tokens=skip_special_tokens
        )
        response = await self._call(self._stub.Detokenize, request)
        return response.text

    async def load_lora_adapter(self, name: str, path: str, *, replace: bool = False) -> None:
        """Returns once it can be used. Like the next two, it needs --allow-runtime-updates."""
        request = api.LoadLoraAdapterRequest(lora_name=name, lora_path=path, load_inplace=replace)
        await self._call(self._stub.LoadLoraAdapter, request)

    async def unload_lora_adapter(self, name: str) -> None:
        await self._call(self._stub.UnloadLoraAdapter, api.UnloadLoraAdapterRequest(lora_name=name))

    async def reload(self, model: str, *, revision: str = "") -> api.Weights:
        """Returns once every group has these weights."""
        request = api.ReloadRequest(model=model, revision=revision)
        response = await self._call(self._stub.Reload, request)
        return response.weights

    async def close(self) -> None:
        await self._channel.close(grace=None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[In, Out]",
        request: In,
        timeout: float | None = None,
    ) -> Out:
        attempts = Attempts(self._patience, timeout)
        while True:
            try:
                response = await method(request, timeout=attempts.timeout, metadata=self._metadata)
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.pause_after(error))
            else:
                attempts.succeeded()
                return response


def _dial(
    flavour: ModuleType, address: str, use_proxy: bool, access: dict[str, Any]
) -> tuple[Any, tuple[tuple[str, str], ...]]:
    """A channel of `grpc` or `grpc.aio`, and the metadata that its calls must carry."""
    try:
        settings = ClientSettings(**access)
        credentials = _credentials(settings) if settings.uses_tls else None
    except ValidationError as error:
        field, fault = describe(error)
        if field not in ClientSettings.model_fields:
            raise TypeError(f"a client does not take the argument {field!r}") from None
        raise ValueError(f"{field} {fault}") from None
    except StartError as error:
        raise ValueError(str(error)) from None

    # Not call credentials, which gRPC sends only over its own TLS, and so not through a mesh.
    key, name = settings.api_key, settings.tls_server_name
    metadata = (("authorization", f"Bearer {key.get_secret_value()}"),) if key else ()
    options = [*_OPTIONS, ("grpc.enable_http_proxy", int(use_proxy and not is_local(address)))]
    if credentials is None:
        return flavour.insecure_channel(address, options), metadata
    naming = [("grpc.ssl_target_name_override", name)] if name else []
    return flavour.secure_channel(address, credentials, [*options, *naming]), metadata


def _credentials(settings: ClientSettings) -> grpc.ChannelCredentials:
    authorities = read_certificates(settings.tls_ca, "--tls-ca") if settings.tls_ca else None
    identity = read_identity(
        settings.tls_client_cert,
        "--tls-client-cert",
        settings.tls_client_key,
        "--tls-client-key",
        into=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    return grpc.ssl_channel_credentials(authorities, *identity or ())


def _merge(params: SamplingParams | None, options: dict[str, Any]) -> SamplingParams:
    return replace(params or SamplingParams(max_tokens=None), **options)


def _tokenize_request(
    text: str | Conversation, params: SamplingParams | None
) -> api.TokenizeRequest:
    params = _merge(params, {"n": 1, "best_of": None})
    if isinstance(text, str):
        return api.TokenizeRequest(
            prompt=text,
            truncate_prompt_tokens=params.truncate_prompt_tokens,
            max_tokens=params.max_tokens,
        )
    chat = params.request(messages=text)
    shared = api.TokenizeRequest.DESCRIPTOR.fields_by_name
    return api.TokenizeRequest(
        **{field.name: value for field, value in chat.ListFields() if field.name in shared}
    )
