"""One request's way back to its client."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from grpc import StatusCode

from shardline_protos import inference_pb2 as api
from shardline_router.errors import RequestError
from shardline_router.request import Request
from shardline_router.scheduling.scheduler import NO_TOKEN, Output
from shardline_router.scheduling.sequence import Sequence
from shardline_router.text.detokenizer import Detokenizer, Spelling
from shardline_router.text.parsing import Parser, Parts
from shardline_router.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Times:
    """In nanoseconds since 1970, and 0 for what has not happened."""

    queued: int
    scheduled: int = 0
    first_token: int = 0
    ended: int = 0

    def stages(self) -> dict[str, tuple[int, int]]:
        """The start and end of each that it reached."""
        starts = {"queue": self.queued, "prefill": self.scheduled, "decode": self.first_token}
        ends = [self.scheduled, self.first_token, self.ended]
        return {
            name: (start, end or self.ended)
            for (name, start), end in zip(starts.items(), ends, strict=True)
            if start
        }


class Stream:
    """Output gathers in one unsent message, so a slow reader holds up nobody and costs little.

    A message always holds the text that its tokens released. A client that resumes with the tokens
    it has therefore also has exactly their text.
    """

    def __init__(self, request: Request, tokenizer: Tokenizer, max_unread_bytes: int) -> None:
        self.sequence = Sequence(request)
        self.times = Times(time.time_ns())
        self.new_tokens = 0
        self.finished = False
        self.outcome = "cancelled"  # unless it finishes
        self._max_unread_bytes = max_unread_bytes
        salt = f"{request.sampling.seed}/{len(request.prompt)}/".encode()
        self._parser = Parser(request.parsing, salt) if request.parsing else None
        self._parts = self._parser.parts if self._parser else Parts()
        self._detokenizer = Detokenizer(
            _spelling(request, tokenizer),
            request.stop,
            request.min_tokens,
            request.include_stop,
            hidden_bytes=_hidden_spelling(request, tokenizer),
            strip_spaces=request.strip_spaces,
        )
        self._unsent = api.GenerateResponse(seed=request.sampling.seed)
        self._unsent_bytes = 0
        self._token_ids: list[int] = []  # A list is far quicker to append to than a message.
        self._error: RequestError | None = None
        self._readable = asyncio.Event()
        self.wake = self._readable.set  # lets its reader have what has been pushed
        self._skip_resumed()

    @property
    def unread_bytes(self) -> int:
        return self._unsent_bytes

    def push(self, output: Output) -> None:
        reason = output.finish_reason
        if error := self._fault_in(output):
            self.fail(error)
            return
        if not self.new_tokens:
            self._unsent.prompt_logprobs.extend(self.sequence.prompt_scores)
            self._unsent_bytes += self._unsent.ByteSize()
        self.new_tokens += 1
        self._token_ids.append(output.token_id)
        if output.scores is not None:
            self._unsent.logprobs.append(output.scores)
            self._unsent_bytes += output.scores.ByteSize()
        text = self._detokenizer.feed(output.token_id, last=bool(reason))
        self._unsent_bytes += 4 + len(text)
        last = bool(reason or self._detokenizer.matched_stop)
        if self._parser:
            self._parser.feed(text, last)
        else:
            self._parts.text.append(text)
        if last:
            self._finish_if(reason)

    def fail(self, error: RequestError) -> None:
        self._error, self.finished = error, True
        if error.code != StatusCode.CANCELLED:
            self.outcome = "failed"
        self._readable.set()

    async def __aiter__(self) -> AsyncIterator[api.GenerateResponse]:
        while True:
            await self._readable.wait()
            self._readable.clear()
            response, self._unsent = self._unsent, api.GenerateResponse()
            response.token_ids.extend(self._token_ids)
            self._parts.move_to(response)
            self._token_ids, self._unsent_bytes = [], 0
            error = self._error
            if response.token_ids or response.finish_reason:
                yield response
            if error:
                raise error
            if response.finish_reason:
                return

    def _fault_in(self, output: Output) -> RequestError | None:
        if output.token_id == NO_TOKEN:
            return RequestError("no allowed token has a finite logit", StatusCode.INTERNAL)
        if self._unsent_bytes > self._max_unread_bytes:
            return RequestError(
                f"{self._unsent_bytes:,} bytes of output are unread; the limit is "
                f"{self._max_unread_bytes:,} (--max-unread-bytes)",
                StatusCode.RESOURCE_EXHAUSTED,
            )
        return None

    def _skip_resumed(self) -> None:
        sequence = self.sequence
        if resumed := sequence.request.resumed:
            reason = sequence.finish_reason()
            if self._parser:
                for count, token_id in enumerate(resumed, 1):
                    last = bool(reason) and count == len(resumed)
                    self._parser.feed(self._detokenizer.feed(token_id, last), last)
                    if self._detokenizer.matched_stop:
                        break
                self._parts.move_to(api.GenerateResponse())
            else:
                self._detokenizer.skip(resumed)
            # A last token comes with all the text that was held back, so none is owed for it.
            self._finish_if(reason)
        if self.finished:
            self._readable.set()

    def _finish_if(self, reason: api.FinishReason.ValueType) -> None:
        if reason := api.FINISH_REASON_STOP if self._detokenizer.matched_stop else reason:
            ended_itself = reason == api.FINISH_REASON_STOP and not self._detokenizer.matched_stop
            if ended_itself and self._parts.calls:
                reason = api.FINISH_REASON_TOOL_CALLS
            self.finished = True
            self.outcome = api.FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower()
            self._unsent.finish_reason = reason
            self._unsent.matched_stop = self._detokenizer.matched_stop
            self._unsent.usage.prompt_tokens = len(self.sequence.request.prompt)
            self._unsent.usage.completion_tokens = self._detokenizer.tokens
            self._unsent.usage.cached_tokens = self.sequence.cached_tokens
            if self._parser:
                self._unsent.usage.reasoning_tokens = self._parser.reasoning_tokens


def _spelling(request: Request, tokenizer: Tokenizer) -> Spelling:
    if request.skip_special_tokens:
        markers = request.parsing.format.markers if request.parsing else ()
        return tokenizer.token_bytes_showing(markers)
    hidden = frozenset() if request.include_stop else request.stop_token_ids
    plain, verbatim = tokenizer.token_bytes, tokenizer.token_bytes_verbatim
    return lambda token_id: (plain if token_id in hidden else verbatim)(token_id)


def _hidden_spelling(request: Request, tokenizer: Tokenizer) -> Spelling:
    """A token that ends the stream matches no stop string, so that the turn ends as it would."""
    ends, verbatim = request.stop_token_ids, tokenizer.token_bytes_verbatim
    return lambda token_id: b"" if token_id in ends else verbatim(token_id)
