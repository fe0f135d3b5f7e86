"""Reshapes a conversation into what its chat template takes.

Templates are picky in different ways, and none says how. So each is tried at start on a few made-up
conversations, to see what it keeps.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from hashlib import blake2b
from itertools import count, groupby, takewhile
from typing import Any

from shardline_protos.inference_pb2 import ChatMessage, ToolCall

Json = dict[str, Any]

_USER = ChatMessage(role="user", content="Is this kept?")
_NAMES = "first_function", "second_function"
_VALUE = "its_value"
_ARGUMENTS = json.dumps({"parameter": _VALUE})
_TOOLS = [
    {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}}
    for name in _NAMES
]


class History:
    def __init__(self, source: str, render: Callable[[list[Json], list[Json]], str]) -> None:
        self._render = render
        self._writes_calls = "tool_calls" in source
        self._numbered_ids = "<|tool_call_argument_begin|>" in source  # Kimi's name the function.
        self._as_parts = self._one_system = self._short_ids = self._one_call = False
        self._arguments_as_text = self._thought_or_text = False

        # A multimodal model's template may look for text only in a list of parts.
        self._try("_as_parts", [_USER])
        systems = [ChatMessage(role="system", content=f"Rule {n}.") for n in range(2)]
        self._try("_one_system", [*systems, _USER])
        self._try("_arguments_as_text", _round(calls=1))
        _, _, result = called = _round(calls=1)
        if self._tried(called) == self._tried([_USER, ChatMessage(role="assistant"), result]) != "":
            self._writes_calls = False  # Then they are written into the content.
        self._try("_short_ids", _round(calls=1, id_prefix="call_" * 4))
        self._try("_one_call", _round(calls=2))
        self._try("_thought_or_text", _round(calls=1, content="Well.", reasoning="Hm."))

    def turns(self, messages: Sequence[ChatMessage]) -> list[Json]:
        turns = [self._turn(message) for message in messages]
        systems = [*takewhile(lambda turn: turn["role"] == "system", turns)]
        if self._one_system and systems[1:]:
            content = "\n\n".join(turn["content"] for turn in systems)
            turns[: len(systems)] = [systems[0] | {"content": content}]
        if self._one_call:
            turns = [*_one_call_a_turn(turns)]
        if self._short_ids or self._numbered_ids:
            self._rename_calls(turns)
        return turns

    def spelled(self, turns: list[Json]) -> list[Json]:
        """The last step, after which contents need not be text."""
        if not self._as_parts:
            return turns
        return [t | {"content": [{"type": "text", "text": t["content"]}]} for t in turns]

    def example_call(self) -> str:
        """How the template writes one, or "" if it does not."""
        called = self._tried(_round(calls=1)[:2]) if self._writes_calls else ""
        answered = self._tried([_USER, ChatMessage(role="assistant", content="ANSWER")])
        before, _, after = answered.partition("ANSWER")
        found = called.startswith(before) and _NAMES[0] in called
        return called.removeprefix(before).removesuffix(after) if found else ""

    def _turn(self, message: ChatMessage) -> Json:
        turn: Json = {"role": message.role, "content": message.content}
        turn |= {key: value for key in ("name", "tool_call_id") if (value := getattr(message, key))}
        thought = message.reasoning
        if message.tool_calls and not self._writes_calls:
            calls = [{"name": c.name, "arguments": _arguments(c)} for c in message.tool_calls]
            turn["content"] += json.dumps(calls, ensure_ascii=False)
        elif message.tool_calls:
            if self._thought_or_text and thought and message.content:
                thought, turn["content"] = f"{thought}\n{message.content}", ""
            turn["tool_calls"] = [self._call(call) for call in message.tool_calls]
        if thought:
            turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
        return turn

    def _call(self, call: ToolCall) -> Json:
        arguments = (call.arguments or "{}") if self._arguments_as_text else _arguments(call)
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _rename_calls(self, turns: list[Json]) -> None:
        """A conversation may have begun with another server, or have ids that its client made."""
        renamed, numbers = dict[str, str](), count()
        for turn in turns:
            for call in turn.get("tool_calls", ()):
                given = call["id"]
                if self._numbered_ids:
                    call["id"] = f"functions.{call['function']['name']}:{next(numbers)}"
                elif not re.fullmatch("[a-zA-Z0-9]{9}", given):
                    call["id"] = blake2b(given.encode()).hexdigest()[:9]
                renamed[given] = call["id"]
            if turn["role"] == "tool" and turn.get("tool_call_id", "") in renamed:
                turn["tool_call_id"] = renamed[turn.get("tool_call_id", "")]

    def _try(self, remedy: str, messages: list[ChatMessage]) -> None:
        """Turns a remedy on if the template needs it, and if it helps."""
        if not self._keeps(messages):
            setattr(self, remedy, True)
            setattr(self, remedy, self._keeps(messages))

    def _keeps(self, messages: list[ChatMessage]) -> bool:
        text = self._tried(messages)
        calls = sum(len(message.tool_calls) for message in messages)
        said = (message.content for message in messages if message.role != "assistant")
        return all(each in text for each in said) and text.count(_VALUE) >= calls

    def _tried(self, messages: list[ChatMessage]) -> str:
        tools = _TOOLS if messages[-1].role == "tool" else []
        with suppress(Exception):
            return self._render(self.spelled(self.turns(messages)), tools)
        return ""


def _round(calls: int, id_prefix: str = "abcdefgh", **said: Any) -> list[ChatMessage]:
    made = [
        ToolCall(id=f"{id_prefix}{n}", name=name, arguments=_ARGUMENTS)
        for n, name in enumerate(_NAMES[:calls])
    ]
    results = [ChatMessage(role="tool", tool_call_id=c.id, content=f"Of {c.name}.") for c in made]
    return [_USER, ChatMessage(role="assistant", tool_calls=made, **said), *results]


def _one_call_a_turn(turns: list[Json]) -> Iterator[Json]:
    """Parallel calls become a row of rounds, each of a call and its result."""
    pending: list[Json] = []
    for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        if is_result:
            order = {turn["tool_calls"][0]["id"]: n for n, turn in enumerate(pending)}
            run.sort(key=lambda result: order.get(result.get("tool_call_id"), len(order)))
            for index, result in enumerate(run):
                yield from pending[index : index + 1]
                yield result
            pending = pending[len(run) :]
            continue
        for turn in run:
            yield from pending
            first, *rest = turn.get("tool_calls") or [None]
            more = [{"role": turn["role"], "content": "", "tool_calls": [call]} for call in rest]
            pending = [turn | {"tool_calls": [first]}, *more] if first else []
            yield from () if first else [turn]
    yield from pending


def _arguments(call: ToolCall) -> object:
    """Templates expect an object. A call that was cut short stays the text that it was."""
    with suppress(ValueError, RecursionError):
        return json.loads(call.arguments or "{}")
    return call.arguments
