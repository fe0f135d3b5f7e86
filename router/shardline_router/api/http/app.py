"""The routes."""

import time
from typing import Any

from fastapi import FastAPI
from prometheus_client import generate_latest
from pydantic.json_schema import models_json_schema
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from shardline_router.api import validation
from shardline_router.api.anthropic.bodies import CountBody, MessagesBody
from shardline_router.api.anthropic.exchange import MessagesExchange
from shardline_router.api.http import adapters
from shardline_router.api.http.body import BodyReader
from shardline_router.api.http.errors import ParamError, add_error_handlers
from shardline_router.api.http.generation import Generation
from shardline_router.api.http.parsing import Shape, read_body
from shardline_router.api.openai import translation
from shardline_router.api.openai.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from shardline_router.api.openai.cards import model_cards
from shardline_router.api.openai.formats import ChatFormat, CompletionFormat
from shardline_router.api.openai.logprobs import Vocabulary
from shardline_router.api.openai.replies import CompletionExchange
from shardline_router.api.responses.bodies import ResponsesBody
from shardline_router.api.responses.exchange import ResponsesExchange
from shardline_router.engine import Engine
from shardline_router.errors import FieldError
from shardline_router.memory import aside_if_large, hold
from shardline_router.updates.updater import Updater

_BODIES: dict[str, type[Shape]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    **adapters.BODIES,
}


def create_app(engine: Engine, updater: Updater) -> FastAPI:
    app = _DocumentedApp(
        title="Shardline",
        summary="OpenAI's and Anthropic's APIs for generating text, with vLLM's usual additions.",
        version="v1",
        redoc_url=None,
        # A request has one span, shardline.request, whichever API it came by.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.bodies, app.state.model = BodyReader(), engine.model
    add_error_handlers(app)
    adapters.add_adapter_routes(app, updater)
    model, started = engine.model, int(time.time())
    vocabulary = Vocabulary(model.tokenizer)

    def card_of(name: str) -> dict[str, Any]:
        try:
            model.adapter(name)
        except FieldError as error:
            raise ParamError(error.field, error.complaint, error.code) from None
        cards = model_cards(model, started)
        return next(card for card in cards if card["id"] == (name or model.name))

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        """Continues a conversation. With `stream`, the answer is server-sent events."""
        with engine.monitor.counting_refusals():
            body = await read_body(request, ChatBody)
            return Generation(engine, CompletionExchange(ChatFormat(body, vocabulary)))

    @app.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        """Continues texts or lists of token ids. With `stream`, as server-sent events."""
        with engine.monitor.counting_refusals():
            body = await read_body(request, CompletionBody)
            return Generation(engine, CompletionExchange(CompletionFormat(body, vocabulary)))

    @app.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        """OpenAI's Responses API. Nothing is stored, so `input` holds the whole conversation."""
        with engine.monitor.counting_refusals():
            body = await read_body(request, ResponsesBody)
            return Generation(engine, await aside_if_large(ResponsesExchange, body))

    @app.post("/v1/messages")
    async def create_message(request: Request) -> Response:
        """Anthropic's Messages API."""
        with engine.monitor.counting_refusals():
            body = await read_body(request, MessagesBody)
            return Generation(engine, await aside_if_large(MessagesExchange, body))

    @app.post("/v1/messages/count_tokens")
    async def count_message_tokens(request: Request) -> Response:
        """Counts the tokens that a message would start from."""
        exchange = await aside_if_large(MessagesExchange, await read_body(request, CountBody))
        card_of(exchange.model)
        try:
            given = await aside_if_large(exchange.tokenize_request)
            tokens = await validation.tokenize(given, model)
        except FieldError as error:
            raise exchange.renamed(error) from None
        return JSONResponse({"input_tokens": len(tokens)})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": model_cards(model, started)})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return JSONResponse(card_of(name)) if name else await list_models()

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        """Returns the tokens that a completion of `prompt` or `messages` would start from."""
        body = await read_body(request, TokenizeBody)
        card = card_of(body.model)
        given = await aside_if_large(translation.tokenize_request, body)
        tokens = await validation.tokenize(given, model)
        answer = {"count": len(tokens), "max_model_len": card["max_model_len"], "tokens": tokens}
        if body.return_token_strs:
            names = {each: (await vocabulary.token(each)).name for each in {*tokens}}
            answer["token_strs"] = await aside_if_large(lambda: [names[each] for each in tokens])
        return _long_answer(answer)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        """Returns the text of `tokens`, special ones included."""
        body = await read_body(request, DetokenizeBody)
        card_of(body.model)  # Any served name will do.
        text = await validation.detokenize("tokens", body.tokens, False, model)
        return _long_answer({"prompt": text})

    @app.head("/health", include_in_schema=False)
    @app.get("/health", response_class=PlainTextResponse)
    async def health() -> Response:
        """200 while a group is ready and the router is not draining, and otherwise 503."""
        return PlainTextResponse(f"{engine.health}\n", 200 if engine.serving else 503)

    @app.head("/live", include_in_schema=False)
    @app.get("/live", response_class=PlainTextResponse)
    async def live() -> Response:
        """200 while the router's loop turns."""
        return PlainTextResponse("ok\n")

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        text = generate_latest(engine.monitor.metrics.registry)
        return PlainTextResponse(text, media_type="text/plain; version=0.0.4")

    return app


def _long_answer(answer: dict[str, Any]) -> Response:
    hold(len(body := to_json(answer)))
    return Response(body, media_type="application/json")


class _DocumentedApp(FastAPI):
    """The routes read their own bodies, to bound them, so FastAPI has to be told their shapes."""

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        references, schemas = models_json_schema(
            [(shape, "validation") for shape in _BODIES.values()],
            ref_template="#/components/schemas/{model}",
        )
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        for path, shape in _BODIES.items():
            content = {"application/json": {"schema": references[shape, "validation"]}}
            document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
        return document
