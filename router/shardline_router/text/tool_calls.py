"""Picks tool calls out of text as it streams. Whatever turns out not to be a call stays text."""

import json
import re
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from hashlib import blake2b
from itertools import islice
from typing import TypeVar

from shardline_protos.inference_pb2 import ToolCall

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text


@dataclass(frozen=True)
class CallFormat:
    opener: str = ""  # after which calls may come
    fillers: tuple[str, ...] = ()  # that may stand before, between and after them
    unannounced: bool = False  # whether a message may begin with calls, with no opener
    named_first: bool = False  # whether a call may be `name[ARGS]{...}`


FORMATS = {
    "hermes": CallFormat("<tool_call>", ("<tool_call>", "</tool_call>")),
    "llama3": CallFormat("<|python_tag|>", ("<|python_tag|>", ";"), unannounced=True),
    "mistral": CallFormat("[TOOL_CALLS]", ("[TOOL_CALLS]", "[", ",", "]"), named_first=True),
}
ENFORCED = CallFormat(fillers=("[", ",", "]"), unannounced=True)  # what `calls_grammar` allows

# Models may have these as special tokens, which are otherwise left out of the text.
MARKERS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([\w.-]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*'
)
_LONGEST_HEAD = 256


def format_of(template: str) -> CallFormat | None:
    """Templates write past calls as the model does, which gives the format away."""
    signs = {"<tool_call>": "hermes", "[TOOL_CALLS]": "mistral", "ipython": "llama3"}
    return next((FORMATS[name] for sign, name in signs.items() if sign in template), None)


@dataclass(frozen=True)
class ToolUse:
    format: CallFormat
    names: frozenset[str]
    several: bool


class CallParser:
    def __init__(self, use: ToolUse, salt: bytes) -> None:
        """Ids come from `salt`, so that a resumed stream keeps the ones that it began with."""
        self.calls = 0
        self._use, self._format, self._salt = use, use.format, salt
        self._unread: deque[str] = deque()
        self._ended = False
        self._taken: list[str] = []  # read, and not yet known to be a call or text
        self._text: list[str] = []
        self._pieces: list[tuple[int, str, list[str]]] = []  # index, name, arguments
        self._reading = self._message()

    def feed(self, text: str, last: bool = False) -> tuple[str, list[ToolCall]]:
        self._unread.extend(text)
        self._ended = last
        next(self._reading, None)
        pieces = [
            ToolCall(index=n, id=name and self._id(n), name=name, arguments="".join(arguments))
            for n, name, arguments in self._pieces
            if self._use.several or n == 0
        ]
        text, self._text, self._pieces = "".join(self._text), [], []
        return text, pieces

    def _message(self) -> Reading[None]:
        if self._format.unannounced:
            yield from self._run_of_calls()
        while (yield from self._peek()):
            if self._format.opener and (yield from self._accept(self._format.opener)):
                yield from self._run_of_calls()
            else:
                self._text.append(self._unread.popleft())

    def _run_of_calls(self) -> Reading[None]:
        before = self.calls
        while True:
            yield from self._skip_fillers()
            fillers = len(self._taken)
            if (yield from self._peek()) == "{":
                found = yield from self._object()
            else:
                found = self._format.named_first and (yield from self._named())
            if not found and self._format is not ENFORCED:  # There it is a call that was cut short.
                self._text += self._taken[fillers if self.calls > before else 0 :]
            self._taken.clear()
            if not found:
                return

    def _object(self) -> Reading[bool]:
        """`{"name": ..., "arguments": {...}}`. In that order, the arguments stream."""
        start, nesting = len(self._taken), _Nesting()
        while char := (yield from self._peek()):
            if char == "{" and nesting.depth == 1 and len(self._taken) - start < _LONGEST_HEAD:
                head = _HEAD.fullmatch("".join(self._taken[start:]))
                if head and head[1] in self._use.names:
                    yield from self._arguments(head[1])
                    while nesting.depth and (yield from self._peek()):
                        nesting.read(self._unread.popleft())
                    return True
            self._taken.append(self._unread.popleft())
            if not nesting.read(char):
                break
        try:
            call = json.loads("".join(self._taken[start:]))
            arguments = call.get("arguments", call.get("parameters", {}))
            if call["name"] not in self._use.names:
                return False
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        self._begin(call["name"]).append(
            arguments if isinstance(arguments, str) else json.dumps(arguments)
        )
        return True

    def _named(self) -> Reading[bool]:
        name = yield from self._word()
        if (yield from self._accept("[CALL_ID]")):
            yield from self._word()
        yield from self._accept("[ARGS]")
        if name not in self._use.names or (yield from self._peek()) != "{":
            return False
        yield from self._arguments(name)
        return True

    def _arguments(self, name: str) -> Reading[None]:
        self._begin(name)
        nesting = _Nesting()
        while char := (yield from self._peek()):
            if not self._pieces:
                self._pieces.append((self.calls - 1, "", []))
            self._pieces[-1][2].append(self._unread.popleft())
            if not nesting.read(char):
                return

    def _begin(self, name: str) -> list[str]:
        self._pieces.append((self.calls, name, []))
        self.calls += 1
        return self._pieces[-1][2]

    def _id(self, index: int) -> str:
        # Mistral's templates insist on nine letters and digits.
        return blake2b(self._salt + str(index).encode()).hexdigest()[:9]

    def _skip_fillers(self) -> Reading[None]:
        while char := (yield from self._peek()):
            if char.isspace():
                self._taken.append(self._unread.popleft())
                continue
            for filler in self._format.fillers:
                if (yield from self._accept(filler)):
                    break
            else:
                return

    def _word(self) -> Reading[str]:
        start = len(self._taken)
        while re.fullmatch(r"[\w.-]", (yield from self._peek())):
            self._taken.append(self._unread.popleft())
        return "".join(self._taken[start:])

    def _peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while not (self._unread or self._ended):
            yield
        return self._unread[0] if self._unread else ""

    def _accept(self, literal: str) -> Reading[bool]:
        while (ahead := "".join(islice(self._unread, len(literal)))) != literal:
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        self._taken += (self._unread.popleft() for _ in literal)
        return True


class _Nesting:
    """Finds the end of a JSON object without parsing it."""

    def __init__(self) -> None:
        self.depth = 0
        self._quoted = self._escaped = False

    def read(self, char: str) -> int:
        if self._escaped:
            self._escaped = False
        elif self._quoted:
            self._quoted, self._escaped = char != '"', char == "\\"
        else:
            self._quoted = char == '"'
            self.depth += (char == "{") - (char == "}")
        return self.depth
