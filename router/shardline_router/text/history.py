"""Gives a chat template a conversation in the shape that it takes.

Templates are picky in different ways, and none says how. So each is tried at start on a few made-up
conversations, to see which remedies it needs.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from shardline_protos.inference_pb2 import ChatMessage, ToolCall
from shardline_router.text import remedies
from shardline_router.text.remedies import THOUGHT_KEYS, Turn, Turns

_USER = ChatMessage(role="user", content="Is this kept?")
_SYSTEMS = [ChatMessage(role="system", content=f"Rule {n}.") for n in range(2)]
_SILENCE = ChatMessage(role="assistant")
_NAMES = "first_function", "second_function"
_VALUE = "its_value"
_TOOLS = [
    {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}}
    for name in _NAMES
]


class History:
    def __init__(self, source: str, render: Callable[[Turns, list[Any]], str]) -> None:
        self._render = render
        self._remedies: list[Callable[[Turns], Iterable[Turn]]] = []
        self._as_parts = False
        if not self._keeps([_USER]):  # A multimodal model's may look for text only among parts.
            self._as_parts = True
            self._as_parts = self._keeps([_USER])

        self._try(remedies.one_system_turn, *_SYSTEMS, _USER)
        self._try(remedies.no_empty_answer, _USER, _SILENCE, _USER)
        self._try(remedies.arguments_as_text, *_round())
        unseen = self._tried(_round()) == self._tried([_USER, _SILENCE, _round()[-1]]) != ""
        self._writes_calls = "tool_calls" in source and not unseen
        if not self._writes_calls:
            self._remedies.append(remedies.calls_as_text)
        if "<|tool_call_argument_begin|>" in source:
            self._remedies.append(remedies.numbered_ids)
        self._try(remedies.short_ids, *_round(id_prefix="call_" * 4))
        self._try(remedies.text_before_calls, *_round(content="Well."))
        self._try(remedies.text_in_thought, *_round(content="Well.", reasoning="Hm."))
        self._try(remedies.one_call_a_turn, *_round(calls=2))
        self._try(remedies.answer_after_results, *_round(), _USER)
        self._try(remedies.system_in_user_turn, _SYSTEMS[0], *_round())

    def turns(self, messages: Sequence[ChatMessage]) -> Turns:
        turns = [_turn(message) for message in messages]
        for remedy in self._remedies:
            turns = list(remedy(turns))
        return turns

    def spelled(self, turns: Turns) -> Turns:
        """The last step, after which contents need not be text."""
        if not self._as_parts:
            return turns
        return [t | {"content": [{"type": "text", "text": t["content"]}]} for t in turns]

    def example_call(self) -> str:
        """How the template writes one, or "" if it does not."""
        called = self._tried(_round()[:2]) if self._writes_calls else ""
        answered = self._tried([_USER, ChatMessage(role="assistant", content="ANSWER")])
        before, _, after = answered.partition("ANSWER")
        found = called.startswith(before) and _NAMES[0] in called
        return called.removeprefix(before).removesuffix(after) if found else ""

    def _try(self, remedy: Callable[[Turns], Iterable[Turn]], *messages: ChatMessage) -> None:
        """Adds a remedy if the template needs it, and if it helps."""
        if not self._keeps(messages):
            self._remedies.append(remedy)
            if not self._keeps(messages):
                self._remedies.pop()

    def _keeps(self, messages: Sequence[ChatMessage]) -> bool:
        """It may leave out an assistant's text, but not move it to the end."""
        text = self._tried(messages)
        end = text.rfind(messages[-1].content)
        return text.count(_VALUE) >= sum(len(each.tool_calls) for each in messages) and all(
            text.find(each.content) < end if each.role == "assistant" else each.content in text
            for each in messages
        )

    def _tried(self, messages: Sequence[ChatMessage]) -> str:
        tools = _TOOLS if any(message.role == "tool" for message in messages) else []
        with suppress(Exception):
            return self._render(self.spelled(self.turns(messages)), tools)
        return ""


def _round(calls: int = 1, id_prefix: str = "abcdefgh", **said: Any) -> list[ChatMessage]:
    made = [
        ToolCall(id=f"{id_prefix}{n}", name=name, arguments=json.dumps({"parameter": _VALUE}))
        for n, name in enumerate(_NAMES[:calls])
    ]
    results = [ChatMessage(role="tool", tool_call_id=c.id, content=f"Of {c.name}.") for c in made]
    return [_USER, ChatMessage(role="assistant", tool_calls=made, **said), *results]


def _turn(message: ChatMessage) -> Turn:
    turn: Turn = {"role": message.role, "content": message.content}
    turn |= {key: value for key in ("name", "tool_call_id") if (value := getattr(message, key))}
    if message.reasoning:
        turn |= dict.fromkeys(THOUGHT_KEYS, message.reasoning)
    for call in message.tool_calls:
        function = {"name": call.name, "arguments": _arguments(call)}
        made = {"id": call.id, "type": "function", "function": function}
        turn.setdefault("tool_calls", []).append(made)
    return turn


def _arguments(call: ToolCall) -> object:
    """Templates expect an object. A call that was cut short stays the text that it was."""
    with suppress(ValueError, RecursionError):
        return json.loads(call.arguments or "{}")
    return call.arguments
