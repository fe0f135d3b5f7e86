"""Turns of blocks into the turns of the gRPC API."""

import json
import re
from collections.abc import Iterator

from shardline_protos import inference_pb2 as api
from shardline_router.api.anthropic import bodies, signatures
from shardline_router.api.http.errors import ParamError
from shardline_router.api.http.turns import join_turns

# Claude Code starts its system prompt with this. It differs each time, which defeats the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_SPEAKERS = {
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
}


def turns_of(body: bodies.CountBody) -> list[api.ChatMessage]:
    """If the last is the assistant's, it is a prefill, which the answer continues."""
    turns = list(join_turns(_pieces(body)))
    if turns and turns[-1].role == "assistant":
        if turns[-1].tool_calls:
            raise ParamError("messages", "ends with a tool_use block that has no tool_result")
        if not turns[-1].content:
            if turns[-1].reasoning:
                raise ParamError("messages", "ends with a thought; only text can be continued")
            turns.pop()
    if not turns:
        raise ParamError("messages", "has no content")
    return turns


def _pieces(body: bodies.CountBody) -> Iterator[api.ChatMessage]:
    if system := _BILLING_HEADER.sub("", _text(body.system)):
        yield api.ChatMessage(role="system", content=system)
    for index, turn in enumerate(body.messages):
        blocks = turn.content or ""
        if isinstance(blocks, str):
            yield api.ChatMessage(role=turn.role, content=blocks)
            continue
        for place, block in enumerate(blocks):
            if (speaker := _SPEAKERS.get(block.type, turn.role)) != turn.role:
                path = f"messages[{index}].content[{place}].type"
                raise ParamError(path, f"is {block.type}, which needs the role {speaker}")
        # Templates want results straight after their calls.
        for block in sorted(blocks, key=lambda block: block.type != "tool_result"):
            yield _piece(turn.role, block)


def _piece(role: str, block: bodies.Block) -> api.ChatMessage:
    match block:
        case bodies.TextBlock():
            return api.ChatMessage(role=role, content=block.text)
        case bodies.ThinkingBlock():
            thought = block.thinking or signatures.hidden_thought(block.signature)
            return api.ChatMessage(role=role, reasoning=thought)
        case bodies.RedactedBlock():
            return api.ChatMessage(role=role)
        case bodies.ToolUseBlock():
            arguments = json.dumps(block.input, ensure_ascii=False)
            call = api.ToolCall(id=block.id, name=block.name, arguments=arguments)
            return api.ChatMessage(role=role, tool_calls=[call])
        case bodies.ToolResultBlock():
            content = _text(block.content)
            if block.is_error and not content.startswith("Error"):  # Templates have no such flag.
                content = f"Error: {content}"
            return api.ChatMessage(role="tool", tool_call_id=block.tool_use_id, content=content)


def _text(content: str | list[bodies.TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)
