"""Turns one request's output into text, a token at a time and at a constant cost for each."""

import codecs
from collections.abc import Callable, Sequence

from shardline_router.text.stops import StopMatcher


class Detokenizer:
    def __init__(
        self,
        token_bytes: Callable[[int], bytes],
        stops: tuple[str, ...],
        min_tokens: int,
        include_stop: bool = False,
    ) -> None:
        self._token_bytes = token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopMatcher(stops, include_stop)
        self._min_tokens = min_tokens
        self.tokens = 0

    @property
    def matched_stop(self) -> str:
        return self._stops.matched

    def skip(self, token_ids: Sequence[int]) -> str:
        """Starts after output that the client already has, and returns the text that it got."""
        text = ""
        for part, armed in (
            (token_ids[: self._min_tokens], False),
            (token_ids[self._min_tokens :], True),
        ):
            text += self._stops.feed(
                self._utf8.decode(b"".join(map(self._token_bytes, part))), armed
            )
        self.tokens = len(token_ids)
        return text

    def feed(self, token_id: int, last: bool = False) -> str:
        """Returns the whole characters that are now safe to send; with `last`, all that is left."""
        self.tokens += 1
        text = self._utf8.decode(self._token_bytes(token_id), final=last)
        text = self._stops.feed(text, armed=self.tokens > self._min_tokens)
        return text + self._stops.flush() if last else text
