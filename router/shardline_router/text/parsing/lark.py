"""Writes grammars in llguidance's dialect of Lark. Each method returns an expression."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import count
from typing import Any

from llguidance import LLMatcher

from shardline_router.text.constraints import Unenforceable

Word = str | re.Pattern[str]

# With free whitespace, a model that is unsure can pad for ever.
_SPACED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPACED_OR_NOT = _SPACED | {"item_separator": ", ?", "key_separator": ": ?"}  # Families differ.
_ANYTHING = "(?s:.*)"
_LONGEST = 4 << 20

GAP = r"/[ \n]{0,2}/"


def json_grammar(schema: dict[str, Any]) -> str:
    return f"start: {_json(schema, _SPACED)}"


def regex_grammar(regex: str) -> str:
    (grammar,) = json.loads(LLMatcher.grammar_from_regex(regex))["grammars"]
    return str(grammar["lark_grammar"])


def choice_grammar(choices: Iterable[str]) -> str:
    return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, choices))}"


def given_grammar(text: str) -> str:
    """GBNF or Lark."""
    if text.startswith("{"):  # llguidance would take it for its own list of grammars.
        raise Unenforceable("it is neither GBNF nor Lark")
    return text


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def any_of(texts: Iterable[str]) -> str:
    """As a regular expression."""
    return f"({'|'.join(re.escape(text) for text in texts)})"


class Lark:
    def __init__(self, special_token: Callable[[str], int | None]) -> None:
        self._special_token = special_token
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._answers: list[str] = []
        self._numbers = count()
        self._length = 0

    def grammar(self, start: str) -> str:
        if self._answers and start == "@answer":
            return self._answers[0]
        main = {"name": "main", "lark_grammar": "\n".join([f"start: {start}", *self._lines])}
        answers = [{"name": "answer", "lark_grammar": answer} for answer in self._answers]
        return json.dumps({"grammars": [main, *answers]})

    def answer(self, grammar: str) -> str:
        """A grammar of its own, so that its names and what it ignores stay its own."""
        self._answers = [grammar]
        return "@answer"

    def rule(self, body: str) -> str:
        return self._define("rule_{}", body)

    def json(self, schema: Any, spaced: bool = False) -> str:
        layout = _SPACED if spaced else _SPACED_OR_NOT
        return self.rule(_json(schema if isinstance(schema, dict) else {}, layout))

    def words(self, *words: Word) -> str:
        """One after another. Whitespace stands for a little of any, or none."""
        return " ".join(map(self._word, words))

    def text(self, without: Collection[str] = (), not_starting: Collection[str] = ()) -> str:
        """Any that contains none of some strings, and starts with none of some patterns."""
        patterns = [*not_starting, *([_ANYTHING + any_of(without)] if without else [])]
        bans = (f"~{_regex(pattern + _ANYTHING)}" for pattern in patterns)
        return self._define("TEXT_{}", " & ".join([_regex(_ANYTHING), *bans]))

    def then(self, text: str, marker: str) -> str:
        """Text that a marker ends. Left to itself, the lexer would read on into the marker."""
        if self._special_token(marker) is not None:
            return f"{text} {self._word(marker)}"
        return self._define("lazy_{}", f"{text} {quoted(marker)}", "[lazy]")

    def through(self, marker: str, allowing: Collection[str] = ()) -> str:
        """Any text up to a marker. Of special tokens, it may have only those of `allowing`."""
        text = self.text([marker])
        tokens = [self._word(t) for t in sorted(allowing) if self._special_token(t) is not None]
        return (f"({text} {either(tokens)})* " if tokens else "") + self.then(text, marker)

    def pairs(self, required: Mapping[str, str], optional: Mapping[str, str], comma: str) -> str:
        """Each at most once, in any order. The rule's parameter has a bit for each."""
        pairs, name = [*required.values(), *optional.values()], f"pairs_{next(self._numbers)}"
        if not pairs:
            return '""'
        enough = f" %if is_ones([0:{len(required)}])" if required else ""
        for rule, lead in ((name, ""), (f"{name}_more", comma)):
            options = (
                f"{lead} {self.rule(pair)} {name}_more::set_bit({bit}) %if bit_clear({bit})"
                for bit, pair in enumerate(pairs)
            )
            self._add("\n  | ".join([f'{rule}::_ : ""{enough}', *options]))
        return f"{name}::0x0"

    def _word(self, word: Word) -> str:
        if isinstance(word, re.Pattern):
            return _regex(word.pattern)
        if word.isspace():
            return GAP
        token_id = self._special_token(word)
        return quoted(word) if token_id is None else f"<[{token_id}]>"

    def _define(self, pattern: str, body: str, attributes: str = "") -> str:
        if (pattern, body) not in self._names:
            name = self._names[pattern, body] = pattern.format(next(self._numbers))
            self._add(f"{name}{attributes}: {body}")
        return self._names[pattern, body]

    def _add(self, line: str) -> None:
        self._lines.append(line)
        self._length += len(line)
        if self._length > _LONGEST:
            raise Unenforceable(f"its grammar would be over {_LONGEST:,} characters")


def _json(schema: dict[str, Any], layout: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': layout})}"


def _regex(pattern: str) -> str:
    return "/" + pattern.replace("/", r"\/") + "/"
