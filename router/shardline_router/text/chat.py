"""Renders a conversation by the model's template, and sees that nothing in it is silently lost."""

import inspect
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shardline_protos.inference_pb2 import ChatMessage, ToolCall
from shardline_router.errors import FieldError, RequestError

Json = dict[str, Any]

_PROBE = "Is this kept?"


@dataclass(frozen=True)
class Chat:
    messages: Sequence[ChatMessage]
    tools: list[Json] = field(default_factory=list)  # each with name, description and parameters
    tool_choice: str = "auto"  # or "none", or "required"
    variables: Json = field(default_factory=dict)


class ChatTemplate:
    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        templates = pretrained.chat_template or ""
        self.source: str = templates if isinstance(templates, str) else "".join(templates.values())
        # As variables these would reach transformers instead, and one of them is a template.
        arguments = {
            *inspect.signature(pretrained.apply_chat_template).parameters,
            "messages",
            "self",
        }
        self._reserved = arguments - {"add_generation_prompt", "continue_final_message"}
        # A multimodal model's template may look for text only in a list of parts.
        self._takes_parts = not self._keeps(_PROBE) and self._keeps(_as_parts(_PROBE))

    def render(self, chat: Chat) -> str:
        if not self.source:
            raise FieldError(
                "messages",
                "needs a chat template, and this model has none; use prompt, "
                "or start the server with --chat-template",
            )
        if reserved := self._reserved & chat.variables.keys():
            raise FieldError("chat_template_kwargs", f"may not set {min(reserved)}")
        turns = [self._turn(message) for message in chat.messages]
        plain = self._apply(turns, chat.variables, tools=None)
        if not chat.tools:
            return plain
        tools = [{"type": "function", "function": tool} for tool in chat.tools]
        text = self._apply(turns, chat.variables, tools)
        if text != plain or chat.tool_choice == "none":
            return text
        if chat.tool_choice == "auto":
            raise FieldError(
                "tools",
                "cannot be offered: the chat template ignores them. Require a call with "
                "tool_choice, or start the server with --chat-template",
            )
        # A grammar will make the call well formed. The model need only be told what there is.
        offer = json.dumps(chat.tools, ensure_ascii=False)
        turns[-1]["content"] += f"\n\nAnswer by calling one of these functions: {offer}"
        return self._apply(turns, chat.variables, tools=None)

    def _keeps(self, content: object) -> bool:
        with suppress(Exception):
            turns = [{"role": "user", "content": content}]
            return _PROBE in self._pretrained.apply_chat_template(turns, tokenize=False)
        return False

    def _turn(self, message: ChatMessage) -> Json:
        turn: Json = {"role": message.role, "content": message.content}
        turn |= {key: value for key in ("name", "tool_call_id") if (value := getattr(message, key))}
        calls = [{"name": call.name, "arguments": _arguments(call)} for call in message.tool_calls]
        if calls and "tool_calls" not in self.source:
            turn["content"] += json.dumps(calls, ensure_ascii=False)
        elif calls:
            turn["tool_calls"] = [
                {"id": given.id, "type": "function", "function": call}
                for given, call in zip(message.tool_calls, calls, strict=True)
            ]
        return turn

    def _apply(self, turns: list[Json], variables: Json, tools: list[Json] | None) -> str:
        variables = {
            "add_generation_prompt": not variables.get("continue_final_message")
        } | variables
        if self._takes_parts:
            turns = [turn | {"content": _as_parts(turn["content"])} for turn in turns]
        try:
            text: str = self._pretrained.apply_chat_template(
                turns, tools=tools, tokenize=False, **variables
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"the chat template refused messages: {error!s:.300}") from None
        return text


def _as_parts(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


def _arguments(call: ToolCall) -> object:
    """Templates expect an object. A call that was cut short stays the text that it was."""
    with suppress(ValueError, RecursionError):
        return json.loads(call.arguments or "{}")
    return call.arguments
