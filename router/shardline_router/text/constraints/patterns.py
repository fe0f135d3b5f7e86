"""Rewrites patterns without look-ahead, which llguidance lacks.

Look-ahead adds no power to a regular expression. So a pattern becomes an automaton, whose states
are its derivatives, and the automaton becomes a plain pattern again, as its states are eliminated.
That also gives one pattern for the texts that match all of several.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

from shardline_router.text.constraints import Unenforceable, regexes
from shardline_router.text.constraints.regexes import (
    Anchor,
    Chars,
    Either,
    LookAhead,
    Ranges,
    Repeat,
    Row,
)

MAX_STATES = 1024
MAX_REWRITTEN_LENGTH = 32 << 10  # in classes of characters

_ANYTHING = Repeat((regexes.ANY,), 0, None)
_NO_MORE = -1  # in place of a character, at the end of the text


@dataclass(frozen=True)
class _Join:
    """All of its terms, or any of them."""

    of_all: bool
    terms: frozenset["_Term"]


@dataclass(frozen=True)
class _Not:
    term: "_Term"


_Term = bool | Row | _Join | _Not  # what the rest of the text must match


def found(pattern: str, wanted: bool = True) -> str:
    """Says of a text, at its start, that a search finds the pattern or that it does not."""
    skipped = "" if re.fullmatch(r"\^(?![*?{])[^|]*", pattern) else r"[\s\S]*"
    return f"(?{'=' if wanted else '!'}{skipped}(?:{pattern}))"


def matches(pattern: str, text: str) -> bool:
    term = _search(pattern)
    for index, code in enumerate([*map(ord, text), _NO_MORE]):
        term = _after(term, code, not index)
    return term is True


@cache
def plain_patterns(pattern: str) -> list[str]:
    """Some without look-ahead, which a text matches all of just if it matches this one."""
    tokens = regexes.tokens(pattern)
    if {"(?=", "(?!"}.isdisjoint(tokens):
        return [pattern]
    depths = [*accumulate((token[0] == "(") - (token == ")") for token in tokens)]
    outermost = [token for token, depth in zip(tokens, depths, strict=True) if not depth]
    if tokens[:2] == ["^", "(?="] and outermost[1:2] == [")"] and "|" not in outermost:
        # llguidance intersects these itself, with no need to list the states.
        end = depths.index(0, 1)
        ahead, rest = "".join(tokens[2:end]), "".join(tokens[end + 1 :])
        if not rest.startswith(("*", "?", "{", "+")):
            ahead = f"(?:{ahead})" if "|" in tokens[2:end] else ahead
            return [*plain_patterns(f"^{ahead}"), *plain_patterns(f"^{rest}")]
    return [plain_pattern(pattern)]


@cache
def plain_pattern(pattern: str) -> str:
    row = _eliminate(*_minimal(*_automaton(pattern)))
    return r"[^\s\S]" if row is None else f"^{regexes.write(row)}$"


def _search(pattern: str) -> _Term:
    return _ANYTHING, *regexes.read(pattern), _ANYTHING


def _after(term: _Term, code: int, first: bool, seen: frozenset[Row] = frozenset()) -> _Term:
    """The derivative by one character. At the end of the text, it is whether the text matched."""

    def then(row: Row) -> _Term:
        return _after(row, code, first, seen)

    match term:
        case bool():
            return term
        case _Not(inner):
            return _not(_after(inner, code, first))
        case _Join(of_all, terms):
            return _join(of_all, (_after(each, code, first) for each in terms))
        case ():
            return code == _NO_MORE
    if term == (_ANYTHING,):
        return True
    head, rest = term[0], term[1:]
    match head:
        case Chars(ranges):
            return _has(ranges, code) and (rest == (_ANYTHING,) or rest)
        case Either(options):
            return _join(False, (then(option + rest) for option in options))
        case LookAhead(body, wanted):
            ahead = _after((*body, _ANYTHING), code, first)
            return _join(True, [ahead if wanted else _not(ahead), then(rest)])
        case Repeat(body, least, most):
            if term in seen:  # It has gone round without taking a character.
                return False
            seen |= {term}
            fewer = (Repeat(body, max(least - 1, 0), most and most - 1),) * (most != 1)
            return _join(False, [most != 0 and then(body + fewer + rest), not least and then(rest)])
    return (first if head is Anchor.START else code == _NO_MORE) and then(rest)


def _not(term: _Term) -> _Term:
    return not term if isinstance(term, bool) else _Not(term)


def _join(of_all: bool, terms: Iterable[_Term]) -> _Term:
    flat = set[_Term]()
    for term in terms:
        if term is (not of_all):
            return term
        if term is not of_all:
            flat |= term.terms if isinstance(term, _Join) and term.of_all == of_all else {term}
    return _Join(of_all, frozenset(flat)) if len(flat) > 1 else next(iter(flat), of_all)


def _has(ranges: Ranges, code: int) -> bool:
    return any(start <= code < end for start, end in ranges)


def _sets(row: Row) -> Iterator[Ranges]:
    for node in row:
        match node:
            case Chars(ranges):
                yield ranges
            case Either(options):
                yield from (each for option in options for each in _sets(option))
            case Repeat(body) | LookAhead(body):
                yield from _sets(body)


def _alphabet(pattern: str) -> list[Ranges]:
    """The classes of characters that the pattern cannot tell apart."""
    sets = {regexes.ANY.ranges, *_sets(regexes.read(pattern))}
    classes = defaultdict(list)
    for start, end in pairwise(sorted({edge for each in sets for span in each for edge in span})):
        if _has(regexes.ANY.ranges, start):
            classes[tuple(_has(each, start) for each in sets)].append((start, end))
    return [tuple(ranges) for ranges in classes.values()]


_Automaton = tuple[list[Ranges], list[list[int]], list[bool]]  # alphabet, moves, and which accept


def _automaton(pattern: str) -> _Automaton:
    """State 0 is the start. Nothing leads back to it, since only there does ^ hold."""
    alphabet, states, numbers = _alphabet(pattern), [_search(pattern)], dict[_Term, int]()
    moves: list[list[int]] = []
    for index, state in enumerate(states):
        moves.append([])
        for ranges in alphabet:
            target = _after(state, ranges[0][0], not index)
            moves[-1].append(number := numbers.setdefault(target, len(states)))
            if number == len(states):
                states.append(target)
        if len(states) > MAX_STATES:
            raise Unenforceable(f"its automaton has over {MAX_STATES:,} states")
    return alphabet, moves, [_after(s, _NO_MORE, not n) is True for n, s in enumerate(states)]


def _minimal(alphabet: list[Ranges], moves: list[list[int]], accepts: list[bool]) -> _Automaton:
    """By Moore's algorithm. States stay in the order in which they were found."""
    blocks, count = [*map(int, accepts)], 0
    while count < (count := len(set(blocks))):
        numbers: dict[tuple[int, ...], int] = {}
        blocks = [
            numbers.setdefault((block, *map(blocks.__getitem__, targets)), len(numbers))
            for block, targets in zip(blocks, moves, strict=True)
        ]
    members = {block: state for state, block in enumerate(blocks)}.values()
    return alphabet, [[blocks[t] for t in moves[s]] for s in members], [accepts[s] for s in members]


