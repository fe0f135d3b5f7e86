"""One request's way back to its client."""

import asyncio
from collections.abc import AsyncIterator, Callable

from opentelemetry import trace

from shardline_protos import inference_pb2 as api
from shardline_router.errors import RequestError
from shardline_router.request import Request
from shardline_router.scheduling.scheduler import Output
from shardline_router.scheduling.sequence import Sequence
from shardline_router.text.detokenizer import Detokenizer


class Stream:
    """Output gathers in one unsent message, so a slow reader holds up nobody and costs little.

    A message always holds the text that its tokens released. A client that resumes with the tokens
    it has therefore also has exactly their text.
    """

    def __init__(self, request: Request, token_bytes: Callable[[int], bytes]) -> None:
        self.sequence = Sequence(request)
        self.span = trace.get_current_span()
        self.finished = False
        self._detokenizer = Detokenizer(token_bytes, request.stop, request.min_tokens)
        self._unsent = api.GenerateResponse(seed=request.sampling.seed)
        self._text: list[str] = []
        self._error: RequestError | None = None
        self._readable = asyncio.Event()
        self._skip_resumed()

    def push(self, output: Output) -> None:
        sequence, reason = self.sequence, output.finish_reason
        if self._detokenizer.tokens == len(sequence.request.resumed):
            self._unsent.prompt_logprobs.extend(sequence.prompt_scores)
        self._unsent.token_ids.append(output.token_id)
        if output.scores is not None:
            self._unsent.logprobs.append(output.scores)
        self._text.append(self._detokenizer.feed(output.token_id, last=bool(reason)))
        self._finish_if(reason)
        self._readable.set()

    def fail(self, error: RequestError) -> None:
        self._error, self.finished = error, True
        self._readable.set()

    async def __aiter__(self) -> AsyncIterator[api.GenerateResponse]:
        while True:
            await self._readable.wait()
            self._readable.clear()
            response, self._unsent = self._unsent, api.GenerateResponse()
            response.text, self._text = "".join(self._text), []
            error = self._error
            if response.token_ids or response.finish_reason:
                yield response
            if error:
                raise error
            if response.finish_reason:
                return

    def _skip_resumed(self) -> None:
        sequence = self.sequence
        if sequence.request.resumed:
            self._detokenizer.skip(sequence.request.resumed)
            # A last token comes with all the text that was held back, so none is owed for it.
            self._finish_if(sequence.finish_reason())
        if self.finished:
            self._readable.set()

    def _finish_if(self, reason: api.FinishReason.ValueType) -> None:
        if reason := api.FINISH_REASON_STOP if self._detokenizer.matched_stop else reason:
            self.finished = True
            self._unsent.finish_reason = reason
            self._unsent.matched_stop = self._detokenizer.matched_stop
            self._unsent.usage.prompt_tokens = len(self.sequence.request.prompt)
            self._unsent.usage.completion_tokens = self._detokenizer.tokens
            self._unsent.usage.cached_tokens = self.sequence.cached_tokens
