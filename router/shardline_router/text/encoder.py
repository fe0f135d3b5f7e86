"""Text into tokens, off the event loop.

A long text goes in pieces, cut where no token can span the cut, so its tokens are those of the
whole. Texts then take turns, each needs little memory, and one that is too long is given up early.
"""

import asyncio
import re
import string
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from shardline_router.errors import RequestError
from shardline_router.memory import TOKEN_BYTES, hold

T = TypeVar("T")

PIECE = 1 << 14  # characters: about 10 ms of work
WHOLE = 1 << 17  # A text up to this long is not cut, so even its refusal has an exact count.
MAX_UNCUT = 1 << 21  # The tokenizer needs over 100 bytes for each character that it has at once.

_LANES = PIECE, 2 * WHOLE  # the longest text in each but the last
_DOUBT = 1.05  # A count that was taken across careless cuts may be this much too high.
_TRIAL = "A  trial, of 12345 Words:\n\tnaïve 東京 x y z\n \n0 1 <s> it's ok  "


class TooManyTokensError(Exception):
    def __init__(self, about: int) -> None:
        self.about = about


class Lanes:
    """A thread for each size of text, so that a short one never queues behind a long one."""

    def __init__(self) -> None:
        self._lanes = [ThreadPoolExecutor(1, f"tokenize-{n}") for n in range(len(_LANES) + 1)]

    async def run(self, size: int, work: Callable[..., T], *arguments: object) -> T:
        lane = self._lanes[bisect_left(_LANES, size)]
        return await asyncio.get_running_loop().run_in_executor(lane, work, *arguments)


class Encoder:
    def __init__(self, backend: Any, vocabulary: Collection[str], lanes: Lanes) -> None:
        self._backend, self._lanes = backend, lanes
        # A text can be cut before a space that follows one of these.
        spanned = re.findall("(.)[ Ġ▁]", "\n".join(vocabulary))
        added = [token.content[-1:] for token in backend.get_added_tokens_decoder().values()]
        self._endings = "".join(
            sorted({*string.ascii_letters, *string.digits} - {*spanned, *added})
        )
        self._anchor = self._endings[-1:] or "a"  # Without one, the head would be the tail too.
        wrapped = backend.encode(self._anchor)
        is_added = bytes(wrapped.special_tokens_mask)
        self._head = wrapped.ids[: len(is_added) - len(is_added.lstrip(b"\1"))]
        self._tail = wrapped.ids[len(is_added.rstrip(b"\1")) :]
        self._anchor_tokens = len(self.whole(self._anchor, False))
        if not self._cuts_cleanly():
            self._endings = ""

    def whole(self, text: str, special: bool) -> list[int]:
        if re.search("[\ud800-\udfff]", text):  # which an escape in a JSON field can bring in
            raise RequestError("the prompt is not valid Unicode: it has half of a surrogate pair")
        # Only the batch methods release the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=special)
        return list(encoding.ids)

    async def encode(self, text: str, special: bool, most: int | None = None) -> list[int]:
        """It may give up, with TooManyTokensError, once there are sure to be over `most`."""
        size = len(text)
        if size <= WHOLE:
            token_ids = await self._lanes.run(size, self.whole, text, special)
            hold(len(token_ids) * TOKEN_BYTES)
            return token_ids
        token_ids = []
        words = await self._lanes.run(size, self._count_words, text) if most else 0
        for start, end in self._pieces(text, PIECE):
            if end - start > WHOLE:
                await self._check_uncut(text, start, end, len(token_ids), most)
            more = await self._lanes.run(size, self._piece, text, start, end)
            token_ids += more
            if most and max(len(token_ids), words) > most:
                raise TooManyTokensError(max(len(token_ids) * size // end, words))
            hold(len(more) * TOKEN_BYTES)
        return [*self._head, *token_ids, *self._tail] if special else token_ids

    def _pieces(self, text: str, length: int) -> Iterator[tuple[int, int]]:
        cut = re.compile(f" (?<=[{self._endings}] )" if self._endings else r"\Z")
        start = 0
        while start < len(text):
            found = cut.search(text, start + length) if self._endings else None
            end = found.start() if found else len(text)
            yield start, end
            start = end

    def _piece(self, text: str, start: int, end: int) -> list[int]:
        if not start:
            return self.whole(text[:end], False)
        # Many tokenizers put a space before a text, so a later piece goes after a letter.
        return self.whole(self._anchor + text[start:end], False)[self._anchor_tokens :]

    def _count_words(self, text: str) -> int:
        """No token spans a place to cut, so there are at least as many tokens as such places."""
        endings = self._endings.encode()
        kinds = bytes(1 if byte in endings else 2 if byte == ord(" ") else 0 for byte in range(256))
        parts = (text[start : start + WHOLE] for start in range(0, len(text), WHOLE))
        return sum(part.encode(errors="replace").translate(kinds).count(b"\1\2") for part in parts)

    async def _check_uncut(
        self, text: str, start: int, end: int, count: int, most: int | None
    ) -> None:
        """Before a long stretch is tokenized whole, counts it in parts, after `count` others."""
        is_allowed = end - start <= MAX_UNCUT
        for position in range(start, end if is_allowed else start + 1, PIECE) if most else ():
            part = text[position : min(position + PIECE, end)]
            count += len(await self._lanes.run(len(text), self.whole, part, False))
            about = count * len(text) // (position + len(part))
            if most and (count if is_allowed else about) > most * _DOUBT:
                raise TooManyTokensError(about)
        if not is_allowed:
            raise RequestError(
                f"the prompt has {end - start:,} characters with no break between words; "
                f"the limit is {MAX_UNCUT:,}"
            )

    def _cuts_cleanly(self) -> bool:
        pieces = [self._piece(_TRIAL, *piece) for piece in self._pieces(_TRIAL, 1)]
        joined = [*self._head, *(each for piece in pieces for each in piece), *self._tail]
        return all(pieces) and joined == self.whole(_TRIAL, True)