def _eliminate(alphabet: list[Ranges], moves: list[list[int]], accepts: list[bool]) -> Row | None:
    """The farthest states go first, so that what follows a choice is written inside it."""
    entry, exit_ = -1, -2
    paths: dict[int, dict[int, tuple[Row, int]]] = {entry: {0: ((), 0)}}  # each with its length
    for state, targets in enumerate(moves):
        labels = defaultdict[int, Ranges](tuple)
        for ranges, target in zip(alphabet, targets, strict=True):
            labels[target] += ranges
        paths[state] = {t: ((Chars(regexes.merged(each)),), 1) for t, each in labels.items()}
        paths[state] |= {exit_: ((), 0)} if accepts[state] else {}
    for state in reversed(range(len(moves))):
        onward = paths.pop(state)
        body, looping = onward.pop(state, ((), 0))
        loop = (Repeat(body, 0, None),) if body else ()
        for own in (each for each in paths.values() if state in each):
            before, leading = own.pop(state)
            for target, (after, following) in onward.items():
                row, length = _chain(_chain(before, loop), after), leading + looping + following
                if target in own:
                    row, length = _or(own[target][0], row), own[target][1] + length
                if length > MAX_REWRITTEN_LENGTH:
                    raise Unenforceable(f"it would be over {MAX_REWRITTEN_LENGTH:,} characters")
                own[target] = row, length
    return paths[entry][exit_][0] if exit_ in paths[entry] else None


def _as_repeat(node: regexes.Node) -> Repeat:
    return node if isinstance(node, Repeat) else Repeat((node,), 1, 1)


def _chain(left: Row, right: Row) -> Row:
    """With `_or`, this keeps a bound on length as a count, and not as that many nested groups."""
    if left and right and (a := _as_repeat(left[-1])).body == (b := _as_repeat(right[0])).body:
        most = None if a.most is None or b.most is None else a.most + b.most
        return *left[:-1], Repeat(a.body, a.least + b.least, most), *right[1:]
    return left + right


def _or(left: Row, right: Row) -> Row:
    if left and right:
        return (Either((left, right)),)
    row = left or right
    if len(row) == 1 and (only := _as_repeat(row[0])).least <= 1:
        return (Repeat(only.body, 0, only.most),)
    return (Repeat(row, 0, 1),)
