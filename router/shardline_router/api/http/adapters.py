"""vLLM's routes for loading and unloading LoRA adapters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from shardline_router.api.http.errors import ParamError
from shardline_router.api.http.parsing import Neutral, Shape, read_body
from shardline_router.errors import FieldError
from shardline_router.updates.updater import Updater


class LoadBody(Shape):
    neutral: ClassVar[Neutral] = {"is_3d_lora_weight": (False,)}

    lora_name: str
    """What requests will call it."""
    lora_path: str
    """A Hugging Face name, or a folder that the router and every shard can read."""
    load_inplace: bool = False
    """Whether it may replace an adapter of that name."""


class UnloadBody(Shape):
    lora_name: str
    lora_path: str = ""
    """Some clients send it. It has no effect."""


BODIES: dict[str, type[Shape]] = {
    "/v1/load_lora_adapter": LoadBody,
    "/v1/unload_lora_adapter": UnloadBody,
}


def add_adapter_routes(app: FastAPI, updater: Updater) -> None:
    @app.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    async def load_lora_adapter(request: Request) -> Response:
        """Returns once the adapter can be used. It needs --allow-runtime-updates."""
        body = await read_body(request, LoadBody)
        with _naming_params():
            await updater.load_adapter(body.lora_name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    async def unload_lora_adapter(request: Request) -> Response:
        """Streams that are using the adapter go on to their ends."""
        body = await read_body(request, UnloadBody)
        with _naming_params():
            updater.unload_adapter(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


@contextmanager
def _naming_params() -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        raise ParamError(error.field, error.complaint, error.code) from None
