"""Reads the regular expressions of JSON Schema, which are ECMAScript's, and writes them again.

Positions matter in only three kinds of node. Without them, a tree is a plain regular expression,
which `write` spells so that llguidance, Python and ECMAScript all read it alike.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from shardline_router.text.constraints import Unenforceable

END = 0x110000  # of Unicode
Ranges = tuple[tuple[int, int], ...]  # of code points: sorted, apart, and each without its end


@dataclass(frozen=True)
class Chars:
    ranges: Ranges


@dataclass(frozen=True)
class Either:
    options: tuple["Row", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Row"
    least: int
    most: int | None


@dataclass(frozen=True)
class LookAhead:
    body: "Row"
    wanted: bool


class Anchor(Enum):
    START = "^"
    END = "$"


Node = Chars | Either | Repeat | LookAhead | Anchor
Row = tuple[Node, ...]


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        elif start < end:
            result.append((start, end))
    return tuple(result)


def _others(ranges: Ranges) -> Ranges:
    """Half of a surrogate pair is no character."""
    edges = [0, *(edge for each in merged([*ranges, (0xD800, 0xE000)]) for edge in each), END]
    return merged(zip(edges[::2], edges[1::2], strict=True))


def _spans(*spans: str) -> Ranges:
    return merged((ord(span[0]), ord(span[-1]) + 1) for span in spans)


ANY = Chars(_others(()))
_DOT = Chars(_others(_spans("\n", "\r", "\u2028\u2029")))
_CLASSES = {
    "d": _spans("09"),
    "w": _spans("09", "AZ", "_", "az"),
    "s": _spans("\t\r", "\u2000\u200a", *" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"),
}
_CONTROLS = dict(zip("tnvfr0", "\t\n\v\f\r\0", strict=True))
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[xupP]\{\w+\}|.)"
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_OPENING = r"\((?:\?(?:P?<\w+>|<?.))?"
_COUNT = re.compile(r"(?:([*+?])|\{(\d+)(,?)(\d*)\})\??")
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\\\]])*\]|{_OPENING}|{_COUNT.pattern}|.", re.DOTALL)


def tokens(pattern: str) -> list[str]:
    """An escape, a class, a count and the opening of a group are each one token."""
    return [token[0] for token in _TOKEN.finditer(pattern)]


def read(pattern: str) -> Row:
    rest = tokens(pattern)[::-1]
    row = _read_options(rest)
    if rest:
        raise Unenforceable("it closes a group that is not open")
    return row


def _read_options(rest: list[str]) -> Row:
    options: list[Row] = [()]
    while rest and rest[-1] != ")":
        if (token := rest.pop()) == "|":
            options.append(())
            continue
        row = _read_atom(token, rest)
        if rest and (count := _COUNT.fullmatch(rest[-1])):
            rest.pop()
            row = (Repeat(row, *_bounds(*count.groups())),)
        options[-1] += row
    return (Either(tuple(options)),) if options[1:] else options[0]


def _bounds(sign: str | None, least: str, comma: str, most: str) -> tuple[int, int | None]:
    if sign:
        return int(sign == "+"), 1 if sign == "?" else None
    return int(least), int(most) if most else None if comma else int(least)


def _read_atom(token: str, rest: list[str]) -> Row:
    if token in ("^", "$"):
        return (Anchor(token),)
    if token == ".":
        return (_DOT,)
    if re.fullmatch(r"\((\?([:=!]|P?<\w+>))?", token):
        body = _read_options(rest)
        if not rest:
            raise Unenforceable("it leaves a group open")
        rest.pop()
        return (LookAhead(body, token == "(?="),) if token in ("(?=", "(?!") else body
    if token[0] == "(" or token in ("[", "\\") or _COUNT.fullmatch(token):
        raise Unenforceable(f"{token} is not supported here")
    return (Chars(_class(token[1:-1]) if token[0] == "[" else _single(token)),)


def _class(text: str) -> Ranges:
    ranges: list[tuple[int, int]] = []
    for first, last in _MEMBER.findall(text.removeprefix("^")):
        low, high = _single(first), _single(last or first)
        if last and {first[1:].lower(), last[1:].lower()}.isdisjoint(_CLASSES):
            ranges.append((low[0][0], high[0][1]))
        else:  # Beside a class such as \w, a dash is only a dash.
            ranges += [*low, *high, *_spans(*"-" * bool(last))]
    return _others(merged(ranges)) if text.startswith("^") else merged(ranges)


def _single(token: str) -> Ranges:
    name = token[1:] or token
    if token[1:].lower() in _CLASSES:
        return _CLASSES[name] if name.islower() else _others(_CLASSES[name.lower()])
    if code := re.fullmatch(r"\\[xu]\{?([0-9a-fA-F]+)\}?", token):
        return ((int(code[1], 16), int(code[1], 16) + 1),)
    if token[1:] in _CONTROLS:
        return _spans(_CONTROLS[name])
    if token[1:2].isalnum():
        raise Unenforceable(f"{token} is not supported here")
    return _spans(name)


def escape(text: str) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else rf"\x{ord(c):02x}" for c in text)


def write(row: Row) -> str:
    return "".join(map(_write, row))


def _write(node: Node) -> str:
    match node:
        case Chars(((start, end),)) if end == start + 1:
            return escape(chr(start))
        case Chars(ranges):
            if not (others := _others(ranges)):
                return r"[\s\S]"
            sign, ranges = ("^", others) if ranges[-1][1] == END else ("", ranges)
            ends = (dict.fromkeys(map(escape, (chr(start), chr(end - 1)))) for start, end in ranges)
            return f"[{sign}{''.join(map('-'.join, ends))}]"
        case Either(options):
            return f"(?:{'|'.join(map(write, options))})"
        case Repeat(body, least, most):
            is_atom = len(body) == 1 and not isinstance(body[0], Repeat)
            atom = write(body) if is_atom else f"(?:{write(body)})"
            return f"{atom}{{{least},{'' if most is None else most}}}"
    raise ValueError(f"{node} is not plain")
