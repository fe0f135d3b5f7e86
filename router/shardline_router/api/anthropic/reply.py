"""An answer as a message's blocks, and the events that build them."""

import json
import uuid
from contextlib import suppress

from pydantic_core import from_json
from starlette.types import Send

from shardline_protos import inference_pb2 as api
from shardline_router.api.anthropic import signatures
from shardline_router.api.anthropic.bodies import CountBody
from shardline_router.api.http.errors import ANTHROPIC_PATH, describe
from shardline_router.api.http.parts import Json, Part, PartsReply
from shardline_router.errors import RequestError


class MessagesReply(PartsReply):
    """Clients parse a tool's input as it arrives, and fail if it is not JSON. So it is held until
    it is whole, unless the tool asks for it eagerly."""

    def __init__(self, body: CountBody, model: str, prompt_tokens: int, send: Send) -> None:
        super().__init__(body.stream, send)
        self._max_tokens, self._prompt_tokens = body.max_tokens, prompt_tokens
        self._hides_thoughts = body.thinking.display == "omitted"
        self._eager = {tool.name for tool in body.tools if tool.eager_input_streaming}
        self._message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _begin(self, usage: api.Usage) -> None:
        so_far = self._usage(api.Usage(cached_tokens=usage.cached_tokens))
        self._emit({"type": "message_start", "message": self._message | {"usage": so_far}})

    def _open(self, part: Part) -> None:
        block: Json
        if part.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif part.kind == "text":
            block = {"type": "text", "text": ""}
        else:
            block = {"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}}
        self._message["content"].append(block)
        self._emit({"type": "content_block_start", "index": part.index, "content_block": block})

    def _extend(self, part: Part, text: str) -> None:
        if part.kind == "text":
            self._tell(part, "text_delta", text=text)
        elif part.kind == "reasoning" and not self._hides_thoughts:
            self._tell(part, "thinking_delta", thinking=text)
        elif part.name in self._eager:
            self._tell(part, "input_json_delta", partial_json=text)

    def _close(self, part: Part) -> None:
        block = self._message["content"][part.index]
        if part.kind == "text":
            block["text"] = part.text
        elif part.kind == "reasoning":
            block["thinking"] = "" if self._hides_thoughts else part.text
            block["signature"] = signatures.sign(part.text if self._hides_thoughts else "")
            self._tell(part, "signature_delta", signature=block["signature"])
        else:
            block["input"] = _input(part)
            if part.name not in self._eager:
                whole = json.dumps(block["input"], ensure_ascii=False)
                self._tell(part, "input_json_delta", partial_json=whole)
        self._emit({"type": "content_block_stop", "index": part.index})

    def _end(self, last: api.GenerateResponse) -> None:
        ending = {"stop_reason": self._reason(last), "stop_sequence": last.matched_stop or None}
        usage = self._usage(last.usage)
        self._message |= {**ending, "usage": usage}
        self._emit({"type": "message_delta", "delta": ending, "usage": usage})
        self._emit({"type": "message_stop"})

    def _break_off(self, error: RequestError) -> None:
        _, body = describe(error, ANTHROPIC_PATH)
        self._emit(body)

    def _whole(self) -> Json:
        return self._message

    def _tell(self, part: Part, kind: str, **fields: str) -> None:
        delta = {"type": kind, **fields}
        self._emit({"type": "content_block_delta", "index": part.index, "delta": delta})

    def _reason(self, last: api.GenerateResponse) -> str:
        if last.finish_reason == api.FINISH_REASON_LENGTH:
            spent = last.usage.completion_tokens == self._max_tokens
            return "max_tokens" if spent else "model_context_window_exceeded"
        if last.finish_reason == api.FINISH_REASON_TOOL_CALLS:
            return "tool_use"
        return "stop_sequence" if last.matched_stop else "end_turn"

    def _usage(self, usage: api.Usage) -> Json:
        """Here the three kinds of input add up to the prompt."""
        return {
            "input_tokens": self._prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _input(call: Part) -> Json:
    """It has to be an object. Other text is wrapped in one, which the client can refuse."""
    with suppress(ValueError):
        value = from_json(call.text or "{}", allow_partial=call.cut_short)
        json.dumps(value, allow_nan=False)
        if isinstance(value, dict):
            return value
    return {"INVALID_JSON": call.text}
