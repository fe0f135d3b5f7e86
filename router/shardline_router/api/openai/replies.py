"""The answer to either kind of completion: its choices, in chunks or whole."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

from shardline_protos import inference_pb2 as api
from shardline_router.api.fan_out import HeldLogprobs
from shardline_router.api.http.errors import ParamError, describe
from shardline_router.api.http.generation import Choice
from shardline_router.api.http.outlet import Outlet, event
from shardline_router.api.openai import translation
from shardline_router.api.openai.formats import ChatFormat, Format
from shardline_router.errors import FieldError, RequestError

_DONE = b"data: [DONE]\n\n"


class CompletionExchange:
    def __init__(self, form: Format) -> None:
        self.chat = isinstance(form, ChatFormat)
        self.model, self.n = form.body.model, form.body.n
        self._form = form

    def requests(self) -> Iterator[api.GenerateRequest]:
        return self._form.requests()

    def renamed(self, error: FieldError) -> FieldError:
        return translation.renamed(error, self._form.body)

    def reply(self, model: str, choices: list[Choice], send: Send) -> "ChoicesReply":
        kind = StreamedReply if self._form.body.stream else WholeReply
        return kind(self._form, model, choices, send)


class ChoicesReply:
    def __init__(self, form: Format, model: str, choices: list[Choice], send: Send) -> None:
        self._form, self._choices, self._outlet = form, choices, Outlet(send)
        self._envelope = {
            "id": f"{form.id_prefix}-{uuid.uuid4().hex}",
            "object": form.kind,
            "created": int(time.time()),
            "model": model,
        }
        self._preamble = form.preamble(choices[0].prompt)
        self._prompt_tokens = sum(len(choice.prompt) for choice in choices[:: form.body.n])
        self._completion_tokens = self._cached_tokens = self._reasoning_tokens = 0

    async def add(self, choice: Choice, response: api.GenerateResponse) -> None:
        if not self._form.keeps_output:
            response = _unsampled(response)
        self._completion_tokens += len(response.token_ids)
        if response.finish_reason:
            self._reasoning_tokens += response.usage.reasoning_tokens
            if choice.index % self._form.body.n == 0:  # A prompt counts once.
                self._cached_tokens += response.usage.cached_tokens
        await self._take(choice, response)

    async def finish(self) -> None:
        raise NotImplementedError

    async def fail(self, error: RequestError) -> None:
        """While no status has been sent, the error gets its own."""
        raise error

    async def _take(self, choice: Choice, response: api.GenerateResponse) -> None:
        raise NotImplementedError

    def _usage(self) -> dict[str, Any]:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        if isinstance(self._form, ChatFormat):
            usage["completion_tokens_details"] = {"reasoning_tokens": self._reasoning_tokens}
        return usage


class StreamedReply(ChoicesReply):
    def __init__(self, form: Format, model: str, choices: list[Choice], send: Send) -> None:
        super().__init__(form, model, choices, send)
        self._options = form.body.stream_options
        self._turn = asyncio.Lock()

    async def add(self, choice: Choice, response: api.GenerateResponse) -> None:
        async with self._turn:
            await super().add(choice, response)

    async def _take(self, choice: Choice, response: api.GenerateResponse) -> None:
        chunk = self._envelope | {"choices": [await self._form.render(choice, response)]}
        choice.begun = True
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        elif self._options.include_usage:
            chunk["usage"] = None
        if not self._outlet.started:
            chunk |= self._preamble
        await self._outlet.send_events(event(chunk))

    async def finish(self) -> None:
        chunk = self._envelope | {"choices": [], "usage": self._usage()}
        await self._end(event(chunk) if self._options.include_usage else b"")

    async def fail(self, error: RequestError) -> None:
        if not self._outlet.started:
            raise error
        _, body = describe(error)
        await self._end(event(body))

    async def _end(self, last_event: bytes) -> None:
        await self._outlet.send_events(last_event + _DONE, last=True)


class WholeReply(ChoicesReply):
    def __init__(self, form: Format, model: str, choices: list[Choice], send: Send) -> None:
        super().__init__(form, model, choices, send)
        self._wholes: dict[int, api.GenerateResponse] = defaultdict(api.GenerateResponse)
        self._texts: dict[int, list[str]] = defaultdict(list)
        self._thoughts: dict[int, list[str]] = defaultdict(list)
        self._rendered: dict[int, bytes] = {}
        self._logprobs = HeldLogprobs()

    async def _take(self, choice: Choice, response: api.GenerateResponse) -> None:
        try:
            self._logprobs.add(response)
        except FieldError as error:
            raise ParamError(error.field, f"{error.complaint}, or set stream") from None
        self._wholes[choice.index].MergeFrom(response)
        self._texts[choice.index].append(response.text)
        self._thoughts[choice.index].append(response.reasoning)
        if response.finish_reason:
            whole = self._wholes.pop(choice.index)
            whole.text = "".join(self._texts.pop(choice.index))
            whole.reasoning = "".join(self._thoughts.pop(choice.index))
            # Encoded one at a time, as a whole batch at once could stall other streams.
            self._rendered[choice.index] = to_json(await self._form.render(choice, whole))

    async def finish(self) -> None:
        rest = to_json(self._envelope | self._preamble | {"usage": self._usage()})
        choices = b",".join(self._rendered.pop(choice.index) for choice in self._choices)
        body = b'%b,"choices":[%b]}' % (rest.removesuffix(b"}"), choices)
        await self._outlet.send_whole(body)


def _unsampled(response: api.GenerateResponse) -> api.GenerateResponse:
    return api.GenerateResponse(
        prompt_logprobs=response.prompt_logprobs,
        usage=response.usage,
        finish_reason=api.FINISH_REASON_LENGTH,
    )
