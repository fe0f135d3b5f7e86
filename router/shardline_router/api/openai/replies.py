"""The two ways that an answer leaves: as server-sent events, or whole."""

import asyncio
import json
import time
import uuid
from collections import defaultdict
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Send

from shardline_protos import inference_pb2 as api
from shardline_router.api.fan_out import HeldLogprobs
from shardline_router.api.openai.errors import ParamError, describe
from shardline_router.api.openai.formats import Choice, Format
from shardline_router.errors import FieldError, RequestError

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Reply:
    def __init__(self, form: Format, model: str, choices: list[Choice], send: Send) -> None:
        self._form, self._choices, self._send = form, choices, send
        self._envelope = {
            "id": f"{form.id_prefix}-{uuid.uuid4().hex}",
            "object": form.kind,
            "created": int(time.time()),
            "model": model,
        }
        self._preamble = form.preamble(choices[0].prompt)
        self._prompt_tokens = sum(len(choice.prompt) for choice in choices[:: form.body.n])
        self._completion_tokens = self._cached_tokens = 0

    async def add(self, choice: Choice, response: api.GenerateResponse) -> None:
        self._completion_tokens += len(response.token_ids)
        if response.finish_reason and choice.index % self._form.body.n == 0:
            self._cached_tokens += response.usage.cached_tokens  # A prompt counts once.

    async def finish(self) -> None:
        raise NotImplementedError

    async def fail(self, error: RequestError) -> None:
        """While no status has been sent, the error gets its own."""
        raise error

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


class StreamedReply(Reply):
    """Sending waits for a slow client, whose output then gathers in its `Stream`."""

    def __init__(self, form: Format, model: str, choices: list[Choice], send: Send) -> None:
        super().__init__(form, model, choices, send)
        self._options = form.body.stream_options
        self._started = False
        self._turn = asyncio.Lock()

    async def add(self, choice: Choice, response: api.GenerateResponse) -> None:
        async with self._turn:
            await super().add(choice, response)
            chunk = self._envelope | {"choices": [await self._form.render(choice, response)]}
            choice.begun = True
            if self._options.continuous_usage_stats:
                chunk["usage"] = self._usage()
            elif self._options.include_usage:
                chunk["usage"] = None
            if not self._started:
                await self._send(_start(_EVENT_HEADERS))
                self._started = True
                chunk |= self._preamble
            await self._send(_part(_event(chunk), last=False))

    async def finish(self) -> None:
        chunk = self._envelope | {"choices": [], "usage": self._usage()}
        await self._end(_event(chunk) if self._options.include_usage else b"")

    async def fail(self, error: RequestError) -> None:
        if not self._started:
            raise error
        _, body = describe(error)
        await self._end(_event(body))

    async def _end(self, event: bytes) -> None:
        await self._send(_part(event + b"data: [DONE]\n\n", last=True))


class WholeReply(Reply):
    def __init__(self, form: Format, model: str, choices: list[Choice], send: Send) -> None:
        super().__init__(form, model, choices, send)
        self._wholes: dict[int, api.GenerateResponse] = defaultdict(api.GenerateResponse)
        self._texts: dict[int, list[str]] = defaultdict(list)
        self._rendered: dict[int, bytes] = {}
        self._logprobs = HeldLogprobs()

    async def add(self, choice: Choice, response: api.GenerateResponse) -> None:
        await super().add(choice, response)
        try:
            self._logprobs.add(response)
        except FieldError as error:
            raise ParamError(error.field, f"{error.complaint}, or set stream") from None
        self._wholes[choice.index].MergeFrom(response)
        self._texts[choice.index].append(response.text)
        if response.finish_reason:
            whole = self._wholes.pop(choice.index)
            whole.text = "".join(self._texts.pop(choice.index))
            # Encoded one at a time, as a whole batch at once could stall other streams.
            self._rendered[choice.index] = to_json(await self._form.render(choice, whole))

    async def finish(self) -> None:
        rest = to_json(self._envelope | self._preamble | {"usage": self._usage()})
        choices = b",".join(self._rendered.pop(choice.index) for choice in self._choices)
        body = b'%b,"choices":[%b]}' % (rest.removesuffix(b"}"), choices)
        await self._send(_start(Response(body, media_type="application/json").raw_headers))
        await self._send(_part(body, last=True))


def _event(payload: dict[str, Any]) -> bytes:
    data = to_json(payload)
    if not data.isascii():  # Some clients split lines at U+2028 and the like, unless it is escaped.
        data = json.dumps(payload, separators=(",", ":")).encode()
    return b"data: %b\n\n" % data


def _start(headers: list[tuple[bytes, bytes]]) -> dict[str, Any]:
    return {"type": "http.response.start", "status": 200, "headers": headers}


def _part(body: bytes, last: bool) -> dict[str, Any]:
    return {"type": "http.response.body", "body": body, "more_body": not last}
