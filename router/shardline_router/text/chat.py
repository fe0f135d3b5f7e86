"""Renders a conversation by the model's template, and sees that nothing in it is silently lost."""

import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shardline_protos.inference_pb2 import ChatMessage
from shardline_router.errors import FieldError, RequestError, StartError
from shardline_router.text.history import History

Json = dict[str, Any]

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"


@dataclass(frozen=True)
class Chat:
    messages: Sequence[ChatMessage]
    tools: list[Json] = field(default_factory=list)  # each with name, description and parameters
    tool_choice: str = "auto"  # or "none", or "required"
    variables: Json = field(default_factory=dict)

    @property
    def prefill(self) -> str:
        """The start of the answer, if the client wrote it."""
        continues = self.messages and self.variables.get("continue_final_message")
        return self.messages[-1].content if continues else ""


class ChatTemplate:
    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        templates = pretrained.chat_template or ""
        texts = [*templates.values()] if isinstance(templates, dict) else [templates]
        if not all(isinstance(text, str) for text in texts):
            raise StartError(
                f"the model's chat_template is {templates!r:.80}; it must be text "
                "(--chat-template names another)"
            )
        self.source = "".join(texts)
        # As variables these would reach transformers instead, and one of them is a template.
        arguments = {
            *inspect.signature(pretrained.apply_chat_template).parameters,
            "messages",
            "self",
        }
        self._reserved = arguments - {"add_generation_prompt", "continue_final_message"}
        self._is_harmony = "<|channel|>" in self.source
        self._history = History(
            self.source,
            lambda turns, tools: self._fill(turns, tools, {"add_generation_prompt": False}),
        )
        self._example_call = self._history.example_call()
        hello = [{"role": "user", "content": "Hello"}]
        self._efforts = [
            effort
            for effort in (("low", "medium", "high") if self._is_harmony else EFFORTS)
            if self._outline(hello, [], _thinking(effort, effort))
        ]

    def effort_variables(self, asked: str) -> Json:
        """With the nearest effort that the template takes. One that thinks is nearer than none."""

        def distance(effort: str) -> tuple[bool, int]:
            stops_thinking = effort == "none" != asked
            return stops_thinking, abs(EFFORTS.index(effort) - EFFORTS.index(asked))

        return _thinking(asked, min(self._efforts or [asked], key=distance))

    def render(self, chat: Chat) -> str:
        if not self.source:
            raise FieldError(
                "messages",
                "needs a chat template, and this model has none; use prompt, "
                "or start the server with --chat-template",
            )
        if reserved := self._reserved & chat.variables.keys():
            raise FieldError("chat_template_kwargs", f"may not set {min(reserved)}")
        turns = self._history.turns(chat.messages)
        text = self._apply(turns, chat.tools, chat.variables)

        # With a label for each content, it shows what the template leaves out.
        labelled = [t | {"content": t["content"] and f"turn{n}here"} for n, t in enumerate(turns)]
        outline = self._outline(labelled, chat.tools, chat.variables)
        if outline is not None:
            _check_kept(turns, outline)
        if not chat.tools or chat.tool_choice == "none":
            return text
        if outline is None or outline != self._outline(labelled, [], chat.variables):
            return text
        return self._apply(self._with_offer(turns, chat), [], chat.variables)

    def _with_offer(self, turns: list[Json], chat: Chat) -> list[Json]:
        """For a template that ignores tools."""
        offer = json.dumps(chat.tools, ensure_ascii=False)
        system = turns[0] if turns[0]["role"] == "system" else {"role": "system", "content": ""}
        rest = turns[1:] if system is turns[0] else turns
        if "<|/tool|>" in self.source:  # Phi's reads them from the system's turn.
            return [system | {"tools": offer}, *rest]
        if self._example_call:  # DeepSeek's writes calls, and leaves the offer to its user.
            offer = f"You may call these functions: {offer}\nA call looks like this: "
            content = f"{system['content']}\n\n{offer}{self._example_call}".lstrip()
            return [system | {"content": content}, *rest]
        if chat.tool_choice == "auto":
            raise FieldError(
                "tools",
                "cannot be offered: the chat template ignores them. Require a call with "
                "tool_choice, or start the server with --chat-template",
            )
        # A grammar will make the call well formed. The model need only be told what there is.
        content = f"{turns[-1]['content']}\n\nAnswer by calling one of these functions: {offer}"
        return [*turns[:-1], turns[-1] | {"content": content}]

    def _outline(self, turns: list[Json], tools: list[Json], variables: Json) -> str | None:
        with suppress(RequestError):
            return self._apply(turns, tools, variables)
        return None

    def _apply(self, turns: list[Json], tools: list[Json], variables: Json) -> str:
        prompting = {"add_generation_prompt": not variables.get("continue_final_message")}
        try:
            return self._fill(self._history.spelled(turns), tools, prompting | variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"the chat template refused messages: {error!s:.300}") from None

    def _fill(self, turns: list[Json], tools: list[Json], variables: Json) -> str:
        if self._is_harmony:
            tools = json.loads(json.dumps(tools), object_hook=_with_default_as_text)
        offered = [{"type": "function", "function": tool} for tool in tools]
        text: str = self._pretrained.apply_chat_template(
            turns, tools=offered or None, tokenize=False, **variables
        )
        return text


def _thinking(asked: str, effort: str) -> Json:
    """Most templates have only a switch, under one of two names."""
    thinks = asked != "none"
    return {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}


def _with_default_as_text(schema: Json) -> Json:
    """gpt-oss's template joins the default of an enum or a union to a string."""
    has_options = isinstance(schema.get("enum", schema.get("oneOf")), list)
    if has_options and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"])}
    return schema


def _check_kept(turns: list[Json], outline: str) -> None:
    """Every template knows the user and the assistant. What it omits of theirs, it means to."""
    kept = set(re.findall(r"turn(\d+)here", outline, re.IGNORECASE))
    for index, turn in enumerate(turns):
        if turn["content"] and turn["role"] not in ("user", "assistant") and str(index) not in kept:
            raise FieldError(
                "messages",
                f"has a turn of the role {turn['role']!r:.100}, which the chat template would "
                "drop there. Use another role, or start the server with --chat-template",
            )
