"""`allowed_token_ids` and `bad_words`, as a mask. It follows from the output so far alone, so
choices share one restriction, and nothing of it needs recovering."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np


class DeadEndError(Exception):
    """No token can come next."""


class Restriction:
    def __init__(
        self,
        vocab_size: int,
        allowed: Collection[int],
        bad_words: Iterable[Sequence[int]],
        stop_token_ids: Collection[int],
        min_tokens: int,
    ) -> None:
        """If none are `allowed`, all are."""
        self._size, self._min_tokens = -(-vocab_size // 8), min_tokens
        self._endings: dict[tuple[int, ...], set[int]] = defaultdict(set)  # of words that begin so
        self._lengths: dict[int, set[int]] = defaultdict(set)  # of beginnings, by their last token
        for *beginning, last in bad_words:
            self._endings[tuple(beginning)].add(last)
            if beginning:
                self._lengths[beginning[-1]].add(len(beginning))
        used = {"allowed_token_ids": allowed, "bad_words": self._endings}
        self._fields = [field for field, value in used.items() if value]
        self._stops = self._bits(stop_token_ids)
        self._always = self._bits(allowed) if allowed else (1 << vocab_size) - 1
        self._always &= ~self._bits(self._endings.pop((), ()))

    @property
    def constant_mask(self) -> bytes | None:
        """But for `min_tokens`. It has none if it depends on the output."""
        return None if self._endings else self._always.to_bytes(self._size, "little")

    def allows(self, tokens: Sequence[int], start: int, end: int) -> bool:
        """Whether the token at `end` may follow the output that begins at `start`."""
        token_id = tokens[end]
        banned = any(token_id in each for each in self._banned(tokens, start, end))
        return bool(self._always & 1 << token_id) and not banned

    def mask(self, tokens: Sequence[int], start: int, grammar_mask: bytes | None) -> bytes:
        """What may follow the output, which begins at `start`, of what its grammar allows."""
        bits, fields, done = self._always, self._fields, len(tokens) - start
        if banned := self._banned(tokens, start, len(tokens)):
            bits &= ~self._bits(set().union(*banned))
        if grammar_mask is not None:
            fitting = int.from_bytes(grammar_mask, "little")
            # Output that has satisfied its grammar may end, if it can do nothing else.
            bits, fields = bits & fitting or self._stops & fitting, [*fields, "the grammar"]
        if done < self._min_tokens:
            bits, fields = bits & ~self._stops, [*fields, "min_tokens"]
        if not bits:
            where = f"after {done:,} of output" if done else "to begin with"
            raise DeadEndError(f"{' and '.join(fields)} leave no token {where}")
        return bits.to_bytes(self._size, "little")

    def _banned(self, tokens: Sequence[int], start: int, end: int) -> list[set[int]]:
        """The tokens that would complete a word of several."""
        lengths = self._lengths.get(tokens[end - 1], ()) if end > start else ()
        beginnings = (tuple(tokens[end - n : end]) for n in lengths if n <= end - start)
        return [self._endings[each] for each in beginnings if each in self._endings]

    def _bits(self, token_ids: Iterable[int]) -> int:
        flags = np.zeros(8 * self._size, bool)
        flags[np.fromiter(token_ids, np.intp)] = True
        return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
