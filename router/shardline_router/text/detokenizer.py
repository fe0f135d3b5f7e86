"""Turns one request's output into text, a token at a time and at a constant cost for each."""

import codecs
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from shardline_router.text.stops import Stops

Spelling = Callable[[int], bytes]

_MANY_SPACES = "▁" * 256 + "a"  # more than any token has


def spaces_stripped(pretrained: Any) -> int:
    """The most spaces that a tokenizer takes off the first token of a text as it decodes.

    SentencePiece puts a space before a text to encode it, and so takes one off again.
    """
    if (decoder := pretrained.backend_tokenizer.decoder) is None:
        return 1  # Tokens are then joined by spaces.
    apart = decoder.decode(["a"]) + decoder.decode([_MANY_SPACES])
    return max(0, len(decoder.decode(["a", _MANY_SPACES])) - len(apart))


class Detokenizer:
    def __init__(
        self,
        token_bytes: Spelling,
        stops: tuple[str, ...],
        min_tokens: int,
        include_stop: bool = False,
        *,
        hidden_bytes: Spelling = lambda _: b"",
        strip_spaces: int = 0,
    ) -> None:
        """`hidden_bytes` spells, for stop strings alone, a token that adds nothing to the text."""
        self._token_bytes, self._hidden_bytes = token_bytes, hidden_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = Stops(stops, include_stop) if stops else None
        self._min_tokens = min_tokens
        self._strip_spaces = strip_spaces
        self.tokens = 0

    @property
    def matched_stop(self) -> str:
        return self._stops.matched if self._stops else ""

    def skip(self, token_ids: Sequence[int]) -> None:
        """Starts after output that the client already has. It is read in runs, which is quicker."""
        for part, armed in (
            (token_ids[: self._min_tokens], False),
            (token_ids[self._min_tokens :], True),
        ):
            for shows, run in groupby(part, lambda token_id: bool(self._token_bytes(token_id))):
                if shows:
                    self._show(b"".join(map(self._spell, run)), armed)
                else:
                    for token_id in run:
                        self._hide(token_id, armed)
        self.tokens = len(token_ids)

    def feed(self, token_id: int, last: bool = False) -> str:
        """Returns the whole characters that are now safe to send; with `last`, all that is left."""
        self.tokens += 1
        armed = self.tokens > self._min_tokens
        text = self._show(self._spell(token_id), armed, last)
        if not self._stops:
            return text
        if not self._token_bytes(token_id):
            text += self._hide(token_id, armed)
        return text + self._stops.flush() if last else text

    def _spell(self, token_id: int) -> bytes:
        data = self._token_bytes(token_id)
        if self._strip_spaces and data:
            most, self._strip_spaces = self._strip_spaces, 0
            return data[:most].lstrip(b" ") + data[most:]
        return data

    def _show(self, data: bytes, armed: bool, last: bool = False) -> str:
        text = self._utf8.decode(data, final=last)
        if not self._stops:
            return text
        return "" if self._stops.matched else self._stops.feed(text, armed)

    def _hide(self, token_id: int, armed: bool) -> str:
        if not self._stops or self._stops.matched:
            return ""
        return self._stops.feed_hidden(self._hidden_bytes(token_id).decode(errors="replace"), armed)
