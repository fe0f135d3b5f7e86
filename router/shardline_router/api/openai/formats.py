"""The two kinds of completion: what each asks of the engine, and how it words the answer."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from shardline_protos import inference_pb2 as api
from shardline_router.api.http.generation import Choice
from shardline_router.api.openai import translation
from shardline_router.api.openai.bodies import ChatBody, CompletionBody, GenerationBody
from shardline_router.api.openai.logprobs import CompletionLogprobs, Vocabulary, chat_logprobs

_FINISH_REASONS = {
    api.FINISH_REASON_STOP: "stop",
    api.FINISH_REASON_LENGTH: "length",
    api.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class Format(Protocol):
    @property
    def body(self) -> GenerationBody: ...

    @property
    def keeps_output(self) -> bool: ...

    id_prefix: str
    kind: str

    def requests(self) -> Iterator[api.GenerateRequest]:
        """One for each prompt."""

    def preamble(self, prompt: list[int]) -> dict[str, Any]:
        """What the answer, or its first chunk, has beside its choices."""

    async def render(self, choice: Choice, response: api.GenerateResponse) -> dict[str, Any]:
        """An item of `choices`: the next piece of it if streaming, or else all of it."""


class ChatFormat:
    id_prefix = "chatcmpl"
    keeps_output = True

    def __init__(self, body: ChatBody, vocabulary: Vocabulary) -> None:
        self.body = body
        self.kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._vocabulary = vocabulary

    def requests(self) -> Iterator[api.GenerateRequest]:
        yield translation.chat_request(self.body)

    def preamble(self, prompt: list[int]) -> dict[str, Any]:
        return {"prompt_token_ids": prompt} if self.body.return_token_ids else {}

    async def render(self, choice: Choice, response: api.GenerateResponse) -> dict[str, Any]:
        message: dict[str, Any] = {} if choice.begun else {"role": "assistant"}
        message["content"] = response.text
        if response.reasoning:
            message["reasoning"] = message["reasoning_content"] = response.reasoning
        if response.tool_calls:
            message["content"] = response.text or None
            calls = _call_pieces if self.body.stream else _calls
            message["tool_calls"] = calls(response.tool_calls)
        rendered = _choice(choice, response, self.body)
        rendered["delta" if self.body.stream else "message"] = message
        if self.body.logprobs:
            rendered["logprobs"] = await chat_logprobs(response.logprobs, self._vocabulary)
        return rendered


class CompletionFormat:
    id_prefix = "cmpl"
    kind = "text_completion"

    def __init__(self, body: CompletionBody, vocabulary: Vocabulary) -> None:
        self.body = body
        self.keeps_output = not translation.only_echoes(body)
        self._vocabulary = vocabulary
        self._prompts = translation.prompts(body)
        self._logprobs: dict[int, CompletionLogprobs] = {}

    def requests(self) -> Iterator[api.GenerateRequest]:
        return translation.completion_requests(self.body, self._prompts)

    def preamble(self, prompt: list[int]) -> dict[str, Any]:
        return {}

    async def render(self, choice: Choice, response: api.GenerateResponse) -> dict[str, Any]:
        echoing = self.body.echo and not choice.begun
        echo = await self._prompt_text(choice) if echoing else ""
        rendered = _choice(choice, response, self.body)
        rendered["text"] = echo + response.text
        if self.body.return_token_ids and not choice.begun:
            rendered["prompt_token_ids"] = choice.prompt
        if self.body.logprobs is not None:
            if not choice.begun:
                self._logprobs[choice.index] = CompletionLogprobs(self._vocabulary)
            logprobs = self._logprobs[choice.index]
            if echoing:
                await logprobs.add_prompt(echo, choice.prompt[0], response.prompt_logprobs)
            await logprobs.add_output(response.logprobs)
            rendered["logprobs"] = logprobs.take()
        return rendered

    async def _prompt_text(self, choice: Choice) -> str:
        prompt = self._prompts[choice.index // self.body.n]
        if isinstance(prompt, str) and self.body.truncate_prompt_tokens is None:
            return prompt
        return await self._vocabulary.tokenizer.decode(choice.prompt, False)


def _choice(choice: Choice, response: api.GenerateResponse, body: GenerationBody) -> dict[str, Any]:
    rendered: dict[str, Any] = {
        "index": choice.index,
        "logprobs": None,
        "finish_reason": _FINISH_REASONS.get(response.finish_reason),
    }
    if response.matched_stop:
        rendered["stop_reason"] = response.matched_stop
    if body.return_token_ids:
        rendered["token_ids"] = list(response.token_ids)
    return rendered


def _call_pieces(pieces: Iterable[api.ToolCall]) -> list[dict[str, Any]]:
    # Clients join every string that they are sent, so the id and the name must come only once.
    return [
        {"index": piece.index} | _call(piece, piece.arguments)
        if piece.name
        else {"index": piece.index, "function": {"arguments": piece.arguments}}
        for piece in pieces
    ]


def _calls(pieces: Iterable[api.ToolCall]) -> list[dict[str, Any]]:
    calls: dict[int, list[api.ToolCall]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return [_call(call[0], "".join(piece.arguments for piece in call)) for call in calls.values()]


def _call(first: api.ToolCall, arguments: str) -> dict[str, Any]:
    function = {"name": first.name, "arguments": arguments}
    return {"id": first.id, "type": "function", "function": function}
