"""What LLM returns, in the shapes that vLLM's users know."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from shardline_protos import inference_pb2 as api


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # among the alternatives, from 1; None if the token is not one of them


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"
    stop_reason: str | int | None  # which of the request's stop strings or stop tokens ended it
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    tool_calls: list[api.ToolCall]
    reasoning: str | None = None  # the thought, which is left out of `text`


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # nothing predicts the first token
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


def join(responses: Iterable[api.GenerateResponse]) -> api.GenerateResponse:
    """A whole stream as one message."""
    whole, text, thought = api.GenerateResponse(), [], []
    calls: dict[int, api.ToolCall] = {}
    for response in responses:
        whole.MergeFrom(response)
        text.append(response.text)
        thought.append(response.reasoning)
        for piece in response.tool_calls:
            call = api.ToolCall(index=piece.index, id=piece.id, name=piece.name)
            calls.setdefault(piece.index, call).arguments += piece.arguments
    del whole.tool_calls[:]
    whole.tool_calls.extend(calls.values())
    whole.text, whole.reasoning = "".join(text), "".join(thought)
    return whole


def completion_output(
    index: int, whole: api.GenerateResponse, stop_token_ids: Container[int]
) -> CompletionOutput:
    last = whole.token_ids[-1]
    scored = whole.logprobs
    return CompletionOutput(
        index=index,
        text=whole.text,
        token_ids=list(whole.token_ids),
        finish_reason=api.FinishReason.Name(whole.finish_reason)
        .removeprefix("FINISH_REASON_")
        .lower(),
        stop_reason=whole.matched_stop or (last if last in stop_token_ids else None),
        logprobs=[by_token(entry) for entry in scored] or None,
        cumulative_logprob=sum(entry.logprob for entry in scored) if scored else None,
        tool_calls=list(whole.tool_calls),
        reasoning=whole.reasoning or None,
    )


def by_token(entry: api.TokenLogprobs) -> dict[int, Logprob]:
    top = {other.token_id: Logprob(other.logprob, rank) for rank, other in enumerate(entry.top, 1)}
    return {entry.token_id: Logprob(entry.logprob, None)} | top
