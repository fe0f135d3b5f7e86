"""An answer as a response's items, and the events that build them."""

import itertools
import time
import uuid
from collections.abc import Mapping

from starlette.types import Send

from shardline_protos import inference_pb2 as api
from shardline_router.api.http.errors import describe
from shardline_router.api.http.parts import Json, Part, PartsReply
from shardline_router.api.responses.bodies import ResponsesBody
from shardline_router.errors import RequestError

_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_FAILURES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesReply(PartsReply):
    def __init__(
        self, body: ResponsesBody, model: str, namespaces: Mapping[str, str], send: Send
    ) -> None:
        super().__init__(body.stream, send)
        self._namespaces = namespaces
        asked = body.reasoning
        self._summarizing = bool(asked and (asked.summary or asked.generate_summary))
        self._unique = uuid.uuid4().hex
        self._numbers = itertools.count()
        self._response: Json = {
            "id": f"resp_{self._unique}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "completed_at": None,
            "previous_response_id": None,
            "background": False,
            "store": False,
            "truncation": "disabled",
            **body.model_dump(include=_ECHOED, by_alias=True),
        }

    def _begin(self, usage: api.Usage) -> None:
        self._tell("created", response=self._response)
        self._tell("in_progress", response=self._response)

    def _open(self, part: Part) -> None:
        item = self._item(part, "in_progress", [])
        self._tell("output_item.added", output_index=part.index, item=item)
        if part.kind != "call":
            self._tell_part(part, "added")

    def _extend(self, part: Part, text: str) -> None:
        self._tell_text(part, "delta", delta=text)

    def _close(self, part: Part) -> None:
        if part.kind == "call":
            self._tell_text(part, "done", name=self._called(part)["name"], arguments=part.text)
        else:
            self._tell_text(part, "done", text=part.text)
            self._tell_part(part, "done")
        item = self._item(part, "incomplete" if part.cut_short else "completed", [_content(part)])
        self._response["output"].append(item)
        self._tell("output_item.done", output_index=part.index, item=item)

    def _end(self, last: api.GenerateResponse) -> None:
        if last.finish_reason == api.FINISH_REASON_LENGTH:
            ending: Json = {"incomplete_details": {"reason": "max_output_tokens"}}
            self._conclude("incomplete", usage=_usage(last.usage), **ending)
        else:
            self._conclude("completed", usage=_usage(last.usage), completed_at=int(time.time()))

    def _break_off(self, error: RequestError) -> None:
        status, body = describe(error)
        # The documented event is flat, but the `openai` package raises only for a nested `error`.
        self._emit(body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)})
        code = _FAILURES.get(status, "server_error")
        self._conclude("failed", error={"code": code, "message": str(error)})

    def _whole(self) -> Json:
        return self._response

    def _conclude(self, status: str, **fields: object) -> None:
        self._response |= {"status": status, **fields}
        self._tell(status, response=self._response)

    def _tell(self, kind: str, **fields: object) -> None:
        self._emit({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def _tell_text(self, part: Part, stage: str, **fields: object) -> None:
        if part.kind == "text":
            fields["logprobs"] = []
        kind = "reasoning_summary_text" if self._is_summary(part) else _EVENTS[part.kind]
        self._tell(f"{kind}.{stage}", **self._place(part), **fields)

    def _tell_part(self, part: Part, stage: str) -> None:
        if self._is_summary(part):
            self._tell(f"reasoning_summary_part.{stage}", **self._place(part), part=_summary(part))
        else:
            self._tell(f"content_part.{stage}", **self._place(part), part=_content(part))

    def _is_summary(self, part: Part) -> bool:
        """Some clients show only summaries, and would show a thought twice if it streamed twice."""
        return self._summarizing and part.kind == "reasoning"

    def _place(self, part: Part) -> Json:
        place: Json = {"item_id": self._id(part), "output_index": part.index}
        index = "summary_index" if self._is_summary(part) else "content_index"
        return place if part.kind == "call" else place | {index: 0}

    def _id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._unique}{part.index:02x}"

    def _item(self, part: Part, status: str, content: list[Json]) -> Json:
        item: Json = {"id": self._id(part), "status": status}
        if part.kind == "reasoning":
            summary = [_summary(part)] if content and self._summarizing else []
            return item | {"type": "reasoning", "summary": summary, "content": content}
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        call = {"type": "function_call", "call_id": part.call_id, "arguments": part.text}
        return item | call | self._called(part)

    def _called(self, part: Part) -> Json:
        if namespace := self._namespaces.get(part.name):
            return {"namespace": namespace, "name": part.name.removeprefix(f"{namespace}.")}
        return {"name": part.name}


def _content(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}


def _summary(part: Part) -> Json:
    return {"type": "summary_text", "text": part.text}


def _usage(usage: api.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
