"""Translates one of our streams into vLLM's chunks, and the summary that follows them."""

from collections.abc import Sequence
from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as vllm  # type: ignore[import-untyped]

from shardline_protos import inference_pb2 as api
from shardline_router.request import Request

# Only an abort leaves a stream with no reason of its own.
_FINISH_REASONS = {api.FINISH_REASON_STOP: "stop", api.FINISH_REASON_LENGTH: "length"}


class Choice:
    """One of a request's `n` outputs."""

    def __init__(self, index: int, request: Request) -> None:
        self._index, self._request = index, request
        self._whole = api.GenerateResponse()

    def add(self, response: api.GenerateResponse) -> None:
        self._whole.MergeFrom(response)

    def chunk(self, response: api.GenerateResponse) -> vllm.GenerateResponse:
        fields = self._describe(response)
        return vllm.GenerateResponse(chunk={"token_ids": response.token_ids, **fields})

    def complete(self) -> vllm.GenerateResponse:
        whole = self._whole
        complete = vllm.GenerateComplete(
            output_ids=whole.token_ids,
            finish_reason=_FINISH_REASONS.get(whole.finish_reason, "abort"),
            **self._describe(whole),
        )
        last = whole.token_ids[-1] if whole.token_ids else None
        if whole.matched_stop:
            complete.matched_stop_str = whole.matched_stop
        elif whole.finish_reason == api.FINISH_REASON_STOP and last in self._request.stop_token_ids:
            complete.matched_token_id = last
        return vllm.GenerateResponse(complete=complete)

    def _describe(self, part: api.GenerateResponse) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "index": self._index,
            "prompt_tokens": len(self._request.prompt),
            "completion_tokens": len(part.token_ids),
            "cached_tokens": part.usage.cached_tokens,
        }
        if part.logprobs:
            fields["output_logprobs"] = vllm.OutputLogProbs(
                token_ids=part.token_ids,
                token_logprobs=[entry.logprob for entry in part.logprobs],
                top_logprobs=_alternatives(part.logprobs),
            )
        is_first = part.HasField("seed")
        if is_first and self._request.prompt_logprobs is not None:
            # vLLM has an empty entry for the first token, which nothing predicts.
            scores = part.prompt_logprobs
            fields["input_logprobs"] = vllm.InputLogProbs(
                token_ids=self._request.prompt,
                token_logprobs=[{}, *({"value": entry.logprob} for entry in scores)],
                top_logprobs=_alternatives([api.TokenLogprobs(), *scores]),
            )
        return fields


def _alternatives(entries: Sequence[api.TokenLogprobs]) -> list[vllm.TopLogProbs]:
    return [
        vllm.TopLogProbs(
            token_ids=[other.token_id for other in entry.top],
            values=[other.logprob for other in entry.top],
        )
        for entry in entries
    ]
