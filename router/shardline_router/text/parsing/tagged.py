"""The layout that most families share: perhaps a thought between tags, then text and calls."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from shardline_router.text.parsing.calls import CallFormat, Run
from shardline_router.text.parsing.expected import Expected, Thought
from shardline_router.text.parsing.json_calls import ListedCall
from shardline_router.text.parsing.lark import GAP, Lark
from shardline_router.text.parsing.parts import Parts
from shardline_router.text.parsing.reader import SPACE, Reader, Reading

_LISTED = CallFormat((Run(ListedCall(), ("[",), (", ",), ("]",)),))
_NEWLINE = re.compile("\n")


@dataclass(frozen=True)
class ThoughtTags:
    opener: str
    closer: str
    label: str = ""  # that follows the opener


@dataclass(frozen=True)
class Tagged:
    tags: ThoughtTags | None
    calls: CallFormat | None

    @property
    def thinks(self) -> bool:
        return self.tags is not None

    @property
    def calls_tools(self) -> bool:
        return self.calls is not None

    @cached_property
    def markers(self) -> frozenset[str]:
        tags = [self.tags.opener, self.tags.closer] if self.tags else []
        return frozenset([*tags, *(self.calls.markers if self.calls else ())])

    @property
    def end_tokens(self) -> tuple[str, ...]:
        return self.calls.end_tokens if self.calls else ()

    def without_tools(self) -> "Tagged":
        return replace(self, calls=None)

    def with_listed_calls(self) -> "Tagged":
        return replace(self, calls=_LISTED)

    def thought_after(self, prompt_end: str, prefill: str) -> Thought:
        if not (tags := self.tags):
            return Thought.OVER
        begun = prefill.lstrip().startswith(tags.opener) and tags.closer not in prefill
        if begun or prompt_end.rstrip().endswith(tags.opener + tags.label):
            return Thought.OPEN
        over = prefill or prompt_end.rstrip().endswith(tags.closer)
        return Thought.OVER if over else Thought.POSSIBLE

    def read(self, reader: Reader, parts: Parts, expected: Expected) -> Reading[None]:
        if self.tags and expected.thought != Thought.OVER:
            yield from self._read_thought(self.tags, reader, parts, expected.thought)
        if self.calls:
            yield from self.calls.read(reader, parts, expected)
        else:
            parts.text.append(reader.release())
            yield from reader.relay((), parts.text.append)

    @staticmethod
    def _read_thought(
        tags: ThoughtTags, reader: Reader, parts: Parts, thought: Thought
    ) -> Reading[None]:
        parts.thinking = thought == Thought.OPEN
        space = yield from reader.span(SPACE)
        if (yield from reader.accept(tags.opener)):
            parts.thinking, space = True, ""
            yield from reader.accept(tags.label)
        if parts.thinking:
            parts.add_reasoning(space)
            yield from reader.relay([tags.closer], parts.add_reasoning)
            parts.thinking = not (yield from reader.accept(tags.closer))
            yield from reader.span(_NEWLINE)
            reader.release()

    def rule(self, lark: Lark, expected: Expected) -> str:
        tags = self.tags if expected.thought != Thought.OVER else None
        if self.calls:
            like_a_thought = [rf"\s*{re.escape(tags.opener)}"] if tags else []
            answer = self.calls.rule(lark, expected, like_a_thought)
        else:
            answer = lark.answer(expected.answer)
        if not tags:
            return answer
        mentioned = self.markers - {tags.closer}
        thought = rf"{lark.through(tags.closer, mentioned)} /\n{{0,2}}/"
        if expected.thought == Thought.OPEN:
            return f"{thought} {answer}"
        return f"({lark.then(GAP, tags.opener)} {thought})? {answer}"
