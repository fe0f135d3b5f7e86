"""Drafts by prompt lookup: what followed the sequence's last tokens where they occurred before.

It looks in the sequence itself, and in recent outputs under the same `cache_salt`. The longer the
match, the likelier its next token, and every token that comes shows by how much, drafted or not.
"""

from array import array
from bisect import bisect
from collections import OrderedDict
from dataclasses import dataclass
from itertools import cycle, islice, takewhile

import numpy as np

from shardline_router.request import Request
from shardline_router.speculation.acceptance import Acceptance
from shardline_router.speculation.interface import Proposal

# By the least length of a match, the chance that it goes on. Experience soon replaces these.
_FIRST_CHANCES = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.6, 6: 0.75, 10: 0.85, 16: 0.92, 32: 0.96}
_LENGTHS = [*_FIRST_CHANCES]
_TOKENS_PER_SALT, _SALTS = 1 << 15, 256  # so 32 MB at most
_END = -1  # of each remembered output


class Ngram:
    def __init__(self, depth: int, shortest: int = 1) -> None:
        """A match of fewer than `shortest` tokens drafts nothing."""
        self.depth, self.shortest = depth, min(shortest, _LENGTHS[-1])
        self._outputs: OrderedDict[str, array[int]] = OrderedDict()
        self._by_greed = {
            greedy: [Acceptance(chance, 1000) for chance in _FIRST_CHANCES.values()]
            for greedy in (False, True)
        }

    def __call__(self, request: Request) -> "_Drafter":
        return _Drafter(self, request, self._by_greed[not request.sampling.temperature])

    def recall(self, salt: str) -> "array[int]":
        """It never changes, so a match may stay in it."""
        return self._outputs.get(salt, array("i"))

    def remember(self, salt: str, output: list[int]) -> None:
        joined = self._outputs.pop(salt, array("i")) + array("i", [*output, _END])
        self._outputs[salt] = joined[-_TOKENS_PER_SALT:]
        if len(self._outputs) > _SALTS:
            self._outputs.popitem(last=False)


@dataclass(slots=True)
class _Match:
    text: "array[int]"
    end: int  # where in that its next token is
    length: int


class _Drafter:
    def __init__(self, method: Ngram, request: Request, everyone: list[Acceptance]) -> None:
        self.depth, self._method, self._request = method.depth, method, request
        self._acceptance = [Acceptance(each, 64) for each in everyone]
        self._tokens = array("i")  # as they were when it was last asked
        self._match: _Match | None = None
        self._copied_to = 0  # where in the sequence the last long match broke off

    def propose(self, tokens: list[int], most: int) -> Proposal:
        if new := tokens[len(self._tokens) :]:
            self._tokens.extend(new)
            self._match = self._follow(new) or self._search()
        if not (match := self._match) or match.length < self._method.shortest:
            return Proposal([], [])
        following = match.text[match.end : match.end + most]
        if match.text is self._tokens:  # One that runs into its own drafts is a repetition.
            token_ids = [*islice(cycle(following), most)]
        else:
            token_ids = [*takewhile(_END.__ne__, following)]
        chances = [each.chance for each in self._acceptance]
        return Proposal(
            [chances[_kind(match.length + n)] for n in range(len(token_ids))], token_ids
        )

    def observe(self, drafted: int, accepted: int) -> None:
        """The tokens themselves tell it more."""

    def finish(self, tokens: list[int]) -> None:
        if output := tokens[len(self._request.prompt) :]:
            self._method.remember(self._request.cache_salt, output)

    def _follow(self, new: list[int]) -> _Match | None:
        """Its match, if these tokens carry on with it. No other can then be longer."""
        if not (match := self._match):
            return None
        for token_id in new:
            is_right = match.text[match.end] == token_id
            self._acceptance[_kind(match.length)].add(is_right, not is_right)
            if not is_right:
                if match.text is self._tokens and match.length >= 4:
                    self._copied_to = match.end
                return None
            match.end, match.length = match.end + 1, match.length + 1
        return match

    def _search(self) -> _Match | None:
        own = _longest(self._tokens, self._tokens, self._copied_to)
        other = _longest(self._method.recall(self._request.cache_salt), self._tokens, 0)
        return max(filter(None, (own, other)), key=lambda match: match.length, default=None)


def _longest(text: "array[int]", tokens: "array[int]", resume_at: int) -> _Match | None:
    """The longest end of `tokens` that has a token after it in `text`.

    Of equals it takes the first after `resume_at`, as an edit goes on with what it was copying.
    Failing that, it takes the latest.
    """
    values = np.frombuffer(text, np.int32)
    ends, length = np.flatnonzero(values[:-1] == tokens[-1]) + 1, 1
    while len(ends) and length < min(len(tokens), _LENGTHS[-1]):
        longer = ends[(ends > length) & (values[ends - length - 1] == tokens[-length - 1])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    if not len(ends):
        return None
    later = ends[ends >= resume_at] if resume_at else ends[:0]
    return _Match(text, int(later[0] if len(later) else ends[-1]), length)


def _kind(length: int) -> int:
    return bisect(_LENGTHS, length) - 1
